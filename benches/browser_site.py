"""A site on this machine, and the browsers that visit it: for the npm package's tests and timings."""

import mimetypes
import os
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PROGRAMS = {
    "chromium": ["chromium", "chromium-browser", "google-chrome"],
    "firefox": ["firefox-esr", "firefox"],
}
# With these, a machine that has no GPU offers WebGPU through SwiftShader.
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]

USED_PORTS: set[int] = set()


def find_browser(name: str) -> str:
    found = filter(None, map(shutil.which, PROGRAMS[name]))
    path = os.environ.get(name.upper()) or next(found, None)
    if not path:
        raise FileNotFoundError(f"install {name}, or set {name.upper()} to its path")
    return path


class Site(ThreadingHTTPServer):
    """Serves a folder and single files to any origin, with ranges, and fails as it is told to."""

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        # The system may hand out a port again, and a browser keeps what it stored for that origin.
        while self.server_port in USED_PORTS:
            self.server_close()
            super().__init__(("127.0.0.1", 0), Handler)
        USED_PORTS.add(self.server_port)
        self.folder = folder
        self.files: dict[str, Path] = {}
        self.headers: dict[str, str] = {}
        self.has_ranges = True
        # Each of the next responses for a model ends after so many bytes, once `/cut` is fetched.
        # A browser drops what it has not yet given to the page when a connection breaks.
        self.cuts: list[int] = []
        self.may_cut = threading.Event()
        # The offset at which each response for a model started.
        self.starts: list[int] = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def offer(self, path: Path, name: str = "") -> str:
        """Returns the URL of a file."""
        self.files[f"/{name or path.name}"] = path
        return f"{self.url}/{name or path.name}"

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        site, name = self.server, self.path.partition("?")[0]
        if name == "/cut":
            site.may_cut.set()
        path = site.files.get(name) or (site.folder / (name.strip("/") or "index.html")).resolve()
        if not path.is_file() or not (name in site.files or site.folder.resolve() in path.parents):
            self.send_response(404)
            return self.end_headers()
        size, asked = path.stat().st_size, re.match(r"bytes=(\d+)-", self.headers["Range"] or "")
        start = int(asked[1]) if asked and site.has_ranges else 0
        self.send_response(416 if start >= size > 0 else 206 if start else 200)
        self.send_header("Content-Type", mimetypes.guess_type(path)[0] or "application/octet-stream")
        self.send_header("Content-Length", str(max(size - start, 0)))
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        count = size - start
        if name.endswith(".gguf"):
            site.starts.append(start)
            site.may_cut.clear()
            count = min(count, site.cuts.pop(0)) if site.cuts else count
        with path.open("rb") as file, suppress(ConnectionError):
            if count > 0:
                self.connection.sendfile(file, start, count)
        if 0 < count < size - start:
            site.may_cut.wait(60)

    def end_headers(self) -> None:
        for name, value in {"Access-Control-Allow-Origin": "*", **self.server.headers}.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass

"""A hub on loopback with one repository. A download stops halfway until the test lets it go on."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qs, urlsplit

from mock_registry import reply

REPO = "potter/tiny-GGUF"


class Hub:
    def __init__(self, model: bytes) -> None:
        self.model = model
        self.searches: list[dict[str, list[str]]] = []
        # The first byte that each download asked for.
        self.offsets: list[int] = []
        self.may_go_on = threading.Event()
        self.was_left = threading.Event()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                with suppress(ConnectionError):
                    hub._route(self)

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def _route(self, request: BaseHTTPRequestHandler) -> None:
        url = urlsplit(request.path)
        if "search=broken" in url.query:
            reply(request, 404, b"")
        elif url.path == "/api/models":
            self.searches.append(parse_qs(url.query))
            reply(request, 200, json.dumps([{"id": REPO, "downloads": 1234}]).encode())
        elif url.path == f"/api/models/{REPO}":
            lfs = {"sha256": hashlib.sha256(self.model).hexdigest()}
            files = [
                {"rfilename": "tiny-Q8_0.gguf", "size": len(self.model), "lfs": lfs},
                {"rfilename": "tiny-F32-00001-of-00002.gguf", "size": 10**14},
                {"rfilename": "tiny-F32-00002-of-00002.gguf", "size": 10**14},
            ]
            reply(request, 200, json.dumps({"sha": "a" * 40, "siblings": files}).encode())
        elif url.path.endswith("/tiny-Q8_0.gguf"):
            self._send_model(request)
        else:
            reply(request, 404, b"")

    def _send_model(self, request: BaseHTTPRequestHandler) -> None:
        start, size = int(request.headers.get("Range", "bytes=0-")[6:-1]), len(self.model)
        self.offsets.append(start)
        span = {"Content-Range": f"bytes {start}-{size - 1}/{size}"}
        if start > 0:
            return reply(request, 206, self.model[start:], span)
        reply(request, 200, self.model, cut=size // 2)
        self.may_go_on.wait()
        # One more byte ends the client's read, and it can then notice that it was cancelled.
        with suppress(ConnectionError):
            request.wfile.write(self.model[size // 2 :][:1])
            request.rfile.read(1)
        self.was_left.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.may_go_on.set()
        self._server.shutdown()
        self._server.server_close()

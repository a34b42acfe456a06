"""A registry on loopback that misbehaves on request. Like Ollama's, it keeps its blobs elsewhere."""

import hashlib
import json
import threading
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from serving import Json

MEDIA_TYPE = "application/vnd.ollama.image."


class Registry:
    def __init__(self) -> None:
        self.manifests: dict[str, bytes] = {}
        self.blobs: dict[str, bytes] = {}
        # The server's name, the path and the headers of each request.
        self.requests: list[tuple[str, str, dict[str, str]]] = []
        # Where a client has to fetch a token, if it has to.
        self.realm: str | None = None
        # Each download of a GGUF takes the next of these: "flip", "drop" or "stall".
        self.faults: list[str] = []
        self.has_stalled = threading.Event()
        self._servers = [self._start("registry"), self._start("storage")]
        self.host = f"127.0.0.1:{self._servers[0].server_port}"
        self.storage = f"http://localhost:{self._servers[1].server_port}"

    def _start(self, name: str) -> ThreadingHTTPServer:
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                headers = {key.lower(): value for key, value in self.headers.items()}
                registry.requests.append((name, self.path, headers))
                (registry._route if name == "registry" else registry._send_blob)(self)

            do_HEAD = do_GET

            def log_message(self, *_: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def layer(self, kind: str, content: bytes) -> Json:
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.blobs[digest] = content
        return {"mediaType": MEDIA_TYPE + kind, "digest": digest, "size": len(content)}

    def publish(self, path: str, layers: list[Json]) -> None:
        """`path` is NAMESPACE/MODEL:TAG."""
        config = self.layer("", b'{"model_format": "gguf", "model_family": "llama"}')
        config["mediaType"] = "application/vnd.docker.container.image.v1+json"
        manifest = {"schemaVersion": 2, "config": config, "layers": layers}
        self.manifests["/v2/" + path.replace(":", "/manifests/")] = json.dumps(manifest).encode()

    def _route(self, request: BaseHTTPRequestHandler) -> None:
        digest = request.path.rpartition("/blobs/")[2]
        if request.path.startswith("/token?"):
            reply(request, 200, b'{"token": "anonymous"}')
        elif self.realm and request.headers["Authorization"] != "Bearer anonymous":
            challenge = f'Bearer realm="{self.realm}",service="mock",scope="repository:a/b:pull"'
            reply(request, 401, b"", {"WWW-Authenticate": challenge})
        elif request.path in self.manifests:
            reply(request, 200, self.manifests[request.path])
        elif digest in self.blobs:
            reply(request, 307, b"", {"Location": f"{self.storage}/{digest}"})
        else:
            reply(request, 404, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')

    def _send_blob(self, request: BaseHTTPRequestHandler) -> None:
        content = self.blobs[request.path[1:]]
        fault = self.faults.pop(0) if self.faults and content.startswith(b"GGUF") else None
        if fault == "flip":
            content = content[:-1] + bytes([content[-1] ^ 1])
        first, _, last = request.headers.get("Range", "bytes=0-")[6:].partition("-")
        start, end = int(first), int(last or len(content) - 1)
        span = {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
        status, headers = (206, span) if "Range" in request.headers else (200, {})
        body = content[start : end + 1]
        reply(request, status, body, headers, len(body) // 2 if fault in ("drop", "stall") else None)
        if fault == "stall":
            self.has_stalled.set()
            request.rfile.read(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()


def reply(
    request: BaseHTTPRequestHandler,
    status: int,
    body: bytes,
    headers: Mapping[str, str] = {},
    cut: int | None = None,
) -> None:
    request.send_response(status)
    for name, value in {**headers, "Content-Length": str(len(body))}.items():
        request.send_header(name, value)
    request.end_headers()
    if request.command == "GET":
        request.wfile.write(body[:cut])

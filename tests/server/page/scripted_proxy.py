"""A reverse proxy in front of Kiln. It passes everything on, but a test can write the replies itself."""

import http.client
import json
import queue
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from serving import Json

PREFIX = "/kiln"


class ScriptedReply:
    """A chat request that is waiting for the test to answer it, piece by piece."""

    def __init__(self, request: Json) -> None:
        self.request = request
        self.lines: queue.Queue[str | None] = queue.Queue()

    def write(self, content: str = "", finish: str | None = None, **delta: str) -> Self:
        choice = {"delta": {"content": content, **delta}, "finish_reason": finish}
        self.lines.put(json.dumps({"model": "scripted", "choices": [choice]}))
        return self

    def end(self, content: str = "") -> None:
        self.write(content, "stop")
        self.lines.put("[DONE]")
        self.lines.put(None)


class ScriptedProxy:
    def __init__(self, port: int) -> None:
        self.port = port
        self.is_scripted = True
        # The body of every chat request.
        self.requests: list[Json] = []
        self._waiting: queue.Queue[ScriptedReply] = queue.Queue()
        self._replies: list[ScriptedReply] = []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                with suppress(ConnectionError):
                    proxy._handle(self)

            do_POST = do_DELETE = do_GET

            def log_message(self, *_: object) -> None:
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 64

        self._listener = Listener(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self._listener.server_port}"
        self.url = self.origin + PREFIX
        threading.Thread(target=self._listener.serve_forever, args=[0.01], daemon=True).start()

    def next_reply(self) -> ScriptedReply:
        return self._waiting.get(timeout=60)

    def _handle(self, client: BaseHTTPRequestHandler) -> None:
        body = client.rfile.read(int(client.headers.get("Content-Length", 0)))
        if client.path.endswith("/chat/completions"):
            self.requests.append(json.loads(body))
            if self.is_scripted:
                return self._play(client, ScriptedReply(self.requests[-1]))
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request(client.command, client.path, body or None, dict(client.headers))
            response = link.getresponse()
            client.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    client.send_header(name, value)
            client.end_headers()
            while piece := response.read1():
                client.wfile.write(piece)

    def _play(self, client: BaseHTTPRequestHandler, reply: ScriptedReply) -> None:
        self._replies.append(reply)
        self._waiting.put(reply)
        client.send_response_only(200)
        client.send_header("Content-Type", "text/event-stream")
        client.end_headers()
        while line := reply.lines.get():
            client.wfile.write(f"data: {line}\n\n".encode())

    def close(self) -> None:
        for reply in self._replies:
            reply.lines.put(None)
        self._listener.shutdown()
        self._listener.server_close()

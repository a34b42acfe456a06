"""The real Ollama, as a peer and as a client, and a home that it shares with Kiln."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from serving import Client, Server, wait_until
from support import KILN, ROOT, serve

OLLAMA = os.environ.get("OLLAMA", str(ROOT / "target" / "ollama" / "bin" / "ollama"))
Done = subprocess.CompletedProcess[str]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Home:
    folder: Path
    registry: str = "no://registry"

    @property
    def variables(self) -> dict[str, str]:
        return {
            "HOME": str(self.folder),
            "KILN_HOME": str(self.folder / "kiln"),
            "HF_HOME": str(self.folder / "hf"),
            "HF_ENDPOINT": "none",
            "OLLAMA_MODELS": str(self.folder / "ollama"),
            "OLLAMA_REGISTRY": self.registry,
            "OLLAMA_NO_CLOUD": "1",
        }

    def run(self, *command: object, check: bool = True, **variables: str) -> Done:
        done = subprocess.run(
            [*map(str, command)],
            env={**os.environ, **self.variables, **variables},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def kiln(self, *arguments: object, check: bool = True, **variables: str) -> Done:
        return self.run(KILN, *arguments, check=check, **variables)

    def ollama(self, server: Client, *arguments: object, check: bool = True) -> Done:
        return self.run(OLLAMA, *arguments, check=check, OLLAMA_HOST=server.url)

    def serve(self, flags: str = "", **variables: str) -> Server:
        return serve(flags=flags, env={**self.variables, **variables})

    @contextmanager
    def serve_ollama(self) -> Iterator[Client]:
        client = Client(free_port())
        # Whatever it would ask of the internet goes to a port where nothing listens.
        variables = {"OLLAMA_HOST": client.url, "HTTPS_PROXY": f"http://127.0.0.1:{free_port()}"}
        process = subprocess.Popen(
            [OLLAMA, "serve"],
            env={**os.environ, **self.variables, **variables},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def is_up() -> bool:
            assert process.poll() is None
            with suppress(OSError):
                return client.call("/api/version").status == 200
            return False

        try:
            wait_until(is_up)
            yield client
        finally:
            process.terminate()
            process.wait()

    def files(self, store: str) -> dict[str, bytes]:
        """What a store holds, but for its locks."""
        root = self.folder / store
        paths = (path for path in root.rglob("*") if path.is_file() and path.name != "lock")
        return {str(path.relative_to(root)): path.read_bytes() for path in paths}

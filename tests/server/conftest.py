import os
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from serving import Server
from support import EMBEDDER, REAL_MODEL, RERANKER, TINY, serve

# The clients would send even a request for this machine through a proxy.
os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(
    ["127.0.0.1", os.environ.get("NO_PROXY", os.environ.get("no_proxy", ""))]
)


@pytest.fixture(scope="session")
def real() -> Iterator[Server]:
    with serve(REAL_MODEL, flags="--alias smol -c 2048 --temp 0") as server:
        yield server


@pytest.fixture(scope="session")
def thinker() -> Iterator[Server]:
    template = Path(__file__).with_name("thinking.jinja")
    with serve(
        REAL_MODEL, "--chat-template-file", template, flags="-c 1024 --temp 0 -n 40"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def several() -> Iterator[Server]:
    with serve(TINY, EMBEDDER, RERANKER, flags="--alias tiny,embedder,reranker") as server:
        yield server


@pytest.fixture
def trap() -> Iterator[str]:
    """The URL of a listener that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

"""Requests to the native module, which answers them as `kiln serve` does, and the waiting for them."""

import contextlib
import functools
import json
import os
import queue
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from . import _native
from ._errors import DeviceError, Error, InputError, TooLongError

Json = dict[str, Any]
T = TypeVar("T")

# The native module sends this in place of a status with each event of a stream.
EVENT = 0
# Windows does not interrupt a wait for a lock, so Ctrl-C is noticed only between waits.
SIGNAL_INTERVAL = 0.1


class Connection:
    """Owns a loaded model, and unloads it when the last request or `Model` that uses it is gone."""

    def __init__(self, name: str | os.PathLike[str], options: Mapping[str, object]) -> None:
        self.server = _native.load(name, dict(options))
        self.info: Json = json.loads(self.server.info)
        # This also runs at exit, while the server's threads can still take the GIL and end.
        self.close = weakref.finalize(self, self.server.close)

    def request(self, path: str, bodies: Sequence[Json], label: str | None = None) -> list[Json]:
        """Runs the bodies together. The first failure cancels the rest, and has `label` and its index."""
        inbox: queue.SimpleQueue[tuple[int, int, str]] = queue.SimpleQueue()
        responses: list[Json] = [{}] * len(bodies)

        def receive(index: int, status: int, text: str) -> None:
            inbox.put((index, status, text))

        with contextlib.ExitStack() as cancellations:
            for index, body in enumerate([encode(body) for body in bodies]):
                cancellations.callback(self.server.post(path, body, functools.partial(receive, index)).cancel)
            for _ in bodies:
                index, status, text = take(inbox)
                responses[index] = decode(status, text, f"{label} {index}: " if label else "")
        return responses


class Events:
    """The events of one streamed response. Freeing this cancels the request."""

    def __init__(self, connection: Connection, path: str, body: Json) -> None:
        inbox: queue.SimpleQueue[tuple[int, str]] = queue.SimpleQueue()
        wakers: list[Callable[[], object]] = []

        # It must not refer to `self`, which would then live as long as the request.
        def receive(status: int, text: str) -> None:
            inbox.put((status, text))
            for wake in wakers.copy():
                # The waiter's event loop may have been closed.
                with contextlib.suppress(RuntimeError):
                    wake()

        self._connection, self._inbox, self._wakers = connection, inbox, wakers
        self._is_over = self._is_cancelled = False
        self._pending = connection.server.post(path, encode(body | {"stream": True}), receive)

    def next(self) -> Json | None:
        """Waits for the next event. Returns `None` after the last."""
        if self._is_over:
            return None
        try:
            status, text = take(self._inbox)
        except BaseException:
            self.cancel()
            raise
        self._is_over = status != EVENT
        return None if self._is_over and (status == 200 or self._is_cancelled) else decode(status, text)

    async def ready(self) -> None:
        """Returns once `next` would not wait."""
        import asyncio  # The `kiln` command imports this module, and should start quickly.

        arrived = asyncio.Event()
        wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        self._wakers.append(wake)
        try:
            while self._inbox.empty() and not self._is_over:
                await arrived.wait()
                arrived.clear()
        except BaseException:
            self.cancel()
            raise
        finally:
            self._wakers.remove(wake)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._pending.cancel()


def take(inbox: "queue.SimpleQueue[T]") -> T:
    while True:
        with contextlib.suppress(queue.Empty):
            return inbox.get(timeout=SIGNAL_INTERVAL)


def encode(body: Json) -> bytes:
    try:
        return json.dumps(body, default=plain, allow_nan=False).encode()
    except ValueError as error:
        raise InputError(f"the request is not JSON: {error}; give finite numbers and no cycles") from None


def plain(value: Any) -> object:
    """Converts what `json` cannot write: NumPy's values, Pydantic's, and containers of other types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a request cannot hold a {type(value).__name__} here; give text, numbers, lists or dicts")


def decode(status: int, text: str, prefix: str = "") -> Json:
    response: Json = json.loads(text)
    if (error := response.get("error")) is None:
        return response
    kind: type[Error] = InputError if 400 <= status < 500 else DeviceError
    if error.get("code") == "context_length_exceeded":
        kind = TooLongError
    raise kind(prefix + error["message"])

"""Requests to the native module, which answers them as `kiln serve` does, and the waiting for them."""

import atexit
import contextlib
import functools
import json
import os
import queue
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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

    def __init__(
        self, name: str | os.PathLike[str], options: Mapping[str, object], keywords: Mapping[str, str] = {}
    ) -> None:
        """Errors name `Model`'s keywords, or else the caller's own, which `keywords` has for each."""
        self._keywords = keywords
        quieten_mesa()
        try:
            self.server = _native.load(name, dict(options))
        except Error as error:
            raise type(error)(self._reworded(str(error))) from None
        self.info: Json = json.loads(self.server.info)
        self._is_closed = False
        OPEN.add(self)

    def close(self) -> None:
        self._is_closed = True
        self.server.close()

    def decode(self, status: int, text: str, prefix: str = "") -> Json:
        response: Json = json.loads(text)
        if (error := response.get("error")) is None:
            return response
        kind: type[Error] = InputError if 400 <= status < 500 else Error if self._is_closed else DeviceError
        if error.get("code") == "context_length_exceeded":
            kind = TooLongError
        raise kind(prefix + self._reworded(error["message"]))

    def _reworded(self, message: str) -> str:
        return re.sub(r"Model's `(\w+)`", lambda match: self._keywords.get(match[1], match[0]), message)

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
                responses[index] = self.decode(status, text, f"{label} {index}: " if label else "")
        return responses


OPEN: weakref.WeakSet[Connection] = weakref.WeakSet()


@atexit.register
def close_all() -> None:
    """The models' threads have to end while they can still take the GIL."""
    for connection in list(OPEN):
        connection.close()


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
        self._connection.server.check_process()
        try:
            status, text = take(self._inbox)
        except BaseException:
            self.cancel()
            raise
        self._is_over = status != EVENT
        if self._is_over and (status == 200 or self._is_cancelled):
            return None
        return self._connection.decode(status, text)

    async def ready(self) -> None:
        """Returns once `next` would not wait."""
        import asyncio  # The `kiln` command imports this module, and should start quickly.

        self._connection.server.check_process()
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


def quieten_mesa() -> None:
    """Mesa's layer that looks for the desktop's GPU prints an error where there is no desktop."""
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        os.environ.setdefault("NODEVICE_SELECT", "1")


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
    if isinstance(value, Collection | Iterator) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"a request cannot hold a {type(value).__name__} here; give text, numbers, lists or dicts")

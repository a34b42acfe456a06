"""A reply while it is being generated."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._connection import Events, Json
from ._errors import Error
from ._reply import Reply, reply_from

if TYPE_CHECKING:
    from typing_extensions import Self


class Stream:
    """The pieces of an answer's text, for `for` and for `async for`.

    The model writes on whether or not they are read. The end of a `with` block and dropping the
    stream cancel the reply, and so do Ctrl-C and a task's cancellation while it is waited for.
    """

    def __init__(self, events: Events, options: Mapping[str, Any]) -> None:
        self._events, self._options = events, options
        self._response: Json = {"choices": [{}]}
        self._failure: Error | None = None
        self._reading = threading.Lock()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while (text := self._read()) == "":
            pass
        if text is None:
            raise StopIteration
        return text

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> str:
        text: str | None = ""
        while text == "":
            await self._events.ready()
            text = self._read()
        if text is None:
            raise StopAsyncIteration
        return text

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    def finish(self) -> Reply:
        """Waits for the end, and returns the whole reply, with its reasoning and its tool calls.

        In async code, read the stream to its end first. The usage of a cancelled reply is all zeros.
        """
        for _ in self:
            pass
        return reply_from(self._response, self._options)

    def cancel(self) -> None:
        """Ends the reply after the step in progress. Any thread may call this."""
        self._events.cancel()

    close = cancel

    def _read(self) -> str | None:
        with self._reading:
            return self._read_chunk()

    def _read_chunk(self) -> str | None:
        """Takes in one chunk, and returns the text that it adds. Returns `None` after the last."""
        if self._failure:
            raise self._failure
        try:
            chunk = self._events.next()
        except Error as error:
            self._failure = error
            raise
        if chunk is None:
            return None
        if "usage" in chunk:
            self._response["usage"] = chunk["usage"]
            return ""
        [part] = chunk["choices"]
        part["message"] = delta = part.pop("delta", {})
        text: str = part.get("text") or delta.get("content") or ""
        absorb(self._response["choices"][0], part)
        return text


def absorb(whole: Json, part: Json) -> None:
    """Adds a chunk's fields to those so far: strings and lists grow, and a tool call grows at its index."""
    for name, value in part.items():
        if name == "tool_calls":
            calls = whole.setdefault(name, [])
            for call in value:
                calls.extend({} for _ in range(call["index"] + 1 - len(calls)))
                absorb(calls[call["index"]], call)
        elif isinstance(value, dict):
            absorb(whole.setdefault(name, {}), value)
        elif isinstance(value, str | list):
            whole.setdefault(name, type(value)())
            whole[name] += value

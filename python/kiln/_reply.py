"""A finished reply, and its parts."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._connection import Json
from ._errors import InputError


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A model's request to run a tool. Answer it with `{"role": "tool", "tool_call_id": id, "content": ...}`."""

    id: str
    name: str
    arguments: str
    """A JSON object, unless the reply was cut off inside it."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    """How many of the prompt's tokens an earlier request had already computed."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One answer. It can stand for the assistant's turn in a later call's messages."""

    text: str
    reasoning: str
    """What the model thought first, if anything."""
    tool_calls: list[ToolCall]
    finish_reason: str
    """`stop`, `length` or `tool_calls`, or `cancelled` for a stream."""
    logprobs: Json | None = field(repr=False)
    """In OpenAI's shape, if they were asked for."""
    _schema: Any = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def parsed(self) -> Any:
        """The text as JSON: an instance of the request's Pydantic class, if it had one."""
        try:
            return (self._schema.model_validate_json if self._schema else json.loads)(self.text)
        except ValueError as error:
            if self.finish_reason == "length":
                raise InputError("the reply was cut off before its JSON ended; raise max_tokens") from error
            raise

    @property
    def message(self) -> Json:
        """The assistant's turn in OpenAI's shape."""
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Reply(Choice):
    """The answer to one prompt. If `n` asked for several, this is the first, and `choices` has them all."""

    usage: Usage
    choices: list[Choice] = field(repr=False)


def reply_from(response: Json, options: Mapping[str, Any]) -> Reply:
    """Reads a response of either of OpenAI's kinds of completion."""
    schemas = (options.get(name) for name in ("response_format", "json_schema"))
    schema = next((it for it in schemas if isinstance(it, type)), None)
    choices = [choice_from(it, schema) for it in response["choices"]]
    counts = response.get("usage", {})
    usage = Usage(
        **{name: counts.get(name, 0) for name in ("prompt_tokens", "completion_tokens", "total_tokens")},
        cached_tokens=counts.get("prompt_tokens_details", {}).get("cached_tokens", 0),
    )
    return Reply(**vars(choices[0]), usage=usage, choices=choices)


def choice_from(choice: Json, schema: type | None) -> Choice:
    message = choice.get("message", {})
    return Choice(
        text=choice.get("text") or message.get("content") or "",
        reasoning=message.get("reasoning_content", ""),
        tool_calls=[ToolCall(id=call["id"], **call["function"]) for call in message.get("tool_calls", [])],
        finish_reason=choice.get("finish_reason") or "cancelled",
        logprobs=choice.get("logprobs"),
        _schema=schema,
    )

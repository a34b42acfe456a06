"""From a call's arguments to the body of a request in OpenAI's API."""

import base64
import io
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from ._connection import Json
from ._errors import FileError, InputError
from ._reply import Choice

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

Message = Mapping[str, Any] | Choice
Schema = Mapping[str, Any] | type


class CommonOptions(TypedDict, total=False):
    # OpenAI's keywords. `model` and `user` change nothing.
    model: str | None
    user: str | None
    max_tokens: int | None
    max_completion_tokens: int | None
    temperature: float | None
    top_p: float | None
    n: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    stream: Literal[False] | None
    response_format: Schema | None
    extra_body: Mapping[str, Any] | None
    # llama.cpp's.
    top_k: int | None
    min_p: float | None
    repeat_penalty: float | None
    ignore_eos: bool | None
    json_schema: Schema | None
    grammar: str | None


class TextOptions(CommonOptions, total=False):
    echo: bool | None
    suffix: str | None


class MessageOptions(CommonOptions, total=False):
    top_logprobs: int | None
    tools: Iterable[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None


class GenerateOptions(TextOptions, total=False):
    logprobs: int | None


class ChatOptions(MessageOptions, total=False):
    logprobs: bool | None


class StreamOptions(TextOptions, MessageOptions, total=False):
    logprobs: bool | int | None


def fields(path: str, options: Mapping[str, Any]) -> Json:
    """The API passes over fields that it does not know, so a misspelt keyword has to be caught here."""
    known = (ChatOptions if path == CHAT else GenerateOptions).__annotations__
    body = {name: value for name, value in options.items() if value is not None}
    extra = body.pop("extra_body", {})
    if body.pop("stream", False) or extra.get("stream"):
        raise TypeError("stream is not a keyword; call Model.stream")
    if unknown := sorted(body.keys() - known.keys()):
        subject = "a chat" if path == CHAT else "a text prompt"
        raise TypeError(f"{subject} has no keyword {unknown[0]!r}; the server's other fields go in extra_body")
    if not isinstance(schema := body.get("response_format", {}), Mapping):
        body["response_format"] = {"type": "json_schema", "schema": schema_of(schema)}
    if not isinstance(schema := body.get("json_schema", {}), Mapping):
        body["json_schema"] = schema_of(schema)
    if "tools" in body:
        body["tools"] = list(body["tools"])
    if any(not isinstance(it, Mapping) or it.get("type", "function") != "function" for it in body.get("tools", ())):
        raise InputError('a tool is not a function\'s description; give {"type": "function", "function": {...}}')
    if "logit_bias" in body:
        body["logit_bias"] = bias_pairs(body["logit_bias"])
    return {**body, **extra}


def bias_pairs(biases: Mapping[Any, float]) -> list[tuple[int, float]]:
    """JSON has no infinity, so llama.cpp's `false` stands for it."""
    try:
        return [(int(token), False if bias == -math.inf else bias) for token, bias in biases.items()]
    except (AttributeError, ValueError):
        raise InputError("logit_bias is not a dict from tokens to numbers; give ids from tokenize") from None


def schema_of(kind: Any) -> object:
    if not isinstance(kind, type) or not hasattr(kind, "model_json_schema"):
        raise InputError(f"{kind!r} is not a Pydantic class; give one, or a JSON schema as a dict")
    return kind.model_json_schema()


def listed(prompt: Iterable[Any]) -> Any:
    """Makes a list of a series of things, and leaves alone what is one thing though it can be iterated."""
    return prompt if isinstance(prompt, str | bytes | bytearray | Mapping) else list(prompt)


def is_token(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def text_prompt(prompt: Any) -> str | list[int]:
    """The API would take a list of anything else for several prompts."""
    if isinstance(prompt, str):
        return prompt
    items = [] if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable) else list(prompt)
    if is_message(prompt) or any(map(is_message, items)):
        raise InputError("this continues a text; give messages to chat, or a list of them to stream")
    if not items or not all(map(is_token, items)):
        raise InputError("one prompt is a str or a list of tokens; only generate and chat take a list of prompts")
    return items


def is_message(value: object) -> bool:
    return isinstance(value, Mapping | Choice) or hasattr(value, "model_dump")


def messages(conversation: str | Iterable[Message]) -> list[object]:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    return [message(it) for it in conversation]


def message(given: object) -> object:
    if isinstance(given, Choice):
        return given.message
    if isinstance(given, Mapping) and isinstance(parts := given.get("content"), list | tuple):
        return {**given, "content": [with_data(part) for part in parts]}
    if not is_message(given):
        raise InputError(f'a message is a {type(given).__name__}; give {{"role": ..., "content": ...}}')
    return given


def with_data(part: object) -> object:
    """Puts a file's data in the place of a path, bytes or a Pillow image.

    A string is never opened, since messages often come from someone other than the programmer.
    """
    if isinstance(part, Mapping):
        # This is how transformers' messages have a picture.
        if part.get("type") == "image" and "image" in part:
            part = {"type": "image_url", "image_url": part["image"]}
        return {name: value if name == "text" else with_data(value) for name, value in part.items()}
    if isinstance(part, os.PathLike):
        try:
            part = Path(part).read_bytes()
        except OSError as error:
            raise FileError(f"cannot read {error.filename}: {error.strerror}") from error
    elif hasattr(part, "getexif"):
        part = png(part)
    return base64.b64encode(part).decode() if isinstance(part, bytes | bytearray | memoryview) else part


def png(image: Any) -> bytes:
    file = io.BytesIO()
    # The orientation has to travel with the pixels, and PNG has no CMYK.
    plain = image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGBA")
    plain.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()

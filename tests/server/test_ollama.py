"""Ollama's own client."""

import json
import math
from typing import Any

import ollama
import pytest
from serving import Json, Server, wait_until
from support import (
    ANSWER,
    CITIES,
    CITY,
    PROMPT,
    PROMPT_TOKENS,
    QUESTION,
    REAL_MODEL,
    TINY,
    TOO_LONG,
    WEATHER,
    serve,
)

SEVEN: Json = {"model": "llama3.2:latest", "options": {"num_predict": 7, "temperature": 0}}


def client(server: Server) -> Any:
    return ollama.Client(host=server.url)


def test_chat_and_generate_answer_whole_and_streamed(real: Server) -> None:
    reply = client(real).chat(**SEVEN, messages=QUESTION, logprobs=True)
    assert (reply.message.content, reply.done_reason) == (ANSWER, "length")
    assert (reply.prompt_eval_count, reply.eval_count) == (PROMPT_TOKENS, 7)
    assert "".join(entry.token for entry in reply.logprobs) == ANSWER
    pieces = list(client(real).generate(**SEVEN, prompt=QUESTION[0]["content"], stream=True))
    assert "".join(piece.response for piece in pieces) == ANSWER
    assert [piece.done for piece in pieces] == [False] * 7 + [True]
    assert client(real).generate(**SEVEN, prompt=PROMPT, raw=True).response == ANSWER


def test_options_and_format_are_honoured(real: Server) -> None:
    def say(**fields: Json) -> str:
        return str(client(real).chat("any", QUESTION, **fields).message.content)

    assert say(options={"stop": [" is"]}) == "The capital of France"
    hot = {"temperature": 5, "top_p": 1, "min_p": 0, "num_predict": 6}
    assert (
        say(options={**hot, "seed": 1})
        == say(options={**hot, "seed": 1})
        != say(options={**hot, "seed": 2})
    )
    assert json.loads(say(format=CITY)) in CITIES
    assert say(format="json", options={"num_predict": 2}).startswith("{")


def test_think_is_honoured(thinker: Server) -> None:
    assert "Paris" in (client(thinker).chat("any", QUESTION, think=True).message.thinking or "")
    message = client(thinker).chat("any", QUESTION, think=False).message
    assert message.content and not message.thinking
    assert "thinking" in (client(thinker).show("any").capabilities or [])


def test_a_call_has_an_object_of_arguments(real: Server) -> None:
    # This API cannot demand a call, so the history shows the model how to make one.
    def example(city: str) -> list[Json]:
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        return [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "weather", "content": "Sun"},
            {"role": "assistant", "content": "Sunny."},
        ]

    messages = [*example("Rome"), *example("Paris"), *example("Rome"), example("Paris")[0]]
    tools = [{"type": "function", "function": WEATHER}]
    pieces = client(real).chat(
        "any", messages, tools=tools, stream=True, options={"num_predict": 60}
    )
    call, *_ = (call.function for piece in pieces for call in piece.message.tool_calls or [])
    assert call.name == "weather" and call.arguments in CITIES


def test_old_turns_are_dropped_only_on_request(real: Server) -> None:
    messages = [*TOO_LONG, {"role": "assistant", "content": "Yes."}, *QUESTION]
    with pytest.raises(ollama.ResponseError, match="2048") as refusal:
        client(real).chat(**SEVEN, messages=messages)
    assert refusal.value.status_code == 400
    reply = real.ok("/api/chat", {**SEVEN, "messages": messages, "truncate": True, "stream": False})
    assert reply["message"]["content"] == ANSWER
    with pytest.raises(ollama.ResponseError, match="holds 20.*raise options.num_ctx"):
        client(real).chat("any", QUESTION, options={"num_ctx": 20})


def test_a_truncated_reply_ends_with_or_without_shifting(several: Server) -> None:
    def count(**fields: bool) -> int:
        options = {"num_ctx": 16, "ignore_eos": True}
        ask = {"model": "tiny", "prompt": "a b " * 20, "raw": True, "options": options}
        reply = several.ok("/api/generate", {**ask, "stream": False, "truncate": True, **fields})
        assert reply["done_reason"] == "length"
        return int(reply["eval_count"])

    assert 1 <= count(shift=False) <= 16
    assert count() == 160


def test_embed_truncates_unless_told_not_to(several: Server) -> None:
    [short, long] = client(several).embed("embedder", ["a", "b" * 50_000], dimensions=16).embeddings
    assert len(short) == 16 and math.hypot(*long) == pytest.approx(1, abs=1e-5)
    with pytest.raises(ollama.ResponseError, match="input 0"):
        client(several).embed("embedder", "b" * 50_000, truncate=False)
    assert len(client(several).embeddings("embedder", "a").embedding) > 16


def test_a_model_is_described(real: Server) -> None:
    [listed] = client(real).list().models
    assert listed.model == "smol" and listed.details
    assert (listed.details.parameter_size, listed.details.quantization_level) == ("135M", "Q8_0")
    shown = client(real).show("smol")
    assert (shown.modelinfo or {})["llama.context_length"] == 2048
    assert shown.capabilities == ["completion", "tools"]
    [running] = client(real).ps().models
    assert (running.context_length, running.size_vram) == (2048, 0)
    # Clients refuse to work with an older one.
    assert [*map(int, real.ok("/api/version")["version"].split("."))] >= [0, 17, 6]


def test_keep_alive_loads_and_unloads() -> None:
    with serve(TINY) as server:
        assert client(server).generate("any", keep_alive=0).done_reason == "unload"
        assert not client(server).ps().models
        assert server.call("/health").status == 200
        assert client(server).generate("any", keep_alive="1h").done_reason == "load"
        assert client(server).ps().models
        client(server).generate("any", "a", keep_alive="50ms", options={"num_predict": 1})
        wait_until(lambda: not client(server).ps().models)


def test_pulling_needs_its_flag_and_takes_no_path_or_address(real: Server, trap: str) -> None:
    with pytest.raises(ollama.ResponseError, match="--allow-pull"):
        client(real).pull(REAL_MODEL)
    with serve(flags="--allow-pull", env={"HF_ENDPOINT": trap}) as server:
        # It is in the store already.
        assert [step.status for step in client(server).pull(REAL_MODEL, stream=True)][
            -1
        ] == "success"
        for name in (str(TINY), f"{trap}/owner/repo"):
            with pytest.raises(ollama.ResponseError, match="not a hub name|not this server's"):
                client(server).pull(name)
        assert (
            client(server).chat(REAL_MODEL, QUESTION, options=SEVEN["options"]).message.content
            == ANSWER
        )

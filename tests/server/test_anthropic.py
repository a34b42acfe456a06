"""Anthropic's own client, made to check each reply against its types."""

from typing import Any

import anthropic
import pytest
from serving import Json, Server
from support import ANSWER, CITIES, CITY, PROMPT_TOKENS, QUESTION, TOO_LONG

ASK: Json = {"model": "claude", "messages": QUESTION, "max_tokens": 7}
TOOLS: Json = [
    {"type": "web_search_20250305", "name": "web_search"},
    {"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
]


def client(server: Server) -> Any:
    return anthropic.Anthropic(
        base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True
    )


def test_a_message_is_the_same_whole_and_streamed(real: Server) -> None:
    with client(real).messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client(real).messages.create(**ASK)):
        assert [block.text for block in message.content] == [ANSWER]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 7)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == PROMPT_TOKENS
    assert (
        client(real).messages.count_tokens(model="", messages=QUESTION).input_tokens
        == PROMPT_TOKENS
    )
    assert [model.id for model in client(real).models.list()] == ["smol"]


def test_a_stop_sequence_is_named_and_a_last_turn_is_continued(real: Server) -> None:
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of"}]
    message = client(real).messages.create(**{**ASK, "messages": begun}, stop_sequences=["."])
    assert message.content[0].text == " France is Paris"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")


def test_a_tool_is_used_and_its_result_taken_back(real: Server) -> None:
    ask: Json = {**ASK, "max_tokens": 80, "tools": TOOLS}
    with client(real).messages.stream(
        **ask, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    ) as stream:
        message = stream.get_final_message()
    [use] = message.content
    assert use.type == message.stop_reason == "tool_use"
    assert use.name == "weather" and use.input in CITIES
    real.log_with("hosted tool of the type `web_search_20250305`")

    def count(text: str) -> Any:
        result = {
            "type": "tool_result",
            "tool_use_id": use.id,
            "content": [{"type": "text", "text": text}],
        }
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        return (
            client(real)
            .messages.count_tokens(model="", messages=QUESTION + turns, tools=TOOLS)
            .input_tokens
        )

    assert count("rain rain rain") == count("rain") + 2


def test_a_model_thinks_only_when_asked(thinker: Server) -> None:
    ask: Json = {**ASK, "max_tokens": 40}
    assert [block.type for block in client(thinker).messages.create(**ask).content] == ["text"]
    with client(thinker).messages.stream(
        **ask, thinking={"type": "enabled", "budget_tokens": 1024}
    ) as stream:
        thought, answer = stream.get_final_message().content
    assert thought.type == "thinking" and "Paris" in thought.thinking
    assert answer.type == "text" and "Paris" in answer.text


def test_a_stamp_in_the_system_prompt_does_not_defeat_the_cache(real: Server) -> None:
    def cached(stamp: str) -> int:
        header = f"x-anthropic-billing-header: cc_version=2.1; cc_entrypoint=cli; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (header, "Be careful. " * 50)]
        return int(client(real).messages.create(**ASK, system=system).usage.cache_read_input_tokens)

    assert cached("a5145") < 64
    assert cached("09bfe") >= 150


def test_a_long_prompt_gets_the_words_that_make_an_agent_compact(real: Server) -> None:
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 3\d\d\d tokens > 2048 maximum"
    ):
        client(real).messages.create(**{**ASK, "messages": TOO_LONG})

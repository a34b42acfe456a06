"""OpenAI's own client, made to check each reply against its types."""

import json
import math
from typing import Any

import openai
import pytest
from serving import Json, Server
from support import (
    ANSWER,
    CITIES,
    CITY,
    EMBEDDER,
    PROMPT,
    PROMPT_TOKENS,
    QUESTION,
    RERANKER,
    TOO_LONG,
    WEATHER,
    reference,
)

ASK: Json = {"model": "gpt-4o", "messages": QUESTION, "max_completion_tokens": 7}
TOOLS: Json = [{"type": "function", "function": WEATHER}]


def client(server: Server, strict: bool = True) -> Any:
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        _strict_response_validation=strict,
    )


def test_any_name_means_the_one_model(real: Server) -> None:
    assert [model.id for model in client(real).models.list()] == ["smol"]
    assert client(real).models.retrieve("owner/other").id == "smol"
    reply = client(real).chat.completions.create(**ASK)
    assert (reply.model, reply.choices[0].message.content) == ("smol", ANSWER)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (PROMPT_TOKENS, 7)


@pytest.mark.parametrize("with_usage", [False, True])
def test_a_stream_has_the_same_text_and_usage_only_on_request(
    real: Server, with_usage: bool
) -> None:
    options: Json = {"stream": True, "stream_options": {"include_usage": with_usage}}
    chunks = list(client(real).chat.completions.create(**ASK, **options))
    assert [bool(chunk.usage) for chunk in chunks if not chunk.choices] == [True] * with_usage
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == ANSWER
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")


def test_a_stop_string_may_begin_inside_a_token(real: Server) -> None:
    choice = client(real).chat.completions.create(**ASK, stop="ital of").choices[0]
    assert (choice.message.content, choice.finish_reason) == ("The cap", "stop")


def test_parts_a_developer_and_unknown_fields_are_accepted(real: Server) -> None:
    parts = [{"type": "text", "text": QUESTION[0]["content"], "cache_control": {}}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    extras = {"novel": 1, "stop": None, "tools": None, "reasoning_effort": "low"}
    reply = client(real).chat.completions.create(**{**ASK, "messages": messages}, extra_body=extras)
    assert "Paris" in reply.choices[0].message.content


def test_choices_differ_and_a_seed_repeats_them(real: Server) -> None:
    def texts(seed: int) -> list[str]:
        story: Json = {"model": "", "prompt": "Once", "max_tokens": 8, "temperature": 1.5}
        reply = client(real).completions.create(
            **story, n=3, seed=seed, extra_body={"ignore_eos": True}
        )
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, 24)
        return [choice.text for choice in reply.choices]

    first = texts(5)
    assert first == texts(5) != texts(50)
    assert len(set(first)) == 3


def test_logprobs_spell_the_answer(real: Server) -> None:
    reply = client(real).chat.completions.create(**ASK, logprobs=True, top_logprobs=3)
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWER
    for entry in entries:
        best, *others = entry.top_logprobs
        assert (best.token, best.logprob, len(others)) == (entry.token, entry.logprob, 2)
        assert 0.5 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1.0001


def test_completions_take_several_prompts_echo_and_logprobs(real: Server) -> None:
    ask: Json = {"model": "", "max_tokens": 7}
    reply = client(real).completions.create(**ask, prompt=["1, 2, 3,", PROMPT], echo=True)
    assert reply.choices[0].text.startswith("1, 2, 3, 4, 5")
    assert reply.choices[1].text == PROMPT + ANSWER
    # The client's type for a chunk wrongly requires a finish reason.
    chunks = client(real, strict=False).completions.create(
        **ask, prompt=PROMPT, logprobs=1, stream=True
    )
    scored = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
    assert "".join(token for part in scored for token in part.tokens) == ANSWER
    assert [start for part in scored for start in part.text_offset] == [0, 3, 11, 14, 21, 24, 30]


def test_a_reply_follows_its_schema(real: Server) -> None:
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    ask: Json = {**ASK, "max_completion_tokens": 60, "response_format": schema}
    assert (
        json.loads(client(real).chat.completions.create(**ask).choices[0].message.content) in CITIES
    )


def test_a_call_is_streamed_and_taken_back_as_history(real: Server) -> None:
    chat = client(real).chat.completions
    ask: Json = {**ASK, "max_completion_tokens": 80, "tools": TOOLS, "parallel_tool_calls": False}
    choice = chat.create(**ask, tool_choice="required").choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather" and json.loads(call.function.arguments) in CITIES
    with chat.stream(
        **ask, tool_choice={"type": "function", "function": {"name": "weather"}}
    ) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls or []
    assert streamed.function.arguments == call.function.arguments and streamed.id != call.id

    result = {"role": "tool", "tool_call_id": call.id, "content": "Hail"}
    history = {"messages": [*QUESTION, choice.message.model_dump(), result], "tools": TOOLS}
    prompt = real.ok("/apply-template", history)["prompt"]
    assert "Hail" in prompt and "The weather in a city" in prompt
    reply = chat.create(**{**ASK, **history}, tool_choice="none").choices[0].message
    assert reply.content and not reply.tool_calls


def test_reasoning_is_apart_from_the_answer(thinker: Server) -> None:
    ask: Json = {"model": "", "messages": QUESTION}
    message = client(thinker).chat.completions.create(**ask).choices[0].message
    assert "Paris" in message.reasoning_content and "Paris" in message.content
    assert "think" not in message.reasoning_content + message.content
    message = (
        client(thinker).chat.completions.create(**ask, reasoning_effort="none").choices[0].message
    )
    assert message.content and not hasattr(message, "reasoning_content")


def test_a_long_prompt_is_an_overflow_and_a_long_limit_is_not(real: Server) -> None:
    with pytest.raises(openai.BadRequestError, match="2048") as refusal:
        client(real).chat.completions.create(model="", messages=TOO_LONG, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    reply = client(real).chat.completions.create(
        **{**ASK, "max_completion_tokens": 10**12}, stop="."
    )
    assert reply.choices[0].message.content + "." == ANSWER


def test_responses_give_the_same_whole_and_streamed(real: Server) -> None:
    ask: Json = {"model": "", "input": QUESTION[0]["content"], "max_output_tokens": 7}
    whole = client(real).responses.create(**ask)
    assert (whole.output_text, whole.status) == (ANSWER, "incomplete")
    assert whole.usage.input_tokens == PROMPT_TOKENS
    events = list(client(real).responses.create(**ask, stream=True, top_logprobs=1))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type.removeprefix("response.") for event in events] == [
        *["created", "in_progress", "output_item.added", "content_part.added"],
        *["output_text.delta"] * 7,
        *["output_text.done", "content_part.done", "output_item.done", "incomplete"],
    ]
    assert "".join(event.delta for event in events[4:11]) == ANSWER
    assert "".join(event.logprobs[0].token for event in events[4:11]) == ANSWER


def test_responses_call_tools_and_skip_hosted_ones(real: Server) -> None:
    tools = [{"type": "web_search"}, {"type": "function", **WEATHER}]
    ask: Json = {"model": "", "tools": tools, "parallel_tool_calls": False}
    with client(real).responses.stream(**ask, input=QUESTION, tool_choice="required") as stream:
        [call] = stream.get_final_response().output
    assert call.type == "function_call" and json.loads(call.arguments) in CITIES
    real.log_with("hosted tool of the type `web_search`")

    def count(output: str) -> Any:
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        history = [*QUESTION, call.model_dump(), result]
        return client(real).responses.input_tokens.count(**ask, input=history).input_tokens

    assert count("rain rain rain") == count("rain") + 2


def test_responses_keep_a_tool_in_its_namespace(real: Server) -> None:
    tools = [
        {
            "type": "namespace",
            "name": "sky",
            "description": "",
            "tools": [{"type": "function", **WEATHER}],
        }
    ]
    ask: Json = {
        "model": "",
        "tools": tools,
        "parallel_tool_calls": False,
        "tool_choice": "required",
    }
    [call] = client(real).responses.create(**ask, input=QUESTION).output
    assert (call.namespace, call.name) == ("sky", "weather")


def test_responses_give_a_custom_tool_free_text(real: Server) -> None:
    tools = [{"type": "custom", "name": "search", "description": "Searches for one word"}]
    ask: Json = {
        "model": "",
        "tools": tools,
        "parallel_tool_calls": False,
        "tool_choice": "required",
    }
    *_, done, _, last = client(real).responses.create(
        **ask, input=QUESTION, stream=True, max_output_tokens=80
    )
    [call] = last.response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "search", done.input)
    assert call.input and not call.input.startswith("{")


def test_responses_give_reasoning_as_an_item(thinker: Server) -> None:
    with client(thinker).responses.stream(model="", input=QUESTION) as stream:
        response = stream.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.usage
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_embeddings_are_those_of_transformers(several: Server) -> None:
    def embed(**options: Json) -> Any:
        texts = ["clay", "anovenforfiringclayintopottery"]
        reply = client(several, strict=False).embeddings.create(
            model="embedder", input=texts, **options
        )
        return reply.data[1].embedding

    def unit(vector: list[float]) -> list[float]:
        return [x / math.hypot(*vector) for x in vector]

    expected = reference(EMBEDDER)
    # Without a format, the client asks for base64.
    assert embed() == pytest.approx(unit(expected), abs=2e-3)
    assert embed(encoding_format="float") == pytest.approx(embed(), abs=1e-7)
    assert embed(dimensions=8) == pytest.approx(unit(expected[:8]), abs=5e-3)


def test_a_long_input_is_named_by_its_index(several: Server) -> None:
    with pytest.raises(openai.BadRequestError, match="input 1 ") as refusal:
        client(several).embeddings.create(model="embedder", input=["a", "b" * 50_000])
    assert refusal.value.param == "input[1]"


def test_a_chat_model_does_not_embed_unasked(real: Server) -> None:
    with pytest.raises(openai.BadRequestError, match="--embeddings"):
        client(real).embeddings.create(model="", input="a")


def test_documents_are_ranked_by_the_scores_of_transformers(several: Server) -> None:
    documents = ["x", " ".join("anovenforfiringclayintopottery"), {"text": "y z"}]
    ask = {"model": "reranker", "query": " ".join("whatisakiln"), "documents": documents}
    results = several.ok("/v1/rerank", ask)["results"]
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores[1] == pytest.approx(reference(RERANKER)[0], abs=5e-3)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert several.ok("/v1/rerank", {**ask, "top_n": 2})["results"] == results[:2]


def test_logprobs_of_0_give_the_sampled_token(real: Server) -> None:
    reply = real.ok("/v1/completions", {"prompt": PROMPT, "max_tokens": 2, "logprobs": 0})
    scored = reply["choices"][0]["logprobs"]
    first, second = scored["token_logprobs"]
    assert scored["top_logprobs"] == [{"The": first}, {" capital": second}]


def test_a_last_message_is_continued_unless_told_not_to(real: Server) -> None:
    def prompt(**fields: bool) -> str:
        messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
        return str(real.ok("/apply-template", {"messages": messages, **fields})["prompt"])

    begun, closed = f"{PROMPT}It is", f"{PROMPT}It is<|im_end|>\n"
    assert prompt() == prompt(continue_final_message=True, add_generation_prompt=False) == begun
    assert prompt(continue_final_message=False) == f"{closed}<|im_start|>assistant\n"
    assert prompt(continue_final_message=False, add_generation_prompt=False) == closed

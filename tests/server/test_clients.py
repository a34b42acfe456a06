"""What agents and libraries send beyond a plain turn."""

import json
import math
import socket

import openai
import pytest
from serving import Json, Server
from support import ANSWER, CITIES, EMBEDDER, QUESTION, TINY, WEATHER, serve

CHAT = "/v1/chat/completions"
FUNCTION = {"type": "function", **WEATHER}
CALL = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": "R0lGODlh"}}


def count(server: Server, **body: Json) -> int:
    return server.ok("/v1/responses/input_tokens", body)["input_tokens"]


def test_tools_may_arrive_as_an_item_and_may_be_narrowed(real: Server) -> None:
    item = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    listed = count(real, input=QUESTION, tools=[FUNCTION])
    assert count(real, input=[item, *QUESTION, item]) == listed > count(real, input=QUESTION)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    body = {"input": QUESTION, "tools": [{**FUNCTION, "name": "capital"}, FUNCTION], "tool_choice": allowed}
    call = real.ok("/v1/responses", {**body, "parallel_tool_calls": False})["output"][-1]
    assert call["name"] == "weather" and json.loads(call["arguments"]) in CITIES


def test_a_stored_response_continues_and_only_for_its_own_key(real: Server) -> None:
    mine, other = (openai.OpenAI(base_url=real.url + "/v1", api_key=key).responses for key in "ab")
    first = mine.create(model="m", input=QUESTION, max_output_tokens=7)
    follow_up = {"role": "user", "content": "And of Italy?"}
    whole = count(real, input=[*QUESTION, {"role": "assistant", "content": ANSWER}, follow_up])
    reference = {"type": "item_reference", "id": first.output[0].id}
    for way in ({"previous_response_id": first.id, "input": [follow_up]}, {"input": [*QUESTION, reference, follow_up]}):
        assert mine.create(model="m", max_output_tokens=1, **way).usage.input_tokens == whole
        with pytest.raises(openai.NotFoundError):
            other.create(model="m", **way)
    assert mine.retrieve(first.id).output_text == ANSWER
    for attempt in (other.retrieve, other.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    mine.delete(first.id)
    unstored = mine.create(model="m", input=QUESTION, max_output_tokens=1, store=False)
    for gone in (first, unstored):
        with pytest.raises(openai.NotFoundError):
            mine.retrieve(gone.id)
        with pytest.raises(openai.NotFoundError):
            mine.create(model="m", input=[{"type": "item_reference", "id": gone.output[0].id}])


def test_a_picture_in_a_result_becomes_a_note_and_a_search_result_keeps_its_source(real: Server) -> None:
    def size(*parts: Json) -> int:
        call = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": parts}
        turns = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return real.ok("/v1/messages/count_tokens", {"messages": turns})["input_tokens"]

    note = "[image omitted: this model reads only text]"
    assert size(IMAGE) == size({"type": "text", "text": note})
    document = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "a"}, IMAGE]}}
    assert size(document) == size({"type": "text", "text": f"a\n{note}"})
    found = {"type": "search_result", "source": "atlas", "title": "France", "content": [{"type": "text", "text": "Paris"}]}
    assert size(found) == size({"type": "text", "text": "Title: France\nSource: atlas\nParis"})
    real.ok("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": [found]}]})
    output = {"type": "function_call_output", "call_id": "c"}
    picture = [{"type": "input_image", "image_url": "data:image/gif;base64,R0lGODlh"}]
    sizes = {count(real, input=[*QUESTION, CALL, {**output, "output": it}]) for it in (picture, note)}
    assert len(sizes) == 1


def test_half_a_surrogate_pair_is_a_replacement_character(real: Server) -> None:
    call = {"id": "c", "function": {"name": "weather", "arguments": json.dumps({"city": "b\ud83d"})}}
    turns = [{"role": "user", "content": "a\ud83d"}, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "c", "content": "\ude00c"})
    prompt = real.ok("/apply-template", {"messages": turns})["prompt"]
    assert all(text in prompt for text in ("a\ufffd", "b\ufffd", "\ufffdc"))


def test_a_rich_schema_is_refused_only_when_strict_and_the_rest_of_it_holds(real: Server) -> None:
    properties = {"city": {"enum": ["Paris", "Rome"], "not": {"const": "Oslo"}, "format": "capital"}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}

    def ask(**more: Json) -> Json:
        wish = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **more}}
        return real.call(CHAT, {"messages": QUESTION, "response_format": wish})

    assert json.loads(ask().json["choices"][0]["message"]["content"]) in CITIES
    assert ask(strict=True).status == 400


def test_a_budget_closes_the_reasoning(thinker: Server) -> None:
    message = thinker.ok(CHAT, {"messages": QUESTION, "reasoning_budget_tokens": 2})["choices"][0]["message"]
    assert message["reasoning_content"].strip() == "I recall" and message["content"]
    body = {"messages": QUESTION, "max_tokens": 30, "thinking": {"type": "enabled", "budget_tokens": 1}}
    thought, answer = thinker.ok("/v1/messages", {**body, "reasoning_budget_message": " stop"})["content"]
    assert (thought["thinking"].strip(), answer["type"]) == ("I stop", "text")


def test_min_tokens_and_stop_token_ids(real: Server) -> None:
    [paris] = real.ok("/tokenize", {"content": " Paris"})["tokens"]
    choice = real.ok(CHAT, {"messages": QUESTION, "stop_token_ids": [paris]})["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("The capital of France is", "stop")
    body = {"messages": QUESTION, "stop": ".", "min_tokens": 9, "max_tokens": 9}
    assert real.ok(CHAT, body)["usage"]["completion_tokens"] == 9


def test_an_echoed_prompt_gets_the_scores_that_generating_it_would(real: Server) -> None:
    def scores(**body: Json) -> Json:
        return real.ok("/v1/completions", {"logprobs": 1, **body})["choices"][0]

    written = scores(prompt="One, two,", max_tokens=3)
    text = "One, two," + written["text"]
    tokens = real.ok("/tokenize", {"content": text})["tokens"]
    for prompt in (text, tokens):
        echoed = scores(prompt=prompt, echo=True, max_tokens=0)
        found = echoed["logprobs"]
        assert echoed["text"] == "".join(found["tokens"]) == text
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        assert found["token_logprobs"][-3:] == written["logprobs"]["token_logprobs"]
    chunks = real.events("/v1/completions", {"prompt": text, "echo": True, "logprobs": 1, "max_tokens": 1})
    streamed = [it["choices"][0]["logprobs"] for it in chunks]
    streamed = [score for it in streamed if it for score in it["token_logprobs"]]
    assert streamed[:-1] == found["token_logprobs"]


def test_an_echo_s_offsets_are_into_its_text(several: Server) -> None:
    body = {"model": "tiny", "prompt": "hello there", "echo": True, "logprobs": 0, "max_tokens": 0}
    found = several.ok("/v1/completions", body)["choices"][0]["logprobs"]
    assert found["text_offset"][:2] == [0, 0]
    assert "hello there"[found["text_offset"][-1] :] == found["tokens"][-1]


def test_long_inputs_are_cut_on_request_and_on_cohere_s_route(several: Server) -> None:
    long = "a b c " * 100_000
    body = {"model": "embedder", "input": long}
    assert several.call("/v1/embeddings", body).status == 400
    several.ok("/v1/embeddings", {**body, "truncate": True})

    def embed(tokens: list[int], **more: Json) -> Json:
        return several.ok("/v1/embeddings", {"model": "embedder", "input": tokens, **more})["data"]

    assert embed([5, 6, 7, 8, 9], truncate_prompt_tokens=3) == embed([5, 6, 9])
    assert embed([5, 6, 7, 8, 9], truncate_prompt_tokens=3, truncate="START") == embed([7, 8, 9])
    rank = {"model": "reranker", "query": "a", "documents": ["a b", "c"]}
    assert several.ok("/v2/rerank", rank)["results"] == several.ok("/v1/rerank", rank)["results"]
    assert len(several.ok("/v2/rerank", {**rank, "documents": [long]})["results"]) == 1
    sizes = [several.ok("/v2/rerank", {**rank, "documents": [long], "max_tokens_per_doc": most}) for most in (5, 9)]
    assert sizes[1]["usage"]["total_tokens"] - sizes[0]["usage"]["total_tokens"] == 4


def test_without_pooling_the_last_row_is_the_last_token_s_embedding() -> None:
    with serve(EMBEDDER, flags="--pooling none") as rows, serve(EMBEDDER) as pooled:
        [item] = rows.ok("/embeddings", {"content": [5, 6, 7]})
        assert rows.call("/v1/embeddings", {"input": "a"}).status == 400
        [expected] = pooled.ok("/embeddings", {"content": [5, 6, 7]})[0]["embedding"]
    last = item["embedding"][2]
    assert [x / math.hypot(*last) for x in last] == pytest.approx(expected, abs=1e-5)


def test_a_context_that_a_model_cannot_have_is_capped() -> None:
    with serve(TINY.with_name("bert.gguf"), flags="-c 100000 --pooling last") as server:
        most = server.ok("/props")["default_generation_settings"]["n_ctx"]
        assert server.ok("/v1/embeddings", {"input": [5] * most})["usage"]["total_tokens"] == most
        assert 32 < most < 100000 and "cannot have a context" in server.log


@pytest.mark.parametrize(("path", "status"), [(CHAT, b"413"), ("/missing", b"404")])
def test_an_early_error_reaches_a_client_that_is_still_uploading(real: Server, path: str, status: bytes) -> None:
    size = 130 << 20
    with socket.create_connection(("127.0.0.1", real.port)) as link:
        link.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode())
        link.sendall(b" " * size)
        assert link.recv(100).split()[1] == status

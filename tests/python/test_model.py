"""What `kiln.Model` answers."""

import asyncio
import io
import json
import logging
import math
import os
import subprocess
import sys
from typing import Literal

import kiln
import numpy as np
import pydantic
import pytest
from PIL import Image
from support import (
    ANSWER,
    CITIES,
    DATA,
    EMBEDDER,
    PROMPT,
    PROMPT_TOKENS,
    QUESTION,
    RERANKER,
    TINY,
    WEATHER,
)

GREEDY = {"temperature": 0, "max_tokens": 7}
TOOLS = {"tools": [{"type": "function", "function": WEATHER}], "tool_choice": "required"}


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "kiln", *map(str, arguments)], check=False, capture_output=True, text=True
    )


def test_each_form_of_a_prompt_gets_transformers_answer(real):
    tokens = real.tokenize(PROMPT)
    assert len(tokens) == PROMPT_TOKENS and real.detokenize(tokens) == PROMPT
    replies = [real.chat(it, **GREEDY) for it in (QUESTION, QUESTION[0]["content"], iter(QUESTION))]
    replies += [real.generate(it, **GREEDY) for it in (PROMPT, tokens, np.array(tokens))]
    assert {(it.text, str(it), it.finish_reason) for it in replies} == {(ANSWER, ANSWER, "length")}
    assert replies[1].usage.total_tokens == PROMPT_TOKENS + 7 and replies[1].usage.cached_tokens > 0


def test_a_list_gives_each_prompts_own_reply_in_order():
    with kiln.Model(TINY, device="cpu", threads=1, context=64) as model:
        prompts = [f"Prompt {number}" for number in range(300)]
        texts = [it.text for it in model.generate(prompts, **GREEDY)]
        assert len(texts) == 300 and len(set(texts)) > 10
        assert texts[::37] == [model.generate(it, **GREEDY).text for it in prompts[::37]]
        assert model.generate([]) == []
        with pytest.raises(kiln.TooLongError, match="^prompt 2: .*Model's `context`"):
            model.generate(["a", "b", "c d " * 100], **GREEDY)


def test_chats_run_as_a_batch_and_a_reply_joins_the_next(real):
    first, second = real.chat([QUESTION, "Say hello."], **GREEDY)
    assert first.text == ANSWER != second.text
    later = real.chat([*QUESTION, first, {"role": "user", "content": "And of Italy?"}], temperature=0, max_tokens=12)
    assert "Rome" in later.text


def test_openais_keywords_take_effect(real):
    assert real.chat(QUESTION, stop=[" is"], **GREEDY).text == "The capital of France"
    several = real.generate("Once", n=3, seed=5, temperature=1.5, max_tokens=6, ignore_eos=True)
    assert len({it.text for it in several.choices}) == 3 and several.text == several.choices[0].text
    assert real.generate("Once", seed=6, temperature=1.5, max_tokens=6, ignore_eos=True).text == several.choices[1].text
    scores = real.chat(QUESTION, logprobs=True, top_logprobs=2, **GREEDY).logprobs["content"]
    assert "".join(it["top_logprobs"][0]["token"] for it in scores) == ANSWER
    assert not real.chat(QUESTION, logit_bias={scores[0]["id"]: -math.inf}, **GREEDY).text.startswith("The ")
    assert real.chat(QUESTION, extra_body={"n_predict": 1}, temperature=np.float32(0)).text == "The"


class Answer(pydantic.BaseModel):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    place: Place
    is_certain: bool


def test_a_pydantic_class_is_the_schema(real):
    for reply in (
        real.chat(QUESTION, response_format=Answer, temperature=0),
        real.stream(QUESTION, json_schema=Answer, temperature=0).finish(),
    ):
        assert isinstance(reply.parsed, Answer) and reply.parsed.model_dump() == json.loads(reply.text)
    with pytest.raises(kiln.InputError, match="raise max_tokens"):
        _ = real.chat(QUESTION, response_format=Answer, max_tokens=2).parsed


def test_a_tool_is_called_streamed_and_answered(real):
    options = TOOLS | {"parallel_tool_calls": False, "temperature": 0, "max_tokens": 64}
    reply, streamed = real.chat(QUESTION, **options), real.stream(QUESTION, **options).finish()
    call = reply.tool_calls[0]
    assert (reply.finish_reason, call.name) == ("tool_calls", "weather") and json.loads(call.arguments) in CITIES
    assert [(it.name, it.arguments) for it in streamed.tool_calls] == [
        (it.name, it.arguments) for it in reply.tool_calls
    ]
    results = [{"role": "tool", "tool_call_id": it.id, "content": "Sunny"} for it in reply.tool_calls]
    later = real.chat([*QUESTION, reply, *results], tools=iter(TOOLS["tools"]), max_tokens=1)
    assert later.usage.prompt_tokens > reply.usage.total_tokens - 5


def test_a_stream_gives_the_whole_replys_text_in_pieces(real):
    for prompt, whole, scores in (
        (QUESTION, real.chat, {"logprobs": True, "top_logprobs": 1}),
        (PROMPT, real.generate, {"logprobs": 1}),
    ):
        stream = real.stream(prompt, **GREEDY, **scores)
        pieces, reply, expected = list(stream), stream.finish(), whole(prompt, **GREEDY, **scores)
        assert len(pieces) > 1 and "".join(pieces) == reply.text == ANSWER
        assert (reply.logprobs, reply.usage.total_tokens) == (expected.logprobs, expected.usage.total_tokens)


def test_many_async_streams_share_one_event_loop(real):
    async def read():
        return "".join([piece async for piece in real.stream(QUESTION, **GREEDY)])

    async def main():
        return await asyncio.gather(*(read() for _ in range(12)))

    assert asyncio.run(main()) == [ANSWER] * 12


def test_embeddings_and_scores_are_the_commands():
    texts = [f"text {number}" for number in range(300)]
    with kiln.Model(EMBEDDER, device="cpu") as model:
        rows, one = model.embed(iter(texts)), model.embed(texts[-1])
        assert rows.dtype == np.float32 and rows.shape == (300, *one.shape) and rows.flags.writeable
        expected = json.loads(command("embed", EMBEDDER, "--device", "cpu", "-p", texts[-1]).stdout)
        np.testing.assert_allclose([rows[-1], one], [expected] * 2, atol=1e-6)
        assert model.embed([]).shape == (0, *one.shape) and model.embed("a", dimensions=8).shape == (8,)
    with kiln.Model(RERANKER, device="cpu") as model:
        scores = model.rank("query", texts)
        for at in (0, 299):
            expected = command("embed", RERANKER, "--device", "cpu", "--query", "query", "-p", texts[at]).stdout
            np.testing.assert_allclose(scores[at], json.loads(expected), rtol=1e-5)


def test_a_picture_is_read_alike_in_every_form():
    def scores(part):
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
        return model.chat(messages, logprobs=True, **GREEDY).logprobs

    def picture(source):
        return {"type": "image_url", "image_url": {"url": source}}

    path = DATA / "media" / "a.png"
    with kiln.Model(DATA / "media" / "gemma3.gguf", device="cpu") as model:
        expected = scores(picture(path))
        assert expected != scores(picture(path.with_name("b.png")))
        for part in (picture(path.read_bytes()), picture(Image.open(path)), {"type": "image", "image": path}):
            assert scores(part) == expected
        turned, exif = io.BytesIO(), Image.Exif()
        exif[0x0112] = 6
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(turned, "PNG", exif=exif)
        assert scores(picture(Image.open(turned))) == expected
        with pytest.raises(kiln.InputError, match="never fetched or opened"):
            scores(picture(str(path)))
        with pytest.raises(kiln.FileError, match="absent.png"):
            scores(picture(path.with_name("absent.png")))


def test_the_gpu_gives_the_cpus_text(tiny):
    if os.environ.get("KILN_SKIP_GPU_TESTS") == "1":
        pytest.skip("KILN_SKIP_GPU_TESTS")
    with kiln.Model(TINY, device="gpu", context=64) as model:
        assert model.device != tiny.device
        assert model.generate("Once", **GREEDY).text == tiny.generate("Once", **GREEDY).text


@pytest.mark.parametrize(
    ("name", "options", "kind", "text"),
    [
        ("absent.gguf", {}, kiln.FileError, "absent.gguf"),
        (DATA / "media" / "a.png", {}, kiln.ModelError, "GGUF"),
        (TINY, {"device": "cuda"}, kiln.InputError, "use auto, cpu, gpu or gpu:N"),
        (TINY, {"device": "gpu:99"}, kiln.DeviceError, "GPU"),
        (TINY, {"context": -1}, kiln.InputError, "context cannot be `-1`"),
        (TINY, {"cache_type_k": "q3"}, kiln.InputError, "f16, q8_0, q4_0"),
        (TINY, {"lora": {"absent.gguf": 0.5}}, kiln.FileError, "absent.gguf"),
    ],
)
def test_a_model_that_cannot_load_raises_its_kind_of_error(name, options, kind, text):
    with pytest.raises(kind, match=text):
        kiln.Model(name, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda it: it.generate("a", max_token=1), TypeError, "no keyword 'max_token'"),
        (lambda it: it.generate("a", **TOOLS), TypeError, "no keyword 'tool_choice'"),
        (lambda it: it.chat("a", stream=True), TypeError, "Model.stream"),
        (lambda it: it.generate(QUESTION), kiln.InputError, "give messages to chat"),
        (lambda it: it.generate("a", top_p=7), kiln.InputError, "top_p"),
        (lambda it: it.generate("a", top_p=math.nan), kiln.InputError, "finite"),
        (lambda it: it.chat("a", tools=[print]), kiln.InputError, "a tool is not"),
        (lambda it: it.chat("a", response_format=int), kiln.InputError, "not a Pydantic"),
        (lambda it: it.stream(["a", "b"]), kiln.InputError, "one prompt"),
        (lambda it: list(it.stream("a " * 2000)), kiln.TooLongError, "Model's `context`"),
        (lambda it: it.stream(np.array([[1, 2], [3, 4]])), kiln.InputError, "one prompt"),
        (lambda it: it.generate([["a", "b"]]), kiln.InputError, "one prompt"),
        (lambda it: it.generate(b"a"), kiln.InputError, "one prompt"),
        (lambda it: it.generate(QUESTION[0]), kiln.InputError, "give messages to chat"),
        (lambda it: it.chat([("user", "a")]), kiln.InputError, "a message is a str"),
        (lambda it: it.chat("a", response_format=list[Answer]), kiln.InputError, "not a Pydantic"),
        (lambda it: it.chat("a", json_schema=Answer.Place(city="Rome")), kiln.InputError, "not a Pydantic"),
        (lambda it: it.chat("a", extra_body={"stream": True}), TypeError, "Model.stream"),
        (lambda it: it.embed("a"), kiln.InputError, "Model's `embeddings`"),
        (lambda it: it.detokenize([-1]), kiln.InputError, "vocabulary"),
        (lambda it: it.detokenize([1 << 20]), kiln.InputError, "1048576"),
    ],
)
def test_a_wrong_call_names_its_cause(real, call, kind, text):
    with pytest.raises(kind, match=text):
        call(real)


def test_warnings_go_to_the_logger(caplog, capfd, tmp_path):
    path = tmp_path / "old.gguf"
    path.write_bytes(TINY.with_name("cohere2.gguf").read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.xxx"))
    kiln.Model(path, device="cpu").close()
    assert [(it.name, it.levelno) for it in caplog.records] == [("kiln", logging.WARNING)]
    assert "tokenizer" in caplog.text and capfd.readouterr() == ("", "")


def test_the_package_has_the_command():
    assert command("--version").stdout == f"kiln {kiln.__version__}\n"
    failure = command("run", "absent.gguf", "-p", "a")
    assert (failure.returncode, len(failure.stderr.splitlines())) == (1, 1)

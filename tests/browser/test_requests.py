"""Streams, aborts and errors, with a tiny model."""

import pytest
from support import EMBEDDER, QUESTION, TINY

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# Far longer than any test waits for.
ENDLESS = {"prompt": "a", "ignore_eos": True}


@pytest.fixture
def loaded(page, hub):
    options = {"device": "cpu", "context": 1 << 18, "chatTemplate": TEMPLATE}
    script = "async ([url, options]) => { window.model = await kiln.load(url, options) }"
    page.evaluate(script, [hub.offer(TINY), options])
    return page


def test_streams_that_overlap_each_spell_their_whole_reply(loaded):
    script = """() => Promise.all([1, 2, 3, 4, 5, 6].map(async (seed) => {
      const params = { messages: [{ role: "user", content: `é${seed}\\ud83d` }], seed, n: 2, max_tokens: 9 };
      const streamed = { ...params, stream: true, stream_options: { include_usage: true } };
      const chunks = await Array.fromAsync(await model.chat.completions.create(streamed));
      return [await model.chat.completions.create(params), chunks];
    }))"""
    for whole, chunks in loaded.evaluate(script):
        deltas = [choice for chunk in chunks for choice in chunk["choices"]]
        for choice in whole["choices"]:
            own = [it["delta"].get("content", "") for it in deltas if it["index"] == choice["index"]]
            assert "".join(own) == choice["message"]["content"]
        assert len(whole["choices"]) == 2 and whole["model"] == "llama"
        assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_an_abort_or_a_break_frees_the_reply_s_place(loaded):
    """Four replies run at once, so any kind that went on would hold up the last for good."""
    script = """async (endless) => {
      const errors = [], params = { ...endless, n: 4 };
      for await (const _ of await model.completions.create({ ...params, stream: true })) break;
      errors.push(await failure(model.completions.create(params, { signal: AbortSignal.timeout(20) })));
      const controller = new AbortController(), { signal } = controller;
      const stream = await model.completions.create({ ...params, stream: true }, { signal });
      errors.push(await failure((async () => { for await (const _ of stream) controller.abort() })()));
      errors.push(await failure(model.completions.create(params, { signal })));
      await model.completions.create({ prompt: "a", max_tokens: 1 });
      const running = failure(model.completions.create(params));
      model.unload();
      errors.push(await running, await failure(model.completions.create(params)));
      return errors.map((error) => error.code ?? error.name);
    }"""
    expected = ["TimeoutError", "AbortError", "AbortError", "input", "input"]
    assert loaded.evaluate(script, ENDLESS) == expected


def test_an_abort_ends_a_stream_whose_chunks_have_all_come(loaded):
    script = """async () => {
      const controller = new AbortController(), params = { prompt: "a", max_tokens: 2 };
      const stream = await model.completions.create({ ...params, stream: true }, { signal: controller.signal });
      await model.completions.create({ ...params, max_tokens: 9, ignore_eos: true });
      controller.abort();
      return failure(Array.fromAsync(stream));
    }"""
    assert loaded.evaluate(script)["name"] == "AbortError"


def test_what_a_schema_asks_in_vain_is_a_warning(loaded):
    params = {"prompt": "a", "max_tokens": 2, "json_schema": {"type": "array", "uniqueItems": True}}
    with loaded.expect_console_message(lambda it: it.type == "warning" and "uniqueItems" in it.text):
        loaded.evaluate("params => model.completions.create(params)", params)


def test_a_bad_request_names_its_field_and_leaves_the_model_usable(loaded):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}, "strict": True}}
    for params, param in [
        ({}, "messages"),
        ({"messages": QUESTION, "temperature": "hot", "stream": True}, "temperature"),
        ({"messages": QUESTION, "response_format": schema}, "response_format"),
        ({"messages": QUESTION, "grammar": "root ::= " + "(" * 50_000}, "grammar"),
        ({"messages": [{"role": "user", "content": [picture]}]}, "messages"),
        (None, None),
    ]:
        error = loaded.evaluate("params => failure(model.chat.completions.create(params))", params)
        assert error["code"] == "input" and str(error["param"]).startswith(str(param)), (error, param)
    for arguments in ["{ prompt: 'a', top_p: NaN }", "{ prompt: 'a', seed: 1n }", "{ prompt: 'a' }, { timeout: 1 }"]:
        assert loaded.evaluate(f"failure(model.completions.create({arguments}))")["code"] == "input"
    error = loaded.evaluate("failure(model.completions.create({ prompt: Array(1 << 19).fill(5) }))")
    assert error["code"] == "too_long" and "`context`" in error["message"]
    assert loaded.evaluate("model.completions.create({ prompt: 'a', max_tokens: 1 })")["choices"]


def test_a_bad_load_says_what_to_do(page, hub):
    for source, options, code, words in [
        (None, {}, "input", "give a URL"),
        ("http://", {}, "input", "is not a URL"),
        ("blob:http://127.0.0.1/1", None, "input", "give the Blob"),
        (hub.offer(TINY), {"n_ctx": 5}, "input", "no option n_ctx"),
        (hub.offer(TINY), {"device": "cuda"}, "input", "device cannot be cuda"),
        (hub.offer(TINY), {"context": 0.5}, "input", "context cannot be 0.5"),
        (hub.offer(EMBEDDER), {}, "input", "a model that generates text"),
    ]:
        error = page.evaluate("([a, b]) => failure(kiln.load(a, b))", [source, options])
        assert error["code"] == code and words in error["message"], error

"""Programs that were written for llama-cpp-python."""

import json

import kiln
import numpy as np
import pytest
from kiln.llama_cpp import Llama, LlamaGrammar
from support import (
    ANSWER,
    CITIES,
    CITY,
    EMBEDDER,
    PROMPT,
    PROMPT_TOKENS,
    QUESTION,
    REAL_MODEL,
    TINY,
)

GREEDY = {"temperature": 0, "max_tokens": 7}


@pytest.fixture(scope="module")
def llm():
    llm = Llama.from_pretrained(REAL_MODEL, filename="*q8_0.gguf", n_gpu_layers=0, n_batch=64, verbose=False)
    yield llm
    llm.close()


def test_completions_have_openais_shape(llm):
    assert llm(PROMPT, echo=True, **GREEDY)["choices"][0]["text"] == PROMPT + ANSWER
    assert "".join(it["choices"][0]["text"] for it in llm(PROMPT, stream=True, **GREEDY)) == ANSWER
    assert llm.create_completion("1, 2, 3,", temperature=0, model="mine")["usage"]["completion_tokens"] == 16
    assert llm(PROMPT, max_tokens=-1, temperature=0, stop=[" is"])["choices"][0]["text"] == "The capital of France"


def test_chats_have_openais_shape(llm):
    reply = llm.create_chat_completion(messages=QUESTION, **GREEDY)
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (ANSWER, PROMPT_TOKENS)
    chunks = llm.create_chat_completion(QUESTION, stream=True, **GREEDY)
    assert "".join(it["choices"][0]["delta"].get("content", "") for it in chunks) == ANSWER
    for constraint in (
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"grammar": LlamaGrammar.from_json_schema(json.dumps(CITY))},
        {"grammar": LlamaGrammar.from_string(r'root ::= "{\"city\": \"Rome\"}"')},
    ):
        assert (
            json.loads(llm.create_chat_completion(QUESTION, **constraint)["choices"][0]["message"]["content"]) in CITIES
        )


def test_tokens_and_sizes_are_the_published_models(llm):
    tokens = llm.tokenize(PROMPT.encode(), special=True)
    assert len(tokens) == PROMPT_TOKENS < len(llm.tokenize(PROMPT.encode()))
    assert llm.detokenize(tokens, special=True) == PROMPT.encode() and b"<|" not in llm.detokenize(tokens)
    assert (llm.n_ctx(), llm.n_embd(), llm.n_vocab(), llm.token_bos(), llm.token_eos()) == (512, 576, 49152, 1, 2)
    assert llm.metadata["llama.block_count"] == "30"


def test_a_seed_repeats_a_series_of_different_replies():
    def series():
        llm = Llama(str(TINY), n_gpu_layers=0, seed=3, chat_format="chatml")
        return [llm.create_chat_completion(QUESTION, max_tokens=8, temperature=2)["choices"] for _ in range(2)]

    first = series()
    assert first == series() and first[0] != first[1]


def test_embeddings_are_scaled_only_on_request():
    llm = Llama(str(EMBEDDER), n_gpu_layers=0, embedding=True)
    raw, response = llm.embed("a cat"), llm.create_embedding(["a dog", "a cat"])
    assert response["data"][1]["embedding"] == raw and response["usage"]["total_tokens"] > 2
    assert abs(np.linalg.norm(raw) - 1) > 0.1
    np.testing.assert_allclose(llm.embed("a cat", normalize=True), raw / np.linalg.norm(raw), atol=1e-6)


def test_what_cannot_be_honoured_is_refused(llm):
    with pytest.raises(kiln.InputError, match="logits_processor"):
        llm("a", logits_processor=[print])
    with pytest.raises(ValueError, match="raise n_ctx"):
        llm("a " * 600)
    with pytest.raises(kiln.InputError, match="rope_freq_base"):
        Llama(str(TINY), rope_freq_base=1e6)
    assert llm("a", logits_processor=None, tfs_z=1.0, max_tokens=1)["choices"]

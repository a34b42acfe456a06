"""llama.cpp's own endpoints."""

import json
import struct
from pathlib import Path

from serving import Server
from support import ANSWER, CITIES, CITY, PROMPT, PROMPT_TOKENS, QUESTION, TINY, serve

ASK = {"prompt": PROMPT, "n_predict": 7}
PREFIX, SUFFIX, MIDDLE = 200, 201, 202


def test_a_completion_has_its_counts_and_timings(real: Server) -> None:
    result = real.ok("/completion", {**ASK, "n_probs": 2, "cache_prompt": False})
    assert (result["content"], result["stop_type"]) == (ANSWER, "limit")
    assert (result["tokens_evaluated"], result["tokens_predicted"]) == (PROMPT_TOKENS, 7)
    timings = result["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (
        0,
        PROMPT_TOKENS,
        7,
    )
    assert [len(entry["top_logprobs"]) for entry in result["completion_probabilities"]] == [2] * 7
    wanted = ["content", "generation_settings/n_predict"]
    assert real.ok("/completion", {**ASK, "response_fields": wanted}) == dict(
        zip(wanted, [ANSWER, 7])
    )


def test_a_stream_reports_progress_and_ends_with_its_reason(real: Server) -> None:
    first, *_, last = events = list(
        real.events("/completion", {**ASK, "stop": ["Par"], "return_progress": True})
    )
    assert first["prompt_progress"]["total"] == PROMPT_TOKENS
    assert "".join(event["content"] for event in events) == "The capital of France is "
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", "Par")


def test_grammars_and_schemas_constrain_the_text(real: Server) -> None:
    def text(**fields: object) -> str:
        return str(real.ok("/completion", {"prompt": PROMPT, **fields})["content"])

    assert text(grammar='root ::= "It is " ("Oslo" | "Paris")') == "It is Paris"
    assert json.loads(text(json_schema=CITY)) in CITIES


def test_the_steps_of_a_chat_can_be_taken_one_by_one(real: Server) -> None:
    assert real.ok("/apply-template", {"messages": QUESTION})["prompt"] == PROMPT
    tokens = real.ok("/tokenize", {"content": PROMPT})["tokens"]
    assert len(tokens) == PROMPT_TOKENS
    for as_for_vllm in ({"prompt": PROMPT}, {"messages": QUESTION}):
        assert real.ok("/tokenize", as_for_vllm)["tokens"] == tokens
    assert real.ok("/detokenize", {"tokens": tokens})["content"] == PROMPT
    for prompt in (tokens, [tokens[0], PROMPT.removeprefix("<|im_start|>")]):
        assert real.ok("/completion", {**ASK, "prompt": prompt})["content"] == ANSWER
    pieces = real.ok("/tokenize", {"content": "🦀", "with_pieces": True})["tokens"]
    assert bytes(byte for piece in pieces for byte in piece["piece"]).decode() == "🦀"


def test_an_overflow_gives_both_sizes(real: Server) -> None:
    error = real.call("/completion", {"prompt": [5] * 2049}).json["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == (
        "exceed_context_size_error",
        2049,
        2048,
    )


def test_props_show_the_flags(real: Server) -> None:
    props = real.ok("/props")
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["temperature"]) == (2048, 0)
    assert props["eos_token"] == "<|im_end|>" and "im_start" in props["chat_template"]


def test_infill_lays_out_its_prompt_or_says_that_the_model_cannot(
    real: Server, tmp_path: Path
) -> None:
    gap = {"input_prefix": "abc", "input_suffix": "xyz", "n_predict": 8, "temperature": 0}
    assert "fill-in-the-middle" in real.call("/infill", gap).json["error"]["message"]
    with serve(with_infill_tokens(tmp_path)) as server:
        by_hand = {
            **gap,
            "prompt": [1, PREFIX, "abc", SUFFIX, "xyz", MIDDLE],
            "return_tokens": True,
        }
        expected = server.ok("/completion", by_hand)
        assert server.ok("/infill", {**gap, "return_tokens": True})["tokens"] == expected["tokens"]
        assert (
            server.ok("/v1/completions", {**gap, "prompt": "abc", "suffix": "xyz"})["choices"][0][
                "text"
            ]
            == expected["content"]
        )


def with_infill_tokens(folder: Path) -> Path:
    """The tiny model, with three more keys, and a fourth that keeps the alignment."""
    ids = {"fim_pre_token_id": PREFIX, "fim_suf_token_id": SUFFIX, "fim_mid_token_id": MIDDLE}
    keys = {f"tokenizer.ggml.{name}": token for name, token in ids.items()} | {"p" * 35: 0}
    added = b"".join(
        struct.pack(f"<Q{len(key)}sII", len(key), key.encode(), 4, value)
        for key, value in keys.items()
    )
    assert len(added) % 32 == 0
    model, path = TINY.read_bytes(), folder / "coder.gguf"
    [count] = struct.unpack_from("<Q", model, 16)
    path.write_bytes(model[:16] + struct.pack("<Q", count + len(keys)) + added + model[24:])
    return path


def test_a_response_field_that_is_repeated_counts_once(real: Server) -> None:
    result = real.ok("/completion", {**ASK, "response_fields": ["content"] * 100})
    assert result == {"content": ANSWER}


def test_embeddings_take_dimensions(several: Server) -> None:
    [item] = several.ok("/embeddings", {"model": "embedder", "content": "a", "dimensions": 8})
    assert len(item["embedding"][0]) == 8

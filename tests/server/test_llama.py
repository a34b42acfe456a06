"""llama.cpp's own endpoints."""

import json
import math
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
        real.events("/completion", {**ASK, "stop": ["Par"], "return_progress": True, "timings_per_token": True})
    )
    progress = first["prompt_progress"]
    assert (progress["total"], progress["processed"]) == (PROMPT_TOKENS, progress["cache"])
    assert (first["timings"]["prompt_n"], first["timings"]["prompt_ms"]) == (0, 0)
    assert "".join(event["content"] for event in events) == "The capital of France is "
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", "Par")


def test_a_streamed_response_reports_progress_and_timings(real: Server) -> None:
    body = {"input": "Hi", "max_output_tokens": 2, "return_progress": True, "timings_per_token": True}
    events = list(real.events("/v1/responses", body))
    *_, read = [event for event in events if "prompt_progress" in event]
    progress = read["prompt_progress"]
    assert (read["type"], progress["processed"]) == ("response.in_progress", progress["total"])
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [event["timings"]["predicted_n"] for event in [*deltas, events[-1]]] == [1, 2, 2]


def test_header_names_are_written_as_llama_cpp_writes_them(real: Server) -> None:
    assert "Process-Start-Time-Unix" in list(real.call("/metrics").headers)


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


def test_slots_show_no_text_and_are_saved_only_under_bare_names(real: Server, tmp_path: Path) -> None:
    assert real.call("/slots/0?action=save", {"filename": "a"}).status == 501
    (notes := tmp_path / "notes").write_text("the user's")
    body = {"prompt": "a secret " * 9, "n_predict": 3, "ignore_eos": True, "id_slot": 1}
    with serve(TINY, "--slot-save-path", tmp_path, flags="-np 2") as server:
        size = server.ok("/completion", body)["tokens_evaluated"]
        listing = server.call("/slots")
        assert [slot["id"] for slot in listing.json] == [0, 1] and "secret" not in listing.text
        for name in ("../a", "/tmp/a", "a/b", "a\\b", "..", ".a", "", "NUL", "a:b", "a\0", "notes"):
            for action in ("save", "restore"):
                assert server.call(f"/slots/1?action={action}", {"filename": name}).status == 400, name
        saved = server.ok("/slots/1?action=save", {"filename": "é.bin"})
        file = (tmp_path / "é.bin").stat()
        assert (saved["n_saved"], saved["n_written"], file.st_mode & 0o077) == (size + 2, file.st_size, 0)
        assert server.ok("/slots/1?action=erase", b"")["n_erased"] == size + 2
        assert server.ok("/completion", body)["tokens_cached"] == 0
    with serve(TINY, "--slot-save-path", tmp_path, flags="--no-slots -ctk q8_0") as server:
        assert server.call("/slots").status == 501
        assert server.ok("/slots/0?action=restore", {"filename": "é.bin"})["n_restored"] == size + 2
        assert server.ok("/completion", body)["tokens_cached"] == size - 1
    assert notes.read_text() == "the user's"


def write_adapter(path: Path) -> Path:
    """An adapter of rank 1 for the tiny model's first output projection, which is 64 wide."""

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    head = b"GGUF" + struct.pack("<IQQ", 3, 2, len(keys))
    head += b"".join(text(key) + struct.pack("<I", 8) + text(value) for key, value in keys.items())
    for end, dims, offset in (("a", (64, 1), 0), ("b", (1, 64), 256)):
        head += text(f"blk.0.attn_output.weight.lora_{end}") + struct.pack("<IQQIQ", 2, *dims, 0, offset)
    path.write_bytes(head + bytes(-len(head) % 32) + struct.pack("<128f", *map(math.sin, range(128))))
    return path


def test_adapters_are_scaled_for_one_request_or_for_all(tmp_path: Path) -> None:
    def score(server: Server, **more: object) -> float:
        body = {"prompt": "hello", "n_predict": 1, "n_probs": 1, "temperature": 0, **more}
        return round(server.ok("/completion", body)["completion_probabilities"][0]["logprob"], 3)

    adapter, half = write_adapter(tmp_path / "adapter.gguf"), [{"id": 0, "scale": 0.5}]
    with serve(TINY) as bare, serve(TINY, "--lora-scaled", f"{adapter}:0.5") as scaled:
        plain, adapted = score(bare), score(scaled)
        assert bare.call("/completion", {"prompt": "a", "lora": half}).status == 400
    with serve(TINY, "--lora", adapter, "--lora-init-without-apply") as server:
        assert (score(server), score(server, lora=half)) == (plain, adapted) and plain != adapted
        server.ok("/lora-adapters", half)
        assert server.ok("/lora-adapters") == [{**half[0], "path": str(adapter)}]
        assert (score(server), score(server, lora=[{"id": 0, "scale": 0}])) == (adapted, plain)


def test_everything_moves_under_a_prefix_and_llama_cpp_s_metrics_count() -> None:
    with serve(TINY, "--cors-origins", "http://a.test, http://b.test", env={"LLAMA_ARG_API_PREFIX": "/a/b/"}) as server:
        result = server.ok("/a/b/completion", {"prompt": "hello", "n_predict": 3, "ignore_eos": True})
        assert server.call("/health").status == server.call("/a/bc/health").status == 404
        assert server.call("/a/b").headers["Location"] == "/a/b/" and "<html" in server.call("/a/b/").text
        assert server.call("/a/b/health", headers={"Origin": "http://b.test"}).status == 200
        assert server.call("/a/b/api/chat", b"{").json["error"].startswith("the body")
        lines = server.call("/a/b/metrics").text.splitlines()
    assert f"llamacpp:prompt_tokens_total {result['tokens_evaluated']}" in lines
    assert "llamacpp:tokens_predicted_total 3" in lines

"""Writes a model with Llama 3.2 1B's shapes in one weight format, for timing only.

    python3 benches/shaped_model.py q4_k out.gguf    (needs the gguf and numpy packages)

Its blocks repeat those of the tiny model in tests/data/formats: speed does not depend on them.
"""

import sys
from pathlib import Path

import numpy as np

import gguf

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128_256
KV_WIDTH = WIDTH // HEADS * KV_HEADS
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_WIDTH, WIDTH),
    "attn_v": (KV_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}


def main(name: str, output: str) -> None:
    tiny = gguf.GGUFReader(Path(__file__).parent.parent / f"tests/data/formats/{name}.gguf")
    sample = next(t for t in tiny.tensors if t.name == "blk.0.ffn_up.weight")
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[sample.tensor_type]
    blocks = np.asarray(sample.data).view(np.uint8)

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    shapes = {**MATRICES, "token_embd": (VOCABULARY, WIDTH)}
    data = {
        kind: np.resize(blocks, (rows, cols // block_len * block_bytes))
        for kind, (rows, cols) in shapes.items()
    }
    gain = np.ones(WIDTH, np.float32)
    writer.add_tensor("token_embd.weight", data["token_embd"], raw_dtype=sample.tensor_type)
    writer.add_tensor("output_norm.weight", gain)
    for layer in range(LAYERS):
        for kind in MATRICES:
            writer.add_tensor(f"blk.{layer}.{kind}.weight", data[kind], raw_dtype=sample.tensor_type)
        for kind in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{kind}.weight", gain)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Writes a model of a realistic shape with every matrix in one weight format, for timing only.

    python3 benches/shaped_model.py q4_k out.gguf    (needs the gguf and numpy packages)

Its blocks repeat those of the tiny model in tests/data/formats: speed does not depend on them.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

SAMPLES = Path(__file__).parent.parent / "tests/data/formats"
# The gguf package may not know the newest.
FORMATS = [
    name
    for name in map(str.lower, gguf.GGMLQuantizationType.__members__)
    if (SAMPLES / f"{name}.gguf").exists()
]


class Model:
    def __init__(self, writer: gguf.GGUFWriter, format_name: str) -> None:
        tiny = gguf.GGUFReader(SAMPLES / f"{format_name}.gguf")
        sample = next(t for t in tiny.tensors if t.name == "blk.0.ffn_up.weight")
        self.writer, self.format = writer, sample.tensor_type
        self.blocks = np.asarray(sample.data).view(np.uint8)
        self.rng = np.random.default_rng(0)

    def keys(self, numbers: dict[str, int]) -> None:
        for key, number in numbers.items():
            self.writer.add_uint32(f"{self.writer.arch}.{key}", number)

    def matrix(self, name: str, *shape: int) -> None:
        block_len, block_bytes = gguf.GGML_QUANT_SIZES[self.format]
        data = np.resize(self.blocks, (*shape[:-1], shape[-1] // block_len * block_bytes))
        self.writer.add_tensor(f"{name}.weight", data, raw_dtype=self.format)

    def floats(self, name: str, *shape: int, mean: float = 0.0) -> None:
        self.writer.add_tensor(name, self.rng.normal(mean, 0.05, shape).astype(np.float32))

    def norms(self, prefix: str, names: str, width: int) -> None:
        for name in names.split():
            self.floats(f"{prefix}{name}.weight", width, mean=1.0)

    def attention(self, prefix: str, width: int, queries: int, keys: int, output: int) -> None:
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            self.matrix(f"{prefix}attn_{name}", rows, width)
        self.matrix(f"{prefix}attn_output", width, output)

    def feed_forward(self, prefix: str, width: int, hidden: int, *experts: int) -> None:
        suffix = "_exps" if experts else ""
        self.matrix(f"{prefix}ffn_gate{suffix}", *experts, hidden, width)
        self.matrix(f"{prefix}ffn_up{suffix}", *experts, hidden, width)
        self.matrix(f"{prefix}ffn_down{suffix}", *experts, width, hidden)


def dense(model: Model, layers: int) -> None:
    """Llama 3.2 1B."""
    model.keys({"feed_forward_length": 8192, "attention.head_count": 32})
    model.keys({"attention.head_count_kv": 8})
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 2048)
        model.attention(prefix, 2048, 2048, 512, 2048)
        model.feed_forward(prefix, 2048, 8192)


def mixture(model: Model, layers: int) -> None:
    """Granite 3.1 1B-A400M's sizes: 8 of 32 experts."""
    model.keys({"feed_forward_length": 512, "expert_count": 32, "expert_used_count": 8})
    model.keys({"attention.head_count": 16, "attention.head_count_kv": 8})
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 1024)
        model.attention(prefix, 1024, 1024, 512, 1024)
        model.floats(f"{prefix}ffn_gate_inp.weight", 32, 1024)
        model.feed_forward(prefix, 1024, 512, 32)


def hybrid(model: Model, layers: int) -> None:
    """Qwen 3.5's architecture at about 2B: three delta-rule layers to one of attention."""
    model.keys({"feed_forward_length": 6144, "full_attention_interval": 4})
    model.keys({"attention.head_count": 8, "attention.head_count_kv": 2})
    model.keys({"attention.key_length": 256, "attention.value_length": 256})
    model.keys({"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 2048})
    model.keys({"ssm.group_count": 16, "ssm.time_step_rank": 16, "rope.dimension_count": 64})
    model.writer.add_rope_dimension_sections([11, 11, 10, 0])
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm post_attention_norm", 2048)
        if layer % 4 == 3:
            model.norms(prefix, "attn_q_norm attn_k_norm", 256)
            model.attention(prefix, 2048, 4096, 512, 2048)
        else:
            model.norms(prefix, "ssm_norm", 128)
            model.floats(f"{prefix}ssm_a", 16, mean=-0.5)
            model.floats(f"{prefix}ssm_dt.bias", 16)
            model.floats(f"{prefix}ssm_conv1d.weight", 6144, 4)
            model.matrix(f"{prefix}attn_qkv_gate", 8192, 2048)
            model.matrix(f"{prefix}ssm_beta_alpha", 32, 2048)
            model.matrix(f"{prefix}ssm_out", 2048, 2048)
        model.feed_forward(prefix, 2048, 6144)


# The architecture, the width, the layers, and what adds them.
SHAPES: dict[str, tuple[str, int, int, Callable[[Model, int], None]]] = {
    "dense": ("llama", 2048, 16, dense),
    "mixture": ("llama", 1024, 24, mixture),
    "hybrid": ("qwen35", 2048, 24, hybrid),
}


def write(format_name: str, output: Path, shape: str, layers: int | None, vocabulary: int) -> None:
    architecture, width, usual_layers, add_layers = SHAPES[shape]
    layers = layers or usual_layers
    writer = gguf.GGUFWriter(output, architecture)
    model = Model(writer, format_name)
    model.keys({"block_count": layers, "embedding_length": width, "context_length": 8192})
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    model.matrix("token_embd", vocabulary, width)
    model.norms("", "output_norm", width)
    add_layers(model, layers)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="dense")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    args = parser.parse_args()
    write(args.format, args.output, args.shape, args.layers, args.vocabulary)


if __name__ == "__main__":
    main()

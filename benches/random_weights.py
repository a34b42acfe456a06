"""The keys and the random tensors of a model that is only for timing."""

from collections.abc import Mapping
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
# How many f16 scales a block starts with. These formats are scaled so that a product keeps the
# size of its input, since saturated softmaxes and gates would not cost what real ones do.
LEADING_SCALES = {"q4_0": 1, "q8_0": 1, "q4_k": 2, "q5_k": 2}


class Model:
    def __init__(self, writer: gguf.GGUFWriter, format_name: str, vocabulary: int) -> None:
        self.writer, self.vocabulary = writer, vocabulary
        self.rng = np.random.default_rng(0)
        self.samples = {}
        # Q8_0 is for rows that are not whole blocks of the format.
        for name in (format_name, "q8_0"):
            tensors = gguf.GGUFReader(SAMPLES / f"{name}.gguf").tensors
            self.samples[name] = next(t for t in tensors if t.name == "blk.0.ffn_up.weight")

    def keys(self, values: Mapping[str, float | list[float] | list[int]]) -> None:
        for key, value in values.items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else kind
            self.writer.kv_data[0][f"{self.writer.arch}.{key}"] = gguf.GGUFValue(value, kind)

    def matrix(self, name: str, *shape: int) -> None:
        for format_name, sample in self.samples.items():
            block_len, block_bytes = gguf.GGML_QUANT_SIZES[sample.tensor_type]
            if shape[-1] % block_len:
                continue
            blocks = np.array(sample.data).view(np.uint8).reshape(-1, block_bytes)
            if scales := LEADING_SCALES.get(format_name):
                blocks.view(np.float16)[:, :scales] *= (int(sample.shape[0]) / shape[-1]) ** 0.5
            drawn = self.rng.integers(len(blocks), size=(*shape[:-1], shape[-1] // block_len))
            data = blocks.take(drawn, axis=0).reshape(*shape[:-1], -1)
            self.writer.add_tensor(f"{name}.weight", data, raw_dtype=sample.tensor_type)
            return
        raise ValueError(f"the rows of {name} are not whole blocks")

    def floats(self, name: str, *shape: int, mean: float = 0.0, spread: float = 0.05) -> None:
        self.writer.add_tensor(name, self.rng.normal(mean, spread, shape).astype(np.float32))

    def float_matrix(self, name: str, rows: int, cols: int) -> None:
        self.floats(f"{name}.weight", rows, cols, spread=cols**-0.5)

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

"""Writes tests/data/decoded-blocks.gguf: random blocks of each format, and ggml's decoding of them.

Usage: make_decoded_blocks.py path/to/libggml-base.so    (needs numpy)
"""

import ctypes
import struct
import sys
from pathlib import Path

import numpy as np

TYPE_IDS = [0, 1, 2, 3, 6, 7, 8, *range(10, 15), *range(16, 24), 29, 30, 34, 35, *range(39, 43)]
WEIGHTS = 1024
OUTPUT = Path(__file__).resolve().parent.parent / "tests/data/decoded-blocks.gguf"


def decode(ggml: ctypes.CDLL, name: str, block: bytes, count: int) -> bytes:
    if name == "f32":
        return block
    floats = {"f16": "ggml_fp16_to_fp32_row", "bf16": "ggml_bf16_to_fp32_row"}
    out = (ctypes.c_float * count)()
    ggml[floats.get(name, f"dequantize_row_{name}")](block, out, ctypes.c_int64(count))
    return bytes(out)


def main() -> None:
    ggml = ctypes.CDLL(sys.argv[1])
    ggml.ggml_type_name.restype = ctypes.c_char_p
    rng = np.random.default_rng(1)
    header, data = b"GGUF" + struct.pack("<IQQ", 3, 2 * len(TYPE_IDS), 0), b""
    for type_id in TYPE_IDS:
        name = ggml.ggml_type_name(type_id).decode()
        count, size = ggml.ggml_blck_size(type_id), ggml.ggml_type_size(type_id)
        blocks, decoded = b"", b""
        while len(decoded) < 4 * WEIGHTS:
            block = rng.bytes(size)
            numbers = decode(ggml, name, block, count)
            if np.isfinite(np.frombuffer(numbers, np.float32)).all():
                blocks, decoded = blocks + block, decoded + numbers
        for label, kind, content in [(name, type_id, blocks), (f"{name}.decoded", 0, decoded)]:
            header += struct.pack("<Q", len(label)) + label.lower().encode()
            header += struct.pack("<IQIQ", 1, WEIGHTS, kind, len(data))
            data += content + bytes(-len(content) % 32)
    OUTPUT.write_bytes(header + bytes(-len(header) % 32) + data)


if __name__ == "__main__":
    main()

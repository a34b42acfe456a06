"""Writes a model of a realistic shape with its matrices in one weight format, for timing only.

    python3 benches/shaped_model.py q4_k out.gguf    (needs the gguf and numpy packages)

Its blocks are drawn at random from those of the tiny model in tests/data/formats.
"""

import argparse
from pathlib import Path

import gguf
from random_weights import FORMATS, Model
from shapes import SHAPES


def write(format_name: str, output: Path, shape: str, layers: int | None, vocabulary: int) -> None:
    architecture, width, usual_layers, add_layers = SHAPES[shape]
    layers = layers or usual_layers
    writer = gguf.GGUFWriter(output, architecture)
    model = Model(writer, format_name, vocabulary)
    model.keys({"block_count": layers, "embedding_length": width, "context_length": 16384})
    model.keys({"attention.layer_norm_rms_epsilon": 1e-5})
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

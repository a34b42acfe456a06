"""Times the CPU's matrix product in each weight format, against this machine's own limits.

    python3 benches/kernels.py [FORMAT...]    (needs the gguf and numpy packages)

Each format gets a few layers of Llama 3.2 1B's shapes, which `kiln bench --profile` runs.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import shaped_model
from random_weights import FORMATS


def rate(kernels: list[dict[str, Any]], work: str) -> float:
    products = [kernel for kernel in kernels if kernel["kernel"].startswith("matmul")]
    return float(sum(k[work] for k in products) / sum(k["seconds"] for k in products))


def measure(args: argparse.Namespace, model: Path) -> str:
    command = [args.kiln, "bench", str(model)]
    command += ["--cpu-features", args.cpu_features] if args.cpu_features else []
    command += f"--device cpu --profile --json -p 128 -n 16 -r 2 -t {args.t}".split()
    profile = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["profile"]
    cells = []
    for test, work in (("prefill", "multiply_adds"), ("decode", "bytes")):
        speed = rate(profile[test], work)
        cells += [f"{speed / 1e9:.1f}", f"{speed / profile['devices'][0][f'{work}_per_second']:.0%}"]
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("--cpu-features", help="an instruction set from `kiln devices`")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("-t", type=int, default=0, help="threads")
    args = parser.parse_args()

    print("| Format | Prefill, 10⁹ multiply-adds/s | Of peak | Decode, GB/s | Of peak |")
    print("|---" + "|--:" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        for name in args.formats:
            shaped_model.write(name, model, "dense", args.layers, vocabulary=32_000)
            print(f"| {name} | {measure(args, model)} |", flush=True)


if __name__ == "__main__":
    main()

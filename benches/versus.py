"""Compares Kiln's speed with llama.cpp's on the same files, as a Markdown table.

    python3 benches/versus.py --peer "llama-bench" --peer "llama-bench -fa 1" MODEL.gguf...

The two take turns, and each counts with its best round, since other work only ever slows a run.
With several peers, or several settings of one, the best counts.
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path


def output(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def compare(args: argparse.Namespace, model: Path, test: str) -> str:
    prompt, generated = (args.p, 0) if test == "prefill" else (0, args.n)
    work = f"-p {prompt} -n {generated} -d {args.d} -t {args.t} -r 1".split() + ["-m", str(model)]
    ours = theirs = 0.0
    for _ in range(args.rounds):
        report = output([args.kiln, "bench", "--json", "--device", args.device, *work])
        ours = max(ours, json.loads(report)[f"{test}_tps"])
        for peer in args.peer:
            report = output([*shlex.split(peer), "-o", "json", *work])
            theirs = max(theirs, json.loads(report)[0]["avg_ts"])
    return f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", action="append", required=True, help="llama-bench and its flags")
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-n", type=int, default=64, help="generated tokens")
    parser.add_argument("-d", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print("| Model | Prefill | Peer | Ratio | Decode | Peer | Ratio |\n|---" + "|--:" * 6 + "|")
    for model in args.models:
        cells = [compare(args, model, test) for test in ("prefill", "decode")]
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

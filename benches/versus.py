"""Compares Kiln's speed with llama.cpp's on the same files, as a Markdown table.

    python3 benches/versus.py --peer "llama-bench" --peer "llama-bench -fa 1" MODEL.gguf...

The two take turns, and each counts with its best round, since other work only ever slows a run.
With several peers, or several settings of one, the best counts. The range is that of the ratios within
each round: a ratio differs from 1 only if all of its range does.
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path


def output(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def compare(args: argparse.Namespace, model: Path) -> str:
    work = f"-p {args.p} -n {args.n} -t {args.t} -r 1".split() + ["-m", str(model)]
    work += ["-d", str(args.d)] if args.d else []
    tests = [test for test, tokens in (("prefill", args.p), ("decode", args.n)) if tokens]
    speeds: dict[str, list[tuple[float, float]]] = {"prefill": [], "decode": []}
    for _ in range(args.rounds):
        report = json.loads(output([args.kiln, "bench", "--json", "--device", args.device, *work]))
        peers = [it for peer in args.peer for it in json.loads(output([*shlex.split(peer), "-o", "json", *work]))]
        for test in tests:
            theirs = max(it["avg_ts"] for it in peers if bool(it["n_prompt"]) == (test == "prefill"))
            speeds[test].append((report[f"{test}_tps"], theirs))
    return " | ".join(map(cells, speeds.values()))


def cells(rounds: list[tuple[float, float]]) -> str:
    if not rounds:
        return " | | | "
    ours, theirs = map(max, zip(*rounds, strict=True))
    ratios = [own / other for own, other in rounds]
    return f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {min(ratios):.2f} to {max(ratios):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", action="append", required=True, help="llama-bench and its flags")
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens; 0 skips prefill")
    parser.add_argument("-n", type=int, default=64, help="generated tokens; 0 skips decode")
    parser.add_argument("-d", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(f"Rounds: {args.rounds}\n")
    print("| Model | Prefill | Peer | Ratio | Range | Decode | Peer | Ratio | Range |\n|---" + "|--:" * 8 + "|")
    for model in args.models:
        print(f"| {model.stem} | {compare(args, model)} |", flush=True)


if __name__ == "__main__":
    main()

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


def compare(args: argparse.Namespace, model: Path) -> str:
    work = f"-p {args.p} -n {args.n} -t {args.t} -r 1".split() + ["-m", str(model)]
    work += ["-d", str(args.d)] if args.d else []
    tests = [test for test, tokens in (("prefill", args.p), ("decode", args.n)) if tokens]
    ours, theirs = dict.fromkeys(tests, 0.0), dict.fromkeys(tests, 0.0)
    for _ in range(args.rounds):
        report = json.loads(output([args.kiln, "bench", "--json", "--device", args.device, *work]))
        for test in tests:
            ours[test] = max(ours[test], report[f"{test}_tps"])
        for peer in args.peer:
            for result in json.loads(output([*shlex.split(peer), "-o", "json", *work])):
                test = "prefill" if result["n_prompt"] else "decode"
                theirs[test] = max(theirs[test], result["avg_ts"])
    cells = {t: f"{ours[t]:.1f} | {theirs[t]:.1f} | {ours[t] / theirs[t]:.2f}" for t in tests}
    return " | ".join(cells.get(test, " | | ") for test in ("prefill", "decode"))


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

    print("| Model | Prefill | Peer | Ratio | Decode | Peer | Ratio |\n|---" + "|--:" * 6 + "|")
    for model in args.models:
        print(f"| {model.stem} | {compare(args, model)} |", flush=True)


if __name__ == "__main__":
    main()

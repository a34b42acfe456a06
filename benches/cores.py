"""Estimates the CPU's speed on more cores than the machine has.

    python3 benches/cores.py MODEL.gguf... --barrier 1.0

One thread plays all of them: the work is cut for that many, and each item is timed and booked to the thread
that would be free first. What no thread can share, on the host too, counts whole. A kernel takes no less
than its bytes need, and each job adds a barrier. Cores are taken to be as fast together as one is alone.
"""

import argparse
import json
import math
import subprocess
from collections import Counter
from pathlib import Path

TOKENS = {"prefill": 512, "decode": 16}


def estimate(args: argparse.Namespace, model: Path, cores: int, bandwidth: float) -> str:
    work = f"--device cpu --profile --json --rehearse -t {cores} -r 1 -d {args.d}".split()
    work += ["-p", str(TOKENS["prefill"]), "-n", str(TOKENS["decode"])]
    report = json.loads(subprocess.run([args.kiln, "bench", model, *work], check=True, capture_output=True).stdout)
    # A job's start and end spread through the caches as through a tree.
    barrier = 1e-6 * args.barrier * math.log2(cores)
    cells = []
    for test, tokens in TOKENS.items():
        kernels = report["profile"][test]
        host = report["profile"]["seconds"][test] - sum(it["seconds"] for it in kernels)
        times = {it["kernel"]: max(it["rehearsed"]["seconds"], it["bytes"] / bandwidth) for it in kernels}
        barriers = barrier * sum(it["rehearsed"]["barriers"] for it in kernels)
        total = host + sum(times.values()) + barriers
        ideal = {it["kernel"]: max(it["seconds"] / cores, it["bytes"] / bandwidth) for it in kernels}
        cells += [f"{tokens / total:,.0f}", f"{sum(ideal.values()) / total:.0%}"]
        if args.verbose:
            lost = {name: times[name] - ideal[name] for name in times} | {"the host": host, "barriers": barriers}
            for name, seconds in Counter(lost).most_common(6):
                print(f"{test} on {cores}: {seconds / total:5.1%} is lost in {name}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--barrier", type=float, required=True, help="microseconds for two threads: barrier.rs")
    parser.add_argument("--machine", nargs=2, type=int, action="append", metavar=("CORES", "GB/S"))
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("-d", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("--verbose", action="store_true", help="say where the time is lost")
    args = parser.parse_args()

    print("| Model | Cores | GB/s | Prefill | Of ideal | Decode | Of ideal |\n|---" + "|--:" * 6 + "|")
    for model in args.models:
        for cores, gigabytes in args.machine or [(16, 80), (64, 450)]:
            print(f"| {model.stem} | {cores} | {gigabytes} | {estimate(args, model, cores, gigabytes * 1e9)} |", flush=True)


if __name__ == "__main__":
    main()

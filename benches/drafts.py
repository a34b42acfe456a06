"""Times a step that checks drafted tokens and takes them all back, in plain steps of the same model.

    python3 benches/shaped_model.py q8_0 hybrid.gguf --shape qwen35
    python3 benches/drafts.py hybrid.gguf
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

# The most that three drafted tokens may cost.
TARGET = 1.6


def steps_a_second(args: argparse.Namespace, drafted: int) -> float:
    work = f"--json --device {args.device} -t {args.t} -d {args.d} -p 0 -n 32 -r 1 --n-draft {drafted}".split()
    done = subprocess.run([args.kiln, "bench", args.model, *work], check=True, capture_output=True)
    return float(json.loads(done.stdout)["decode_tps"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-d", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    costs: dict[int, list[float]] = {1: [], 2: [], 3: []}
    for _ in range(args.rounds):
        plain = steps_a_second(args, 0)
        for drafted, own in costs.items():
            own.append(plain / steps_a_second(args, drafted))
    print(f"Rounds: {args.rounds}\n\n| Drafted tokens | Plain steps | Range |\n|--:|--:|--:|")
    for drafted, own in costs.items():
        print(f"| {drafted} | {statistics.median(own):.2f} | {min(own):.2f} to {max(own):.2f} |")
    return int(statistics.median(costs[3]) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())

"""Compares the installed Python package's speed with that of `kiln bench`, on the wall clock.

    python3 benches/python_speed.py MODEL.gguf

Each round times `kiln bench`, then `generate` and `stream` from the call to its return. Each
counts with its best round, and a range is that of the ratios within each round.
"""

import argparse
import json
import random
import time
from collections.abc import Callable

import kiln
from versus import cells, output


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kiln", default="kiln", help="the command")
    parser.add_argument("-p", type=int, default=512, help="prompt tokens")
    parser.add_argument("-n", type=int, default=128, help="generated tokens")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    model = kiln.Model(args.model, device="cpu", threads=args.t, context=max(args.p, args.n) + 1)
    bench = [args.kiln, "bench", args.model, *f"--json --device cpu -p {args.p} -n {args.n} -t {args.t} -r 1".split()]
    # The prompts are random, so that none is cached.
    ids = range(100, 200)
    cases: dict[str, tuple[str, int, Callable[[], object]]] = {
        "Prefill": ("prefill_tps", args.p, lambda: model.generate(random.choices(ids, k=args.p), max_tokens=1)),
        "`generate`": ("decode_tps", args.n, lambda: model.generate([100], max_tokens=args.n, ignore_eos=True)),
        "`stream`": ("decode_tps", args.n, lambda: list(model.stream([100], max_tokens=args.n, ignore_eos=True))),
    }
    speeds: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for _ in range(args.rounds):
        report = json.loads(output(bench))
        for name, (figure, tokens, call) in cases.items():
            speeds[name].append((tokens / seconds(call), report[figure]))
    print(f"Rounds: {args.rounds}\n\n| Work | Python | `kiln bench` | Ratio | Range |\n|---|--:|--:|--:|--:|")
    for name, rounds in speeds.items():
        print(f"| {name} | {cells(rounds)} |")


if __name__ == "__main__":
    main()

"""Measures the server's token rates and its prefix cache.

    python3 benches/serve_speed.py MODEL.gguf --peer llama-batched-bench

A rate is that of decoding, as the clients see it: the tokens that arrive between the moment when
every stream has begun and the moment when the first one ends. Each figure is the best of its rounds,
since other work only ever slows a run.
"""

import argparse
import json
import random
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from serving import Server

PROMPT = 16
PREFIX = 2000
RESTARTED = 4000


def tokens(count: int) -> list[int]:
    return [random.randrange(300, 20_000) for _ in range(count)]


def arrivals(server: Server, prompt: list[int], count: int) -> list[float]:
    """When each token came, with the default samplers."""
    body = {"prompt": prompt, "n_predict": count, "ignore_eos": True}
    events = server.events("/completion", body)
    return [time.perf_counter() for event in events for _ in event["tokens"]]


def rate(server: Server, clients: int, count: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        streams = list(pool.map(lambda _: arrivals(server, tokens(PROMPT), count), range(clients)))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    inside = ([at for at in times if start <= at <= end] for times in streams)
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in inside)


def first_token(server: Server, prompt: list[int]) -> float:
    start = time.perf_counter()
    return arrivals(server, prompt, 1)[0] - start


def restart(kiln: str, flags: list[str]) -> tuple[float, float]:
    """The time to the first token of a new prompt, and of that prompt after a kill and a restart."""
    body, runs = {"prompt": tokens(RESTARTED), "n_predict": 16, "ignore_eos": True, "seed": 1}, []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with Server(kiln, *flags, "--cache-dir", folder) as server:
                start = time.perf_counter()
                events = [(time.perf_counter(), it) for it in server.events("/completion", body)]
                runs.append((events[0][0] - start, [it["tokens"] for _, it in events]))
    if runs[0][1] != runs[1][1]:
        raise SystemExit("the text differs after the restart")
    return runs[0][0], runs[1][0]


def output(command: list[str]) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer", help="llama-batched-bench and its flags")
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-n", type=int, default=64, help="generated tokens")
    parser.add_argument("-t", default="2", help="threads")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    common = ["-m", args.model, "-t", args.t, "-c", "4096"]
    ours = [*common, "--device", args.device]
    bench = [args.kiln, "bench", *ours, *f"--json -p 0 -n {args.n} -d {PROMPT} -r 1".split()]
    batched = f"-npp {PROMPT} -ntg {args.n} -npl 8 --output-format jsonl".split()
    alone = one = eight = peer = 0.0
    with Server(args.kiln, *ours) as server:
        for _ in range(args.rounds):
            alone = max(alone, json.loads(output(bench))["decode_tps"])
            one = max(one, rate(server, 1, args.n))
            eight = max(eight, rate(server, 8, args.n))
            if args.peer:
                report = output([*shlex.split(args.peer), *common, *batched])
                peer = max(peer, json.loads(report[report.index("{") :])["speed_tg"])
        prefix = tokens(PREFIX)
        cold, warm = (first_token(server, prefix + tokens(PROMPT)) for _ in range(2))

    print(f"1 client: {one:.1f} tokens/s, {one / alone:.0%} of kiln bench's {alone:.1f}")
    print(f"8 clients: {eight:.1f} tokens/s, {eight / one:.2f} times one client's")
    if peer:
        print(f"The peer at 8: {peer:.1f} tokens/s; Kiln has {eight / peer:.2f} times that")
    print(f"First token: {cold:.2f} s, and {warm:.3f} s with the prefix cached ({warm / cold:.1%})")
    cold, warm = restart(args.kiln, ours)
    print(f"After a restart: {cold:.2f} s, and {warm:.3f} s from the disk ({warm / cold:.1%})")


if __name__ == "__main__":
    main()

"""Loads a server that has too few pages with good, bad and abandoned requests.

    python3 benches/serve_load.py MODEL.gguf

It fails unless every good request gets the text that it gets alone or is told to retry, every bad
one gets a 4xx, no page stays in use, and memory stops growing. Among the requests are some that
would hold up the others: slow grammars, crowds of choices, huge prompts and readers that stall.
"""

import argparse
import json
import random
import socket
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from serving import Json, Server

CONTEXT = 256
PATH = "/v1/completions"
BAD: list[Json] = [
    b'{"prompt": "a',
    b"[" * 500,
    {"prompt": []},
    {"prompt": [2**31]},
    {"prompt": [1] * (CONTEXT + 1)},
    {"prompt": "a", "top_p": 7},
    {"prompt": "a", "grammar": "root ::= missing"},
]
HUGE: Json = {"prompt": "1234567 " * (1 << 19)}
AMBIGUOUS = 'root ::= list "#"\nlist ::= list " "? list | [a-zA-Z]+'


def good_requests(count: int) -> list[Json]:
    """They fall in four families that share a prefix, and the longest grow by two pages."""
    draw = random.Random(0)
    prefixes = [[draw.randrange(10, 200) for _ in range(70)] for _ in range(4)]
    return [
        {
            "prompt": draw.choice(prefixes) + [draw.randrange(10, 200) for _ in range(10)],
            "max_tokens": draw.choice([8, 24, 170]),
            "ignore_eos": True,
            "seed": seed,
        }
        | ({"grammar": AMBIGUOUS, "max_tokens": 24} if seed % 8 == 6 else {})
        | ({"n": 24, "max_tokens": 8} if seed % 8 == 7 else {})
        for seed in range(count)
    ]


def abandon(server: Server, body: Json, draw: random.Random) -> None:
    data = json.dumps({**body, "max_tokens": CONTEXT, "stream": draw.random() < 0.5}).encode()
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as link:
        link.sendall(head.encode() + (data[:20] if draw.random() < 0.1 else data))
        time.sleep(draw.choice([0, 0.01, 0.1, 0.5]) * draw.random())


def stall(server: Server, body: Json) -> None:
    """Asks for megabytes of log-probabilities, and reads none."""
    with server.open(PATH, {**body, "n": 16, "max_tokens": 170, "logprobs": 100, "stream": True}):
        time.sleep(2)


def texts(chunks: Iterable[Json]) -> dict[int, str]:
    """Each choice's text."""
    found = defaultdict[int, str](str)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        found[choice["index"]] += choice["text"]
    return found


def one(server: Server, known: list[tuple[Json, dict[int, str]]], seed: int) -> str:
    draw = random.Random(seed)
    (body, expected), kind = draw.choice(known), draw.random()
    if kind < 0.01:
        stall(server, body)
        return "stalled"
    if kind < 0.15:
        abandon(server, body, draw)
        return "abandoned"
    if kind < 0.30:
        status = server.call(PATH, HUGE if kind < 0.16 else draw.choice(BAD)).status
        return "refused" if 400 <= status < 500 else f"FAULT: a bad request got {status}"
    is_stream = draw.random() < 0.5
    reply = server.call(PATH, {**body, "stream": is_stream})
    if reply.status in (429, 503) and "Retry-After" in reply.headers:
        time.sleep(float(reply.headers["Retry-After"]))
        return "told to retry"
    if reply.status != 200:
        return f"FAULT: a good request got {reply.status}"
    lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    chunks = map(json.loads, lines if is_stream else [reply.text])
    return "answered" if texts(chunks) == expected else "FAULT: the text differs from that given alone"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()

    flags = f"--device cpu -c {CONTEXT} --kv-tokens 640 -np 8 --max-queue 40 --cache-ram 8".split()
    with Server(args.kiln, args.model, *flags) as server:
        known = [
            (body, texts([server.ok(PATH, {**body, "cache_prompt": False})]))
            for body in good_requests(24)
        ]
        outcomes, memory = Counter[str](), []
        with ThreadPoolExecutor(args.clients) as clients:
            for quarter in range(4):
                seeds = range(quarter, args.requests, 4)
                outcomes.update(clients.map(lambda seed: one(server, known, seed), seeds))
                server.wait_until_idle()
                memory.append(server.megabytes())
        names = ["kv_pages_used", "preemptions_total", "cached_tokens_total"]
        used, preemptions, cached = (server.metric(f"kiln_{name}") for name in names)

    print(dict(outcomes))
    print(f"{used:.0f} pages in use, {preemptions:.0f} preemptions, {cached:.0f} cached tokens")
    print("MiB after each quarter:", *(f"{size:.0f}" for size in memory))
    faults = [outcome for outcome in outcomes if outcome.startswith("FAULT")]
    checks = {
        "a page leaked": used == 0,
        "memory grew": memory[-1] < memory[0] * 1.05 + 8,
        "the load was too light to prove anything": preemptions and cached and outcomes["answered"],
    }
    faults += [fault for fault, holds in checks.items() if not holds]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()

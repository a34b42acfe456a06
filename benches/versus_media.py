"""Times a picture to its first token against llama.cpp's llama-mtmd-cli, and then a second question.

    python3 benches/versus_media.py --peer llama-mtmd-cli MODEL.gguf MMPROJ.gguf PICTURE...

Each time is that of a whole process, and the two take turns. Both get the same context and threads.
"""

import argparse
import base64
import os
import shlex
import subprocess
import time
from pathlib import Path

from serving import Json, Server

QUESTIONS = ["What is in this picture?", "Which colour is there most of?"]


def measure(command: list[str]) -> tuple[float, float]:
    """Returns a run's seconds and its peak resident megabytes."""
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"error: this failed: {shlex.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def ask(server: Server, picture: Path, question: str) -> tuple[float, Json]:
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    start = time.perf_counter()
    usage = server.ok("/v1/chat/completions", body)["usage"]
    return time.perf_counter() - start, usage


def compare(args: argparse.Namespace, picture: Path) -> list[str]:
    setup = ["--mmproj", str(args.mmproj), "-t", str(args.t), "-c", "4096"]
    work = ["-m", str(args.model), *setup, "--image", str(picture), "-p", QUESTIONS[0], "-n", "1"]
    commands = [[args.kiln, "run", "--device", "cpu"], *map(shlex.split, args.peer)]
    rounds = [[measure(command + work) for command in commands] for _ in range(args.rounds)]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    ours, theirs = best[0], min(best[1:])
    with Server(args.kiln, args.model, "--device", "cpu", *setup) as server:
        (first, usage), (second, _) = (ask(server, picture, question) for question in QUESTIONS)
    times = [f"{ours[0]:.1f}", f"{theirs[0]:.1f}", f"{theirs[0] / ours[0]:.2f}"]
    sizes = [f"{ours[1]:.0f}", f"{theirs[1]:.0f}"]
    return [picture.name, str(usage["prompt_tokens"]), *times, *sizes, f"{second / first:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--peer", action="append", required=True, help="its command and flags")
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Picture | Tokens | Seconds | Peer | Ratio | MB | Peer | Second question |")
    print("|---" + "|--:" * 7 + "|")
    for picture in args.pictures:
        print(f"| {' | '.join(compare(args, picture))} |", flush=True)


if __name__ == "__main__":
    main()

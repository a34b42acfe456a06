"""Compares decode with llama.cpp's where a model is larger than memory, page cache included. Linux only.

    mkdir /sys/fs/cgroup/paging && echo 1G > /sys/fs/cgroup/paging/memory.max
    python3 benches/paging.py /sys/fs/cgroup/paging MODEL.gguf --peer "llama-bench --repack 0"

Every run starts with the model's files out of the page cache. What a token reads from disk is the
difference from a run of one token.
"""

import argparse
import json
import os
import resource
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path

BLOCK_BYTES = 512


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decode(args: argparse.Namespace, program: list[str], home: Path, tokens: int) -> tuple[float, int]:
    """Returns the tokens a second, and the bytes that the whole run read."""
    for path in [args.model, *home.rglob("*.pack")]:
        evict(path)
    enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(args.cgroup / "cgroup.procs")]
    work = ["-m", str(args.model), *f"-p 0 -n {tokens} -t {args.t} -r 1 -o json".split()]
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    environment = os.environ | {"KILN_HOME": str(home)}
    done = subprocess.run([*enter, *program, *work], check=True, capture_output=True, env=environment)
    blocks = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before
    return json.loads(done.stdout)[0]["avg_ts"], blocks * BLOCK_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cgroup", type=Path, help="a control group with a limit on its memory")
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", required=True, help="llama-bench and its flags")
    parser.add_argument("--kiln", default="target/release/kiln", help="the binary")
    parser.add_argument("-n", type=int, default=48, help="generated tokens")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    programs = {"Kiln": [args.kiln, "bench", "--device", "cpu"], "Peer": shlex.split(args.peer)}
    with tempfile.TemporaryDirectory(dir=args.model.parent) as folder:
        home = Path(folder)
        # The first run repacks.
        decode(args, programs["Kiln"], home, 1)
        loading = {name: decode(args, program, home, 1)[1] for name, program in programs.items()}
        rounds = [{name: decode(args, it, home, args.n) for name, it in programs.items()} for _ in range(args.rounds)]
    print("| Program | Tokens a second | Range | MB read a token |\n|---" + "|--:" * 3 + "|")
    for name in programs:
        speeds, reads = zip(*(each[name] for each in rounds), strict=True)
        read = (statistics.median(reads) - loading[name]) / (args.n - 1) / 1e6
        print(f"| {name} | {statistics.median(speeds):.1f} | {min(speeds):.1f} to {max(speeds):.1f} | {read:.0f} |")


if __name__ == "__main__":
    main()

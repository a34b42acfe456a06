"""Checks that time and memory grow no faster than the job does, from a usual size to ten times it.

    python3 benches/scaling.py    (needs the gguf and numpy packages, and Linux)

The models are tiny, so that a slow loop in Kiln is not hidden by the arithmetic. Time is the
processor's, which other work disturbs less than the clock's.
"""

import argparse
import itertools
import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from serving import Server

ZOO = Path(__file__).parent.parent / "tests/data/zoo"
WIDTH = 32
# A sort, and tables that outgrow the caches, make a linear job cost somewhat more than its share.
SLACK = 2
SCHEMA = '{"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}'


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def words() -> Iterator[str]:
    """Every word over the alphabet, the shortest first."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def prose(characters: int) -> str:
    rng = random.Random(characters)
    return "".join(rng.choices("etaoinshrdlu   ", k=characters))


class Bench:
    def __init__(self, kiln: str, folder: Path) -> None:
        self.kiln, self.folder = kiln, folder
        self.model = cache(self._write_model)

    def _write_model(self, layers: int, vocabulary: int, tokenizer: str = "gpt2") -> Path:
        path = self.folder / f"{layers}-{vocabulary}-{tokenizer}.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        sizes = {"block_count": layers, "embedding_length": WIDTH, "context_length": 4096}
        sizes |= {"feed_forward_length": WIDTH, "attention.head_count": 1}
        for key, value in sizes.items():
            writer.add_uint32(f"llama.{key}", value)
        writer.add_layer_norm_rms_eps(1e-5)
        signs = ["</s>", "Ġ" if tokenizer == "gpt2" else "▁", *string.punctuation]
        tokens = [*signs, *itertools.islice(words(), vocabulary - len(signs))]
        writer.add_tokenizer_model(tokenizer)
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([3] + [1] * (vocabulary - 1))
        writer.add_token_scores([-float(rank) for rank in range(vocabulary)])
        writer.add_token_merges([f"{w[:-1]} {w[-1]}" for w in tokens[len(signs) :] if len(w) > 1])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)

        rng = np.random.default_rng(0)
        shapes: dict[str, tuple[int, ...]] = {"token_embd": (vocabulary, WIDTH)}
        shapes["output_norm"] = (WIDTH,)
        for layer in range(layers):
            for name in ["attn_norm", "ffn_norm"]:
                shapes[f"blk.{layer}.{name}"] = (WIDTH,)
            for name in [
                "attn_q",
                "attn_k",
                "attn_v",
                "attn_output",
                "ffn_gate",
                "ffn_up",
                "ffn_down",
            ]:
                shapes[f"blk.{layer}.{name}"] = (WIDTH, WIDTH)
        for name, shape in shapes.items():
            writer.add_tensor(f"{name}.weight", rng.normal(0, 0.1, shape).astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def text(self, characters: int) -> Path:
        path = self.folder / "prompt.txt"
        path.write_text(prose(characters))
        return path

    def run(self, *arguments: object) -> Cost:
        # GNU time forks from a small process; a child of this one would start at Python's size.
        report = self.folder / "cost"
        command = ["time", "-f", "%U %S %M", "-o", report, self.kiln, *arguments]
        done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{arguments}: {done.stderr.decode()}")
        user, system, kilobytes = map(float, report.read_text().split())
        return Cost(user + system, kilobytes / 1e3)

    def generate(self, model: Path, *arguments: object) -> Cost:
        flags = ["--raw", "--device", "cpu", "-t", "1", "-n", "16", "--seed", "1"]
        return self.run("run", model, *flags, *arguments)

    def serve(self, requests: int, clients: int) -> Cost:
        flags = f"--device cpu -t 1 -c 4096 --max-queue {clients}".split()
        with Server(self.kiln, ZOO / "llama.gguf", *flags) as server:

            def ask(seed: int) -> None:
                prompt = random.Random(seed).choices(range(8, 380), k=100)
                server.ok("/completion", {"prompt": prompt, "n_predict": 8})

            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(ask, range(requests)))
            process = Path(f"/proc/{server.process.pid}")
            ticks = sum(map(int, (process / "stat").read_text().split()[13:15]))
            peak = (process / "status").read_text().split("VmHWM:")[1].split()[0]
        return Cost(ticks / os.sysconf("SC_CLK_TCK"), int(peak) / 1e3)

    def cases(self) -> list[tuple[str, int, int, Callable[[int], Cost]]]:
        """A name, the usual size, the power of the size that the job's time needs, and the job."""
        model, text, generate, run = self.model, self.text, self.generate, self.run
        long, plan = ["-c", 200_000, "-f"], self.folder / "plan.kiln"
        return [
            ("Tokenize, BPE: bytes", 10**6, 1, lambda n: run("tokenize", model(1, 128_000), "-f", text(n))),
            ("Tokenize, SentencePiece: bytes", 10**6, 1, lambda n: run("tokenize", model(1, 128_000, "llama"), "-f", text(n))),
            ("Prompt, recurrent model: bytes", 16_000, 1, lambda n: generate(ZOO / "mamba2.gguf", *long, text(n))),
            ("Prompt, attention: bytes", 4_000, 2, lambda n: generate(ZOO / "llama.gguf", *long, text(n))),
            ("Vocabulary, BPE", 128_000, 1, lambda n: generate(model(1, n), "a")),
            ("Vocabulary, SentencePiece", 128_000, 1, lambda n: generate(model(1, n, "llama"), "a")),
            ("Vocabulary, with a schema", 128_000, 1, lambda n: generate(model(1, n), "a", "-j", SCHEMA)),
            ("Tensors, run", 900, 1, lambda n: generate(model(n // 9, 512), "a")),
            ("Tensors, pack", 900, 1, lambda n: run("compile", model(n // 9, 512), "--pack", "-o", plan)),
            ("Tensors, shaders", 900, 1, lambda n: run("ir", model(n // 9, 512), "--emit", "wgsl")),
            ("Tensors, quantize", 900, 1, lambda n: run("quantize", model(n // 9, 512), self.folder / "q.gguf", "Q8_0")),
            ("Requests, from 16 clients", 2_000, 1, lambda n: self.serve(n, 16)),
            ("Requests, all at once", 100, 1, lambda n: self.serve(n, n)),
        ]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--only", default="", help="the cases whose names hold this")
    args = parser.parse_args()

    # The clock counts in hundredths.
    shortest, too_fast = 0.02, []
    print(
        "| Job | Usual size | Seconds | At ten times | MB | At ten times |\n|---" + "|--:" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, size, power, job in Bench(args.kiln, Path(folder)).cases():
            if args.only not in name:
                continue
            usual, large = job(size), job(10 * size)
            times = f"{usual.seconds:.2f} | {large.seconds:.2f}"
            memory = f"{usual.megabytes:.0f} | {large.megabytes:.0f}"
            print(f"| {name} | {size:,} | {times} | {memory} |", flush=True)
            if (
                large.seconds > SLACK * 10**power * max(usual.seconds, shortest)
                or large.megabytes > 10 * usual.megabytes
            ):
                too_fast.append(name)
    if too_fast:
        sys.exit(f"These grow too fast: {'; '.join(too_fast)}")


if __name__ == "__main__":
    main()

"""Gives mutated models, plans and projectors to `kiln`, and demands a result or a one-line error of each.

    python3 benches/mutate.py [--kiln BINARY] [--count 10000] [--projectors] [NUMBER...]    (Linux)

Each mutant is the same in every run, and meets two commands, each capped at 2 GB of address space
and 10 seconds. Checksums are made right again, so that mutations reach the code behind them.
"""

import argparse
import json
import math
import os
import re
import resource
import shlex
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

DATA = Path(__file__).resolve().parent.parent / "tests/data"
MODELS = sorted(p for d in ("zoo", "zoo-extra", "formats") for p in (DATA / d).glob("*.gguf"))
PROJECTORS = sorted((DATA / "media").glob("*.mmproj.gguf"))
MUTANT = "mutant"
MEMORY, SECONDS = 2 * 10**9, 10

# GGUF's types of value, by their numbers. A text and an array have no code.
NUMBERS = "BbHhIifB  Qqd"
TEXT, ARRAY = 8, 9
FLOATS = [0.0, -1.0, 1e-40, 1e-30, 0.5, 2.0, 1e30, math.inf, -math.inf, math.nan]
CPU = "--device cpu -t 2"
GENERATING = [
    f"logits --tokens 1,5,9,2,40 -o out.npy {CPU}",
    f"logits --tokens 1,5,9 --batch 2 -o out.npy --no-fuse --no-repack {CPU}",
    f"run -p Hello -n 3 -s 1 {CPU}",
    f"run -p Hello -n 3 --temp 0 --raw --cache-type-k q8_0 --cache-type-v q4_0 {CPU}",
]
EMBEDDING = [f"embed -p Hello --pooling mean {CPU}"]
READING = ["inspect", "tokenize -p Hello", "ir --emit wgsl", "compile --pack -o out.kiln"]


def near(rng: Random, old: int) -> int:
    """A number beside `old`, a small one, or one at the edge of a power of two."""
    edge = 2 ** rng.choice([rng.randrange(34), 16, 20, 24, 30, 31, 32, 63, 64]) - rng.randrange(2)
    return rng.choice([old + 1, old - 1, old * 2, old // 2, 0, 1, rng.randrange(40), edge, edge])


def scramble(rng: Random, data: bytes) -> bytes:
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.randrange(5)) + data[at + rng.randrange(5) :]


def text(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def number(code: str, value: float) -> bytes:
    if code in "fd":
        return struct.pack(f"<{code}", value)
    size = struct.calcsize(code)
    return (int(value) % (1 << 8 * size)).to_bytes(size, "little")


@dataclass
class Reader:
    data: bytes
    at: int = 0

    def take(self, size: int) -> bytes:
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def item(self, kind: int) -> Any:
        return self.take(self.number("Q")) if kind == TEXT else self.number(NUMBERS[kind])


@dataclass
class Key:
    name: bytes
    kind: int
    is_array: bool
    items: list[Any]


def read_keys(reader: Reader) -> list[Key]:
    keys = []
    for _ in range(reader.number("Q")):
        name, kind = reader.item(TEXT), reader.number("I")
        is_array = kind == ARRAY
        kind, count = (reader.number("I"), reader.number("Q")) if is_array else (kind, 1)
        keys.append(Key(name, kind, is_array, [reader.item(kind) for _ in range(count)]))
    return keys


def write_keys(keys: list[Key]) -> bytes:
    out = [number("Q", len(keys))]
    for key in keys:
        array = struct.pack("<IIQ", ARRAY, key.kind, len(key.items))
        out += [text(key.name), array if key.is_array else number("I", key.kind)]
        out += [text(it) if key.kind == TEXT else number(NUMBERS[key.kind], it) for it in key.items]
    return b"".join(out)


def architecture(keys: list[Key]) -> bytes:
    names = (it for key in keys if key.name == b"general.architecture" for it in key.items)
    return next(names, b"")


def mutate_keys(rng: Random, keys: list[Key]) -> None:
    key = rng.choice([key for key in keys if key.items])
    at, how = rng.randrange(len(key.items)), rng.randrange(10)
    # Another model has names and values that mean something.
    others = PROJECTORS if architecture(keys) == b"clip" else MODELS
    donors = read_keys(Reader(rng.choice(others).read_bytes(), 16))
    if how == 0:
        keys.remove(key)
    elif how == 1:
        key.is_array, key.items = True, (key.items * 9)[: near(rng, len(key.items)) % 999]
    elif how in (2, 3):
        donor = rng.choice(donors)
        donor.name = donor.name.replace(architecture(donors), architecture(keys))
        keys[:] = [key for key in keys if key.name != donor.name] + [donor]
    elif key.kind == TEXT:
        peers = [it for donor in donors if donor.name == key.name for it in donor.items]
        key.items[at] = rng.choice([b"", scramble(rng, key.items[at]), rng.choice(peers or [b"?"])])
    elif NUMBERS[key.kind] in "fd":
        key.items[at] = rng.choice(FLOATS)
    else:
        key.kind = rng.choice([key.kind, key.kind, 5, 10, 11])
        key.items[at] = near(rng, key.items[at])


@dataclass
class Tensor:
    name: bytes
    dims: list[int]
    format: int
    offset: int


def mutate_tensors(rng: Random, tensors: list[Tensor], keys: list[Key]) -> None:
    tensor, other = rng.choice(tensors), rng.choice(tensors)
    at, how = rng.randrange(len(tensor.dims)), rng.randrange(9)
    if how == 0:
        tensors.remove(tensor)
    elif how == 1:
        tensor.name, other.name = other.name, tensor.name
    elif how == 2:
        tensor.format = rng.randrange(44)
    elif how == 3:
        tensor.offset = near(rng, tensor.offset)
    elif how == 4:
        tensor.dims = rng.choice([tensor.dims[::-1], [*tensor.dims, 2], [math.prod(tensor.dims)]])
    elif how == 5:
        tensor.dims[at] = near(rng, tensor.dims[at])
    else:
        # A size that shrinks everywhere at once still fits.
        old = tensor.dims[at]
        new = rng.choice([1, old // 2, old - 1, rng.randint(0, abs(old))])
        for sizes in [it.dims for it in tensors] + [it.items for it in keys if len(it.items) < 9]:
            sizes[:] = [new if size == old else size for size in sizes]


def mutate_gguf(rng: Random, data: bytes) -> bytes:
    reader = Reader(data, 8)
    count, keys, tensors = reader.number("Q"), read_keys(reader), []
    for _ in range(count):
        name = reader.item(TEXT)
        dims = [reader.number("Q") for _ in range(reader.number("I"))]
        tensors.append(Tensor(name, dims, reader.number("I"), reader.number("Q")))
    alignment = next((key.items[0] for key in keys if key.name == b"general.alignment"), 32)
    weights = data[reader.at + -reader.at % alignment :]

    changes = rng.choice([1, 1, 2])
    hows = rng.choices(["keys", "tensors", "header", "weights"], [9, 7, 2, 1], k=changes)
    for how in hows:
        if how == "keys":
            mutate_keys(rng, keys)
        elif how == "tensors":
            mutate_tensors(rng, tensors, keys)
        elif how == "weights":
            at = rng.randrange(len(weights) + 1)
            weights = weights[:at] + rng.choice([b"", rng.randbytes(999) + weights[at + 999 :]])
    header = data[:8] + number("Q", len(tensors)) + write_keys(keys)
    for it in tensors:
        header += text(it.name) + number("I", len(it.dims))
        header += b"".join(number("Q", dim) for dim in it.dims)
        header += number("I", it.format) + number("Q", it.offset)
    header = scramble(rng, header) if "header" in hows else header
    return header + bytes(-len(header) % alignment) + weights


def mutate_graph(rng: Random, graph: str) -> str:
    count, value = r"(?<=[=($])\d+(?=[,)])", r"[%@][\w.]+"
    operation, real = r"\b[a-z_]+(?=[()])", r"\d+(?:\.\d+|e-\d+)"
    pattern = rng.choice([count, count, count, value, value, operation, real, r".+\n"])
    found = list(re.finditer(pattern, graph))
    if not found:
        return graph
    at = rng.randrange(len(found))
    old, new = found[at], rng.choice(found[max(0, at - 30) : at + 2])[0]
    if pattern in (count, real):
        new = str(near(rng, int(old[0])) if pattern == count else rng.choice(FLOATS))
        if rng.randrange(2):
            return re.sub(pattern, lambda it: new if it[0] == old[0] else it[0], graph)
    return graph[: old.start()] + new + graph[old.end() :]


def mutate_json(rng: Random, value: Any) -> Any:
    if isinstance(value, (dict, list)) and value and rng.randrange(30):
        place: Any = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = mutate_json(rng, value[place])
        return value
    if isinstance(value, int) and rng.randrange(9):
        return near(rng, value)
    return rng.choice([None, -1, 0.5, "", "f32", "q4_0", "q8_0", "q6_k", [], {}])


def mutate_plan(rng: Random, data: bytes) -> bytes:
    reader, sections = Reader(data, 12), {}
    for _ in range(reader.number("I")):
        tag, flags = reader.take(4), reader.take(4)
        sections[tag], _checksum = (flags, reader.item(TEXT)), reader.take(4)
    weights = data[reader.at + -reader.at % 4096 :]

    tags = [*sections, b"TRGT", b"TRGT", b"TRGT", b"GRPH", b"META"] + [b"PACK"] * 2 * bool(weights)
    for tag in rng.choices(tags, k=rng.choice([1, 1, 2])):
        flags, payload = sections[tag]
        if tag == b"META":
            keys = read_keys(Reader(payload))
            mutate_keys(rng, keys)
            payload = write_keys(keys)
        elif tag == b"GRPH":
            payload = mutate_graph(rng, payload.decode()).encode()
            # The portable graph only runs if the fused one is for another version.
            if rng.randrange(4):
                sections[b"TRGT"] = (bytes(4), b"{}")
        else:
            value = json.loads(payload)
            if isinstance(value, dict) and isinstance(value.get("graph"), str) and rng.randrange(4):
                value["graph"] = mutate_graph(rng, value["graph"])
            else:
                value = mutate_json(rng, value)
            payload = json.dumps(value).encode()
        sections[tag] = (flags, payload)

    out = data[:16]
    for tag, (flags, payload) in sections.items():
        section = tag + flags + text(scramble(rng, payload) if rng.randrange(80) == 0 else payload)
        out += section + number("I", zlib.crc32(section))
    if weights:
        out += bytes(-len(out) % 4096) + weights[:-8]
        out += fingerprint(sections[b"PACK"][1], weights) + weights[-4:]
    return out


def fingerprint(table: bytes, weights: bytes) -> bytes:
    """Of the first 64 bytes of each tensor. Only a short vector of f32 has fewer."""
    try:
        tensors = json.loads(table)["tensors"]
        sizes = [64 if "strips" in it else 4 * math.prod(map(int, it["dims"])) for it in tensors]
        samples = [weights[it["offset"] :][: min(64, size)] for it, size in zip(tensors, sizes)]
        return number("I", zlib.crc32(b"".join(samples)))
    except (TypeError, KeyError, ValueError):
        return weights[-8:-4]


def cap() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@dataclass(frozen=True)
class Kiln:
    binary: Path
    folder: Path

    def judge(self, command: str, model: Path) -> str:
        """`result`, `error`, or what went wrong."""
        name, *flags = shlex.split(command)
        environment = {**os.environ, "KILN_HOME": str(self.folder)}
        try:
            done = subprocess.run(
                [self.binary, name, model, *flags],
                check=False,
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=SECONDS,
                preexec_fn=cap,
            )
        except subprocess.TimeoutExpired:
            return f"no end in {SECONDS} seconds"
        log = done.stderr.decode(errors="replace")
        errors = re.findall(r"(?s)(?:^|\n)error: (.*)", log)
        if "panicked" not in log and done.returncode == 0 and not errors:
            return "result"
        if "panicked" not in log and done.returncode == 1 and errors and errors[0].count("\n") == 1:
            return "error"
        return f"status {done.returncode}: {' '.join(log.split())[:400]}"


@dataclass
class Trial:
    source: Path
    kind: str
    mutant: bytes
    # Each with the file that it takes as its model.
    commands: list[tuple[str, Path]]


@cache
def original(kiln: Kiln, model: Path, kind: str) -> bytes:
    if kind == "gguf":
        return model.read_bytes()
    outcome = kiln.judge("compile -o seed.kiln" + " --pack" * (kind == "packed"), model)
    assert outcome == "result", f"{model} does not compile: {outcome}"
    return (kiln.folder / "seed.kiln").read_bytes()


@cache
def running_commands(kiln: Kiln, model: Path) -> list[str]:
    """Those that the sound model passes: some only embed, and some have no tokenizer."""
    return [it for it in GENERATING + EMBEDDING if kiln.judge(it, model) == "result"] or GENERATING


def model_trial(rng: Random, kiln: Kiln) -> Trial:
    model, kind = rng.choice(MODELS), rng.choice(["gguf", "gguf", "plan", "packed"])
    mutant = changed(rng, original(kiln, model, kind), mutate_gguf if kind == "gguf" else mutate_plan)
    commands = rng.choice(running_commands(kiln, model)), rng.choice(READING)
    return Trial(model, kind, mutant, [(command, Path(MUTANT)) for command in commands])


def projector_trial(rng: Random) -> Trial:
    projector = rng.choice(PROJECTORS)
    model, sound = Path(str(projector).replace(".mmproj", "")), projector.read_bytes()
    files = {b"clip.vision.block_count": "a.png", b"clip.audio.block_count": "short.wav"}
    file = projector.with_name(rng.choice([name for key, name in files.items() if key in sound]))
    run = f"run --mmproj {MUTANT} --media {shlex.quote(str(file))} -p Hello -n 2 -c 2048 {CPU}"
    commands = [(run, model), ("ir --emit wgsl", Path(MUTANT))]
    return Trial(projector, "projector", changed(rng, sound, mutate_gguf), commands)


def changed(rng: Random, sound: bytes, mutate: Callable[[Random, bytes], bytes]) -> bytes:
    while (mutant := mutate(rng, sound)) == sound:
        pass
    return mutant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="run only these mutants")
    parser.add_argument("--kiln", type=Path, default="target/release/kiln")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--projectors", action="store_true", help="mutate those, and not models")
    parser.add_argument("--keep", type=Path, default="target/mutants", help="for those that fail")
    args = parser.parse_args()

    tally: Counter[tuple[str, str]] = Counter()
    started, numbers = time.monotonic(), args.numbers or range(args.count)
    with tempfile.TemporaryDirectory() as folder:
        kiln = Kiln(args.kiln.resolve(), Path(folder))
        for index in numbers:
            rng = Random(index)
            trial = projector_trial(rng) if args.projectors else model_trial(rng, kiln)
            kind, mutant = trial.kind, trial.mutant
            (kiln.folder / MUTANT).write_bytes(mutant)
            for command, model in trial.commands:
                outcome = kiln.judge(command, model)
                if outcome not in ("result", "error"):
                    print(f"{index} ({kind} of {trial.source.name}), `{command}`: {outcome}", flush=True)
                    args.keep.mkdir(parents=True, exist_ok=True)
                    (args.keep / f"{index}.{kind}").write_bytes(mutant)
                    outcome = "fault"
                tally[kind, outcome] += 1
    for kind in sorted({kind for kind, _ in tally}):
        print(kind, *(f"{tally[kind, it]} {it}s" for it in ("result", "error", "fault")), sep="\t")
    print(f"{len(numbers)} mutants in {time.monotonic() - started:.0f} seconds")
    sys.exit(any(outcome == "fault" for _, outcome in tally))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Checks the GPU's kernels with real compilers and Vulkan's validation layers, without a GPU.

  tint    Chrome's compiler accepts the kernels that a browser would get
  dxc     DirectX 12's compiler accepts naga's HLSL, with and without the optional tiers
  fxc     The older compiler, which wgpu falls back to, accepts it with no tiers
  rdna3, rdna4, ada, adreno, m1
          Mesa's compiler for that GPU spills no registers
  vulkan  A run on lavapipe keeps to Vulkan's rules, those for synchronisation among them
  races   That run has no race in workgroup memory
  bounds  It has no access outside a buffer; this leaves out the kernels for matrix units

Run `cargo test --workspace --no-run` first, which builds the two programs that this uses. Each tool
is installed under target/kernel-checks on first use. That needs Debian on x86-64, Node.js and a C
compiler. Mesa's compilers and the layers for `races` and `bounds` come from Debian unstable, which
has no fixed versions: delete the folder to update them. Those two checks are the slow ones, at
half a minute or more for each of a model's four runs.
"""

import argparse
import os
import re
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from kernel_checks import cards, directx, layers, tint
from kernel_checks.process import ToolError
from kernel_checks.subject import Result, Subject
from kernel_checks.tools import ROOT

Check = Callable[[Subject], Iterable[Result]]

CHECKS: dict[str, Check] = {
    "tint": tint.check,
    "dxc": directx.check_dxc,
    "fxc": directx.check_fxc,
    **{name: partial(cards.check, card) for name, card in cards.CARDS.items()},
    "vulkan": layers.check_rules,
    "races": layers.check_races,
    "bounds": layers.check_bounds,
}
QUICK_CHECKS = ["tint", "dxc", "vulkan"]

# Dense, dense and quantised, a mixture of experts, latent attention, and recurrent layers.
MODELS = [
    ROOT / f"tests/data/{name}.gguf"
    for name in ("zoo/llama", "formats/q4_k", "zoo/qwen3moe", "zoo/deepseek-v3", "zoo/qwen35")
]


def parse_arguments() -> argparse.Namespace:
    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "models", nargs="*", type=Path, metavar="MODEL", help="GGUF files [default: five tiny ones]"
    )
    add(
        "--check", action="append", choices=CHECKS, metavar="NAME", help="run only this; repeatable"
    )
    add(
        "--kernels",
        default="",
        type=pattern,
        metavar="REGEX",
        help="compile only the kernels whose printed names match",
    )
    add("--quick", action="store_true", help="a sample: tint, dxc and vulkan, on one model")
    add(
        "--kiln",
        default=os.environ.get("KILN", built / "kiln"),
        type=Path,
        help="[default: $KILN, or target/debug/kiln]",
    )
    add(
        "--translator",
        default=built / "examples/translate",
        type=Path,
        help="kiln-gpu's example [default: target/debug/examples/translate]",
    )
    return parser.parse_args()


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def report(name: str, check: Check, subject: Subject) -> bool:
    """Runs a check and prints its results. It passes only if it checked something."""
    start, count, failures = time.monotonic(), 0, 0
    try:
        for result in check(subject):
            count += 1
            if result.figures:
                print(f"{name}: {result.figures}  {result.name}")
            if result.fault is not None:
                failures += 1
                print(f"{name}: FAILED {result.name}\n{textwrap.indent(result.fault, '    ')}")
    except ToolError as error:
        print(f"{name}: FAILED to run\n{textwrap.indent(str(error), '    ')}")
        return False
    if count == 0:
        print(f"{name}: FAILED, since there was no kernel to check; see --kernels")
        return False
    print(f"{name}: {count - failures} of {count} are good ({time.monotonic() - start:.0f} s)")
    return failures == 0


def main() -> None:
    arguments = parse_arguments()
    names = arguments.check or (QUICK_CHECKS if arguments.quick else list(CHECKS))
    with tempfile.TemporaryDirectory() as folder:
        subject = Subject(
            kiln=arguments.kiln.resolve(),
            translator=arguments.translator.resolve(),
            models=arguments.models or (MODELS[:1] if arguments.quick else MODELS),
            pattern=arguments.kernels,
            is_quick=arguments.quick,
            folder=Path(folder),
        )
        if not subject.kiln.is_file():
            sys.exit(f"error: there is no {subject.kiln}; run `cargo test --workspace --no-run`")
        failed = [name for name in names if not report(name, CHECKS[name], subject)]
    if failed:
        sys.exit(f"error: these checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

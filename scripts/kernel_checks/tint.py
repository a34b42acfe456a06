"""Tint, the WGSL compiler of Chrome, is stricter than naga about uniform control flow."""

import json
from collections.abc import Iterator

from .process import ToolError, run
from .subject import Kernel, Result, Subject, Target
from .tools import HERE, dawn

CORE = [Target("webgpu", "none"), Target("discrete", "f16")]
# The class `webgpu` has no tiers, so these stand for a browser that offers them.
WITH_SUBGROUPS = [
    Target("discrete", "subgroups,f16,int8"),
    Target("integrated", "subgroups"),
    Target("apple", "subgroups,f16"),
]


def check(subject: Subject) -> Iterator[Result]:
    yield from compile_all(subject.kernels(CORE), "")
    # The standard asks for this directive, but naga cannot parse it, so the kernels lack it.
    yield from compile_all(subject.kernels(WITH_SUBGROUPS), "enable subgroups;")


def compile_all(kernels: list[Kernel], directives: str) -> Iterator[Result]:
    paths = [kernel.path for kernel in kernels]
    output = run(["node", HERE / "compile_wgsl.cjs", dawn() / "dawn.node", directives, *paths])
    faults = output.stdout.splitlines()
    if len(faults) != len(kernels):
        raise ToolError(f"Tint answered for {len(faults)} of {len(kernels)} kernels")
    for kernel, fault in zip(kernels, faults, strict=True):
        yield Result(kernel.name, json.loads(fault))

"""What is checked: the kernels that a build of Kiln generates for some models."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .process import run


class Target(NamedTuple):
    """The values of `--target` and `--gpu-features`."""

    kind: str
    features: str


@dataclass(frozen=True)
class Kernel:
    name: str
    path: Path


@dataclass(frozen=True)
class Result:
    """The outcome for one kernel or one run, which is good if it has no fault."""

    name: str
    fault: str | None
    figures: str = ""


@dataclass(frozen=True)
class Subject:
    kiln: Path
    translator: Path
    models: list[Path]
    pattern: re.Pattern[str]
    is_quick: bool
    folder: Path

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def kernels(self, targets: Iterable[Target]) -> list[Kernel]:
        """Returns the distinct kernels for these targets whose names match the pattern."""
        by_source: dict[str, Kernel] = {}
        for kind, features in targets:
            for model in self.models:
                folder = self.new_folder()
                flags = ["--emit", "wgsl", "--target", kind, "--gpu-features", features]
                run([self.kiln, "ir", model, *flags, "--output", folder])
                for path in sorted(folder.glob("*.wgsl")):
                    name = f"{model.stem}/{kind}/{features}/{path.stem}"
                    if self.pattern.search(name):
                        by_source.setdefault(path.read_text(), Kernel(name, path))
        return list(by_source.values())

    def translate(self, kernel: Kernel, form: str) -> Path:
        """Writes a kernel as `spirv`, or as HLSL for a profile such as `cs_6_6`."""
        output = kernel.path.with_suffix(f".{form}")
        run([self.translator, form, kernel.path, output])
        return output

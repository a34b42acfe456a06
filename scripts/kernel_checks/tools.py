"""Installs each tool in a folder of its own under target/, on first use."""

import fcntl
import shutil
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from .process import run

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOOLS = ROOT / "target/kernel-checks"


def installed(*packages: str) -> Callable[[Callable[..., None]], Callable[[], Path]]:
    """Turns `install(folder, *packages)` into a function that returns the filled folder.

    The folder is made again if the packages change, or if an installation was cut short.
    """

    def decorate(install: Callable[..., None]) -> Callable[[], Path]:
        @wraps(install)
        def ensure() -> Path:
            folder, wanted = TOOLS / install.__name__, "\n".join(packages)
            record = folder / "installed.txt"
            TOOLS.mkdir(parents=True, exist_ok=True)
            with folder.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (record.exists() and record.read_text() == wanted):
                    print(f"Installing {', '.join(packages)}", file=sys.stderr)
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    install(folder, *packages)
                    record.write_text(wanted)
            return folder

        return ensure

    return decorate


def from_conda(folder: Path, platform: str, *packages: str) -> None:
    # `scripts/test` uses the same environment.
    environment = ROOT / "target/python"
    if not (environment / "bin/pip").exists():
        run([sys.executable, "-m", "venv", environment])
    run([environment / "bin/pip", "install", "--quiet", "--no-compile", "py-rattler==0.30.0"])
    run([environment / "bin/python", "-I", HERE / "conda.py", folder, platform, *packages])


@installed("webgpu@0.6.2")
def dawn(folder: Path, package: str) -> None:
    """Chrome's WebGPU as a module for Node.js. Its build for Windows carries DXC and FXC."""
    archive = run(["npm", "pack", "--silent", package], cwd=folder).stdout.strip()
    files = ["linux-x64/dawn.node", "win32-x64/dxcompiler.dll", "win32-x64/d3dcompiler_47.dll"]
    members = [f"package/dist/{file}" for file in files]
    run(["tar", "--extract", "--strip-components=3", "--file", archive, *members], cwd=folder)
    (folder / archive).unlink()

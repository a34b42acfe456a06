"""DXC and FXC, the HLSL compilers of DirectX 12, which run here as Windows libraries under Wine."""

import filecmp
import json
from collections.abc import Iterator
from pathlib import Path

from . import debian
from .process import ToolError, Variables, run
from .subject import Result, Subject, Target
from .tools import HERE, dawn, from_conda, installed

# DirectX 12 has no cooperative matrices.
DXC_TARGETS = [
    Target("discrete", "subgroups,f16,int8"),
    Target("integrated", "subgroups,f16,int8"),
    Target("discrete", "none"),
]
FXC_TARGETS = [Target("discrete", "none")]


def check_dxc(subject: Subject) -> Iterator[Result]:
    targets = DXC_TARGETS[:1] if subject.is_quick else DXC_TARGETS
    return check(subject, targets, ("dxc", "dxcompiler.dll", "cs_6_6"), batch_size=64)


def check_fxc(subject: Subject) -> Iterator[Result]:
    return check(subject, FXC_TARGETS, ("fxc", "d3dcompiler_47.dll", "cs_5_1"), batch_size=4)


def check(
    subject: Subject, targets: list[Target], compiler: tuple[str, str, str], batch_size: int
) -> Iterator[Result]:
    """Compiles in batches, since Wine takes seconds to start and to stop."""
    name, library, profile = compiler
    kernels = subject.kernels(targets)
    for start in range(0, len(kernels), batch_size):
        batch = kernels[start : start + batch_size]
        sources = [subject.translate(kernel, profile) for kernel in batch]
        script, dll, *files = (
            f"Z:{path}" for path in (HERE / "compile_hlsl.py", dawn() / library, *sources)
        )
        python = windows_python() / "python.exe"
        variables = wine_variables(wine())
        output = run([variables["WINELOADER"], python, "-I", script, name, dll, *files], variables)
        faults = output.stdout.splitlines()
        if len(faults) != len(batch):
            raise ToolError(f"{name} answered for {len(faults)} of {len(batch)} kernels")
        for kernel, fault in zip(batch, faults, strict=True):
            yield Result(kernel.name, json.loads(fault))


@installed("python 3.11.*")
def windows_python(folder: Path, package: str) -> None:
    """With ctypes it can call the compilers, which saves installing a cross compiler."""
    from_conda(folder, "win-64", package)


@installed("wine64", "libwine", "libz-mingw-w64", "libunwind8")
def wine(folder: Path, *packages: str) -> None:
    """Wine without its other dependencies, which are for windows, sound and devices."""
    debian.unpack(folder, ["download", *packages])
    builtins = folder / debian.LIBRARIES / "wine/x86_64-windows"
    # Wine loads a library from there only if the DOS stub has this signature.
    zlib = bytearray((folder / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (builtins / "zlib1.dll").write_bytes(zlib)
    # The package's `wineserver` is a script that only looks under /usr.
    server = folder / "usr/lib/wine/wineserver"
    server.with_name("wineserver64").replace(server)
    # Later versions of the server expect their data in share/wine/wine.
    (folder / "usr/share/wine/wine").symlink_to(".")

    variables = wine_variables(folder)
    run([variables["WINELOADER"], "wineboot", "--init"], variables)
    run([server, "--wait"], variables)
    # The new prefix has a copy of each library, 700 MB in all.
    for copy in (folder / "prefix/drive_c/windows/system32").iterdir():
        original = builtins / copy.name
        if original.is_file() and filecmp.cmp(original, copy):
            copy.unlink()
            copy.hardlink_to(original)


def wine_variables(folder: Path) -> Variables:
    return {
        "WINELOADER": folder / "usr/lib/wine/wine64",
        "WINEPREFIX": folder / "prefix",
        "WINEDEBUG": "-all",
        # Microsoft's FXC instead of Wine's imitation, and no Mono, Gecko or desktop menus.
        "WINEDLLOVERRIDES": "d3dcompiler_47=n;mscoree=;mshtml=;winemenubuilder.exe=",
        "LD_LIBRARY_PATH": folder / debian.LIBRARIES,
    }

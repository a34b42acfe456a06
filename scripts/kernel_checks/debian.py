"""Unpacks Debian's packages into a folder, leaving the system and apt's own state alone."""

import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .process import Command, ToolError, run
from .tools import installed

LIBRARIES = "usr/lib/x86_64-linux-gnu"


def unpack(folder: Path, action: Sequence[str], suite: str | None = None) -> None:
    """Unpacks what an `action` of apt-get downloads from a suite, by default the system's own."""
    system = platform.freedesktop_os_release()
    own_suite = system.get("VERSION_CODENAME", "")
    sources = run(["apt-get", "update", "--print-uris"]).stdout
    mirror = re.search(rf"^'(\S+)/dists/{own_suite}/InRelease'", sources, re.MULTILINE)
    if mirror is None or (suite and system["ID"] != "debian"):
        raise ToolError("this check needs a Debian mirror among apt's sources")
    keyring = f"/usr/share/keyrings/{system['ID']}-archive-keyring.gpg"
    components = "main universe" if system["ID"] == "ubuntu" else "main"
    with tempfile.TemporaryDirectory() as temporary:
        state = Path(temporary)
        source = (
            f"deb [arch=amd64 signed-by={keyring}] {mirror[1]} {suite or own_suite} {components}"
        )
        (state / "sources.list").write_text(source)
        # With an empty status, apt downloads every dependency, down to the C library.
        (state / "status").touch()
        settings = {
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Status": state / "status",
            "Dir::State::Lists": state / "lists",
            "Dir::Cache": state,
            "Dir::Cache::Archives": state,
            "Acquire::Languages": "none",
            "APT::Install-Recommends": "false",
        }
        lines = [f'{name} "{value}";' for name, value in settings.items()]
        # The system's hooks and extra indexes are for its own lists.
        cleared = ["#clear APT::Update;", "#clear Acquire::IndexTargets::deb::DEP-11;"]
        (state / "apt.conf").write_text("\n".join([*cleared, *lines, ""]))
        for partial in ("partial", "lists/partial"):
            (state / partial).mkdir(parents=True)
        for arguments in (["update", "--error-on=any"], action):
            run(["apt-get", "-qq", "--config-file", state / "apt.conf", *arguments], cwd=state)
        for package in state.glob("*.deb"):
            run(["dpkg-deb", "--extract", package, folder])


@installed("mesa-vulkan-drivers", "mesa-drm-shim", "vulkan-validationlayers", "libvulkan-dev")
def unstable(folder: Path, *packages: str) -> None:
    """Mesa's drivers with their stand-ins for hardware, and layers new enough to detect races."""
    unpack(folder, ["install", "--download-only", *packages], suite="unstable")


def unstable_loader(*first: Path) -> Command:
    """Returns the start of a command that runs a program on the libraries of Debian unstable.

    They need a newer C library than the system's, and that only works with its own dynamic loader.
    """
    libraries = unstable() / LIBRARIES
    search_path = ":".join(str(folder) for folder in (*first, libraries))
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", search_path]


def vulkan_driver(name: str) -> Path:
    return unstable() / f"usr/share/vulkan/icd.d/{name}_icd.json"


def compile_c(source: Path, output: Path, *flags: str | Path) -> None:
    headers = unstable() / "usr/include"
    run(["cc", "-Wall", "-Werror", "-I", headers, source, "-o", output, *flags])

"""Installs a current lavapipe, Mesa's software Vulkan driver, from conda-forge into a folder.

The tests need cooperative matrices, which the lavapipe of most distributions is too old to have.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

PACKAGE = "mesa-lavapipe 26.2.*"


async def main(folder: Path) -> None:
    records = await solve(["conda-forge"], [PACKAGE], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
    # One of rattler's threads may still hold the GIL, which aborts an interpreter that is finalising.
    os._exit(0)

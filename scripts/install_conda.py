"""Installs a package from conda-forge into a folder: install_conda.py FOLDER PACKAGE"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(folder: Path, package: str) -> None:
    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(), sys.argv[2]))
    # One of rattler's threads may still hold the GIL, which aborts an interpreter that is finalising.
    os._exit(0)

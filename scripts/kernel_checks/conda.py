"""Installs packages from conda-forge: `conda.py FOLDER linux-64|win-64 PACKAGE...`.

This runs in the virtual environment that has py-rattler.
"""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Subdir, VirtualPackage, install, solve


async def main(folder: Path, platform: str, packages: list[str]) -> None:
    records = await solve(
        ["conda-forge"],
        packages,
        platforms=[Subdir(platform), Subdir("noarch")],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, folder, platform=Subdir(platform), show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
    # py-rattler can crash while the interpreter shuts down, after its work is done.
    os._exit(0)

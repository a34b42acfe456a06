"""Runs the programs that the checks are made of."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

Command = Sequence[str | Path]
Variables = Mapping[str, str | Path]

# FXC, the slowest, takes about half a minute for a GEMM.
TIMEOUT_SECONDS = 600


class ToolError(Exception):
    """A tool could not be installed or did not finish, so its check shows nothing."""


def run(
    command: Command, variables: Variables | None = None, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command that has to succeed, and captures its output."""
    # The caller's own settings could choose another driver, or switch a validation off.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    try:
        done = subprocess.run(
            command,
            env={**inherited, **(variables or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(str(error)) from error
    if done.returncode != 0:
        last_lines = (done.stderr or done.stdout).strip().splitlines()[-10:]
        heading = f"{Path(command[0]).name} ended with status {done.returncode}"
        raise ToolError("\n".join([heading, *last_lines]))
    return done

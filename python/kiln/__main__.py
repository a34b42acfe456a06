"""The `kiln` command."""

import signal
import sys

from . import _native
from ._connection import quieten_mesa


def main() -> None:
    # The command handles Ctrl-C itself. If it is ignored, as in a background job, it stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    quieten_mesa()
    sys.exit(_native.run_command(["kiln", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

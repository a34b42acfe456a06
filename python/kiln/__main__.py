"""The `kiln` command."""

import os
import signal
import sys

from . import _native


def main() -> None:
    # The command handles Ctrl-C itself. If it is ignored, as in a background job, it stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Mesa's layer that looks for the desktop's GPU prints an error where there is no desktop.
    if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
        os.environ["NODEVICE_SELECT"] = "1"
    sys.exit(_native.run_command(["kiln", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

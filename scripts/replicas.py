#!/usr/bin/env python3
"""Runs several Kiln servers behind vllm-router, and starts again any that dies.

    pip install vllm-router
    scripts/replicas.py --workers 2 -- MODEL -t 4

What follows `--` goes to each `kiln serve`, with `{}` replaced by the worker's number, as in
`--device gpu:{}`. Ctrl-C or SIGTERM lets running requests finish.
"""

import argparse
import http.client
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.2
RESTART_SECONDS = 2.0
# The router's own defaults take minutes to notice a worker, and let one have 64 more requests than
# another, which suits a data centre's GPUs.
ROUTER_FLAGS = """--policy cache_aware --balance-abs-threshold 4 --log-level error
    --worker-startup-check-interval 1 --health-check-interval-secs 2 --cb-timeout-duration-secs 5"""


class Child:
    def __init__(self, name: str, command: list[str]) -> None:
        self.name, self.command = name, command
        self.start()

    def start(self) -> None:
        # In a session of its own, a Ctrl-C reaches it once, from here, and not twice.
        self.process = subprocess.Popen(self.command, start_new_session=True)
        self.started = time.monotonic()
        print(f"{self.name} has the process id {self.process.pid}", flush=True)

    def revive(self) -> None:
        if self.process.poll() is not None and time.monotonic() > self.started + RESTART_SECONDS:
            self.start()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def is_healthy(port: int) -> bool:
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as link:
            link.request("GET", "/health")
            return link.getresponse().status == 200
    except OSError:
        return False


def supervise(args: argparse.Namespace, children: list[Child]) -> None:
    *ports, metrics_port = free_ports(args.workers + 1)
    for number, port in enumerate(ports):
        flags = [flag.replace("{}", str(number)) for flag in args.serve]
        address = ["--host", LOOPBACK, "--port", str(port)]
        children.append(Child(f"worker {number}", [args.kiln, "serve", *flags, *address]))
    workers = list(children)
    while not all(map(is_healthy, ports)):
        if any(worker.process.poll() is not None for worker in workers):
            sys.exit("error: a worker did not start; see its message above")
        time.sleep(POLL_SECONDS)

    flags = [*ROUTER_FLAGS.split(), "--prometheus-port", str(metrics_port)]
    flags += ["--host", args.host, "--port", str(args.port), *shlex.split(args.router_flags)]
    urls = [*(f"http://{LOOPBACK}:{port}" for port in ports), *args.remote]
    router = Child("the router", [args.router, *flags, "--worker-urls", *urls])
    children.append(router)
    while router.process.poll() is None:
        for worker in workers:
            worker.revive()
        time.sleep(POLL_SECONDS)
    sys.exit("error: the router stopped; see its message above")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("serve", nargs="+", help="the model, and any flags of `kiln serve`")
    parser.add_argument("--workers", type=int, default=2, help="how many to start here")
    parser.add_argument("--remote", action="append", default=[], help="a worker's URL elsewhere")
    parser.add_argument("--host", default=LOOPBACK, help="the router's address")
    parser.add_argument("--port", type=int, default=8080, help="the router's port")
    parser.add_argument("--kiln", default="kiln")
    parser.add_argument("--router", default="vllm-router")
    parser.add_argument("--router-flags", default="", help="more of them, in one argument")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be 1 or more")
    for program, flag in [(args.kiln, "--kiln"), (args.router, "--router")]:
        if not shutil.which(program):
            parser.error(f"{program} was not found; install it, or give its path with {flag}")

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    children: list[Child] = []
    try:
        supervise(args, children)
    finally:
        for child in children:
            child.process.terminate()
        for child in children:
            child.process.wait()


if __name__ == "__main__":
    main()

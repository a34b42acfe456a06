"""Kills one of two workers behind vllm-router while clients keep it busy.

    python3 benches/serve_router.py MODEL.gguf

It fails unless every request that begins after the kill succeeds.
"""

import argparse
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Client, wait_until

SCRIPT = Path(__file__).parent.parent / "scripts" / "replicas.py"


def succeeds(router: Client, topic: int) -> bool:
    messages = [{"role": "user", "content": f"{topic} " * 8 + "is a number. Describe it."}]
    body = {"model": "any", "messages": messages, "max_tokens": 8}
    try:
        reply = router.call("/v1/chat/completions", body, {"Content-Type": "application/json"})
    except OSError:
        return False
    return reply.status == 200 and reply.json["usage"]["completion_tokens"] > 0


def keep_asking(router: Client, topic: int, stop: threading.Event) -> list[tuple[float, bool]]:
    results = []
    while not stop.is_set():
        results.append((time.monotonic(), succeeds(router, topic)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kiln", default="target/release/kiln")
    parser.add_argument("--router", default="vllm-router")
    parser.add_argument("--seconds", type=float, default=5, help="before the kill, and after it")
    args = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        router = Client(listener.getsockname()[1])
    flags = ["--kiln", args.kiln, "--router", args.router, "--port", str(router.port)]
    command = [sys.executable, str(SCRIPT), *flags, "--", args.model, "-t", "1", "-c", "2048"]
    stop = threading.Event()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as replicas,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            assert replicas.stdout
            worker = int(re.findall(r"\d+", replicas.stdout.readline())[-1])
            wait_until(lambda: succeeds(router, 0))
            clients = [pool.submit(keep_asking, router, topic, stop) for topic in range(8)]
            time.sleep(args.seconds)
            os.kill(worker, signal.SIGKILL)
            killed = time.monotonic()
            time.sleep(args.seconds)
            stop.set()
            results = [result for client in clients for result in client.result()]
        finally:
            stop.set()
            replicas.terminate()

    before = [worked for start, worked in results if start < killed]
    after = [worked for start, worked in results if start >= killed]
    print(f"Begun before the kill: {sum(before)} of {len(before)} succeeded")
    print(f"Begun after it: {sum(after)} of {len(after)} succeeded")
    sys.exit(not (after and all(after)))


if __name__ == "__main__":
    main()

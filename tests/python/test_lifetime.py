"""Threads, signals, forks and exits. An endless reply would run for many minutes."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import kiln
import pytest
from support import TINY

ENDLESS = {"ignore_eos": True}
LOAD = f"import kiln\nmodel = kiln.Model({str(TINY)!r}, device='cpu', threads=1, context=1 << 18)\n"


@pytest.fixture(autouse=True)
def interruptible():
    """A background job starts with SIGINT ignored, and so would its children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def is_free(model):
    stream = model.stream("a", max_tokens=1)
    timer = threading.Timer(30, stream.cancel)
    timer.start()
    try:
        return stream.finish().finish_reason != "cancelled"
    finally:
        timer.cancel()


def python(program):
    return subprocess.run([sys.executable, "-c", program], check=False, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "call", [lambda it: it.generate(["a", "b"], **ENDLESS), lambda it: it.stream("a", **ENDLESS).finish()]
)
def test_ctrl_c_stops_a_call_and_its_work(tiny, call):
    # The timer's thread can only run if the call has released the GIL.
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt) as interruption:
        call(tiny)
    # Its traceback keeps the call's frames, as an interactive shell's does.
    assert is_free(tiny) and interruption.traceback


def test_ctrl_c_stops_a_download_that_hangs():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}
        program = "import kiln\ntry: kiln.Model('owner/repo')\nexcept KeyboardInterrupt: print('stopped')"
        with subprocess.Popen([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE) as child:
            hub.settimeout(60)
            with hub.accept()[0]:
                child.send_signal(signal.SIGINT)
                assert child.communicate(timeout=20)[0] == b"stopped\n"


def test_a_stream_ends_when_it_is_dropped_left_or_cancelled(tiny):
    for _ in tiny.stream("a", **ENDLESS):
        break
    assert is_free(tiny)
    with tiny.stream("a", **ENDLESS) as stream:
        first = next(stream)
    assert is_free(tiny)
    reply = stream.finish()
    assert reply.finish_reason == "cancelled" and reply.text.startswith(first)

    async def read(stream):
        async for _ in stream:
            pass

    stream = tiny.stream("a", **ENDLESS)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(read(stream), 0.2))
    assert is_free(tiny)


def test_closing_fails_what_runs_and_a_stream_keeps_its_model():
    stream = kiln.Model(TINY, device="cpu", context=64).stream("a", max_tokens=20, **ENDLESS)
    assert stream.finish().usage.completion_tokens == 20

    model = kiln.Model(TINY, device="cpu", threads=1, context=1 << 18)
    stream = model.stream("a", **ENDLESS)
    next(stream)
    with ThreadPoolExecutor() as threads:
        rest = threads.submit(stream.finish)
        model.close()
        assert "unloaded" in str(rest.exception(60))
    with pytest.raises(kiln.InputError, match="closed"):
        model.generate("a")


def test_two_threads_may_wait_for_one_stream(tiny):
    options = ENDLESS | {"max_tokens": 200, "temperature": 0}
    stream = tiny.stream("a", **options)
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(stream.finish) for _ in range(2)]
        assert [it.result(60).text for it in replies] == [tiny.generate("a", **options).text] * 2


def test_a_handler_at_exit_may_load_and_drop_a_model():
    late = "import atexit\n@atexit.register\ndef late():\n " + LOAD.replace("\n", "\n ")
    ended = python(late + "stream = model.stream('a', ignore_eos=True); next(stream); print('ran')\nimport kiln")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "ran\n", "")


def test_a_program_may_end_while_replies_run():
    ended = python(LOAD + "streams = [model.stream('a', ignore_eos=True) for _ in range(4)]\nnext(streams[0])")
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_forked_child_is_told_to_load_its_own_model():
    ended = python(
        LOAD
        + """
import os
stream = model.stream('a', max_tokens=300, ignore_eos=True)
if not os.fork():
    for call in (lambda: model.generate('a'), stream.finish):
        try: call()
        except kiln.InputError as error: print(error)
else:
    print(os.wait()[1], model.generate('a', max_tokens=2, ignore_eos=True).usage.completion_tokens)
"""
    )
    assert ended.stdout.count("load it in the child process") == 2 and ended.stdout.endswith("\n0 2\n")

"""One client, or one accident, does not harm the rest."""

import json
import random
import resource
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Client, Json, wait_until
from support import ENDLESS, KILN, TINY, serve

RECURRENT, HYBRID = TINY.with_name("mamba2.gguf"), TINY.with_name("qwen35.gguf")
SHORT = {"prompt": "a", "n_predict": 1}


def test_a_file_that_is_cut_short_fails_only_its_own_model(tmp_path: Path) -> None:
    copy = shutil.copyfile(TINY, tmp_path / "copy.gguf")
    body = {"model": "copy", "prompt": "hello", "n_predict": 9, "temperature": 0}
    with serve(copy, TINY, flags="--no-repack") as server:
        before = server.ok("/completion", body)["content"]
        copy.write_bytes(b"")
        assert "was changed" in server.call("/completion", body).json["error"]["message"]
        server.ok("/health")
        assert server.ok("/completion", {**body, "model": "llama"})["content"] == before
        shutil.copyfile(TINY, copy)
        assert server.ok("/completion", body)["content"] == before


def test_huge_and_simultaneous_chats_fit_under_a_limit_on_memory() -> None:
    def ask(content: str) -> Json:
        return server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1})

    # There is room for one template's thread at a time, whose stack counts as 512 MiB.
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (900 << 20, limits[1]))
    try:
        server = serve(TINY, flags="--chat-template chatml -t 1")
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    with server, ThreadPoolExecutor(16) as clients:
        assert {reply.status for reply in clients.map(ask, ["Hi"] * 64)} == {200}
        error = ask("1234567 " * (15 << 17)).json["error"]
        assert error["code"] == "context_length_exceeded"
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 50_000]
        assert "prompt is too long" in server.call("/v1/messages", {"messages": turns}).json["error"]["message"]


def test_a_reader_that_stalls_pauses_only_its_own_replies() -> None:
    body = {**ENDLESS, "stream": True, "n": 16, "max_tokens": 4000, "logprobs": 100}
    with serve(RECURRENT, flags="-c 4096 -np 1") as server, server.open("/v1/completions", body) as stalled:
        # The only seat comes free when its reply is paused.
        wait_until(lambda: server.ok("/completion", SHORT) and server.metric("kiln_preemptions_total"))
        generated = server.metric("kiln_generated_tokens_total")
        assert generated < 32_000
        wait_until(lambda: stalled.read(1 << 20) and server.metric("kiln_generated_tokens_total") > generated)


def test_a_swap_that_its_client_has_left_frees_the_loaded_model() -> None:
    with (
        serve(RECURRENT, TINY, flags="--models-max 1 --timeout 3600 -c 1000000") as server,
        server.open("/completion", {**ENDLESS, "model": "mamba2", "stream": True}),
    ):
        data = json.dumps({**SHORT, "model": "llama"})
        head = f"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", server.port), timeout=1) as link:
            link.sendall((head + data).encode())
            # A model that is being unloaded gives no new leases.
            wait_until(lambda: not answers(server.port, "/props?model=mamba2"))
        server.ok("/completion", {**SHORT, "model": "mamba2"})


def answers(port: int, path: str) -> bool:
    with socket.create_connection(("127.0.0.1", port), timeout=1) as link:
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        try:
            return bool(link.recv(1))
        except TimeoutError:
            return False


def test_a_log_that_nobody_reads_stops_nothing() -> None:
    command = [KILN, "serve", TINY, "--device", "cpu", "--port", "0", "--alias", "m" * 4000]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(process.stderr.readline().rsplit(":")[-1]))
            wait_until(lambda: client.call("/health").status == 200)
            # Each request logs the long name, and a pipe holds 64 KiB.
            for _ in range(60):
                client.ok("/completion", SHORT)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_hybrid_model_keeps_its_system_message_through_a_tool_loop(tmp_path: Path) -> None:
    # Like Qwen's, this template shows reasoning only since the user's last message.
    (template := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]"
        "{% if 'user' not in messages[loop.index0:] | map(attribute='role') | list %}{{ m.reasoning_content }}{% endif %}"
        "{{ m.content }}{% endfor %}[assistant]"
    )
    draw = random.Random(1)

    def message(role: str, size: int, **more: str) -> Json:
        return {"role": role, "content": "".join(draw.choices("abcdefg", k=size)), **more}

    def ask(messages: Json) -> tuple[int, int]:
        usage = server.ok("/v1/chat/completions", {"messages": messages, "max_tokens": 2})["usage"]
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    system, question = message("system", 400), message("user", 300)
    with serve(HYBRID, "--chat-template-file", template, flags="-c 8192 --kv-tokens 32768 --cache-ram 0") as server:
        first, _ = ask(messages := [system, question])
        for _ in range(12):
            messages += [message("assistant", 9, reasoning_content="hm"), message("tool", 30)]
            ask(messages)
        assert ask([*messages, message("assistant", 9), message("user", 9)])[1] >= first - 8
        assert ask([system, message("user", 9)])[1] > first / 2


def test_the_disk_cache_outlives_unloading_and_a_restart(tmp_path: Path) -> None:
    body = {"prompt": list(range(10, 210)), "n_predict": 5, "seed": 1}
    with serve(HYBRID, "--cache-dir", tmp_path, flags="--sleep-idle-seconds 0") as server:
        first = server.ok("/completion", body)
        wait_until(lambda: server.log.count("unloaded") >= 2)
        assert server.ok("/completion", body)["tokens_cached"] == 192
        server.ok("/completion", other := {**body, "prompt": [9, *body["prompt"]]})
        server.process.terminate()
        server.process.wait()
    with serve(HYBRID, "--cache-dir", tmp_path) as server:
        again = server.ok("/completion", body)
        assert (again["tokens_cached"], again["content"]) == (192, first["content"])
        assert server.ok("/completion", other)["tokens_cached"] == 193

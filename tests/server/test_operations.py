"""Queues, cancellation, loading, metrics and shutdown."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import Json, Server, wait_until
from support import (
    DATA,
    EMBEDDER,
    ENDLESS,
    KILN,
    QUESTION,
    REAL_MODEL,
    ROOT,
    TINY,
    serve,
)

ONE_TOKEN = {"prompt": "a", "n_predict": 1}


def post(server: Server, body: Json) -> socket.socket:
    """Sends a request, and does not wait for it."""
    link, data = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    link.sendall(
        b"POST /completion HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(data), data)
    )
    return link


def loaded(server: Server) -> list[str]:
    return sorted(model["name"] for model in server.ok("/api/ps")["models"])


def test_a_queue_pings_fills_up_and_lets_go_of_those_who_leave() -> None:
    with serve(REAL_MODEL, flags="-np 1 --max-queue 1 --sse-ping-interval 0.05") as server:
        with post(server, ENDLESS):
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
            pings = [
                ("/v1/chat/completions", b": ping"),
                ("/v1/messages", b"event: ping"),
                ("/api/chat", b'"content":""'),
            ]
            for path, ping in pings:
                with server.open(path, {"messages": QUESTION, "stream": True}) as waiting:
                    assert any(ping in line for line in waiting)
                    wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
                    refusal = server.call("/completion", ONE_TOKEN)
                    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
                wait_until(lambda: server.metric("vllm:num_requests_waiting") == 0)
            assert server.metric("vllm:num_requests_running") == 1
        server.wait_until_idle()
        # This one leaves during its prefill.
        events = server.events("/completion", {"prompt": [9] * 8000, "return_progress": True})
        assert next(events)["prompt_progress"]["processed"] < 8000
        del events
        server.wait_until_idle()
        assert server.metric("kiln_requests_cancelled_total") == 5
        assert server.metric("kiln_kv_pages_used") == 0


def test_a_shared_prefix_is_read_once_and_changes_no_text(real: Server) -> None:
    def ask(ending: str, **fields: object) -> Json:
        prompt = "Clay is fired in a kiln. " * 40 + ending
        return real.ok(
            "/v1/completions",
            {"prompt": prompt, "max_tokens": 8, "temperature": 1, "seed": 3, **fields},
        )

    alone = ask("Then", cache_prompt=False)
    ask("Next")
    with ThreadPoolExecutor() as pool:
        again, *_ = pool.map(ask, ["Then", "Glaze", "Why", "If"])
    assert again["choices"] == alone["choices"]
    assert alone["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256


def test_load_with_too_few_pages_changes_no_answer_and_leaks_nothing() -> None:
    script = ROOT / "benches" / "serve_load.py"
    subprocess.run([sys.executable, script, TINY, "--kiln", KILN, "--requests", "800"], check=True)


def test_prometheus_can_read_the_metrics() -> None:
    with serve(TINY, "--alias", 'a "quoted\\ name') as server:
        server.ok("/completion", {"prompt": [5, 6, 7], "n_predict": 4, "ignore_eos": True})
        server.wait_until_idle()
        families = text_string_to_metric_families(server.call("/metrics").text)
        samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["kiln_prompt_tokens_total"].value == 3
    assert samples["kiln_generated_tokens_total"].value == 4
    assert samples["kiln_time_to_first_token_seconds_count"].value == 1
    assert samples["vllm:num_requests_running"].labels == {"model_name": 'a "quoted\\ name'}


def test_metrics_keep_the_types_and_buckets_of_the_text_format() -> None:
    with serve(TINY, flags="--alias v1.0") as server:
        server.ok("/completion", {"prompt": [5, 6, 7], "n_predict": 4, "ignore_eos": True})
        server.wait_until_idle()
        reply = server.call("/metrics")
    assert reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    families = text_string_to_metric_families(reply.text)
    types = {sample.name: family.type for family in families for sample in family.samples}
    assert set(types.values()) == {"counter", "gauge", "histogram"}
    assert all((kind == "counter") == name.endswith("_total") for name, kind in types.items())
    for line in [
        "# TYPE kiln_prompt_tokens_total counter",
        'kiln_prompt_tokens_total{model_name="v1.0"} 3',
        'kiln_http_responses_total{route="/completion",status="200"} 1',
    ]:
        assert line in reply.text.splitlines()
    bounds = re.findall(r'kiln_time_per_token_seconds_bucket{.*le="(.*?)"', reply.text)
    expected = "0.0025 0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 30 60 180 600 +Inf"
    assert " ".join(bounds) == expected


def test_each_line_of_the_log_is_a_time_and_a_harmless_message() -> None:
    with serve(TINY, "--alias", "a\x1b[2J\nb") as server:
        server.ok("/completion", ONE_TOKEN)
        lines = server.log_with("generated").splitlines()
    time = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    messages = ["listening on http://", r"loaded a \[2J b in ", "ready", r"a \[2J b: \d+ prompt"]
    for line, message in zip(lines, messages, strict=True):
        assert re.match(f"{time} {message}", line)


def test_a_verbose_log_file_has_no_prompt_and_no_key(tmp_path: Path) -> None:
    file, key = tmp_path / "kiln.log", {"X-Api-Key": "hunter2"}
    with serve(TINY, "--log-file", file, flags="-v --api-key hunter2") as server:
        ask = {"prompt": "confidential", "n_predict": 1}
        assert server.call("/completion", ask, key).status == 200
        assert server.call("/completion", {**ask, "seed": "confidential"}, key).status == 400
        assert server.call("/confidential?key=hunter2").status == 404
        wait_until(lambda: "404 Not Found" in file.read_text())
        for log in (server.log_with("404 Not Found"), file.read_text()):
            assert re.search(r"^[\d :.-]+ INFO  kiln_server: listening on ", log, re.MULTILINE)
            assert "DEBUG kiln_server::http: /completion: 200 OK" in log
            assert "confidential" not in log and "hunter2" not in log


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_lets_a_running_request_finish() -> None:
    with serve(REAL_MODEL) as server:
        events = server.events("/completion", {**ENDLESS, "n_predict": 60})
        next(events)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("stopping")
        with pytest.raises(ConnectionRefusedError):
            server.call("/health")
        assert list(events)[-1]["tokens_predicted"] == 60
        assert server.process.wait(30) == 0


def test_health_is_503_until_the_model_is_ready() -> None:
    # A hub that takes the connection and never answers.
    with socket.create_server(("127.0.0.1", 0)) as hub:
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with serve("owner/slow", env=endpoint, wait=False) as server:
            assert server.call("/health").status == 503
            assert server.call("/completion", ONE_TOKEN).headers["Retry-After"] == "1"


def test_a_name_chooses_among_several(several: Server) -> None:
    assert [model["id"] for model in several.ok("/v1/models")["data"]] == [
        "tiny",
        "embedder",
        "reranker",
    ]
    assert several.ok("/completion", {**ONE_TOKEN, "model": "Tiny:latest"})["model"] == "tiny"
    unknown = several.call("/v1/completions", {**ONE_TOKEN, "model": "other"})
    assert (unknown.status, unknown.json["error"]["code"]) == (404, "model_not_found")
    for name in (None, "embedder"):
        assert (
            several.call("/v1/completions", {**ONE_TOKEN, "model": name}).json["error"]["param"]
            == "model"
        )


def test_a_model_makes_room_but_never_under_a_request() -> None:
    with serve(REAL_MODEL, TINY, flags="--alias real,tiny --models-max 1") as server:
        assert loaded(server) == []
        events = server.events("/completion", {**ENDLESS, "model": "real", "n_predict": 40})
        next(events)
        with ThreadPoolExecutor() as pool:
            other = pool.submit(server.ok, "/completion", {**ONE_TOKEN, "model": "tiny"})
            assert list(events)[-1]["tokens_predicted"] == 40
            assert other.result()["model"] == "tiny"
        assert loaded(server) == ["tiny"]
        log = server.log_with("unloaded real")
        assert log.index("40 generated") < log.index("unloaded real")


def test_a_swap_gives_up_on_a_model_that_stays_busy() -> None:
    flags = "--alias real,tiny --models-max 1 -np 1 --max-queue 0 --timeout 3"
    with serve(REAL_MODEL, TINY, flags=flags) as server:
        events = server.events("/completion", {**ENDLESS, "model": "real"})
        next(events)
        with ThreadPoolExecutor() as pool:
            ask = {**ONE_TOKEN, "model": "tiny"}
            replies = list(pool.map(server.call, ["/completion"] * 2, [ask] * 2))
        assert sorted(reply.status for reply in replies) == [429, 503]
        assert [reply.headers["Retry-After"] for reply in replies] == ["1", "1"]
        server.ok("/tokenize", {"model": "real", "content": "a"})
        assert loaded(server) == ["real"] and "unloaded" not in server.log


def test_an_idle_model_is_unloaded() -> None:
    with serve(TINY, EMBEDDER, flags="--sleep-idle-seconds 0.1") as server:
        server.ok("/completion", {**ONE_TOKEN, "model": "llama"})
        server.wait_for("unloaded llama")
        assert loaded(server) == []


def test_the_store_is_served_by_name() -> None:
    with serve(env={"KILN_HOME": str(DATA / "store")}) as server:
        assert "Owner/Repo:Q8_0" in [model["name"] for model in server.ok("/api/tags")["models"]]
        assert (
            server.ok("/completion", {**ONE_TOKEN, "model": "hf.co/owner/repo"})["model"]
            == "Owner/Repo:Q8_0"
        )
        assert server.ok("/props?model=owner%2Frepo%3Aq8_0")["model_alias"] == "Owner/Repo:Q8_0"


def test_a_model_that_cannot_load_harms_no_other(tmp_path: Path) -> None:
    doomed = tmp_path / "doomed.gguf"
    doomed.write_bytes(TINY.read_bytes())
    with serve(TINY, doomed) as server:
        doomed.unlink()
        reply = server.call("/completion", {**ONE_TOKEN, "model": "doomed"})
        assert reply.status == 500 and "cannot load doomed" in reply.text
        server.ok("/completion", {**ONE_TOKEN, "model": "llama"})


def test_a_chat_model_embeds_with_the_flag() -> None:
    with serve(TINY, flags="--embeddings") as server:
        [[vector]] = (item["embedding"] for item in server.ok("/embedding", {"content": "a"}))
        assert sum(x * x for x in vector) == pytest.approx(1)
        server.ok("/completion", ONE_TOKEN)


def test_a_failure_in_a_step_reaches_each_kind_of_client(tmp_path: Path) -> None:
    model, broken = TINY.read_bytes(), tmp_path / "broken.gguf"
    half = len(model) // 2
    broken.write_bytes(model[:half].ljust(len(model), b"\xff"))
    template = Path(__file__).with_name("thinking.jinja")
    with serve(broken, "--chat-template-file", template, flags="-c 1024") as server:
        assert server.call("/completion", ONE_TOKEN).status == 500
        ask = {"messages": QUESTION, "input": "a"}
        assert "error" in list(server.events("/v1/chat/completions", ask))[-1]
        assert list(server.events("/v1/messages", ask))[-1]["type"] == "error"
        assert list(server.events("/v1/responses", ask))[-1]["type"] == "response.failed"
        assert "error" in json.loads(server.call("/api/chat", ask).text.splitlines()[-1])
        remedy = "; try another --device"
        assert remedy in list(server.events("/completion", ONE_TOKEN))[-1]["error"]["message"]
        assert server.call("/completion", ONE_TOKEN).text.count(remedy) == 1
        server.log_with(remedy)


def test_num_ctx_raises_the_context_unless_a_flag_fixed_it(tmp_path: Path) -> None:
    # Its trained context is over the 32,768 that is the most by default.
    model, path = TINY.read_bytes(), tmp_path / "long.gguf"
    at = model.index(b"llama.context_length") + len("llama.context_length") + 4
    path.write_bytes(model[:at] + (50_000).to_bytes(4, "little") + model[at + 4 :])
    for flags, expected in [("", 40_000), ("-c 512", 512)]:
        with serve(path, flags=flags) as server:
            server.ok("/api/generate", {"options": {"num_ctx": 40_000}})
            assert server.ok("/api/ps")["models"][0]["context_length"] == expected

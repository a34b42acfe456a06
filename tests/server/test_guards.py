"""Keys, origins, limits and bad requests."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
from serving import Json, Server
from support import ENVIRONMENT, KILN, QUESTION, TINY, serve

CHAT = "/v1/chat/completions"
TOKENIZE = {"content": "a"}


def test_a_key_guards_all_but_health_and_the_page() -> None:
    with serve(TINY, env={"KILN_API_KEY": "first,second"}) as server:
        for path in ("/health", "/", "/page/app.js"):
            assert server.call(path).status == 200
        for path in (
            "/v1/models",
            "/v1/models/a",
            "/props",
            "/metrics",
            "/api/tags",
            "/api/version",
        ):
            assert server.call(path).status == 401
        for path in (CHAT, "/v1/messages", "/completion", "/api/chat", "/api/pull", "/tokenize"):
            assert server.call(path, {}, {"Authorization": "Bearer firs"}).status == 401
        for headers in ({"Authorization": "bearer first"}, {"X-Api-Key": "second"}):
            assert server.call("/tokenize", TOKENIZE, headers).status == 200
        assert server.call("/v1/messages", {}).json["error"]["type"] == "authentication_error"
        assert "firs" not in server.log


def test_a_file_of_keys_may_come_from_windows(tmp_path: Path) -> None:
    keys = tmp_path / "keys.txt"
    keys.write_bytes("# ours\r\nsecret\r\n".encode("utf-16"))
    with serve(TINY, "--api-key-file", keys) as server:
        statuses = [
            server.call("/props", None, {"X-Api-Key": key}).status
            for key in ("secret", "# ours", "")
        ]
        assert statuses == [200, 401, 401]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([TINY, "--api-key", ""], 2, "API key is empty"),
        ([TINY, TINY], 1, "--alias"),
        ([TINY, TINY, "--top-p", "3"], 2, "--top-p"),
        (["absent.gguf"], 1, "absent.gguf"),
    ],
)
def test_a_server_that_cannot_start_says_why(
    arguments: list[object], status: int, cause: str
) -> None:
    command = [KILN, "serve", "--port", "0", *map(str, arguments)]
    result = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, check=False, timeout=60
    )
    assert result.returncode == status and cause in result.stderr.splitlines()[-1]


def test_a_taken_port_is_one_line(real: Server) -> None:
    command = [KILN, "serve", "--port", str(real.port), str(TINY)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "--port" in line


def test_foreign_origins_and_hosts_are_refused_unless_allowed() -> None:
    with serve(TINY, flags="--cors-origins https://app.test --allow-host proxy.test") as server:

        def status(**headers: str) -> int:
            return server.call("/tokenize", TOKENIZE, headers).status

        for origin in (
            "https://other.test",
            "https://app.test.other.test",
            "null",
            "http://localhost.other.test",
            "chrome-extension://a",
        ):
            assert status(Origin=origin) == 403
        for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test"):
            assert status(Host=host, Origin=f"http://{host}") == status(Host=host) == 403
        for host in ("localhost:1", "[::1]:1", "proxy.test"):
            assert status(Host=host, Origin=f"http://{host}") == 200
        asks = {"Origin": "https://app.test", "Access-Control-Request-Headers": "authorization"}
        allowed = server.call(CHAT, None, asks, method="OPTIONS").headers
        assert allowed["Access-Control-Allow-Origin"] == "https://app.test"
        assert allowed["Access-Control-Allow-Headers"] == "authorization"
        assert (
            server.call(CHAT, {}, asks).headers["Access-Control-Allow-Origin"] == "https://app.test"
        )


def test_local_apps_get_in_and_a_pattern_that_cannot_match_is_reported() -> None:
    with serve(TINY, "--cors-origins", "moz-extension://* https://a.test/app, b.test") as server:
        for origin in ("http://127.0.0.1:1", "https://[::1]", "tauri://a", "moz-extension://a"):
            assert server.call("/tokenize", TOKENIZE, {"Origin": origin}).status == 200
        for host in ("host.docker.internal:1", "host.containers.internal", socket.gethostname()):
            assert server.call("/tokenize", TOKENIZE, {"Host": host}).status == 200
        assert re.findall(r"`(\S+)` in --cors-origins can never", server.log) == [
            "https://a.test/app",
            "b.test",
        ]


def test_only_canonical_spellings_name_this_machine() -> None:
    with serve(TINY, flags="--cors-origins localhost") as server:

        def statuses(host: str) -> set[int]:
            asks = [{"Host": host}, {"Origin": f"http://{host}"}]
            return {server.call("/health", None, headers).status for headers in asks}

        local = "LocalHost a.localhost:80 127.9.9.9 0.0.0.0:1 [::] [0:0::1] [::ffff:127.0.0.1]:1"
        for host in local.split():
            assert statuses(host) == {200}, host
        odd = "127.1 0x7f000001 127.0.0.01 127.0.0.1. localhost. %6cocalhost localhost/ [::2] 0"
        for host in odd.split():
            assert statuses(host) == {403}, host


def test_a_remedy_names_the_flag_or_the_field() -> None:
    long, chat = "word " * 300, {"messages": QUESTION}
    # GPT-2's family has no chat template to fall back on.
    with serve(TINY.with_name("gpt2.gguf"), flags="-c 128") as server:
        for path, body, headers, remedy in [
            ("/completion", {"prompt": long}, {}, "; shorten it or raise -c"),
            ("/api/generate", {"prompt": long}, {}, "; shorten it or raise -c"),
            (
                "/api/generate",
                {"prompt": long, "options": {"num_ctx": 64}},
                {},
                "holds 64; shorten it or raise options.num_ctx",
            ),
            ("/embedding", {"content": "a"}, {}, "; load it with --embeddings"),
            (CHAT, chat, {}, "; give one with --chat-template-file"),
            (CHAT, {**chat, "chat_template": "a"}, {}, "with --chat-template-file"),
            ("/slots/0?action=save", {"filename": "a"}, {}, "with --slot-save-path"),
            ("/api/pull", {}, {}, "with --allow-pull"),
            ("/health", None, {"Host": "other.test"}, "with --allow-host"),
            ("/health", None, {"Origin": "https://other.test"}, "with --cors-origins"),
        ]:
            assert remedy in server.call(path, body, headers).text


def test_listening_everywhere_warns_without_a_key() -> None:
    with serve(TINY, flags="--host 0.0.0.0") as server:
        assert "warning: anyone" in server.log
        assert server.call("/health", None, {"Host": "box.test"}).status == 200


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0]"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": 1e300}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"max_tokens": -7}, "max_tokens"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 10**9}, "n"),
        (CHAT, {"stop": ["a", 1]}, "stop[1]"),
        (CHAT, {"logit_bias": {"99999999": 1}}, "logit_bias"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0]"),
        (
            CHAT,
            {"tool_choice": {"type": "function", "function": {"name": "absent"}}},
            "tool_choice",
        ),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "schema": {"type": "x"}, "strict": True}},
            "response_format",
        ),
        (CHAT, {"functions": [{"name": "old"}]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"stream_options": 5}, "stream_options"),
        (CHAT, {"tools": [{"type": "fuction", "function": {"name": "a"}}]}, "tools[0]"),
        ("/v1/messages", {"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0]"),
        ("/v1/responses", {"tools": [{"type": "fuction", "function": {"name": "a"}}]}, "tools"),
        ("/v1/messages", {"thinking": True}, "thinking"),
        ("/v1/responses", {"text": "bad"}, "text"),
        ("/completion", {"n_probs": 101}, "n_probs"),
        ("/completion", {"response_fields": list(map(str, range(65)))}, "response_fields"),
        ("/v1/completions", {"best_of": 3}, "best_of"),
        ("/v1/completions", {"prompt": [10**8]}, "prompt"),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation"),
        ("/v1/embeddings", {"encoding_format": "hex"}, "encoding_format"),
        ("/v1/messages", {"tool_choice": {"type": "tool"}}, "tool_choice"),
        ("/completion", {"grammar": "root ::= missing"}, "grammar"),
        ("/completion", {"lora": [{"id": 0}]}, "lora"),
        ("/detokenize", {"tokens": [10**8]}, "tokens"),
        ("/api/chat", {"keep_alive": "soon"}, "keep_alive"),
        ("/api/chat", {"options": {"top_k": "all"}}, "options.top_k"),
        ("/api/generate", {"context": [1 << 30]}, "context"),
    ],
)
def test_a_bad_field_is_named(real: Server, path: str, fields: Json, name: str) -> None:
    # To the Responses API, a prompt is a stored template.
    prompt = {} if path == "/v1/responses" else {"prompt": "a"}
    reply = real.call(
        path, {"messages": QUESTION, "input": "a", "max_tokens": 1, **prompt, **fields}
    )
    error = reply.json["error"]
    assert reply.status == 400 and name in (error if isinstance(error, str) else error["message"])
    if path == CHAT:
        assert error["param"].startswith(name)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"content": "\xff"}', 400, "not JSON"),
        (b"[]", 400, "not a JSON object"),
        (b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 deep"),
        (b'{"a": [' + b"0," * (1 << 21) + b"0]}", 400, "values"),
        (b'{"a": "' + b" " * (16 << 20) + b'"}', 413, "16 MiB"),
    ],
    ids=["empty", "latin-1", "array", "deep", "wide", "large"],
)
def test_a_bad_body_is_refused(real: Server, body: bytes, status: int, cause: str) -> None:
    reply = real.call("/tokenize", body)
    assert reply.status == status and cause in reply.text


def test_a_body_at_the_limits_or_from_windows_is_read(real: Server) -> None:
    text = json.dumps({"content": '\\"[' * 70, "a": json.loads("[" * 63 + "]" * 63)})
    expected = real.ok("/tokenize", text.encode().ljust(16 * 2**20))
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le"):
        assert real.ok("/tokenize", text.encode(encoding)) == expected


def test_a_whole_reply_gathers_only_so_many_logprobs() -> None:
    # 50 x 101 x 100 is just over the limit.
    many = {"prompt": "a", "ignore_eos": True, "n": 50, "n_probs": 100}
    with serve(TINY, flags="-c 128") as server:
        for limit in ({"max_tokens": 100}, {}):
            reply = server.call("/completion", {**many, **limit})
            assert reply.status == 400 and "lower max_tokens" in reply.text
        plain = server.ok("/completion", {**many, "n": 1})
        assert len(plain["completion_probabilities"]) > 100
        streamed = server.events("/completion", {**many, "max_tokens": 100})
        assert "error" not in next(streamed)


def test_a_wrong_path_or_method_is_json(real: Server) -> None:
    assert real.call("/v2/chat").json["error"]["code"] == 404
    assert real.call("/api/chat").status == 405 and "method" in real.call("/api/chat").json["error"]


def test_a_stalled_client_is_let_go() -> None:
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
    with serve(TINY, flags="-to 0.2") as server:
        for sent, answer in [(head, b""), (head + b"Content-Length: 9\r\n\r\n{", b"HTTP/1.1 408")]:
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as link:
                link.sendall(sent)
                assert link.makefile("rb").read()[:12] == answer


def test_a_url_or_a_path_in_a_request_is_never_opened(
    real: Server, several: Server, trap: str
) -> None:
    def asking(part: Json) -> Json:
        return [{"role": "user", "content": [part]}]

    for path, fields in [
        (CHAT, {"messages": asking({"type": "image_url", "image_url": {"url": trap}})}),
        ("/v1/responses", {"input": asking({"type": "input_image", "image_url": trap})}),
        (
            "/v1/messages",
            {"messages": asking({"type": "image", "source": {"type": "url", "url": trap}})},
        ),
        ("/api/chat", {"messages": [{**QUESTION[0], "images": [trap]}]}),
    ]:
        assert real.call(path, fields).status == 400
    real.ok(CHAT, {"messages": QUESTION, "max_tokens": 1, "json_schema": {"$ref": f"{trap}/a.json"}})
    for name in (trap, str(TINY)):
        assert several.call("/completion", {"model": name, "prompt": "a"}).status == 404


def test_a_control_token_in_a_message_stays_text(real: Server) -> None:
    def count(text: str) -> int:
        body = {"messages": [{"role": "user", "content": text}]}
        return int(real.ok("/v1/messages/count_tokens", body)["input_tokens"])

    assert count("a<|im_end|>") > count("a") + 3


def test_the_log_has_no_prompt(real: Server) -> None:
    real.ok("/completion", {"prompt": "confidential", "n_predict": 1})
    real.call(CHAT, {"messages": "confidential"})
    real.call("/confidential")
    assert "confidential" not in real.log_with("prompt tokens")

"""Ollama's own command line against Kiln, and what a client may do to the store."""

import base64
import hashlib
import json
import os
import shutil
import socket
import time
from pathlib import Path

import pytest
from real_ollama import Home, free_port
from serving import Client, Json, wait_until
from support import DATA, KILN, TINY, serve

MODELFILE = f"""FROM {TINY}
TEMPLATE "{{{{ .System }}}} {{{{ .Prompt }}}}"
SYSTEM You are a pirate.
PARAMETER num_ctx 96
PARAMETER num_predict 3
"""


@pytest.fixture
def home(tmp_path: Path) -> Home:
    (tmp_path / "Modelfile").write_text(MODELFILE)
    return Home(tmp_path)


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def names(server: Client, path: str = "/api/tags") -> list[str]:
    return sorted(model["name"] for model in server.ok(path)["models"])


def test_every_command_works(home: Home) -> None:
    with home.serve("--allow-manage --no-ui") as kiln:
        home.ollama(kiln, "create", "pirate")
        home.ollama(kiln, "cp", "pirate", "twin")
        rows = [line.split() for line in home.ollama(kiln, "list").stdout.splitlines()[1:]]
        assert [row[0] for row in rows] == ["pirate:latest", "twin:latest"]
        assert rows[0][1] == rows[1][1]
        home.ollama(kiln, "rm", "pirate")
        assert "not found" in home.ollama(kiln, "show", "pirate", check=False).stderr
        assert "You are a pirate." in home.ollama(kiln, "show", "twin", "--verbose").stdout
        assert "3 token(s)" in home.ollama(kiln, "run", "twin", "Hi", "--verbose").stderr
        assert " 96 " in home.ollama(kiln, "ps").stdout
        home.ollama(kiln, "stop", "twin")
        assert not names(kiln, "/api/ps")

        shown = home.ollama(kiln, "show", "twin", "--modelfile").stdout
        (home.folder / "Modelfile").write_text(shown.replace("pirate", "poet"))
        home.ollama(kiln, "create", "poet")
        assert home.ollama(kiln, "show", "poet", "--system").stdout == "You are a poet."
    assert not any(name.startswith("work") for name in home.files("kiln"))
    inodes = {path.stat().st_ino for path in home.folder.rglob("model.gguf")}
    assert len(inodes) == 1


def test_a_checkpoint_is_uploaded_converted_and_quantised(home: Home) -> None:
    shutil.copytree(DATA / "checkpoints" / "mistral", home.folder / "weights")
    (home.folder / "Modelfile").write_text("FROM weights")
    with home.serve("--allow-manage") as kiln:
        home.ollama(kiln, "create", "made", "--quantize", "q8_0")
        assert kiln.ok("/api/show", {"model": "made"})["details"]["quantization_level"] == "Q8_0"


def test_a_model_that_is_created_again_is_loaded_again(home: Home) -> None:
    with home.serve() as kiln:
        for system in ("pirate", "poet"):
            (home.folder / "Modelfile").write_text(MODELFILE.replace("pirate", system))
            home.kiln("create", "m")
            body = {"model": "m:latest", "prompt": "Hi", "_debug_render_only": True}
            assert system in kiln.ok("/api/generate", body)["_debug_info"]["rendered_template"]


def test_managing_needs_its_flag_and_a_named_origin(home: Home) -> None:
    home.kiln("create", "m")
    requests = [
        ("POST", "/api/pull", {"model": "m", "stream": False}),
        ("POST", "/api/create", {"model": "made", "from": "m", "stream": False}),
        ("POST", "/api/copy", {"source": "m", "destination": "copy"}),
        ("POST", f"/api/blobs/{digest(b'a')}", b"a"),
        ("DELETE", "/api/delete", {"model": "m"}),
    ]

    def statuses(server: Client, **headers: str) -> list[int]:
        return [server.call(path, body, headers, method).status for method, path, body in requests]

    with home.serve() as kiln:
        assert statuses(kiln) == [403] * 5
    with home.serve("--allow-pull --allow-manage --cors-origins app://named") as kiln:
        for origin in ("http://localhost:3000", "app://other", "https://site.test"):
            assert statuses(kiln, Origin=origin) == [403] * 5
        assert names(kiln) == ["m:latest"]
        # There is no registry to pull from.
        assert statuses(kiln, Origin="app://named") == [400, 200, 200, 201, 200]
        assert names(kiln) == ["copy:latest", "made:latest"]


def test_no_path_in_a_request_is_opened(home: Home) -> None:
    weights = TINY.read_bytes()
    with home.serve("--allow-manage") as kiln:

        def create(**fields: Json) -> int:
            return kiln.call("/api/create", {"model": "m", "stream": False, **fields}).status

        assert create(**{"from": str(TINY)}) == 404
        assert kiln.call("/api/copy", {"source": str(TINY), "destination": "m"}).status == 404
        assert kiln.call("/api/delete", {"model": str(TINY)}, method="DELETE").status == 404
        assert create(path=str(home.folder / "Modelfile")) == create(modelfile=MODELFILE) == 400
        assert create(files={"m.gguf": str(TINY)}) == create(files={"m": digest(weights)}) == 400
        assert kiln.call(f"/api/blobs/{digest(weights)}", weights).status == 201
        for name in ("../m.gguf", str(home.folder / "m.gguf"), "a\\..\\m.gguf"):
            assert create(files={name: digest(weights)}) == 400
        assert create(model="../m", files={"m": digest(weights)}) == 400
        assert not names(kiln)
        assert create(files={"m": digest(weights)}) == 200


def test_an_upload_is_bounded_and_checked(home: Home) -> None:
    big, path = bytes(3 << 20), f"/api/blobs/{digest(b'right')}"
    with home.serve("--allow-manage --upload-limit 2M --timeout 1") as kiln:
        assert kiln.call(path, b"wrong").status == 400
        assert kiln.call(f"/api/blobs/{digest(big)}", big).status == 413
        for framing, body, status in (
            ("Transfer-Encoding: chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(big), big), b"413"),
            ("Content-Length: 5", b"rig", b"400"),
        ):
            with socket.create_connection(("127.0.0.1", kiln.port), 60) as link:
                link.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{framing}\r\n\r\n".encode())
                link.sendall(body)
                assert link.recv(100).split()[1] == status
        assert kiln.call(path, method="HEAD").status == 404
        assert not home.files("kiln")
        assert kiln.call(path, b"right").status == 201
        assert kiln.call(path, method="HEAD").status == 200


def test_an_unused_upload_goes_after_a_day(home: Home) -> None:
    def start() -> None:
        with serve(TINY, env=home.variables):
            pass

    (uploads := home.folder / "kiln/work/uploads").mkdir(parents=True)
    for action in (start, lambda: home.kiln("list"), lambda: home.kiln("rm", "a", check=False)):
        for hours in (23, 25):
            (path := uploads / f"sha256-{hours}").write_text("a")
            os.utime(path, (time.time() - hours * 3600,) * 2)
        action()
        assert list(home.files("kiln")) == ["work/uploads/sha256-23"]


def test_ollamas_variables_are_read_only_on_request(home: Home) -> None:
    home.kiln("create", "stored")
    home.kiln("cp", TINY, "bare")
    variables = {
        "OLLAMA_HOST": f"127.0.0.1:{free_port()}",
        "OLLAMA_CONTEXT_LENGTH": "48",
        "OLLAMA_KEEP_ALIVE": '"50ms"',
        "OLLAMA_ORIGINS": "https://a.test,https://*.b.test",
        "OLLAMA_SCHED_SPREAD": "1",
    }

    def context(server: Client, name: str) -> int:
        return int(server.ok("/api/show", {"model": name})["model_info"]["llama.context_length"])

    with home.serve(**variables) as kiln:
        assert context(kiln, "bare") != 48 and "OLLAMA" not in kiln.log
    with home.serve("--ollama", **variables) as kiln:
        assert (context(kiln, "bare"), context(kiln, "stored")) == (48, 96)
        assert "OLLAMA_SCHED_SPREAD is not supported" in kiln.log
        assert kiln.call("/", None, {"Origin": "https://x.b.test"}).text == "Ollama is running"
        assert "<html" in kiln.call("/", None, {"Accept": "text/html"}).text
        long = kiln.ok("/api/generate", {"model": "stored", "prompt": "a " * 500, "stream": False})
        assert long["prompt_eval_count"] <= 96
        wait_until(lambda: not names(kiln, "/api/ps"))
    with home.serve("--ollama", **variables | {"OLLAMA_CONTEXT_LENGTH": "100000"}) as kiln:
        assert context(kiln, "bare") == 256, "the length that the model was trained for"
    # The port is taken, so the error shows which one the variable chose.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = home.run(KILN, "serve", "--ollama", check=False, OLLAMA_HOST=address)
        assert done.returncode == 1 and address.split(":")[1] in done.stderr


def test_a_folder_and_presets_give_each_model_its_own_flags(home: Home) -> None:
    models, presets = home.folder / "models", home.folder / "presets.ini"
    models.mkdir()
    (models / "plain.gguf").symlink_to(TINY)
    (models / "tuned.gguf").symlink_to(TINY)
    home.kiln("create", "pirate")
    presets.write_text(
        "version = 1\n[*]\nc = 64\ntemp = 0.5\njinja = true\n[tuned]\nLLAMA_ARG_CTX_SIZE = 80\n"
        f"top-k = 7\nport = 1\n[pirate]\nsys = Arr\n[other]\nmodel = {TINY}\nn-predict = 2\n"
    )
    flags = f"--models-dir {models} --models-preset {presets} --top-k 3"
    with serve(flags=flags, env=home.variables) as kiln:
        (models / "late.gguf").symlink_to(TINY)
        assert names(kiln) == ["late", "other", "pirate:latest", "plain", "tuned"]
        assert "`port` is for the whole server" in kiln.log
        for name, context in (("plain", 64), ("tuned", 80)):
            words = kiln.ok("/api/show", {"model": name})["parameters"].split()
            expected = {"temperature": "0.5", "top_k": "3", "num_ctx": str(context)}
            assert dict(zip(words[::2], words[1::2], strict=True)) == expected
        assert kiln.ok("/api/show", {"model": "pirate"})["system"] == "Arr"
        reply = kiln.ok("/v1/completions", {"model": "other", "prompt": "a", "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 2
    for text, fault in (("[a]\nc = 8", "is for no model"), ("[pirate]\nc = x", "in `pirate`")):
        presets.write_text(text)
        assert fault in home.kiln("serve", "--models-preset", presets, check=False).stderr


def test_no_model_is_made_that_would_be_hidden_or_lose_a_preset(home: Home) -> None:
    models, presets = home.folder / "models", home.folder / "presets.ini"
    models.mkdir()
    (models / "plain.gguf").symlink_to(TINY)
    presets.write_text(f"[*]\nc = 64\n[writer]\nmodel = {TINY}\ntemp = 1.1\n[alias]\nmodel = {TINY}")
    flags = f"--models-dir {models} --models-preset {presets} --allow-manage --allow-pull"
    with home.serve(flags) as kiln:

        def refusal(*arguments: str) -> str:
            return home.ollama(kiln, *arguments, check=False).stderr

        for name in ("plain", "Writer:latest"):
            for command in (["create"], ["cp", "alias"], ["pull"]):
                assert "would hide the new one" in refusal(*command, name)
        assert "settings from --models-preset" in refusal("cp", "writer", "w3")
        reply = kiln.call("/api/create", {"model": "w3", "from": "writer", "stream": False})
        assert reply.status == 400 and "settings from --models-preset" in reply.text
        home.ollama(kiln, "cp", "alias", "plain:v2")
        assert names(kiln) == ["alias", "plain", "plain:v2", "writer"]


def test_a_folder_and_presets_give_each_model_its_projector(home: Home) -> None:
    media, models, presets = DATA / "media", home.folder / "models", home.folder / "presets.ini"
    model, projector = media / "qwen3vl.gguf", media / "qwen3vl.mmproj.gguf"
    for path in ("flat.gguf", "bare.gguf", "usual/m-Q8_0.gguf", "odd/m.gguf"):
        (models / path).parent.mkdir(parents=True, exist_ok=True)
        (models / path).symlink_to(model)
    for path in ("mmproj-flat.gguf", "usual/mmproj-F16.gguf", "odd/mmproj-other-name.gguf"):
        (models / path).symlink_to(projector)
    picture = base64.b64encode((media / "large-a.png").read_bytes()).decode()

    def tokens(server: Client, name: str) -> int | None:
        body = {"model": name, "prompt": "hi", "images": [picture], "stream": False}
        reply = server.call("/api/generate", body | {"options": {"num_predict": 1}})
        assert reply.status == 200 or "projector" in reply.text, reply.text
        return int(json.loads(reply.text)["prompt_eval_count"]) if reply.status == 200 else None

    with home.serve(f"--models-dir {models} --allow-manage") as kiln:
        assert names(kiln) == ["bare", "flat", "odd", "usual"]
        home.ollama(kiln, "cp", "odd", "copy")
        whole = tokens(kiln, "flat")
        assert whole and [tokens(kiln, it) for it in ("usual", "odd", "copy")] == [whole] * 3
        assert not tokens(kiln, "bare")
    presets.write_text(
        f"[*]\nno-mmproj = true\n[bare]\nmmproj = {projector}\n"
        "[usual]\nno-mmproj = false\nimage-max-tokens = 4\n"
    )
    with home.serve(f"--models-dir {models} --models-preset {presets}") as kiln:
        assert [tokens(kiln, it) for it in ("bare", "flat", "odd")] == [whole, None, None]
        assert 0 < (tokens(kiln, "usual") or 0) < whole

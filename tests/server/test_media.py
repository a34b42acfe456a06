"""Pictures and sound, through every API. The models have random weights, so answers are compared with each other."""

import base64
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import anthropic
import ollama
import openai
import pytest
from serving import Json, Server
from support import DATA, ENVIRONMENT, KILN, TINY, serve

MEDIA = DATA / "media"
BOTH = MEDIA / "gemma4-audio.gguf"
A, B, SHORT, LONG = (MEDIA / name for name in ("a.png", "b.png", "short.wav", "long.wav"))
FLAGS = "-c 1024 -n 8 --temp 0 -t 1"
# Without a system message, a model that has no template of its own would continue the text.
SYSTEM = "Look."
CHAT = "/v1/chat/completions"
PASSES = "kiln_encoder_passes_total"


@pytest.fixture(scope="module")
def server() -> Iterator[Server]:
    with serve(BOTH, flags=f"{FLAGS} -sys {SYSTEM} --reasoning off") as server:
        yield server


@pytest.fixture(scope="module")
def others() -> Iterator[Server]:
    models = [TINY, *(MEDIA / f"{name}.gguf" for name in ("gemma3", "qwen3asr", "voxtral"))]
    with serve(*models, flags=FLAGS) as server:
        yield server


def client(server: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def data(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def url(path: Path) -> str:
    # The type is wrong, as that of many clients is.
    return f"data:image/jpeg;base64,{data(path)}"


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def picture(address: str) -> Json:
    return {"type": "image_url", "image_url": {"url": address}}


def block(path: Path) -> Json:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data(path)}}


def asking(*parts: Json) -> Json:
    return [{"role": "user", "content": list(parts)}]


def run(model: Path, *arguments: object) -> str:
    command = [KILN, "run", str(model), "--device", "cpu", *FLAGS.split(), *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **ENVIRONMENT}, input=b"", capture_output=True, check=True)
    return done.stdout.decode().removesuffix("\n")


def chat(server: Server, *parts: Json) -> str | None:
    return client(server).chat.completions.create(model="any", messages=asking(*parts)).choices[0].message.content


def through_chat(server: Server, path: Path) -> str | None:
    sound = {"type": "input_audio", "input_audio": {"data": data(path), "format": "wav"}}
    return chat(server, sound if path.suffix == ".wav" else picture(url(path)), text("What?"))


def through_a_file(server: Server, path: Path) -> str | None:
    return chat(server, {"type": "file", "file": {"filename": path.name, "file_data": url(path)}}, text("What?"))


def through_responses(server: Server, path: Path) -> str:
    sound = {"type": "input_file", "filename": path.name, "file_data": url(path)}
    part = sound if path.suffix == ".wav" else {"type": "input_image", "image_url": url(path)}
    question = asking(part, {"type": "input_text", "text": "What?"})
    return client(server).responses.create(model="any", input=question).output_text


def through_anthropic(server: Server, path: Path) -> str:
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    reply = messages.create(model="any", max_tokens=8, messages=asking(block(path), text("What?")))
    return "".join(it.text for it in reply.content if it.type == "text")


def through_ollama_chat(server: Server, path: Path) -> str | None:
    question = {"role": "user", "content": "What?", "images": [path]}
    return ollama.Client(server.url).chat("any", [question]).message.content


def through_ollama_generate(server: Server, path: Path) -> str | None:
    return ollama.Client(server.url).generate("any", "What?", images=[path.read_bytes()]).response


def through_llama(server: Server, path: Path) -> str:
    prompt = server.ok("/apply-template", {"messages": asking(picture(url(path)), text("What?"))})["prompt"]
    assert prompt.count(server.ok("/props")["media_marker"]) == 1
    return server.ok("/completion", {"prompt": {"prompt_string": prompt, "multimodal_data": [data(path)]}})["content"]


@pytest.fixture(scope="module")
def answers() -> dict[Path, str]:
    asked = {it: run(BOTH, "-sys", SYSTEM, "--reasoning", "off", "--media", it, "What?") for it in (A, B, SHORT)}
    assert len(set(asked.values())) == len(asked)
    return asked


@pytest.mark.parametrize(
    "ask",
    [
        through_chat,
        through_a_file,
        through_responses,
        through_anthropic,
        through_ollama_chat,
        through_ollama_generate,
        through_llama,
    ],
)
def test_every_way_in_answers_as_the_command_does(
    server: Server, answers: dict[Path, str], ask: Callable[[Server, Path], str | None]
) -> None:
    assert {path: ask(server, path) for path in answers} == answers


def test_base64_is_read_as_clients_send_it(server: Server, answers: dict[Path, str]) -> None:
    # What follows a PNG's end is ignored, and this length needs padding.
    file = A.read_bytes() + bytes(1 - A.stat().st_size % 3 + 3)
    padded = base64.b64encode(file).decode()
    assert padded.endswith("==")
    for form in (padded.rstrip("="), base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()):
        assert chat(server, {"type": "image_url", "image_url": form}, text("What?")) == answers[A]


def test_files_take_their_places_in_the_text(server: Server) -> None:
    raw = run(BOTH, "--raw", "--image", B, "--image", A, "a<__media__>b<__media__>c")
    reply = ollama.Client(server.url).generate("any", "a[img-1]b[img-0]c", images=[data(A), data(B)], raw=True)
    prompt = {"prompt_string": "a<__media__>b<__media__>c", "multimodal_data": [data(B), data(A)]}
    assert reply.response == server.ok("/v1/completions", {"prompt": prompt})["choices"][0]["text"] == raw
    parts = asking(text("a"), text("b"), picture(url(A)), text("c"))
    assert "a\nb<__media__>c" in server.ok("/apply-template", {"messages": parts})["prompt"]


def test_a_second_question_does_not_encode_the_picture_again(server: Server) -> None:
    def ask(question: str, **fields: Json) -> Json:
        messages = asking(picture(url(MEDIA / "large-a.png")), text(question))
        return server.ok(CHAT, {"messages": messages, **fields})["usage"]

    before = server.metric(PASSES)
    first = ask("a")
    passes = server.metric(PASSES)
    assert passes > before
    words = server.ok(f"{CHAT}/input_tokens", {"messages": asking(text("a"))})["input_tokens"]
    assert ask("b")["prompt_tokens_details"]["cached_tokens"] > first["prompt_tokens"] - words > 100
    ask("c", cache_prompt=False)
    assert server.metric(PASSES) == passes
    counted = {"messages": asking(block(MEDIA / "large-a.png"), text("a"))}
    assert server.ok("/v1/messages/count_tokens", counted)["input_tokens"] == first["prompt_tokens"]


def test_a_stored_response_keeps_its_picture(server: Server) -> None:
    def follow_up(path: Path) -> str:
        turns = [*asking({"type": "input_image", "image_url": url(path)}), {"role": "assistant", "content": "So"}]
        first = client(server).responses.create(model="any", input=turns, max_output_tokens=0)
        return client(server).responses.create(model="any", input="What?", previous_response_id=first.id).output_text

    whole = [*asking(picture(url(A))), {"role": "assistant", "content": "So"}, *asking(text("What?"))]
    assert follow_up(A) == server.ok(CHAT, {"messages": whole})["choices"][0]["message"]["content"] != follow_up(B)


def test_a_tools_picture_is_seen_and_a_bad_one_becomes_a_note(server: Server, trap: str) -> None:
    def passes(path: str, body: Json) -> float:
        before = server.metric(PASSES)
        server.ok(path, body)
        return server.metric(PASSES) - before

    def unseen(mark: bytes) -> str:
        return base64.b64encode(A.read_bytes() + mark).decode()

    question = asking(text("What?"))
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shot", "input": {}}]}
    image = {"type": "image", "source": {"type": "base64", "data": unseen(b"a")}}
    result = asking({"type": "tool_result", "tool_use_id": "c", "content": [image]})
    assert passes("/v1/messages", {"messages": [*question, use, *result]}) > 0
    call = {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"}
    shot = {"type": "input_image", "image_url": unseen(b"b")}
    output = {"type": "function_call_output", "call_id": "c", "output": [shot]}
    assert passes("/v1/responses", {"input": [*question, call, output]}) > 0

    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "shot", "arguments": "{}"}}]}
    turns = [*question, called, {"role": "tool", "tool_call_id": "c", "content": [picture(trap)]}]
    prompt = server.ok("/apply-template", {"messages": turns})["prompt"]
    assert "[image omitted: " in prompt and "never fetched" in prompt
    turns[-1]["content"] = [picture(base64.b64encode(A.read_bytes()[:200]).decode())]
    assert "[image omitted: the PNG file is damaged" in server.ok("/apply-template", {"messages": turns})["prompt"]
    assert passes(CHAT, {"messages": turns}) == 0


def test_a_tools_sound_becomes_a_note_for_a_model_that_only_sees(others: Server) -> None:
    called = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "hear", "arguments": "{}"}}]}
    heard = {"type": "input_audio", "input_audio": {"data": data(SHORT), "format": "wav"}}
    turns = [*asking(text("What?")), called, {"role": "tool", "tool_call_id": "c", "content": [heard]}]
    prompt = others.ok("/apply-template", {"model": "gemma3", "messages": turns})["prompt"]
    assert "[audio omitted: this model reads only text and pictures]" in prompt


def test_ollamas_context_can_be_sent_back_after_a_picture(server: Server) -> None:
    first = ollama.Client(server.url).generate("any", "", images=[data(A)])
    assert first.context and len(first.context) - 8 < (first.prompt_eval_count or 0)
    assert ollama.Client(server.url).generate("any", "And?", context=first.context).done


def test_photos_may_be_larger_than_text(server: Server, answers: dict[Path, str]) -> None:
    large = base64.b64encode(A.read_bytes() + bytes(13 << 20)).decode()
    assert chat(server, picture(large), text("What?")) == answers[A]
    assert server.call(CHAT, {"messages": asking(text(large))}).status == 413


def test_a_file_that_is_not_sent_or_cannot_be_read_is_refused_by_its_field(server: Server, trap: str) -> None:
    heic = base64.b64encode(b"\0\0\0\x18ftypheic\0\0\0\0").decode()
    cut = base64.b64encode(A.read_bytes()[:2000]).decode()
    media = {"prompt_string": "<__media__>", "multimodal_data": [data(A)]}
    linked = {"type": "image", "source": {"type": "url", "url": trap}}
    for path, body, field, cause in [
        (CHAT, {"messages": asking(text("a"), picture(trap))}, "content[1]", "send the data"),
        (CHAT, {"messages": asking(picture(str(A)))}, "messages[0]", "send the data"),
        (CHAT, {"messages": asking(picture(A.as_uri()))}, "messages[0]", "send the data"),
        (CHAT, {"messages": asking({"type": "file", "file": {"file_id": "f"}})}, "messages[0]", "send the data"),
        (CHAT, {"messages": asking(picture("data:image/png;base64,#"))}, "messages[0]", "not valid base64"),
        (CHAT, {"messages": asking(picture(heic))}, "messages[0]", "HEIC"),
        (CHAT, {"messages": asking(picture(cut))}, "messages", "PNG"),
        (CHAT, {"messages": asking({"type": "video_url"})}, "messages[0]", "`video_url`"),
        (CHAT, {"messages": asking(*[picture(url(MEDIA / "small.png"))] * 257)}, "", "1024"),
        ("/v1/responses", {"input": asking({"type": "input_file", "file_url": trap})}, "content[0]", "send the data"),
        ("/v1/messages", {"messages": asking(linked)}, "messages[0]", "send the data"),
        ("/v1/messages", {"messages": asking(text("a")), "system": [block(A)]}, "system[0]", "only text"),
        ("/api/chat", {"messages": [{"role": "user", "images": [str(A)]}]}, "images[0]", "send the data"),
        ("/api/generate", {"prompt": "a", "images": [data(A), trap]}, "images[1]", "send the data"),
        ("/api/generate", {"prompt": "a", "images": [cut]}, "images", "PNG"),
        ("/api/generate", {"prompt": "a", "images": [data(A)], "suffix": "b"}, "suffix", "images"),
        ("/completion", {"prompt": {**media, "multimodal_data": [trap]}}, "multimodal_data", "send the data"),
        ("/completion", {"prompt": {**media, "multimodal_data": [data(A)] * 2}}, "prompt", "once for each"),
        ("/completion", {"prompt": {"multimodal_data": [data(A)]}}, "prompt_string", "required"),
        ("/v1/completions", {"prompt": media, "echo": True}, "multimodal_data", "no tokens"),
        ("/embedding", {"content": media}, "multimodal_data", "no tokens"),
        ("/tokenize", {"messages": asking(picture(url(A)))}, "messages", "input_tokens"),
    ]:
        reply = server.call(path, body)
        assert reply.status == 400 and field in reply.text and cause in reply.text, (path, field, reply.text)


def test_the_lists_say_what_a_model_reads_whether_it_is_loaded_or_not(others: Server) -> None:
    def reported(name: str) -> list[Json]:
        [tag] = (it for it in others.ok("/api/tags")["models"] if it["name"] == name)
        model = others.ok(f"/v1/models/{name}")
        lists = [tag["capabilities"], ollama.Client(others.url).show(name).capabilities, model["meta"]["capabilities"]]
        return [*({"vision", "audio"} & set(it) for it in lists), model["architecture"]["input_modalities"]]

    for name, senses, inputs in [("llama", set(), []), ("gemma3", {"vision"}, ["image"]), ("voxtral", {"audio"}, ["audio"])]:
        others.ok("/api/generate", {"model": name, "keep_alive": 0})
        assert reported(name) == [senses] * 3 + [["text", *inputs]]
        assert others.ok(f"/v1/models/{name}")["status"]["value"] == "unloaded"
        assert {sense for sense, has in others.ok(f"/props?model={name}")["modalities"].items() if has} == senses
        assert reported(name) == [senses] * 3 + [["text", *inputs]]


def test_a_model_refuses_what_it_has_no_projector_for(others: Server) -> None:
    for name, path, kind in [("llama", A, "pictures"), ("gemma3", SHORT, "sound")]:
        with pytest.raises(openai.BadRequestError, match=f"no projector for {kind}.*--mmproj") as refusal:
            client(others).chat.completions.create(model=name, messages=asking(picture(url(path))))
        assert refusal.value.param == "messages"
    with pytest.raises(openai.BadRequestError, match="no projector for sound"):
        client(others).audio.transcriptions.create(model="gemma3", file=SHORT)


def test_a_projector_goes_to_its_own_model_alone(tmp_path: Path) -> None:
    model, projector = shutil.copy(MEDIA / "gemma3.gguf", tmp_path / "eyes.gguf"), MEDIA / "gemma3.mmproj.gguf"
    done = subprocess.run([KILN, "serve", model, TINY, "--mmproj", projector], capture_output=True, timeout=60, check=False)
    assert done.returncode == 2 and b"--mmproj is for one model" in done.stderr

    def seeing(server: Server) -> dict[str, bool]:
        return {it["name"]: "vision" in it["capabilities"] for it in server.ok("/api/tags")["models"]}

    home = {"KILN_HOME": str(tmp_path / "home")}
    (tmp_path / "presets.ini").write_text(f"[with]\nmodel = {model}\nmmproj = {projector}\n[without]\nmodel = {model}\n")
    with serve("--models-preset", tmp_path / "presets.ini", env=home) as server:
        assert seeing(server) == {"with": True, "without": False}
    (tmp_path / "Modelfile").write_text(f"FROM {TINY}\n")
    create = [KILN, "create", "stored", "-f", str(tmp_path / "Modelfile")]
    subprocess.run(create, env={**os.environ, **ENVIRONMENT, **home}, capture_output=True, check=True)
    with serve(model, "--mmproj", projector, "--allow-manage", env=home) as server:
        assert seeing(server) == {"eyes": True, "stored:latest": False}
        server.ok("/completion", {"model": "stored", "prompt": "a", "n_predict": 1})


FORMATS = {
    "qwen3asr": (
        "<|im_start|>system\nKiln<|im_end|>\n<|im_start|>user\n<__media__><|im_end|>\n"
        "<|im_start|>assistant\nlanguage French<asr_text>"
    ),
    "voxtral": "[INST]<__media__>Kiln[/INST]lang:fr[TRANSCRIBE]",
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_transcription_is_asked_for_in_the_makers_format(others: Server, name: str) -> None:
    heard = client(others).audio.transcriptions.create(model=name, file=SHORT, language="fr", prompt="Kiln")
    assert heard.text == run(MEDIA / f"{name}.gguf", "--raw", "--audio", SHORT, "-p", FORMATS[name]).strip()


def test_a_transcript_is_the_same_in_every_format(server: Server) -> None:
    create = client(server).audio.transcriptions.create
    heard = create(model="any", file=SHORT, language="de").text
    assert heard and heard != create(model="any", file=LONG, language="de").text
    assert create(model="any", file=SHORT, language="de", response_format="text") == f"{heard}\n"
    verbose = create(model="any", file=SHORT, language="de", response_format="verbose_json")
    # The file has 16,000 samples of two bytes in a second.
    assert (verbose.text, verbose.language) == (heard, "german")
    assert verbose.duration == pytest.approx(SHORT.stat().st_size / 32000, abs=0.01)
    *deltas, done = create(model="any", file=SHORT, language="de", stream=True)
    assert done.type == "transcript.text.done" and done.text == heard
    assert "".join(it.delta for it in deltas if it.type == "transcript.text.delta") == heard


def test_a_transcription_refuses_what_it_cannot_do(server: Server, trap: str) -> None:
    cases: list[tuple[Json, str, str]] = [
        ({"response_format": "srt"}, "response_format", "no timestamps"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "no timestamps"),
        ({"language": "Elvish"}, "language", "such as en"),
        ({"temperature": "hot"}, "temperature", "a number"),
        ({"file": A}, "file", "a picture"),
        ({"file": trap.encode()}, "file", "never fetched"),
        ({"file": SHORT.read_bytes()[:20]}, "file", "WAV"),
    ]
    for fields, field, cause in cases:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            client(server).audio.transcriptions.create(**{"model": "any", "file": SHORT, **fields})
        assert refusal.value.param == field
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=x"}
    assert "not multipart/form-data" in server.call(path, {"file": trap}).text
    assert "cut short" in server.call(path, b"--x\r\nContent-Disp", form).text
    assert "file is required" in server.call(path, b"--x--\r\n", form).text


def test_a_transcript_that_fills_the_context_is_an_error(server: Server) -> None:
    tokens = client(server).audio.transcriptions.create(model="any", file=SHORT).to_dict()
    usage: Json = tokens["usage"]
    assert tokens["truncated"]
    with (
        serve(BOTH, flags=f"-c {usage['input_tokens'] + 2} -t 1") as small,
        pytest.raises(openai.BadRequestError, match="context was full"),
    ):
        client(small).audio.transcriptions.create(model="any", file=SHORT)


def test_no_picture_is_dropped_for_being_in_an_odd_place(server: Server, answers: dict[Path, str]) -> None:
    assert chat(server, {**picture(url(A)), "text": ""}, text("What?")) == answers[A]
    assert chat(server, {**picture(url(A)), "text": "What?"}) == answers[A]
    shot = {"type": "input_image", "image_url": url(A), "text": ""}
    assert server.ok("/v1/responses", {"input": asking(shot)})["usage"]["input_tokens"] > 50
    assert server.call("/completion", {"prompt": "<__media__>", "multimodal_data": [data(A)]}).status == 400
    assert server.call("/api/chat", {"messages": asking(text("What?")), "images": [data(A)]}).status == 400
    prompt = server.ok("/apply-template", {"messages": asking(picture(url(A)), text("<|image|>"))})["prompt"]
    assert prompt.count("<__media__>") == 1


def test_old_pictures_are_dropped_from_a_long_conversation(server: Server) -> None:
    turn = [{"role": "user", "content": "", "images": [data(MEDIA / "small.png")]}, {"role": "assistant", "content": "a"}]
    body = {"messages": (turn * 300)[:-1], "stream": False, "truncate": True}
    assert server.ok("/api/chat", body)["prompt_eval_count"] < 1024

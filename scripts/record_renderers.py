"""Writes tests/data/renderers/prompts.json: the prompts that Ollama's built-in renderers and the
makers' published templates give. Needs `pip install jinja2`.

    python scripts/record_renderers.py OLLAMA MODEL.gguf TEMPLATES

OLLAMA is the program, and the model is any small one that it can load. The server runs on
loopback, with a store of its own. TEMPLATES is llama.cpp's folder `models/templates`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

Json = dict[str, Any]

FIXTURE = Path(__file__).parent.parent / "tests/data/renderers/prompts.json"

# Each renderer with its parser, from which the server learns whether the model reasons.
PARSERS = {
    "cogito": "cogito",
    "deepseek3.1": "deepseek3",
    "functiongemma": "functiongemma",
    "gemma4-large": "gemma4",
    "gemma4-small": "gemma4",
    "glm-4.7": "glm-4.7",
    "lfm2": "lfm2",
    "lfm2-thinking": "lfm2-thinking",
    "olmo3": "olmo3",
    "olmo3-32b-think": "olmo3-think",
    "olmo3-think": "olmo3-think",
    "olmo3.1": "olmo3",
    "qwen3-coder": "qwen3-coder",
    "qwen3-vl-instruct": "qwen3-vl-instruct",
    "qwen3-vl-thinking": "qwen3-vl-thinking",
    "qwen3.5": "qwen3.5",
}

# The cases in which Kiln departs from Ollama on purpose.
DEPARTURES = {
    # Ollama drops the tools, the calls and the results, and cannot turn reasoning off.
    "olmo3-32b-think": ["tools", "calls", "no reasoning"],
    "olmo3-think": ["tools", "calls", "no reasoning"],
    # Ollama leaves out the block of reasoning, with which the model begins every turn.
    "qwen3-vl-thinking": ["no reasoning"],
}

# The published templates, by architecture, of formats for which Ollama 0.24 is no reference. It has
# no renderer for the others, and writes stray line breaks for Nemotron.
PUBLISHED = {
    "glm4moe": "GLM-4.6",
    "gpt-oss": "openai-gpt-oss-120b",
    "nemotron_h": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "qwen3": "Qwen-Qwen3-0.6B",
}


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(name: str, **arguments: object) -> Json:
    return {"function": {"name": name, "arguments": arguments}}


def tool(name: str, description: str, /, **properties: Json) -> Json:
    schema: Json = {"type": "object", "properties": properties}
    if properties:
        schema["required"] = list(properties)[:1]
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


SYSTEM, QUESTION = say("system", "Be brief."), say("user", "Rain in Zürich?")
CALLS = [call("weather", days=2, city="Zürich", hours=[6, 18]), call("clock")]
CASES: dict[str, Json] = {
    "question": {"messages": [QUESTION]},
    "no reasoning": {"messages": [SYSTEM, QUESTION], "think": False},
    "chat": {"messages": [SYSTEM, QUESTION, say("assistant", "Yes."), say("user", "Why?")]},
    "tools": {
        "messages": [SYSTEM, QUESTION],
        "tools": [
            tool(
                "weather",
                "The forecast.",
                days={"description": "How many.", "type": "integer"},
                city={"type": "string", "description": "Where."},
            ),
            tool("clock", "The time."),
        ],
    },
    "calls": {
        "messages": [
            QUESTION,
            say("assistant", "", tool_calls=CALLS),
            say("tool", "Wet", tool_name="weather"),
            say("tool", "Noon", tool_name="clock"),
            say("assistant", "Yes."),
            say("user", "Why?"),
        ]
    },
}
# A published template keeps the order of a schema's keys, so this schema has them in Ollama's.
WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {
        "type": "object",
        "required": ["city"],
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "unit": {"type": "string", "enum": ["C", "F"]},
        },
    },
}
RESULT: Json = {
    "messages": [
        SYSTEM,
        QUESTION,
        say("assistant", "", thinking="Hm.", tool_calls=CALLS[:1]),
        say("tool", "Wet", tool_name="weather"),
    ],
    "tools": [{"type": "function", "function": WEATHER}],
}
PUBLISHED_CASES = {title: CASES[title] for title in ["question", "no reasoning", "chat"]}
PUBLISHED_CASES["result"] = RESULT


def published_prompt(source: str, case: Json) -> str:
    """Renders a template as transformers does, but with no date."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    messages = [{**it, "reasoning_content": it.get("thinking")} for it in case["messages"]]
    prompt = environment.from_string(source).render(
        messages=messages,
        tools=case.get("tools", []),
        enable_thinking=case.get("think", True),
        add_generation_prompt=True,
        strftime_now=lambda _: "",
    )
    return str(prompt)


class Ollama:
    def __init__(self, program: str, home: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.program, self.home = program, home
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
        }

    def ask(self, path: str, body: Json | None = None) -> Json:
        data = json.dumps(body).encode() if body else None
        with self.opener.open(self.url + path, data) as response:
            answer: Json = json.load(response)
        return answer

    def create(self, name: str, model: str, parser: str) -> None:
        modelfile = self.home / "Modelfile"
        modelfile.write_text(f"FROM {model}\nRENDERER {name}\nPARSER {parser}\n")
        command = [self.program, "create", name, "-f", str(modelfile)]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)

    def prompt(self, name: str, case: Json) -> str:
        body = {"model": name, "stream": False, "_debug_render_only": True, **case}
        return str(self.ask("/api/chat", body)["_debug_info"]["rendered_template"])


@contextmanager
def serving(program: str) -> Iterator[Ollama]:
    with tempfile.TemporaryDirectory() as home:
        ollama, quiet = Ollama(program, Path(home)), subprocess.DEVNULL
        command, environment = [program, "serve"], ollama.environment
        with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
            try:
                while server.poll() is None:
                    try:
                        ollama.ask("/api/version")
                        break
                    except OSError:
                        time.sleep(0.2)
                yield ollama
            finally:
                server.terminate()


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    prompts = {}
    with serving(sys.argv[1]) as ollama:
        version = ollama.ask("/api/version")["version"]
        for name, parser in PARSERS.items():
            ollama.create(name, str(Path(sys.argv[2]).resolve()), parser)
            titles = [title for title in CASES if title not in DEPARTURES.get(name, [])]
            prompts[name] = {title: ollama.prompt(name, CASES[title]) for title in titles}
    published = {}
    for architecture, name in PUBLISHED.items():
        source = Path(sys.argv[3], f"{name}.jinja").read_text(encoding="utf-8")
        cases = PUBLISHED_CASES.items()
        published[architecture] = {title: published_prompt(source, case) for title, case in cases}
    fixture = {
        "version of Ollama": version,
        "cases": CASES | PUBLISHED_CASES,
        "renderers": prompts,
        "architectures": published,
    }
    FIXTURE.parent.mkdir(exist_ok=True)
    FIXTURE.write_text(json.dumps(fixture, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

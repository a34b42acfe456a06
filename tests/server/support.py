"""What the server's tests share."""

import array
import os
from collections.abc import Mapping
from pathlib import Path

from serving import Json, Server

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
KILN = os.environ.get("KILN", str(TARGET / "debug" / "kiln"))
DATA = ROOT / "tests" / "data"

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = DATA / "zoo" / "llama.gguf"
EMBEDDER = DATA / "zoo-extra" / "qwen3-embedding.gguf"
RERANKER = DATA / "zoo-extra" / "bert-cross-encoder.gguf"

QUESTION: Json = [{"role": "user", "content": "What is the capital of France?"}]
# transformers' greedy answer, as far as its choices are not near ties. It has 7 tokens.
ANSWER = "The capital of France is Paris."
# What the model's template makes of the question, which is 37 tokens.
PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    "<|im_start|>assistant\n"
)
PROMPT_TOKENS = 37
CITY: Json = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Paris"}, {"city": "Rome"}]
WEATHER: Json = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
TOO_LONG: Json = [{"role": "user", "content": "word " * 3000}]
# Far longer than any test waits for.
ENDLESS: Json = {"prompt": "a", "ignore_eos": True}

# The store of the other tests, so that the real model is downloaded once.
HOME = TARGET / "tmp" / "home"
ENVIRONMENT = {
    "KILN_HOME": str(HOME),
    "HF_HUB_CACHE": str(HOME / "no-hub-cache"),
    "OLLAMA_MODELS": str(HOME / "no-ollama"),
    "OLLAMA_REGISTRY": "no://registry",
}


def serve(
    *models: object, flags: str = "", env: Mapping[str, str] = {}, wait: bool = True
) -> Server:
    return Server(
        KILN, *models, "--device", "cpu", *flags.split(), env={**ENVIRONMENT, **env}, wait=wait
    )


def reference(model: Path) -> list[float]:
    """What transformers gave for a tiny model."""
    data = model.with_suffix(".npy").read_bytes()
    return array.array("f", data[10 + int.from_bytes(data[8:10], "little") :]).tolist()

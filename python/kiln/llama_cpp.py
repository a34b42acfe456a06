"""The calls of llama-cpp-python that most programs make, with its keywords and defaults.

    from kiln.llama_cpp import Llama

An argument that would change a result, and that Kiln cannot honour, raises `InputError`.
"""

import json
import logging
import os
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _requests
from ._connection import Connection, Events, Json
from ._errors import InputError
from ._model import request_in_parts, spell
from ._requests import CHAT, COMPLETIONS

__all__ = ["Llama", "LlamaGrammar"]

# These change only speed, memory or what is printed.
_HARMLESS = [
    "n_batch",
    "n_ubatch",
    "n_threads_batch",
    "use_mmap",
    "use_mlock",
    "flash_attn",
    "offload_kqv",
    "op_offload",
    "swa_full",
    "numa",
    "split_mode",
    "main_gpu",
    "tensor_split",
    "logits_all",
    "vocab_only",
    "no_perf",
    "verbose",
    "f16_kv",
    "mul_mat_q",
    "n_parts",
    "local_dir_use_symlinks",
]
# Each of these is accepted with the value that turns it off, as well as with `None`.
_OFF: Json = {
    **dict.fromkeys(["rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "spm_infill"], 0),
    **dict.fromkeys(["rope_scaling_type", "attention_type", "yarn_ext_factor"], -1),
    **dict.fromkeys(["yarn_attn_factor", "yarn_beta_slow", "tfs_z"], 1),
    "yarn_beta_fast": 32,
}
_SAMPLING: Json = {
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.05,
    "typical_p": 1.0,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "mirostat_mode": 0,
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    **dict.fromkeys(["stop", "seed", "stream", "model", "grammar", "logit_bias", "logprobs"]),
}
_CHAT: Json = {"temperature": 0.2, **dict.fromkeys(["max_tokens", "tools", "tool_choice", "response_format"])}
_TEMPLATES = {
    "llama-2": "llama2-sys",
    "llama-3": "llama3",
    "mistral-instruct": "mistral-v1",
    "qwen": "chatml",
    **{name: name for name in ["chatml", "chatglm3", "gemma", "openchat", "vicuna", "zephyr"]},
}
# The numbers of `llama_pooling_type` and `ggml_type`. A reranker's pooling is its file's.
_POOLINGS = {-1: None, 1: "mean", 2: "cls", 3: "last", 4: None}
_CACHE_TYPES = {None: None, 1: "f16", 2: "q4_0", 8: "q8_0"}
_KEYWORDS = {"context": "n_ctx", "embeddings": "embedding", "pooling": "pooling_type", "gpu_layers": "n_gpu_layers"}
_REMEDIES = {"functions": "use tools", "function_call": "use tool_choice"}
_RANDOM_SEEDS = (-1, 0xFFFFFFFF)


@dataclass(frozen=True)
class LlamaGrammar:
    _fields: Json

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> "LlamaGrammar":
        return cls({"grammar": grammar})

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> "LlamaGrammar":
        return cls.from_string(Path(file).read_text(encoding="utf-8-sig"))

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> "LlamaGrammar":
        return cls({"json_schema": json.loads(json_schema)})


class Llama:
    def __init__(
        self,
        model_path: str | os.PathLike[str],
        *,
        n_gpu_layers: int = -1,
        n_ctx: int = 512,
        n_threads: int | None = None,
        seed: int = -1,
        embedding: bool = False,
        pooling_type: int = -1,
        last_n_tokens_size: int = 64,
        lora_path: str | None = None,
        lora_scale: float = 1.0,
        chat_format: str | None = None,
        type_k: int | None = None,
        type_v: int | None = None,
        **others: Any,
    ) -> None:
        """Unlike llama-cpp-python, it uses a GPU if there is one, unless `n_gpu_layers` is 0."""
        # llama-cpp-python passes over a call's settings that are given here, and programs give them.
        for name in others.keys() & (_SAMPLING | _CHAT).keys():
            logging.getLogger("kiln").warning("Llama ignores %s; give it to each call.", name)
            del others[name]
        if others.get("rope_freq_scale") == 1:
            del others["rope_freq_scale"]
        _refuse({name: value for name, value in others.items() if name not in _HARMLESS})
        if chat_format is not None and chat_format not in _TEMPLATES:
            logging.getLogger("kiln").warning("Kiln has no chat format %r, and uses the model's own.", chat_format)
        options = {
            "device": "auto" if n_gpu_layers else "cpu",
            "gpu_layers": n_gpu_layers if n_gpu_layers > 0 else None,
            "context": n_ctx,
            "threads": n_threads if n_threads and n_threads > 0 else None,
            "embeddings": embedding,
            "pooling": _POOLINGS.get(pooling_type, pooling_type),
            "chat_template": _TEMPLATES.get(chat_format or ""),
            "lora": [(lora_path, lora_scale)] if lora_path else None,
            "cache_type_k": _CACHE_TYPES.get(type_k, type_k),
            "cache_type_v": _CACHE_TYPES.get(type_v, type_v),
        }
        self._connection = Connection(model_path, options, _KEYWORDS)
        self._last_n = last_n_tokens_size
        self.model_path = os.fspath(model_path)
        self.metadata: dict[str, str] = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in self._connection.info["metadata"].items()
        }
        self.set_seed(seed)

    @classmethod
    def from_pretrained(
        cls, repo_id: str, filename: str | None = None, additional_files: object = None, **options: Any
    ) -> "Llama":
        """Downloads into Kiln's store, with all of a model's parts.

        Of a pattern such as `*q8_0.gguf`, the last piece between wildcards is the model's tag.
        """
        for name in ("local_dir", "cache_dir"):
            if options.pop(name, None) is not None:
                logging.getLogger("kiln").warning("Llama ignores %s; KILN_HOME says where models go.", name)
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", filename or "").replace("/", "--")
        tags = [tag for piece in re.split(r"[*?]", stem) if (tag := piece.strip("-_."))]
        return cls(":".join([f"hf.co/{repo_id}", *tags[-1:]]), **options)

    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        *,
        echo: bool = False,
        **options: Any,
    ) -> Any:
        """Returns OpenAI's dict, or with `stream=True` an iterator of its chunks."""
        body = {"prompt": prompt, "suffix": suffix, "max_tokens": max_tokens, "temperature": temperature, "echo": echo}
        return self._complete(COMPLETIONS, body, options)

    __call__ = create_completion

    def create_chat_completion(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """Returns OpenAI's dict, or with `stream=True` an iterator of its chunks."""
        # Programs expect a model's reasoning in its text.
        body = {"messages": _requests.messages(messages), "reasoning_format": "none", "top_logprobs": None}
        return self._complete(CHAT, _CHAT | body, options)

    def create_embedding(self, input: str | Sequence[str], model: str | None = None) -> Json:
        rows, tokens = self.embed([input] if isinstance(input, str) else input, return_count=True)
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": row, "index": index} for index, row in enumerate(rows)],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def embed(
        self, input: str | Sequence[str], normalize: bool = False, truncate: bool = True, return_count: bool = False
    ) -> Any:
        body = {"embd_normalize": 2 if normalize else -1, "truncate": truncate}
        responses = request_in_parts(self._connection, "/v1/embeddings", body, "input", input)
        rows = [it["embedding"] for part in responses for it in part["data"]]
        result = rows[0] if isinstance(input, str) else rows
        return (result, sum(part["usage"]["total_tokens"] for part in responses)) if return_count else result

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = False) -> list[int]:
        return self._connection.server.tokenize(text, add_bos, special)

    def detokenize(self, tokens: Sequence[int], prev_tokens: object = None, special: bool = False) -> bytes:
        text = spell(self._connection, tokens, special)
        return text.removeprefix(b" ") if len(tokens) and tokens[0] == self.token_bos() else text

    def set_seed(self, seed: int) -> None:
        self._seeds = random.Random(None if seed in _RANDOM_SEEDS else seed)

    def set_cache(self, cache: object) -> None:
        """Kiln always keeps earlier prompts."""

    def reset(self) -> None:
        """No call depends on an earlier one, so there is nothing to forget."""

    def close(self) -> None:
        self._connection.close()

    def n_ctx(self) -> int:
        return int(self._connection.info["context"])

    def n_embd(self) -> int:
        return int(self.metadata[f"{self.metadata['general.architecture']}.embedding_length"])

    def n_vocab(self) -> int:
        return int(self._connection.info["vocabulary"])

    def token_bos(self) -> int:
        return int(self.metadata.get("tokenizer.ggml.bos_token_id", -1))

    def token_eos(self) -> int:
        return int(self.metadata.get("tokenizer.ggml.eos_token_id", -1))

    def _complete(self, path: str, defaults: Json, options: Json) -> Json | Iterator[Json]:
        body = _SAMPLING | defaults
        _refuse({name: value for name, value in options.items() if name not in body})
        body |= options | {"repeat_last_n": self._last_n}
        body["mirostat"] = body.pop("mirostat_mode")
        body["temperature"] = max(body["temperature"], 0)
        body["max_tokens"] = max(body["max_tokens"] or 0, 0) or None
        body["logit_bias"] = _requests.bias_pairs(body["logit_bias"] or {})
        if body["seed"] is None:
            body["seed"] = self._seeds.getrandbits(31)
        if grammar := body.pop("grammar"):
            body |= grammar._fields if isinstance(grammar, LlamaGrammar) else {"grammar": grammar}
        named = {"model": body.pop("model") or self.model_path}
        if body.pop("stream"):
            return (chunk | named for chunk in iter(Events(self._connection, path, body).next, None))
        return self._connection.request(path, [body])[0] | named


def _refuse(arguments: Json) -> None:
    for name, value in arguments.items():
        if value is not None and value != _OFF.get(name) and value != []:
            raise InputError(f"Kiln's Llama does not support {name}; {_REMEDIES.get(name, 'leave it out')}")

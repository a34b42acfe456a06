#!/usr/bin/env python3
"""Makes tests/data/heads: tiny random-weight models with a multi-token-prediction (MTP) head.

llama.cpp's converter gives the files, and transformers' modules give NAME.npy: the head's logits
for three draft steps after a prompt of 70 tokens. The steps are fed the last three of the
manifest's `tokens`, and not what the head predicts.

A head with its own KV cache has an entry at each position p, made from token p and the main
model's hidden state at p - 1, which is zeros for position 0. From position 71 on, the head's own
output takes the place of that state. Gemma 4's assistant has no cache: it reads the main model's,
and stays at position 70.
"""

import argparse
import copy
import importlib
import json
import math
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import make_checkpoints as checkpoints
import make_zoo_extra as zoo
import numpy as np
import published_layouts as layouts
import torch
import transformers
from peer_converter import prepare_converter
from transformers.modeling_layers import MtpModel

Model = Any
Settings = dict[str, Any]

DATA = Path(__file__).resolve().parent.parent / "tests/data"
OUT = DATA / "heads"
PROMPT, STEPS = 70, 3
# These describe the zoo's vocabulary, which every file gets.
VOCABULARY, BOS, FIRST_PLAIN_TOKEN = 384, 1, 5
# The least gap between a chosen score and a rejected one, in standard deviations of the scores.
MARGIN = 0.02

COMMON = zoo.COMMON | {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": BOS,
    "tie_word_embeddings": False,
}


def randomize(module: Model) -> Model:
    """Gives weights that are exact in f16, and gains far enough from 1 to tell the norms apart."""
    for name, weight in module.state_dict().items():
        noise = torch.randn(weight.shape)
        if weight.ndim == 1:
            weight.add_(noise.clamp(-2, 2) * (0.05 if "correction_bias" in name else 0.25))
        else:
            weight.copy_(noise * (0.3 if "embed" in name else 1.3 / weight.shape[-1] ** 0.5))
        weight.copy_(weight.half())
    return module.eval()


def build(name: str, config: Settings) -> Model:
    kind = getattr(transformers, name)
    return randomize(kind(kind.config_class(**copy.deepcopy(config), attn_implementation="eager")))


def add_vocabulary(converter: Any) -> None:
    fields = importlib.import_module("gguf").GGUFReader(DATA / "zoo/llama.gguf").fields
    for key, value in fields.items():
        if key.startswith("tokenizer."):
            converter.gguf_writer.add_key_value(key, value.contents(), *value.types)


def convert(model: Model, layout: layouts.Layout, file: str, **switches: bool) -> None:
    """The switches are `no_mtp` and `mtp_only`, which the converter's --no-mtp and --mtp set."""
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    kind = conversion.get_model_class(type(model).__name__)
    overrides = {"model_arch": kind.model_arch, "set_vocab": add_vocabulary} | switches
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tiny"
        model.save_pretrained(folder)
        with layouts.applied([layout], folder):
            # Gemma's converter counts the tokens here.
            tokenizer = {"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}
            checkpoints.write_json(folder / "tokenizer.json", tokenizer)
        converter = type("WithZooVocabulary", (kind,), overrides)
        converter(folder, gguf.LlamaFileType.MOSTLY_F16, OUT / file, eager=True).write()


@dataclass
class Case:
    name: str
    note: str
    model: str
    config: Settings
    head: Callable[["Case"], "Head"]
    # The settings in which the head's layer differs from the main model's first.
    head_config: Settings = field(default_factory=dict)
    # Whether the head has its own embeddings and output matrix.
    own_tables: bool = False
    # Whether the model is also written as a trunk and a separate head.
    split: bool = False


class Head:
    """A head with its own KV cache, laid out as DeepSeek V3's: a layer after the model's last."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.model = build(case.model, COMMON | case.config)
        config = self.model.config
        mtp_settings = {"num_mtp_layers": 1} | case.head_config
        with mock.patch.dict(config.__dict__, mtp_settings):
            self.mtp = MtpModel(self.model, 1).eval()
        self.layer = randomize(self.mtp.layers[0])
        if case.own_tables:
            self.mtp.embed_tokens = randomize(copy.deepcopy(self.mtp.embed_tokens))
            self.mtp.shared_head = randomize(copy.deepcopy(self.mtp.shared_head))

    def hidden_states(self, prompt: torch.Tensor) -> torch.Tensor:
        return self.model.model(prompt, use_cache=False).last_hidden_state

    def forward(self, states: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits, and the states for the next step."""
        positions = torch.arange(tokens.shape[1])[None]
        output = self.mtp.forward_layer(0, states, positions, None, input_ids=tokens)
        return self.mtp.shared_head(output), output

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """Returns a row for each token past the prompt. Each step computes all positions again."""
        ids = torch.tensor([tokens])
        states = self.hidden_states(ids[:, :PROMPT])
        states = torch.cat([torch.zeros_like(states[:, :1]), states], 1)[:, : len(tokens)]
        while True:
            logits, output = self.forward(states, ids[:, : states.shape[1]])
            if states.shape[1] == len(tokens):
                return logits[0, PROMPT:]
            states = torch.cat([states, output[:, -1:]], 1)

    def layout(self, checkpoint: layouts.Checkpoint) -> None:
        modules = {name: getattr(self.layer, name) for name in ("enorm", "hnorm", "eh_proj")}
        modules["shared_head.norm"] = self.layer.post_norm
        if self.case.own_tables:
            modules |= {"embed_tokens": self.mtp.embed_tokens, "shared_head.head": self.mtp.shared_head}
        prefix = f"model.layers.{self.model.config.num_hidden_layers}"
        checkpoint.stored |= {f"{prefix}.{name}.weight": it.weight.data for name, it in modules.items()}
        checkpoint.config["num_nextn_predict_layers"] = 1

    def write(self) -> list[tuple[str, str | None]]:
        """Writes the GGUFs, and returns each pair of a model and its separate head."""
        name = self.case.name
        # As one of the model's layers, the head's block is saved under the published names.
        self.model.model.layers.append(self.layer.mtp_block)
        convert(self.model, self.layout, f"{name}.gguf")
        if not self.case.split:
            return [(f"{name}.gguf", None)]
        convert(self.model, self.layout, f"{name}-trunk.gguf", no_mtp=True)
        convert(self.model, self.layout, f"mtp-{name}.gguf", mtp_only=True)
        return [(f"{name}.gguf", None), (f"{name}-trunk.gguf", f"mtp-{name}.gguf")]


class QwenHead(Head):
    """The same head, which Qwen's checkpoints keep under `mtp`."""

    def layout(self, checkpoint: layouts.Checkpoint) -> None:
        block = f".layers.{self.model.config.num_hidden_layers}."
        for name in [name for name in checkpoint.stored if block in name]:
            checkpoint.stored[f"mtp.layers.0.{name.split(block)[1]}"] = checkpoint.stored.pop(name)
        modules = {
            "pre_fc_norm_embedding": self.layer.enorm,
            "pre_fc_norm_hidden": self.layer.hnorm,
            "fc": self.layer.eh_proj,
            "norm": self.layer.post_norm,
        }
        checkpoint.stored |= {f"mtp.{name}.weight": it.weight.data for name, it in modules.items()}


class Assistant(Head):
    """Gemma 4's head: a narrower model, whose layers have queries but no keys or values."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.model = build(case.model, COMMON | case.config)
        config = {
            "text_config": COMMON | case.config | case.head_config | {"model_type": "gemma4_text"},
            "backbone_hidden_size": self.model.config.hidden_size,
        }
        self.assistant = build("Gemma4AssistantForCausalLM", config)
        # Gemma 4 does not scale its scores, so with gains near 1 a single key would get all the weight.
        for model in (self.model, self.assistant):
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight.mul_(0.25)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        output = self.model.model(torch.tensor([tokens[:PROMPT]]), return_shared_kv_states=True)
        state, shared = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        # The assistant's own mask would let in one key more than the window.
        window = self.model.config.sliding_window
        shared["sliding_attention"] = tuple(it[:, :, -window:] for it in shared["sliding_attention"])
        rows = [torch.empty(0, VOCABULARY)]
        for token in tokens[PROMPT:]:
            embedding = self.model.get_input_embeddings()(torch.tensor([[token]]))
            step = self.assistant(
                inputs_embeds=torch.cat([embedding, state], -1),
                position_ids=torch.tensor([[PROMPT]]),
                shared_kv_states=shared,
            )
            state = step.last_hidden_state
            rows.append(step.logits[0])
        return torch.cat(rows)

    def write(self) -> list[tuple[str, str | None]]:
        files = f"{self.case.name}.gguf", f"mtp-{self.case.name}.gguf"
        for model, file in zip((self.model, self.assistant), files, strict=True):
            convert(model, lambda checkpoint: None, file)
        return [files]


QWEN35 = checkpoints.QWEN35 | COMMON
QWEN_HEAD = {"mtp_layer_types": ["full_attention"]}
GEMMA4 = {
    "hidden_size": 64,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 12,
    "vocab_size_per_layer_input": 0,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
GEMMA4_ASSISTANT = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 3,
    "num_attention_heads": 2,
    "final_logit_softcapping": None,
}

CASES = [
    Case(
        "qwen35",
        "transformers' MtpModel; a hybrid model with a dense head",
        "Qwen3_5ForCausalLM",
        QWEN35,
        QwenHead,
        QWEN_HEAD,
        split=True,
    ),
    Case(
        "gemma4",
        "transformers' Gemma4AssistantForCausalLM; its sliding layers see the prompt's last 12 keys",
        "Gemma4ForCausalLM",
        GEMMA4,
        Assistant,
        GEMMA4_ASSISTANT,
    ),
]


def margin(head: Head, tokens: list[int]) -> float:
    """Returns the closest call that any router or indexer makes on these tokens."""
    topk, gaps = torch.topk, [math.inf]

    def watched(scores: torch.Tensor, k: int, dim: int = -1, **options: bool) -> Any:
        if k < scores.shape[dim]:
            # Masks are either infinite or the least finite number.
            allowed = scores.where(scores > -1e30, math.nan)
            spread = (allowed - allowed.nanmean(dim, keepdim=True)).square().nanmean(dim).sqrt()
            ranked = allowed.gather(dim, topk(scores, k + 1, dim).indices)
            gap = (ranked.select(dim, k - 1) - ranked.select(dim, k)) / (spread + 1e-9)
            gaps.append(float(gap.nan_to_num(math.inf).min()))
        return topk(scores, k, dim, **options)

    with mock.patch("torch.topk", watched), mock.patch("torch.Tensor.topk", watched):
        head.logits(tokens)
    return min(gaps)


def choose_tokens(head: Head) -> list[int]:
    """Draws tokens one at a time, and passes over those on which rounding could flip a choice."""
    generator, tokens = random.Random(0), [BOS]
    plain = range(FIRST_PLAIN_TOKEN, VOCABULARY)
    while len(tokens) < PROMPT + STEPS:
        candidates = generator.sample(plain, len(plain))
        token = next((it for it in candidates if margin(head, [*tokens, it]) > MARGIN), None)
        if token is None:
            raise SystemExit(f"{head.case.name}: every token makes a near-tie at position {len(tokens)}")
        tokens.append(token)
    return tokens


def make(case: Case) -> list[Settings]:
    torch.manual_seed(1)
    head = case.head(case)
    tokens = choose_tokens(head)
    logits = zoo.numbers(head.logits(tokens))
    entries = []
    for model, file in head.write():
        name = model.removesuffix(".gguf")
        np.save(OUT / f"{name}.npy", logits)
        entries.append({"name": name, "model": model, "head": file, "tokens": tokens, "note": case.note})
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", help="the cases to make again; all by default")
    arguments = parser.parse_args()
    prepare_converter(arguments.llama_cpp)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    OUT.mkdir(exist_ok=True)
    manifest = OUT / "manifest.json"
    entries = {it["name"]: it for it in json.loads(manifest.read_text())} if arguments.names else {}
    for case in CASES:
        if not arguments.names or case.name in arguments.names:
            entries |= {it["name"]: it for it in make(case)}
    lines = ",\n".join(json.dumps(entry) for entry in entries.values())
    manifest.write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()

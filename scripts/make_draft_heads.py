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
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayer, MtpModel

Model = Any
Settings = dict[str, Any]

DATA = Path(__file__).resolve().parent.parent / "tests/data"
OUT = DATA / "heads"
PROMPT, STEPS = 70, 3
# These describe the zoo's vocabulary, which every file gets.
VOCABULARY, BOS, FIRST_PLAIN_TOKEN = 384, 1, 5
# The least gap between a chosen score and a rejected one, in standard deviations of the scores.
MARGIN = 0.05

COMMON = zoo.COMMON | {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": BOS,
    "tie_word_embeddings": False,
    # The norms inside latent attention have this epsilon whatever the configuration says.
    "rms_norm_eps": 1e-6,
}


def randomize(module: Model) -> Model:
    """Gives weights that are exact in f16, and gains far enough from 1 to tell the norms apart."""
    for name, weight in module.state_dict().items():
        noise = torch.randn(weight.shape)
        if name.endswith("tid2eid"):
            weight.copy_(noise.argsort() + torch.randint(3, (len(weight), 1)))
        elif weight.ndim == 1:
            weight.add_(noise.clamp(-2, 2) * (0.05 if "correction_bias" in name else 0.25))
        else:
            weight.copy_(noise * (0.3 if "embed" in name else 1.3 / weight.shape[-1] ** 0.5))
        weight.copy_(weight.half())
    return module.eval()


def build(name: str, config: Settings) -> Model:
    kind = getattr(transformers, name)
    return randomize(kind(kind.config_class(**copy.deepcopy(config), attn_implementation="eager")))


def add_vocabulary(converter: Any) -> None:
    # DeepSeek V4's converter adds a template for tokens that this vocabulary lacks.
    converter.gguf_writer.kv_data[0].pop("tokenizer.chat_template", None)
    fields = importlib.import_module("gguf").GGUFReader(DATA / "zoo/llama.gguf").fields
    for key, value in fields.items():
        if key.startswith("tokenizer."):
            converter.gguf_writer.add_key_value(key, value.contents(), *value.types)


def convert(model: Model, layout: layouts.Layout, file: str, **overrides: object) -> None:
    """Overrides attributes of the converter's class, as --no-mtp does `no_mtp` and --mtp `mtp_only`."""
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    kind = conversion.get_model_class(type(model).__name__)
    overrides |= {"model_arch": kind.model_arch, "set_vocab": add_vocabulary}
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
        settings = {"num_mtp_layers": 1} | case.head_config
        # `post_init` would set the gains of Qwen's norms to 2, since they add 1 to their weights.
        with mock.patch.dict(vars(self.model.config), settings), mock.patch.object(MtpModel, "post_init"):
            self.mtp = MtpModel(self.model, 1).eval()
        self.layer = randomize(self.mtp.layers[0])
        if case.own_tables:
            self.mtp.embed_tokens = randomize(copy.deepcopy(self.mtp.embed_tokens))
            self.mtp.shared_head = randomize(copy.deepcopy(self.mtp.shared_head))

    def hidden_states(self, prompt: torch.Tensor) -> torch.Tensor:
        return self.model.get_decoder()(prompt, use_cache=False).last_hidden_state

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
        prefix = f"model.layers.{self.model.config.get_text_config().num_hidden_layers}"
        checkpoint.stored |= {f"{prefix}.{name}.weight": it.weight.data for name, it in modules.items()}
        checkpoint.config["num_nextn_predict_layers"] = 1

    def write(self) -> list[tuple[str, str | None]]:
        """Writes the GGUFs, and returns each pair of a model and its separate head."""
        name = self.case.name
        # As one of the model's layers, the head's block is saved under the published names.
        self.model.get_decoder().layers.append(self.layer.mtp_block)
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


class SparseHead(Head):
    """GLM 5's head, whose layer has its own indexer. llama.cpp leaves that out."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        # The layer also returns the keys that it chose, which MtpLayer does not expect.
        self.layer.mtp_block.register_forward_hook(lambda module, inputs, output: output[0])


class PlainResidualLayer(torch.nn.Module):  # type: ignore[misc]
    """The attention and the experts of a GLM 5 Next layer, without its hyper-connections."""

    def __init__(self, layer: Model) -> None:
        super().__init__()
        for name in ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp"):
            self.add_module(name, getattr(layer, name))

    def forward(self, x: torch.Tensor, **options: object) -> torch.Tensor:
        x = x + self.self_attn(hidden_states=self.input_layernorm(x), **options)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class Glm5NextHead(Head):
    """DeepSeek V3's wiring around a layer with one residual stream, where the model has four."""

    def __init__(self, case: Case) -> None:
        self.case = case
        text = COMMON | case.config
        self.model, donor = (
            build(case.model, {"text_config": config, "vision_config": GLM5_VISION})
            for config in (text, text | case.head_config)
        )
        donor = donor.get_decoder()
        block = PlainResidualLayer(donor.layers[0])
        # Kiln's head attends to every key.
        block.self_attn.indexer.index_topk = 2 * PROMPT
        self.layer = MtpLayer(donor.config, lambda *_: torch.nn.Identity(), type(donor.norm), 0)
        randomize(self.layer).mtp_block = block

    def forward(self, states: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = self.model.get_input_embeddings()(tokens)
        mask = create_compression_mask(self.layer.config, embeddings, attention_mask=None, cache=None)
        output = self.layer(embeddings, states, None, mask, position_ids=None, cache=None)
        return self.model.lm_head(output), output

    def layout(self, checkpoint: layouts.Checkpoint) -> None:
        super().layout(checkpoint)
        published = {key: self.case.config[key] for key in ("linear_attn_config", "first_k_dense_replace")}
        checkpoint.config["text_config"] |= published | {"mla_use_nope": True, "num_nextn_predict_layers": 1}


class DeepseekV4Head(Head):
    """A head that takes and returns all the residual streams, and has its own mixer for the logits."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.model = build(case.model, COMMON | case.config)
        # A model of one layer has the head's block, mixer and last norm.
        self.donor = build(case.model, COMMON | case.config | case.head_config).model
        norm, width = type(self.donor.norm), self.model.config.hidden_size
        modules = {name: norm(width, self.model.config.rms_norm_eps) for name in ("enorm", "hnorm")}
        modules |= {name: torch.nn.Linear(width, width, bias=False) for name in ("e_proj", "h_proj")}
        self.layer = randomize(torch.nn.ModuleDict(modules))

    @staticmethod
    def run(decoder: Model, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the decoder's output, and the streams that its mixer was given."""
        streams = []
        with decoder.hc_head.register_forward_pre_hook(lambda module, inputs: streams.append(inputs[0])):
            return decoder(tokens, use_cache=False).last_hidden_state, streams[0]

    def hidden_states(self, prompt: torch.Tensor) -> torch.Tensor:
        return self.run(self.model.model, prompt)[1]

    def forward(self, states: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = self.layer.e_proj(self.layer.enorm(self.model.model.embed_tokens(tokens)))
        streams = self.layer.h_proj(self.layer.hnorm(states)) + embeddings[:, :, None]
        with self.donor.layers[0].register_forward_pre_hook(lambda module, inputs: (streams,)):
            output, streams = self.run(self.donor, tokens)
        return self.model.lm_head(output), streams

    def layout(self, checkpoint: layouts.Checkpoint) -> None:
        block = f"layers.{self.model.config.num_hidden_layers}."
        stored = {}
        for name, weight in checkpoint.stored.items():
            for saved, published in (DEEPSEEK4_NAMES | {block: "mtp.0."}).items():
                name = name.replace(saved, published)
            stored[name] = weight
        own = self.layer.state_dict() | {"norm.weight": self.donor.norm.weight.data}
        own |= {name.replace("hc_", "hc_head_"): it for name, it in self.donor.hc_head.state_dict().items()}
        checkpoint.stored = stored | {f"mtp.0.{name}": weight for name, weight in own.items()}
        for key in ("layer_types", "mlp_layer_types", "rope_parameters"):
            del checkpoint.config[key]
        checkpoint.config |= {key: self.case.config[key] for key in ("num_hash_layers", "rope_scaling")}
        checkpoint.config["compress_ratios"] = [*self.case.config["compress_ratios"], 0]

    def write(self) -> list[tuple[str, str | None]]:
        def f16_experts(converter: Any, layer: int, projection: str, kind: object) -> list[str]:
            experts = range(self.model.config.n_routed_experts)
            names = [f"layers.{layer}.ffn.experts.{it}.{projection}.weight" for it in experts]
            weights = torch.stack([converter.model_tensors[name]() for name in names]).half()
            converter.gguf_writer.add_tensor(converter.format_tensor_name(kind, layer), weights.numpy())
            return names

        # Products with MXFP4 and Q8_0 weights may round their inputs, which would need a looser test.
        floats = {"_write_mxfp4_expert_tensor": f16_experts, "tensor_force_quant": lambda *_: False}
        files = f"{self.case.name}.gguf", f"mtp-{self.case.name}.gguf"
        self.model.model.layers.append(self.donor.layers[0])
        convert(self.model, self.layout, files[0], **floats)
        convert(self.model, self.layout, files[1], **floats, mtp_only=True)
        return [files]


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
EXPERTS = {
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    # Only the converter reads this.
    "scoring_func": "sigmoid",
}
ROPE = {"rope_type": "default", "rope_theta": 500.0}
LATENT = zoo.DEEPSEEK | EXPERTS | {"q_lora_rank": 16}
SPARSE_MLP = {"mtp_mlp_layer_types": ["sparse"]}
INDEXER = {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 16}
# Few iterations leave the mixing far enough from convergence that a wrong count shows.
HYPER_CONNECTIONS = {"hc_mult": 4, "hc_sinkhorn_iters": 3, "swiglu_limit": 2.0}
GLM5_NEXT = (EXPERTS | INDEXER | HYPER_CONNECTIONS) | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse"],
    "linear_attn_config": {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_kpool": 4,
}
GLM5_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
DEEPSEEK4 = (zoo.GROUPED | zoo.WINDOW | INDEXER | HYPER_CONNECTIONS) | {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "index_topk": 5,
    "partial_rotary_factor": 0.5,
    "rope_theta": 100.0,
    "compress_rope_theta": 500.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
# What transformers saves differently from DeepSeek.
DEEPSEEK4_NAMES = {
    "model.": "",
    "embed_tokens": "embed",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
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
    Case(
        "glm4moe",
        "transformers' MtpModel; the head's embeddings and output matrix differ from the model's",
        "Glm4MoeForCausalLM",
        zoo.GROUPED | EXPERTS | {"attention_bias": True, "use_qk_norm": True, "rope_parameters": ROPE},
        Head,
        own_tables=True,
    ),
    Case(
        "deepseek2",
        "transformers' MtpModel; GLM 4.7 Flash's class, with DeepSeek V3's groups of experts and YaRN",
        "Glm4MoeLiteForCausalLM",
        LATENT | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2},
        Head,
        SPARSE_MLP,
    ),
    Case(
        "glm-dsa",
        "transformers' MtpModel; the head's indexer chooses 16 keys at each step",
        "GlmMoeDsaForCausalLM",
        LATENT | INDEXER | {"indexer_types": ["full", "shared"], "rope_parameters": ROPE},
        SparseHead,
        SPARSE_MLP | {"mtp_layer_types": ["indexed_attention"]},
    ),
    Case(
        "qwen35moe",
        "transformers' MtpModel; a head with experts, and tied embeddings",
        "Qwen3_5MoeForCausalLM",
        QWEN35 | zoo.EXPERTS | {"shared_expert_intermediate_size": 16, "tie_word_embeddings": True},
        QwenHead,
        QWEN_HEAD,
    ),
    Case(
        "deepseek4",
        "transformers' decoder layer, mixer and norms, wired as in llama.cpp; "
        "the experts and eh_proj are F16, and not MXFP4 and Q8_0",
        "DeepseekV4ForCausalLM",
        DEEPSEEK4,
        DeepseekV4Head,
        {"num_hidden_layers": 1, "num_hash_layers": 0},
    ),
    Case(
        "glm5-next",
        "transformers' MtpLayer around its attention and experts, wired as in llama.cpp; the indexer picks every key",
        "Glm5NextForConditionalGeneration",
        GLM5_NEXT,
        Glm5NextHead,
        {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]},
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
    generator = random.Random(0)
    tokens: list[int] = []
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

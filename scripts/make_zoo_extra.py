#!/usr/bin/env python3
"""Makes tests/data/zoo-extra: tiny random-weight models for what tests/data/zoo lacks.

transformers gives the expected results, and llama.cpp's converter gives the files. Where a case is
about a file that today's converter does not write, an edit follows the conversion.
"""

import argparse
import importlib
import json
import re
import string
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

Array = Any
Model = Any

WIDTH = 32
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
START, END = 0, 2
VOCABULARY = 48
TOKENS = [(7 * i * i + 3 * i) % 43 + 4 for i in range(47)]
# A long case repeats TOKENS until it is past position 8,192, and keeps its last rows.
LONG_REPEATS, LONG_ROWS = 176, 128
# Weights times this span the exponents of F8_E4M3, down to its subnormal numbers.
F8_FACTOR = 16
QUERY, TEXT = "whatisakiln", "anovenforfiringclayintopottery"

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": 1,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
DEEPSEEK = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "hidden_size": 48,
    "q_lora_rank": None,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}


@dataclass
class File:
    """A GGUF's content. The architecture's own keys are without their prefix."""

    architecture: str
    keys: dict[str, Any]
    tensors: dict[str, Array]
    tokenizer: dict[str, Any] = field(default_factory=dict)
    version: int = 3
    alignment: int = 32
    # The names of the formats of tensors that are stored as blocks of bytes.
    formats: dict[str, str] = field(default_factory=dict)


@dataclass
class Case:
    name: str
    about: str
    model: str
    config: dict[str, Any]
    edit: Callable[[File, Model], None] = lambda file, model: None
    # For an embedding or a score: `kiln embed`'s arguments, and the result that they should give.
    arguments: list[str] | None = None
    result: Callable[[Model], Array] | None = None
    repeats: int = 1
    # Factors for the weights whose names have these words in them.
    louder: dict[str, float] = field(default_factory=dict)
    # What the converter needs: options, and entries of config.json that transformers has renamed.
    options: dict[str, Any] = field(default_factory=dict)
    original_config: dict[str, Any] = field(default_factory=dict)
    # A change to the model before anything is computed, and a conversion in place of llama.cpp's.
    prepare: Callable[[Model], None] = lambda model: None
    convert: Callable[[Model], File] | None = None


def letters(text: str) -> list[int]:
    return [len(SPECIAL) + string.ascii_lowercase.index(letter) for letter in text]


def vocabulary(kind: str, prefix: str = "") -> dict[str, Any]:
    """A token for each letter, so that `letters` gives the ids without a tokenizer."""
    tokens = SPECIAL + [prefix + letter for letter in string.ascii_lowercase]
    return {
        "ggml.model": kind,
        "ggml.tokens": tokens,
        "ggml.scores": [0.0] * len(tokens),
        "ggml.token_type": [3, 3, 3, 2] + [1] * 26,
        "ggml.bos_token_id": START,
        "ggml.eos_token_id": END,
        "ggml.seperator_token_id": END,
        "ggml.unknown_token_id": 3,
        "ggml.add_bos_token": True,
        "ggml.add_eos_token": True,
        "ggml.add_space_prefix": False,
    }


def numbers(tensor: torch.Tensor) -> Array:
    return tensor.detach().numpy().astype(np.float32)


def set_keys(keys: dict[str, Any]) -> Callable[[File, Model], None]:
    return lambda file, model: file.keys.update(keys)


def drop_truncate(file: File, model: Model) -> None:
    del file.keys["rope.scaling.yarn_truncate"]


def join_kv_b(file: File, model: Model) -> None:
    for index, layer in enumerate(model.model.layers):
        del file.tensors[f"blk.{index}.attn_k_b.weight"], file.tensors[f"blk.{index}.attn_v_b.weight"]
        file.tensors[f"blk.{index}.attn_kv_b.weight"] = numbers(layer.self_attn.kv_b_proj.weight)
    for size in ("key", "value"):
        file.keys[f"attention.{size}_length"] = file.keys.pop(f"attention.{size}_length_mla")
    file.keys["attention.head_count_kv"] = file.keys["attention.head_count"]


def join_qkvz(file: File, model: Model) -> None:
    del file.tensors["blk.0.attn_qkv.weight"], file.tensors["blk.0.attn_gate.weight"]
    file.tensors["blk.0.ssm_in.weight"] = numbers(model.model.layers[0].linear_attn.in_proj_qkvz.weight)


def add_passengers(file: File, model: Model) -> None:
    file.keys.update({"block_count": 3, "nextn_predict_layers": 1, "vision.block_count": 1, "mm.tokens_per_image": 4})
    for name in ("blk.2.attn_norm", "blk.2.nextn.enorm", "v.blk.0.ln1", "mm.mm_soft_emb_norm", "a.post_ln"):
        file.tensors[f"{name}.weight"] = np.ones(WIDTH, np.float32)


def store_oddly(file: File, model: Model) -> None:
    file.version, file.alignment = 2, 512
    for name in ("blk.0.attn_k.weight", "blk.1.ffn_up.weight"):
        file.tensors[name] = file.tensors[name].astype(np.float32)


def factor_out_scales(file: File, model: Model) -> None:
    for name, weight in list(file.tensors.items()):
        if name.startswith("blk.") and weight.ndim > 1 and "gate_inp" not in name:
            scales = 2.0 ** np.arange(-1, -1 - (len(weight) if weight.ndim == 3 else 1), -1, dtype=np.float32)
            file.tensors[name] = (weight / scales.reshape(-1, *[1] * (weight.ndim - 1))).astype(weight.dtype)
            file.tensors[name.replace(".weight", ".scale")] = scales


def pooled(kind: int) -> Callable[[File, Model], None]:
    """A real checkpoint has its pooling in a sentence-transformers folder."""

    def edit(file: File, model: Model) -> None:
        file.keys["pooling_type"] = kind
        file.tokenizer = vocabulary("llama")

    return edit


def projection(rows: int, columns: int) -> Array:
    return (np.random.default_rng(rows).normal(size=(rows, columns)) / columns**0.5).astype(np.float16)


def add_projections(file: File, model: Model) -> None:
    pooled(1)(file, model)
    file.tensors.update({"dense_2.weight": projection(64, WIDTH), "dense_3.weight": projection(WIDTH, 64)})


def keep_pooler(file: File, model: Model) -> None:
    file.tokenizer = vocabulary("bert", "\u2581")
    pooler = model.bert.pooler.dense
    file.tensors.update({"cls.weight": numbers(pooler.weight), "cls.bias": numbers(pooler.bias)})


def add_yes_and_no(file: File, model: Model) -> None:
    pooled(4)(file, model)
    file.tokenizer["chat_template.rerank"] = "<s>q{query}d{document}</s>a"
    file.tensors["cls.output.weight"] = numbers(model.lm_head.weight[letters("yn")])


def hidden(model: Model) -> Array:
    return numbers(model.base_model(torch.tensor([[START, *letters(TEXT), END]])).last_hidden_state[0])


def bert_score(model: Model) -> Array:
    first, second = [START, *letters(QUERY), END], [*letters(TEXT), END]
    types = torch.tensor([[0] * len(first) + [1] * len(second)])
    return numbers(model(torch.tensor([first + second]), token_type_ids=types).logits[0])


def roberta_score(model: Model) -> Array:
    return numbers(model(torch.tensor([[START, *letters(QUERY), END, END, *letters(TEXT), END]])).logits[0])


def modern_bert_score(model: Model) -> Array:
    return numbers(model(torch.tensor([[START, *letters(QUERY), END, *letters(TEXT), END]])).logits[0])


def yes_and_no(model: Model) -> Array:
    tokens = [START, *letters(f"q{QUERY}d{TEXT}"), END, *letters("a")]
    return numbers(model(torch.tensor([tokens])).logits[0, -1, letters("yn")])


def round_to_f8(model: Model) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.copy_((weight * F8_FACTOR).to(torch.float8_e4m3fn).float() / F8_FACTOR)


def store_as_f8(file: File, model: Model) -> None:
    for name, weight in list(file.tensors.items()):
        if name.startswith("blk.") and weight.ndim > 1:
            file.tensors[name] = (torch.tensor(weight) * F8_FACTOR).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            file.tensors[name.replace(".weight", ".scale")] = np.array([1 / F8_FACTOR], np.float32)
            file.formats[name] = "F8_E4M3"


def mxfp4(weight: Array) -> Array:
    gguf = importlib.import_module("gguf")
    return gguf.quants.quantize(weight, gguf.GGMLQuantizationType.MXFP4)


def round_experts(model: Model) -> None:
    gguf = importlib.import_module("gguf")
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.copy_(torch.tensor(gguf.quants.dequantize(mxfp4(numbers(weight)), gguf.GGMLQuantizationType.MXFP4)))


# From the names in transformers to those in GGUF. Each rule applies in turn.
NAMES = {
    r"^model\.": "",
    r"^layers": "blk",
    r"^embed_tokens": "token_embd",
    r"^lm_head": "output",
    r"^norm": "output_norm",
    r"^hc_head\.": "output_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.compressor\.(kv_)?(?=norm)": "attn_compressor_",
    r"self_attn\.compressor\.": "attn_compressor_",
    r"position_bias": "ape",
    r"self_attn\.kv_norm": "attn_kv_a_norm",
    r"self_attn\.o_": "attn_output_",
    r"self_attn\.(attn_)?": "attn_",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.(ffn_)?": "ffn_",
    r"_proj": "",
    r"(?<!\.weight)(?<!\.bias)$": ".weight",
}


def renamed_tensors(model: Model) -> dict[str, Array]:
    tensors = {}
    for name, weight in model.state_dict().items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name, count=1)
        tensors[name] = numbers(weight)
    return tensors


def convert_deepseek_v4(model: Model) -> File:
    """llama.cpp's converter takes only DeepSeek's own checkpoints, and not those of transformers."""
    config = model.config
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.output_group_count": config.o_groups,
        "attention.compress_ratios": config.compress_rates["heavily_compressed_attention"],
        "attention.compress_rope_freq_base": config.compress_rope_theta,
        "rope.dimension_count": int(config.head_dim * config.partial_rotary_factor),
        "expert_used_count": config.num_experts_per_tok,
        "expert_weights_scale": config.routed_scaling_factor,
        "swiglu_clamp_exp": config.swiglu_limit,
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
    }
    file = File("deepseek4", keys, renamed_tensors(model))
    for name, weight in file.tensors.items():
        if "_exps" in name:
            file.tensors[name], file.formats[name] = mxfp4(weight), "MXFP4"
    return file


class NomicExperts:
    """nomic-embed-text-v2's MoE block, which transformers lacks, or with one expert its dense one."""

    def __init__(self, count: int) -> None:
        shapes = [(count, WIDTH), (count, 24, WIDTH), (count, WIDTH, 24)]
        self.router, self.up, self.down = [torch.randn(shape) * 1.3 / WIDTH**0.5 for shape in shapes]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, chosen = (x @ self.router.T).softmax(-1).topk(min(2, len(self.router)))
        inner = torch.nn.functional.gelu(torch.einsum("btkhw,btw->btkh", self.up[chosen], x))
        return torch.einsum("btk,btkwh,btkh->btw", weights, self.down[chosen], inner)


def use_nomic_experts(model: Model) -> None:
    for count, layer in zip([1, 4], model.layers, strict=True):
        layer.experts = NomicExperts(count)
        layer.mlp.forward = layer.experts.forward


def store_nomic_experts(file: File, model: Model) -> None:
    pooled(1)(file, model)
    file.architecture = "nomic-bert-moe"
    file.keys.update({"moe_every_n_layers": 2, "expert_count": 4, "expert_used_count": 2})
    file.tensors = {name: tensor for name, tensor in file.tensors.items() if ".ffn_" not in name}
    dense, routed = (layer.experts for layer in model.layers)
    tensors = {"0.ffn_up": dense.up[0], "0.ffn_down": dense.down[0], "1.ffn_gate_inp": routed.router}
    tensors |= {"1.ffn_up_exps": routed.up, "1.ffn_down_exps": routed.down}
    file.tensors.update({f"blk.{name}.weight": numbers(tensor) for name, tensor in tensors.items()})


def as_mistral4(file: File, model: Model) -> None:
    """The converter takes Mistral 4 only with its vision tower, and then treats it as DeepSeek V3."""
    file.architecture = "mistral4"
    file.keys = {key: value for key, value in file.keys.items() if not key.startswith("expert_")}


def stack_head_norms(file: File, model: Model) -> None:
    for index, layer in enumerate(model.model.layers):
        for letter in "qk":
            norms = getattr(layer.self_attn, f"{letter}_layernorm").norms
            file.tensors[f"blk.{index}.attn_{letter}_norm.weight"] = np.stack([numbers(it.weight) for it in norms])


def as_qwen2_vl(file: File, model: Model) -> None:
    """On text, Qwen2-VL is Qwen 2."""
    file.architecture = "qwen2vl"
    file.keys["rope.dimension_sections"] = [2, 3, 3, 0]


def convert_bitnet(model: Model) -> File:
    """llama.cpp's converter takes only the first BitNet checkpoints, whose norms have other names."""
    keys = {
        "block_count": model.config.num_hidden_layers,
        "context_length": model.config.max_position_embeddings,
        "attention.head_count": model.config.num_attention_heads,
        "attention.head_count_kv": model.config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
        "rope.freq_base": model.config.rope_parameters["rope_theta"],
        "hidden_activation": model.config.hidden_act,
    }
    return File("bitnet", keys, renamed_tensors(model))


def add_letters(file: File, model: Model) -> None:
    file.tokenizer = vocabulary("llama")


WINDOW = {"sliding_window": 12}
ADD_WINDOW = set_keys({"attention.sliding_window": 12})
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
NOMIC_BERT = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
} | dict.fromkeys(
    ["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"], False
)
MISTRAL4_ROPE = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 8}
ONE_LABEL = {"id2label": {0: "LABEL_0"}}

CASES = [
    Case(
        "starcoder",
        "learned positions with one key head",
        "GPTBigCodeForCausalLM",
        {"multi_query": True, "n_inner": 4 * WIDTH},
    ),
    Case("mistral-window", "a window in every layer", "MistralForCausalLM", GROUPED | WINDOW, ADD_WINDOW),
    Case(
        "phi3-window", "a window in every layer", "Phi3ForCausalLM", WINDOW | {"original_max_position_embeddings": 256}
    ),
    Case("starcoder2-window", "a window in every layer", "Starcoder2ForCausalLM", GROUPED | WINDOW, ADD_WINDOW),
    Case(
        "olmo3",
        "YaRN on global layers only",
        "Olmo3ForCausalLM",
        WINDOW
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": YARN | {"attention_factor": 1.3},
            },
        },
    ),
    Case(
        "llama-long",
        "rope_freqs past position 8,192",
        "LlamaForCausalLM",
        GROUPED | {"num_hidden_layers": 1, "max_position_embeddings": 16384, "rope_parameters": LLAMA3},
        repeats=LONG_REPEATS,
    ),
    Case(
        "llama4-long",
        "chunked attention and the temperature, across position 8,192",
        "Llama4ForCausalLM",
        GROUPED
        | {
            "max_position_embeddings": 16384,
            "intermediate_size_mlp": WIDTH,
            "num_local_experts": 2,
            "interleave_moe_layer_step": 2,
            "no_rope_layers": [1, 0],
        },
        repeats=LONG_REPEATS,
    ),
    Case(
        "command-r-plus",
        "a layer norm on each head of Q and K",
        "CohereForCausalLM",
        {"use_qk_norm": True, "logit_scale": 0.75},
    ),
    Case("deepseek-v2-lite", "a direct query projection", "DeepseekV2ForCausalLM", DEEPSEEK),
    Case(
        "deepseek-v2-groups",
        "groups of experts ranked by their best",
        "DeepseekV2ForCausalLM",
        DEEPSEEK | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    ),
    Case("deepseek-kv-b", "an older file, with attn_kv_b", "DeepseekV2ForCausalLM", DEEPSEEK, join_kv_b),
    Case(
        "gpt-oss-untruncated",
        "YaRN's ramp not rounded, and no key to say so",
        "GptOssForCausalLM",
        GROUPED
        | WINDOW
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN | {"truncate": False}},
        drop_truncate,
    ),
    Case(
        "qwen3next-qkvz",
        "an older file, with ssm_in",
        "Qwen3NextForCausalLM",
        GROUPED
        | EXPERTS
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "shared_expert_intermediate_size": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        join_qkvz,
        options={"no_mtp": True},
    ),
    Case(
        "qwen2-fused",
        "Q, K and V and their biases in one tensor",
        "Qwen2ForCausalLM",
        GROUPED,
        options={"fuse_qkv": True},
    ),
    Case(
        "qwen3moe-scales",
        "a scale beside each weight and each expert, as in NVFP4 files",
        "Qwen3MoeForCausalLM",
        GROUPED | EXPERTS | {"norm_topk_prob": True},
        factor_out_scales,
    ),
    Case("qwen3-passengers", "a drafting layer, vision and audio", "Qwen3ForCausalLM", GROUPED, add_passengers),
    Case(
        "llama-odd-file",
        "GGUF v2, another alignment, and formats mixed within Q, K and V",
        "LlamaForCausalLM",
        GROUPED,
        store_oddly,
    ),
    Case(
        "gemma2-loud",
        "dot products past 65,504, and GELU and a soft cap far past 20",
        "Gemma2ForCausalLM",
        GROUPED | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
        louder={"gate_proj": 32, "up_proj": 8192},
    ),
    Case(
        "nomic-bert",
        "an encoder with RoPE and SwiGLU; mean pooling",
        "NomicBertModel",
        {"max_position_embeddings": 2048},
        pooled(1),
        ["-p", TEXT],
        lambda model: hidden(model).mean(0),
        original_config=NOMIC_BERT,
    ),
    Case(
        "xlm-roberta",
        "positions that start after the padding token; CLS pooling",
        "XLMRobertaModel",
        {"type_vocab_size": 1},
        pooled(2),
        ["-p", TEXT],
        lambda model: hidden(model)[0],
    ),
    Case(
        "xlm-roberta-reranker",
        "a classifier, and RoBERTa's pairs",
        "XLMRobertaForSequenceClassification",
        ONE_LABEL | {"type_vocab_size": 1},
        pooled(0),
        ["--query", QUERY, "-p", TEXT],
        roberta_score,
    ),
    Case(
        "bert-cross-encoder",
        "a pooler and a classifier, and a second token type",
        "BertForSequenceClassification",
        ONE_LABEL,
        keep_pooler,
        ["--query", " ".join(QUERY), "-p", " ".join(TEXT)],
        bert_score,
    ),
    Case(
        "embeddinggemma",
        "a window that looks both ways, and projections after pooling",
        "Gemma3TextModel",
        GROUPED
        | WINDOW
        | {
            "num_hidden_layers": 6,
            "use_bidirectional_attention": True,
            "query_pre_attn_scalar": 16,
        },
        add_projections,
        ["-p", TEXT],
        lambda model: projection(WIDTH, 64) @ (projection(64, WIDTH) @ hidden(model).mean(0)),
    ),
    Case(
        "qwen3-embedding",
        "a decoder that embeds; last-token pooling",
        "Qwen3ForCausalLM",
        GROUPED,
        pooled(3),
        ["-p", TEXT],
        lambda model: hidden(model)[-1],
    ),
    Case(
        "qwen3-reranker",
        "a decoder that ranks, through a template",
        "Qwen3ForCausalLM",
        GROUPED,
        add_yes_and_no,
        ["--query", QUERY, "-p", TEXT],
        yes_and_no,
    ),
    Case(
        "nomic-bert-moe",
        "experts without a gate in every second layer",
        "NomicBertModel",
        {"max_position_embeddings": 2048},
        store_nomic_experts,
        ["-p", TEXT],
        lambda model: hidden(model).mean(0),
        original_config=NOMIC_BERT,
        prepare=use_nomic_experts,
    ),
    Case(
        "modern-bert-reranker",
        "a classifier that reads the mean of the tokens",
        "ModernBertForSequenceClassification",
        ONE_LABEL | {"classifier_pooling": "mean", "local_attention": 12, "cls_token_id": START, "sep_token_id": END},
        add_letters,
        ["--query", QUERY, "-p", TEXT],
        modern_bert_score,
    ),
    Case("llama-f8", "F8_E4M3 with scales", "LlamaForCausalLM", GROUPED, store_as_f8, prepare=round_to_f8),
    Case(
        "mistral4-temperature",
        "positions past the original context, in a file that does not give the temperature",
        "Mistral4ForCausalLM",
        DEEPSEEK | {"q_lora_rank": 16, "first_k_dense_replace": 2, "rope_parameters": YARN | MISTRAL4_ROPE},
        as_mistral4,
        options={"converter": "DeepseekV3ForCausalLM"},
    ),
    Case(
        "gemma3n-shared",
        "shared KV caches, and layers with and without activation sparsity",
        "Gemma3nForCausalLM",
        GROUPED
        | WINDOW
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0],
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "laurel_rank": 8,
        },
        louder={"q_norm": 0.4},
    ),
    Case(
        "bitnet-relu2",
        "a squared ReLU",
        "BitNetForCausalLM",
        {"num_key_value_heads": 1, "hidden_act": "relu2"},
        convert=convert_bitnet,
    ),
    Case(
        "deepseek4-long",
        "summaries of 128 positions, and MXFP4 experts",
        "DeepseekV4ForCausalLM",
        GROUPED
        | WINDOW
        | {
            "max_position_embeddings": 512,
            "layer_types": ["heavily_compressed_attention"] * 2,
            "mlp_layer_types": ["moe"] * 2,
            "partial_rotary_factor": 0.5,
            "q_lora_rank": 16,
            "o_groups": 2,
            "o_lora_rank": 16,
            "moe_intermediate_size": WIDTH,
            "n_routed_experts": 2,
            "num_experts_per_tok": 2,
        },
        repeats=9,
        louder={".experts.down": 0.25},
        prepare=round_experts,
        convert=convert_deepseek_v4,
    ),
    Case(
        "exaone4-window",
        "a window, and no RoPE in the global layer",
        "Exaone4ForCausalLM",
        GROUPED | WINDOW | {"sliding_window_pattern": 2},
    ),
    Case(
        "qwen2vl-epsilon",
        "an epsilon that matters",
        "Qwen2ForCausalLM",
        {"num_key_value_heads": 1, "rms_norm_eps": 0.05},
        as_qwen2_vl,
    ),
    Case(
        "stablelm-qk-norm",
        "a norm for each head, and a parallel residual",
        "StableLmForCausalLM",
        {"num_key_value_heads": 2, "qk_layernorm": True, "use_parallel_residual": True},
        stack_head_norms,
    ),
    Case(
        "bloom-six-heads",
        "ALiBi's slopes for a number of heads that is no power of two",
        "BloomForCausalLM",
        {"hidden_size": 48, "num_attention_heads": 6},
    ),
]


def build(case: Case) -> Model:
    """Weights large enough for every block to matter, and exact in f16."""
    torch.manual_seed(1)
    kind = getattr(transformers, case.model)
    model = kind(kind.config_class(**(COMMON | case.config))).eval()
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if "norm" in name.lower() or ".ln_" in name or name.endswith("bias") or weight.ndim == 1:
            weight.add_(0.2 * noise)
        else:
            weight.copy_(noise * (0.3 if "embed" in name else 1.3 / WIDTH**0.5))
        for word, factor in case.louder.items():
            if word in name:
                weight.mul_(factor)
        weight.copy_(weight.half())
    case.prepare(model)
    return model


def convert(case: Case, model: Model, folder: Path) -> File:
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    model.save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | case.original_config))
    # Gemma's converter counts the tokens here.
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}))
    options = dict(case.options)
    kind = conversion.get_model_class(options.pop("converter", case.model))
    stubs = {
        "model_arch": kind.model_arch,
        "set_vocab": lambda self: None,
        "_is_tokenizer_xlmroberta": lambda self: False,
        # StableLM's converter never runs this generator, and then fails.
        "_stack_qk_norm": lambda self, layer, heads, norms, name: norms.clear(),
        "no_mtp": options.pop("no_mtp", False),
    }
    converter = type("WithoutVocabulary", (kind,), stubs)
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, folder / "model.gguf", eager=True, **options).write()

    reader = gguf.GGUFReader(folder / "model.gguf")
    architecture = reader.fields["general.architecture"].contents()
    own = f"{architecture}."
    keys = {key.removeprefix(own): value.contents() for key, value in reader.fields.items() if key.startswith(own)}
    return File(architecture, keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})


def write(file: File, path: Path) -> None:
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path, file.architecture)
    writer.add_custom_alignment(file.alignment)
    for prefix, keys in ((file.architecture, file.keys), ("tokenizer", file.tokenizer)):
        for key, value in keys.items():
            writer.add_key_value(f"{prefix}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, tensor in file.tensors.items():
        writer.add_tensor(name, tensor, raw_dtype=getattr(gguf.GGMLQuantizationType, file.formats.get(name, ""), None))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with path.open("r+b") as written:
        written.seek(len(b"GGUF"))
        written.write(bytes([file.version]))


def entry(case: Case) -> dict[str, Any]:
    described = {"name": case.name, "about": case.about, "gguf": f"{case.name}.gguf", "expected": f"{case.name}.npy"}
    if case.arguments:
        return described | {"arguments": case.arguments}
    return described | {"tokens": TOKENS, "repeats": case.repeats}


def make(case: Case, out: Path) -> None:
    model = build(case)
    if case.result:
        expected = case.result(model)
    else:
        tokens = TOKENS * case.repeats
        expected = numbers(model(torch.tensor([tokens]), use_cache=False).logits[0, -LONG_ROWS:])
    with tempfile.TemporaryDirectory() as folder:
        file = case.convert(model) if case.convert else convert(case, model, Path(folder))
    case.edit(file, model)
    write(file, out / f"{case.name}.gguf")
    np.save(out / f"{case.name}.npy", expected.astype(np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("names", nargs="*", help="the cases to make again (default: all)")
    args = parser.parse_args()
    sys.path[:0] = [str(args.llama_cpp), str(args.llama_cpp / "gguf-py")]
    out = Path(__file__).parent.parent / "tests" / "data" / "zoo-extra"
    out.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    for case in CASES:
        if not args.names or case.name in args.names:
            make(case, out)
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    lines = ",\n".join(json.dumps(entry(case)) for case in CASES)
    (out / "manifest.json").write_text(f'{{"versions": {json.dumps(versions)}, "models": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()

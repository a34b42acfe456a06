"""Writes tests/data/ollama: tiny random checkpoints as Ollama's converter turns them into GGUF.

transformers gives the expected ids and logits. `ollama create` makes the files, against a server
that this script starts on loopback with a scratch store. Run it once with each release that a case
names; conda-forge has them.

Needs torch, transformers, safetensors, sentencepiece and protobuf.
"""

import argparse
import copy
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import make_checkpoints as checkpoints
import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from make_checkpoints import Settings, write_json
from tokenizers import pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Model = Any
Weights = dict[str, torch.Tensor]

TEXT = "The potter's kiln (hot): 1280, and the potter's pots\nare in the fire."
CORPUS = ["The potter's pots are in the kiln (hot): 1280.\nand the fire's 1280, and"] * 9
WIDTH, VOCABULARY = 32, 304
# Only the last rows of logits are kept. They depend on every position before them.
ROWS = 6
RANK, ALPHA = 4, 6
RELEASE = "0.24.0"
# The last release that wrote gpt-oss with an MXFP4 type of its own. It also gave Gemma 3 a soft cap.
OLD_RELEASE = "0.11.7"

WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
)
CASED_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(
    pattern: str | None, bos: str | None = None, **settings: bool
) -> Callable[[Path], None]:
    """Without a pattern, it splits as Command R does: digits first, and then as GPT-2."""

    def save(folder: Path) -> None:
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        # The merges cross the borders of words, so that a wrong split gives other ids.
        tokenizer.pre_tokenizer = letters
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=VOCABULARY - 4,
            special_tokens=[bos or "<s>", "</s>"],
            initial_alphabet=letters.alphabet(),
            max_token_length=5,
            show_progress=False,
        )
        tokenizer.train_from_iterator(CORPUS, trainer)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), letters]
            if pattern
            else [
                pre_tokenizers.Digits(individual_digits=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
            ]
        )
        if bos:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                single=f"{bos} $A", special_tokens=[(bos, 0)]
            )
        tokenizer.save(str(folder / "tokenizer.json"))
        named = {"bos_token": bos or "<s>", "eos_token": "</s>"}
        write_json(folder / "tokenizer_config.json", named | settings)

    return save


def both_files(name: str) -> Callable[[Path], None]:
    """Published SentencePiece vocabularies come as tokenizer.model and as tokenizer.json."""

    def save(folder: Path) -> None:
        checkpoints.sentence_piece(name, as_json=True)(folder)
        checkpoints.sentence_piece(name, as_json=False)(folder)

    return save


def word_piece(folder: Path) -> None:
    checkpoints.word_piece(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    # `ollama create` flattens folders, so the pooling's settings join those of the model.
    shutil.rmtree(folder / "1_Pooling")
    config = folder / "config.json"
    write_json(config, json.loads(config.read_text()) | {"pooling_mode_mean_tokens": True})
    kinds = [f"sentence_transformers.models.{kind}" for kind in ("Pooling", "Normalize")]
    write_json(folder / "modules.json", [{"path": ".", "type": kind} for kind in kinds])


def pack_experts(model: Model, weights: Weights) -> None:
    """Gives gpt-oss random MXFP4 experts, stored as its published checkpoint stores them."""
    for name, weight in model.named_parameters():
        if name.endswith("_proj") and ".experts." in name:
            experts, columns, rows = weight.shape
            shape = (experts, rows, columns // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(122, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            del weights[name]
            weights.update({f"{name}_blocks": blocks, f"{name}_scales": scales})


def nest_in_language_model(_: Model, weights: Weights) -> None:
    """Names the weights of a text model as a checkpoint with towers does."""
    for name in list(weights):
        nested = re.sub(r"^model\.(language_model\.)?", "model.language_model.", name)
        weights[nested] = weights.pop(name)


LLAMA3 = byte_level(WORD + r"\p{N}{1,3}" + REST, "<|begin_of_text|>")
CL100K = byte_level(WORD + r"\p{N}{1,3}" + REST)
QWEN = byte_level(WORD + r"\p{N}" + REST)
TEKKEN = byte_level(CASED.replace("SUFFIX", "") + r"\p{N}" + CASED_REST, "<s>", add_bos_token=True)
O200K_PATTERN = (
    CASED.replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?") + r"\p{N}{1,3}" + CASED_REST
)
O200K = byte_level(O200K_PATTERN)
DEEPSEEK = byte_level(
    r"\p{N}{1,3}|[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA2 = both_files("LlamaTokenizer")
GEMMA = both_files("GemmaTokenizer")

SIZES = checkpoints.SIZES | {"max_position_embeddings": 128}
DECODER = checkpoints.DECODER | SIZES
HEADS = DECODER | {"head_dim": 16}
WINDOWED = HEADS | {"query_pre_attn_scalar": 16, "sliding_window": 8}
# The converter does not record the base of Gemma 1 and 2, so it has to be the published one.
GEMMA_BASE = {"rope_theta": 10_000.0}
ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = DECODER | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 16,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
}
DELTA = HEADS | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "partial_rotary_factor": 0.5,
}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
GPT_OSS = (
    HEADS
    | ALTERNATING
    | {
        "sliding_window": 8,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "experts_per_token": 2,
        "rope_scaling": YARN | {"truncate": False},
    }
)
GEMMA4 = (
    HEADS
    | ALTERNATING
    | {
        "pad_token_id": 0,
        "sliding_window": 8,
        "global_head_dim": 32,
        "final_logit_softcapping": 6.0,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 4,
        "enable_moe_block": True,
        "num_experts": 3,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    }
)
LFM2 = DECODER | {
    "num_hidden_layers": 2,
    "layer_types": ["conv", "full_attention"],
    "block_auto_adjust_ff_dim": False,
}
GEMMA3N = HEADS | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "head_dim": 8,
    "intermediate_size": 16,
    "sliding_window": 8,
    "rope_local_base_freq": 50.0,
    "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0],
    # As in the published models, the last tokens have no per-layer embeddings.
    "vocab_size_per_layer_input": VOCABULARY - 2,
    "hidden_size_per_layer_input": 4,
    "laurel_rank": 4,
    "altup_num_inputs": 4,
    "altup_correct_scale": True,
    "altup_lr_multiplier": 1.0,
    "rms_norm_eps": 1e-6,
}
NEMOTRON = HEADS | {
    "num_hidden_layers": 3,
    "tie_word_embeddings": False,
    "ssm_state_size": 8,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "chunk_size": 8,
}
LAGUNA = (
    HEADS
    | SHARED_EXPERT
    | {
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_attention_heads_per_layer": [2, 3, 2],
        "tie_word_embeddings": False,
        "sliding_window": 8,
        "gating": "per-head",
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": 50.0,
                "partial_rotary_factor": 1.0,
            },
            "full_attention": YARN
            | {"rope_theta": 500.0, "attention_factor": 1.3, "partial_rotary_factor": 0.5},
        },
    }
)
VISION = checkpoints.VISION
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": WIDTH,
    "num_position_embeddings": 4,
}
SECTIONS = {"rope_type": "default", "mrope_section": [4, 2, 2]}


def with_tower(text: Settings, vision: Settings) -> Settings:
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}


@dataclass
class Case:
    model: str
    tokenizer: Callable[[Path], None]
    config: Settings
    # Entries that only the published config.json has.
    published: Settings = field(default_factory=dict)
    edit: Callable[[Model, Weights], None] | None = None
    release: str = RELEASE
    has_adapter: bool = False


CASES = {
    "llama": Case(
        "LlamaForCausalLM",
        LLAMA3,
        HEADS | {"rope_scaling": checkpoints.LLAMA3_ROPE, "tie_word_embeddings": False},
        has_adapter=True,
    ),
    "llama-wide-heads": Case("LlamaForCausalLM", LLAMA2, DECODER | {"head_dim": 24}),
    "mixtral": Case(
        "MixtralForCausalLM", LLAMA2, DECODER | {"num_local_experts": 3, "intermediate_size": 16}
    ),
    "llama4": Case(
        "Llama4ForConditionalGeneration",
        O200K,
        with_tower(
            HEADS
            | {
                "num_hidden_layers": 4,
                "intermediate_size": 8,
                "intermediate_size_mlp": 16,
                "num_local_experts": 2,
                "interleave_moe_layer_step": 2,
                "attention_chunk_size": 16,
            },
            VISION | {"vision_output_dim": 4, "projector_input_dim": 4, "projector_output_dim": 4},
        ),
    ),
    "ministral3": Case(
        "Ministral3ForCausalLM",
        TEKKEN,
        HEADS
        | {
            "rope_parameters": YARN
            | {
                "rope_theta": 500.0,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
                "llama_4_scaling_beta": 0.3,
            }
            | {"original_max_position_embeddings": 16, "factor": 8.0}
        },
    ),
    "mistral3": Case(
        "Mistral3ForConditionalGeneration",
        TEKKEN,
        with_tower(
            HEADS | {"model_type": "mistral", "sliding_window": None}, VISION | {"head_dim": 4}
        ),
        {"text_config": {"rope_parameters": None}},
    ),
    "gemma": Case("GemmaForCausalLM", GEMMA, HEADS | GEMMA_BASE),
    "gemma2": Case(
        "Gemma2ForCausalLM",
        GEMMA,
        WINDOWED
        | ALTERNATING
        | GEMMA_BASE
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
        has_adapter=True,
    ),
    "gemma3": Case(
        "Gemma3ForCausalLM",
        checkpoints.GEMMA,
        WINDOWED
        | ALTERNATING
        | {"rope_local_base_freq": 50.0, "rope_scaling": YARN | {"beta_fast": 64.0}},
    ),
    "gemma3-old": Case(
        "Gemma3ForCausalLM", GEMMA, WINDOWED | {"rope_local_base_freq": 50.0}, release=OLD_RELEASE
    ),
    "gemma3-vision": Case(
        "Gemma3ForConditionalGeneration",
        GEMMA,
        with_tower(
            WINDOWED
            | {
                "num_hidden_layers": 6,
                "intermediate_size": 8,
                "rope_theta": 1e6,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            VISION,
        )
        | {"mm_tokens_per_image": 4},
        {"num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    "gemma3n": Case(
        "Gemma3nForCausalLM",
        GEMMA,
        GEMMA3N,
        {"architectures": ["Gemma3nForConditionalGeneration"], "text_config": GEMMA3N},
        nest_in_language_model,
    ),
    "gemma4": Case(
        "Gemma4ForConditionalGeneration",
        checkpoints.GEMMA,
        {"text_config": {key: GEMMA4[key] for key in GEMMA4 if key != "rope_theta"}},
    ),
    "phi3": Case("Phi3ForCausalLM", LLAMA2, DECODER | {"sliding_window": 8}),
    "phi4-mini": Case(
        "Phi3ForCausalLM",
        O200K,
        DECODER
        | {
            "rope_scaling": checkpoints.LONG_ROPE | {"type": "longrope"},
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 8,
        },
    ),
    "qwen2": Case("Qwen2ForCausalLM", QWEN, DECODER),
    "qwen25vl": Case(
        "Qwen2_5_VLForConditionalGeneration",
        QWEN,
        with_tower(DECODER | {"rope_scaling": SECTIONS}, QWEN_VISION),
        DECODER | {"rope_scaling": SECTIONS | {"type": "mrope"}},
    ),
    "qwen3vl": Case(
        "Qwen3VLForConditionalGeneration",
        QWEN,
        with_tower(
            HEADS | {"rope_scaling": SECTIONS}, QWEN_VISION | {"deepstack_visual_indexes": [0]}
        ),
    ),
    "qwen3next": Case(
        "Qwen3NextForCausalLM", QWEN, DELTA | SHARED_EXPERT, {"full_attention_interval": 2}
    ),
    "qwen35": Case(
        "Qwen3_5ForConditionalGeneration",
        QWEN,
        with_tower(DELTA | {"rope_scaling": SECTIONS | {"mrope_section": [2, 1, 1]}}, QWEN_VISION),
    ),
    "olmo3": Case(
        "Olmo3ForCausalLM",
        CL100K,
        DECODER
        | ALTERNATING
        | {
            "sliding_window": 8,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": YARN | {"rope_theta": 500.0, "attention_factor": 1.3},
            },
        },
        {"rope_scaling": YARN | {"attention_factor": 1.3}},
    ),
    "command-r": Case("CohereForCausalLM", byte_level(None), DECODER | {"logit_scale": 0.75}),
    "gptoss": Case("GptOssForCausalLM", O200K, GPT_OSS, edit=pack_experts),
    "gptoss-old": Case(
        "GptOssForCausalLM",
        O200K,
        GPT_OSS,
        {"initial_context_length": 32},
        pack_experts,
        release=OLD_RELEASE,
    ),
    "deepseek3": Case("DeepseekV3ForCausalLM", DEEPSEEK, LATENT | {"q_lora_rank": None}),
    "glm4moelite": Case("Glm4MoeLiteForCausalLM", CL100K, LATENT),
    "glmocr": Case(
        "GlmOcrForConditionalGeneration",
        CL100K,
        with_tower(HEADS | {"rope_scaling": SECTIONS}, QWEN_VISION | {"out_hidden_size": 4}),
    ),
    "lfm2": Case("Lfm2ForCausalLM", LLAMA3, LFM2),
    "lfm2moe": Case("Lfm2MoeForCausalLM", LLAMA3, LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "nemotron_h": Case(
        "NemotronHForCausalLM",
        TEKKEN,
        NEMOTRON | {"hybrid_override_pattern": "M*-"},
        dict.fromkeys(["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]),
    ),
    "nemotron_h_moe": Case(
        "NemotronHForCausalLM",
        TEKKEN,
        NEMOTRON
        | {
            "hybrid_override_pattern": "M*E",
            "n_routed_experts": 3,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 24,
            "moe_latent_size": 8,
            "routed_scaling_factor": 2.5,
        },
    ),
    "laguna": Case("LagunaForCausalLM", QWEN, LAGUNA),
    "bert": Case("BertModel", word_piece, SIZES | {"vocab_size": 72}),
    "nomic-bert": Case("NomicBertModel", word_piece, SIZES | {"vocab_size": 72, "pad_token_id": 0}),
}


@dataclass
class Ollama:
    program: Path
    release: str
    home: Path
    environment: dict[str, str]

    def create(self, name: str, modelfile: str, layer: str) -> Path:
        """Returns the blob of the new model's layer of this kind."""
        (self.home / "Modelfile").write_text(modelfile)
        command = [str(self.program), "create", name, "-f", str(self.home / "Modelfile")]
        done = subprocess.run(command, env=self.environment, capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{name}: {done.stderr[-300:].decode(errors='replace')}")
        manifest = self.home / f"models/manifests/registry.ollama.ai/library/{name}/latest"
        layers = json.loads(manifest.read_text())["layers"]
        digest: str = next(it["digest"] for it in layers if it["mediaType"].endswith(layer))
        return self.home / "models/blobs" / digest.replace(":", "-")


@contextmanager
def serve(program: Path) -> Iterator[Ollama]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "OLLAMA_MODELS": f"{home}/models",
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
        }
        quiet: dict[str, Any] = {"env": environment, "stdout": subprocess.DEVNULL}
        with subprocess.Popen([program, "serve"], stderr=subprocess.DEVNULL, **quiet) as server:
            try:
                while subprocess.call([program, "list"], stderr=subprocess.DEVNULL, **quiet):
                    if server.poll() is not None:
                        raise SystemExit("Ollama's server did not start")
                    time.sleep(0.2)
                version = subprocess.check_output([program, "-v"], env=environment, text=True)
                yield Ollama(program, version.split()[-1], Path(home), environment)
            finally:
                server.terminate()


def merged(base: Settings, changes: Settings) -> Settings:
    return base | {
        key: merged(base.get(key, {}), value) if key.endswith("_config") else value
        for key, value in changes.items()
    }


def save_model(case: Case, folder: Path) -> Model:
    kind = getattr(transformers, case.model)
    settings = copy.deepcopy(case.config)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    torch.manual_seed(0)
    # The usual initial values, ones and zeros, would hide a norm or a bias in the wrong place.
    for weight in model.parameters():
        weight.copy_((torch.randn_like(weight) * 0.25 + (weight == 1)).bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    if case.edit:
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        case.edit(model, weights)
        safetensors.torch.save_file(weights, folder / "model.safetensors")
    # Ollama reads the entries of published checkpoints, some of which transformers now renames.
    saved = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", merged(merged(saved, case.config), case.published))
    write_json(folder / "preprocessor_config.json", {})
    case.tokenizer(folder)
    return model


def save_adapter(model: Model, folder: Path) -> None:
    """Writes an adapter of every projection in PEFT's layout, and merges it into the model."""
    factors: Weights = {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            rows, columns = layer.weight.shape
            a, b = (0.2 * torch.randn(RANK, columns)).half(), (0.2 * torch.randn(rows, RANK)).half()
            layer.weight.add_(ALPHA / RANK * b.float() @ a.float())
            prefix = f"base_model.model.{name}"
            factors |= {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    write_json(folder / "adapter_config.json", {"r": RANK, "lora_alpha": ALPHA})
    safetensors.torch.save_file(factors, folder / "model.safetensors")


def result(model: Model, ids: list[int]) -> torch.Tensor:
    output = model(input_ids=torch.tensor([ids]))
    if "logits" in output:
        return output.logits[0, -ROWS:]
    return output.last_hidden_state[0].mean(0)


def make(name: str, case: Case, ollama: Ollama, out: Path) -> Settings:
    folder = ollama.home / "checkpoints" / name
    model = save_model(case, folder)
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    np.save(out / f"{name}.npy", result(model, ids).numpy())
    shutil.copyfile(ollama.create(name, f"FROM {folder}", "model"), out / f"{name}.gguf")
    if case.has_adapter:
        adapter = ollama.home / f"{name}-lora"
        save_adapter(model, adapter)
        np.save(out / f"{name}-lora.npy", result(model, ids).numpy())
        blob = ollama.create(adapter.name, f"FROM {name}\nADAPTER {adapter}", "adapter")
        shutil.copyfile(blob, out / f"{name}-lora.gguf")
    return {"release": ollama.release, "tokens": ids}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ollama", type=Path, help="Ollama's program")
    parser.add_argument("names", nargs="*", help="the cases to make (default: the release's)")
    parser.add_argument("--out", type=Path, default=checkpoints.ROOT.parent / "ollama")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    manifest = args.out / "manifest.json"
    models = json.loads(manifest.read_text())["models"] if manifest.exists() else {}
    with serve(args.ollama) as ollama:
        for name in args.names or [it for it in CASES if CASES[it].release == ollama.release]:
            models[name] = make(name, CASES[name], ollama, args.out)
            lines = ",\n".join(f'"{key}": {json.dumps(models[key])}' for key in sorted(models))
            manifest.write_text(f'{{"text": {json.dumps(TEXT)}, "models": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()

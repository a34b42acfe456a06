"""Adds to tests/data/checkpoints a tiny random checkpoint of each family that has a projector.

Beside each are expected.json, as make_checkpoints.py writes it; picture.json, with what
transformers makes of picture.png; and llama_cpp.json, which describes the files that llama.cpp's
converter makes of it. Needs what make_checkpoints.py needs, torchvision, and llama.cpp's source.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import make_checkpoints as text
import numpy as np
import safetensors.torch
import torch
import transformers
from make_checkpoints import Settings
from peer_converter import converted, prepare_converter
from PIL import Image

QUESTION = "The potter {} fires the pots."
NORMALISATION = {"image_mean": [0.45, 0.55, 0.4], "image_std": [0.3, 0.25, 0.35]}


@dataclass
class Family:
    """What the checkpoints of one processor class share."""

    tokenizer: Callable[[Path], None]
    # The special tokens, by the names that the processor asks its tokenizer for.
    tokens: dict[str, str]
    # The settings of config.json that hold a token's id.
    ids: dict[str, str]
    processor: Callable[[Any], Any]
    # What stands for a picture in the processor's input.
    marker: str


IDEFICS3 = Family(
    text.GPT2,
    {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    }
    | {f"tile_{y}_{x}_token": f"<row_{y}_col_{x}>" for y in (1, 2) for x in (1, 2)},
    {"image_token_id": "<image>"},
    lambda tokenizer: transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}, **NORMALISATION
        ),
        tokenizer,
        image_seq_len=4,
    ),
    "<image>",
)
GEMMA3 = Family(
    text.GEMMA,
    {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    {"image_token_index": "<image_soft_token>"},
    lambda tokenizer: transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}, **NORMALISATION),
        tokenizer,
        image_seq_length=4,
    ),
    "<start_of_image>",
)
GEMMA4 = Family(
    text.GEMMA,
    {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
    },
    {"image_token_id": "<|image|>", "audio_token_id": "<|audio|>", "video_token_id": "<|video|>"},
    lambda tokenizer: transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(patch_size=4),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
    ),
    "<|image|>",
)

MISTRAL3 = Family(
    text.GPT2,
    {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    {"image_token_index": "[IMG]"},
    lambda tokenizer: transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(
            size={"longest_edge": 32}, patch_size=8, **NORMALISATION
        ),
        tokenizer,
        patch_size=4,
        spatial_merge_size=2,
    ),
    "[IMG]",
)


def qwen(tokenizer_class: str) -> Family:
    tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    size = {"shortest_edge": 256, "longest_edge": 1024}
    return Family(
        text.byte_level(tokenizer_class),
        tokens,
        {f"{name}_id": token for name, token in tokens.items()},
        lambda tokenizer: transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=4, size=size, **NORMALISATION),
            tokenizer,
            transformers.Qwen3VLVideoProcessor(),
        ),
        "<|vision_start|><|image_pad|><|vision_end|>",
    )


DECODER = text.DECODER | {"vocab_size": 312, "max_position_embeddings": 512}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 4}
SIGLIP = TOWER | {"num_attention_heads": 2, "image_size": 16}
QWEN_TOWER = {key: value for key, value in TOWER.items() if key != "num_hidden_layers"} | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 25,
}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True}
QWEN3_VL = DECODER | {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "rope_parameters": QWEN_ROPE | {"mrope_section": [4, 2, 2]},
}
QWEN35 = QWEN3_VL | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": QWEN_ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
QWEN35_MOE = {key: value for key, value in QWEN35.items() if key != "intermediate_size"} | {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
GEMMA4_TEXT = DECODER | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 300,
    "pad_token_id": 0,
    "final_logit_softcapping": 4.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.25,
        },
    },
}
GEMMA4_TOWER = TOWER | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 72,
}
GEMMA4_KINDS = ["sliding_attention", "full_attention"]

CASES: dict[str, tuple[str, Family, Settings]] = {
    "idefics3": (
        "Idefics3ForConditionalGeneration",
        IDEFICS3,
        {
            "text_config": DECODER
            | {"architectures": ["VLlama3ForCausalLM"], "tie_word_embeddings": False},
            "vision_config": SIGLIP,
        },
    ),
    "gemma3-vision": (
        "Gemma3ForConditionalGeneration",
        GEMMA3,
        {
            # llama.cpp drops the rows that this family has beyond its tokens, and Kiln keeps them.
            "text_config": text.GEMMA3 | DECODER | {"vocab_size": 308},
            "vision_config": SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "qwen3vl": (
        "Qwen3VLForConditionalGeneration",
        qwen("Qwen2Tokenizer"),
        {"text_config": QWEN3_VL, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [1]}},
    ),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        qwen("Qwen3_5Tokenizer"),
        {"text_config": QWEN35, "vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    ),
    "qwen35moe": (
        "Qwen3_5MoeForConditionalGeneration",
        qwen("Qwen3_5Tokenizer"),
        {"text_config": QWEN35_MOE, "vision_config": QWEN_TOWER | {"depth": 1}},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        MISTRAL3,
        {
            "text_config": DECODER
            | {"model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": None},
            # llama.cpp finds `linear_2` only beside a tower that has a layer of that number.
            "vision_config": SIGLIP
            | {"image_size": 32, "head_dim": 8, "hidden_act": "silu", "num_hidden_layers": 3},
        },
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        GEMMA4,
        {
            "text_config": GEMMA4_TEXT
            | {
                "num_hidden_layers": 4,
                "layer_types": GEMMA4_KINDS * 2,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "vocab_size_per_layer_input": 312,
                "hidden_size_per_layer_input": 8,
            },
            "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True, "num_hidden_layers": 1},
            "audio_config": {
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "subsampling_conv_channels": [128, 4],
                "output_proj_dims": 24,
            },
        },
    ),
    "gemma4moe": (
        "Gemma4ForConditionalGeneration",
        GEMMA4,
        {
            "text_config": GEMMA4_TEXT
            | {
                "num_hidden_layers": 2,
                "layer_types": GEMMA4_KINDS,
                "num_key_value_heads": 2,
                "num_global_key_value_heads": 1,
                "attention_k_eq_v": True,
                "hidden_size_per_layer_input": 0,
                "enable_moe_block": True,
                "num_experts": 3,
                "top_k_experts": 2,
                "moe_intermediate_size": 32,
            },
            "vision_config": GEMMA4_TOWER | {"standardize": True},
        },
    ),
}


def save_processor(family: Family, folder: Path) -> Settings:
    """Returns the settings that hold the ids of the tokens."""
    family.tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=family.tokens
    )
    family.processor(tokenizer).save_pretrained(folder)
    return {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.ids.items()}


def save_model(case: text.Case, folder: Path) -> None:
    kind = getattr(transformers, case.model)
    model = kind(kind.config_class(**json.loads(json.dumps(case.config))))
    torch.manual_seed(0)
    # Gemma 4 keeps its scales and the bounds of its clipped linears in buffers.
    for name, weights in model.state_dict().items():
        start = weights.sign() * 2 if name.endswith(("_min", "_max")) else weights == 1
        weights.copy_(torch.randn_like(weights) * 0.25 + start)
    model.to(torch.bfloat16).save_pretrained(folder)
    if case.model == "Gemma3ForConditionalGeneration":
        # llama.cpp knows only the names of the published checkpoints.
        path = folder / "model.safetensors"
        tensors = {
            name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
            for name, tensor in safetensors.torch.load_file(path).items()
        }
        safetensors.torch.save_file(tensors, path)


def picture_case(model_class: str, family: Family, folder: Path) -> Settings:
    blocks = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks.repeat(7, 0).repeat(7, 1))
    picture.save(folder / "picture.png")
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        text=[QUESTION.format(family.marker)], images=[[picture]], return_tensors="pt"
    )
    model = getattr(transformers, model_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1]
    return {
        "prompt": QUESTION.format("<__media__>"),
        "ids": inputs["input_ids"][0].tolist(),
        "last_logits": [round(value, 3) for value in logits.tolist()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", help="the checkpoints to write; all by default")
    parser.add_argument(
        "--smolvlm",
        type=Path,
        help="write only tests/data/smolvlm-256m.json, from this copy of SmolVLM-256M-Instruct",
    )
    arguments = parser.parse_args()
    source = arguments.llama_cpp
    prepare_converter(source)
    if arguments.smolvlm:
        reference = {
            "model": converted(source, arguments.smolvlm, ["--outtype", "f16"]),
            "projector": converted(source, arguments.smolvlm, ["--outtype", "f16", "--mmproj"]),
        }
        text.write_json(text.ROOT.parent / "smolvlm-256m.json", reference)
        return
    for name in arguments.names or CASES:
        model_class, family, config = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            folder.mkdir()
            case = text.Case(model_class, family.tokenizer, config | save_processor(family, folder))
            save_model(case, folder)
            text.write_json(folder / "expected.json", text.expected(case, folder))
            text.write_json(folder / "picture.json", picture_case(model_class, family, folder))
            no_drafter = ["--no-mtp"] if name.startswith("qwen35") else []
            reference = {
                "model": converted(source, folder, ["--outtype", "f32", *no_drafter]),
                "projector": converted(source, folder, ["--outtype", "f16", "--mmproj"]),
            }
            text.write_json(folder / "llama_cpp.json", reference)
            for path in folder.glob("*.json"):
                text.write_json(path, json.loads(path.read_text()))
            shutil.rmtree(text.ROOT / name, ignore_errors=True)
            shutil.copytree(folder, text.ROOT / name)


if __name__ == "__main__":
    main()

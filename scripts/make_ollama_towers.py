"""Writes tests/data/ollama/towers: tiny random models with the towers that Ollama puts inside them.

transformers gives the logits of a prompt with a picture, and for Gemma 4 with a sound too. Needs
what make_ollama_files.py needs, and torchvision.
"""

import argparse
import dataclasses
import json
import shutil
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import make_checkpoints as checkpoints
import make_media_checkpoints as media
import make_ollama_files as plain
import numpy as np
import torch
import transformers
from make_checkpoints import Settings, write_json
from make_media_checkpoints import Family
from make_ollama_files import Case, Model, Weights
from PIL import Image

SAMPLE_RATE = 16_000
TEXT = {"vocab_size": 320, "max_position_embeddings": 512}
# The converter records no normalisation for most families, so theirs has to be the published one.
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def add_tokenizer_settings(folder: Path, settings: Settings) -> None:
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | settings)


def any_tokenizer(save: Callable[[Path], None]) -> Callable[[Path], None]:
    """Lets transformers load one of make_ollama_files.py's tokenizers."""

    def with_class(folder: Path) -> None:
        save(folder)
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
        add_tokenizer_settings(folder, named)

    return with_class


GEMMA3 = dataclasses.replace(
    media.GEMMA3,
    processor=lambda tokenizer: transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}, **HALVES),
        tokenizer,
        image_seq_length=4,
    ),
)
MISTRAL3 = Family(
    any_tokenizer(plain.TEKKEN),
    {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
    {"image_token_index": "[IMG]"},
    lambda tokenizer: transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=4),
        tokenizer,
        patch_size=4,
        spatial_merge_size=2,
    ),
    "[IMG]",
)
QWEN3, QWEN35 = media.qwen("Qwen2Tokenizer"), media.qwen("Qwen3_5Tokenizer")
QWEN25 = dataclasses.replace(
    QWEN3,
    processor=lambda tokenizer: transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=4),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
    ),
)
LFM2 = Family(
    any_tokenizer(plain.LLAMA3),
    {
        "image_token": "<image>",
        "image_start_token": "<|image_start|>",
        "image_end_token": "<|image_end|>",
        "image_thumbnail_token": "<|img_thumbnail|>",
    }
    | {f"tile_{y}_{x}_token": f"<|img_row_{y}_col_{x}|>" for y in (1, 2, 3) for x in (1, 2, 3)},
    {"image_token_id": "<image>"},
    lambda tokenizer: transformers.Lfm2VlProcessor(
        transformers.Lfm2VlImageProcessor(
            encoder_patch_size=4,
            tile_size=32,
            max_tiles=6,
            min_image_tokens=4,
            max_image_tokens=16,
            **media.NORMALISATION,
        ),
        tokenizer,
    ),
    "<image>",
)


def published_names(_: Model, weights: Weights) -> None:
    """transformers 5 leaves `vision_model` out of the names of SigLIP's tensors."""
    for name in list(weights):
        older = name.replace("vision_tower.", "vision_tower.vision_model.")
        weights[older] = weights.pop(name)


def random_buffers(model: Model, weights: Weights) -> None:
    """Gemma 4 keeps its scales and the bounds of its clipped linears in buffers."""
    for name, buffer in model.named_buffers():
        if name in weights:
            start = buffer.sign() * 2 if name.endswith(("_min", "_max")) else 1
            weights[name] = (torch.randn_like(buffer) * 0.25 + start).bfloat16()
            buffer.copy_(weights[name])


def published_experts(model: Model, weights: Weights) -> None:
    """The published Qwen3-VL has its experts transposed."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weights[name] = weight.transpose(1, 2).bfloat16().contiguous()


def variant(name: str, config: Settings, **changes: Any) -> Case:
    """A case of make_ollama_files.py, with a tower that is worth running."""
    case = plain.CASES[name]
    text = case.config["text_config"] | config.get("text_config", {}) | TEXT
    return dataclasses.replace(case, config=case.config | config | {"text_config": text}, **changes)


def lfm2(**changes: Any) -> Case:
    tower = media.TOWER | {"num_attention_heads": 2, "num_patches": 25, "vision_use_head": False}
    config = plain.with_tower(plain.LFM2 | TEXT, tower) | {"projector_hidden_size": 24}
    return Case("Lfm2VlForConditionalGeneration", plain.LLAMA3, config, **changes)


SIGLIP = {"vision_config": media.SIGLIP | {"vision_use_head": False}}
QWEN_TOWER = media.QWEN_TOWER
# The converter loses the sections of the published Qwen3-VL. In heads this small, those give the
# same axes as these.
QWEN3_ROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2]}}
QWEN3_VL = {
    "text_config": QWEN3_ROPE | {"num_hidden_layers": 2},
    "vision_config": QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [1, 2]},
}
QWEN25_TOWER = QWEN_TOWER | {"depth": 3, "window_size": 16, "fullatt_block_indexes": [1]}

CASES: dict[str, tuple[Family, Case]] = {
    "gemma3": (GEMMA3, variant("gemma3-vision", SIGLIP, edit=published_names)),
    "gemma3-new-names": (GEMMA3, variant("gemma3-vision", SIGLIP)),
    "gemma4": (
        media.GEMMA4,
        variant(
            "gemma4",
            {
                "text_config": {
                    "sliding_window": 400,
                    "use_bidirectional_attention": "vision",
                    "vocab_size_per_layer_input": TEXT["vocab_size"],
                },
                "vision_config": media.GEMMA4_TOWER
                | {"use_clipped_linears": True, "standardize": True},
                "audio_config": media.CASES["gemma4"][2]["audio_config"],
            },
            edit=random_buffers,
        ),
    ),
    "lfm2": (LFM2, lfm2(edit=published_names)),
    "lfm2-new-names": (LFM2, lfm2()),
    "mistral3": (
        MISTRAL3,
        variant(
            "mistral3",
            # Its rows are long enough to be quantised.
            {
                "vision_config": media.SIGLIP
                | {"hidden_size": 32, "image_size": 48, "hidden_act": "silu"}
            },
        ),
    ),
    "qwen25vl": (
        QWEN25,
        variant(
            "qwen25vl",
            {"vision_config": QWEN25_TOWER},
            published=plain.CASES["qwen25vl"].published | TEXT,
        ),
    ),
    "qwen3vl": (QWEN3, variant("qwen3vl", QWEN3_VL)),
    "qwen3vlmoe": (
        QWEN3,
        variant(
            "qwen3vl",
            {
                "text_config": QWEN3_ROPE | plain.EXPERTS,
                "vision_config": QWEN_TOWER | {"depth": 1, "deepstack_visual_indexes": [0]},
            },
            model="Qwen3VLMoeForConditionalGeneration",
            published={"text_config": {"norm_topk_prob": True}},
            edit=published_experts,
        ),
    ),
    "qwen35": (QWEN35, variant("qwen35", {"vision_config": QWEN_TOWER})),
    "qwen35moe": (
        QWEN35,
        variant(
            "qwen35",
            {"text_config": plain.SHARED_EXPERT, "vision_config": QWEN_TOWER | {"depth": 1}},
            model="Qwen3_5MoeForConditionalGeneration",
        ),
    ),
}


def save_media(out: Path) -> None:
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (7, 10, 3), dtype=np.uint8)
    Image.fromarray(blocks.repeat(7, 0).repeat(7, 1)).save(out / "picture.png")
    time = np.arange(SAMPLE_RATE * 3 // 4) / SAMPLE_RATE
    chirp = np.sin(2 * np.pi * (200 + 3000 * time) * time) + 0.2 * random.normal(size=time.size)
    with wave.open(str(out / "sound.wav"), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((8000 * chirp).astype("<i2").tobytes())


def make(name: str, ollama: plain.Ollama, out: Path) -> Settings:
    family, case = CASES[name]
    folder, prepared = ollama.home / "checkpoints" / name, ollama.home / name
    prepared.mkdir()
    ids = media.save_processor(family, prepared)
    processor = transformers.AutoProcessor.from_pretrained(prepared)
    # The converter reads the file that older versions of transformers wrote.
    write_json(prepared / "preprocessor_config.json", processor.image_processor.to_dict())
    if family is MISTRAL3:
        # The published checkpoint has this setting, which transformers no longer saves.
        add_tokenizer_settings(prepared, {"add_bos_token": True})

    def add_processor(folder: Path) -> None:
        shutil.copytree(prepared, folder, dirs_exist_ok=True)

    case = dataclasses.replace(case, config=case.config | ids, tokenizer=add_processor)
    model = plain.save_model(case, folder)
    shutil.copyfile(ollama.create(name, f"FROM {folder}", "model"), out / f"{name}.gguf")

    files, markers = ["picture.png"], [family.marker]
    given: Settings = {"images": [[Image.open(out / "picture.png")]]}
    if "audio_config" in case.config:
        with wave.open(str(out / "sound.wav")) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        given["audio"] = [samples.astype(np.float32) / 32768]
        files.append("sound.wav")
        markers.append(processor.audio_token)
    text = media.QUESTION.format(" and ".join(markers))
    inputs = processor(text=[text], return_tensors="pt", add_special_tokens=True, **given)
    np.save(out / f"{name}.npy", model(**inputs).logits[0, -plain.ROWS :].numpy())
    prompt = media.QUESTION.format(" and ".join(["<__media__>"] * len(files)))
    return {"prompt": prompt, "media": files, "positions": inputs["input_ids"].shape[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ollama", type=Path, help=f"the program of Ollama {plain.RELEASE}")
    parser.add_argument("names", nargs="*", help="the cases to make (default: all)")
    parser.add_argument("--out", type=Path, default=checkpoints.ROOT.parent / "ollama/towers")
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    torch.set_grad_enabled(False)
    manifest = args.out / "manifest.json"
    if not manifest.exists():
        save_media(args.out)
    models = json.loads(manifest.read_text()) if manifest.exists() else {}
    with plain.serve(args.ollama) as ollama:
        for name in args.names or CASES:
            models[name] = make(name, ollama, args.out)
            lines = ",\n".join(f'"{key}": {json.dumps(models[key])}' for key in sorted(models))
            manifest.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()

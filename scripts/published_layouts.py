"""Rewrites what transformers saves into the layouts that makers publish: quantised, with a draft
head, or with older settings."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Tensors = dict[str, torch.Tensor]


@dataclass
class Checkpoint:
    config: dict[str, Any]
    stored: Tensors
    # The same weights in floats, for transformers, whose quantised kernels need a GPU.
    decoded: Tensors


Layout = Callable[[Checkpoint], None]


@contextlib.contextmanager
def applied(layouts: Sequence[Layout], folder: Path) -> Iterator[None]:
    """Within the block the folder has the decoded weights, and after it the published ones."""
    if not layouts:
        yield
        return
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = safetensors.torch.load(weights.read_bytes())
    checkpoint = Checkpoint(json.loads(config.read_text()), tensors, dict(tensors))
    for layout in layouts:
        layout(checkpoint)
    safetensors.torch.save_file(checkpoint.decoded, weights, {"format": "pt"})
    yield
    safetensors.torch.save_file(checkpoint.stored, weights, {"format": "pt"})
    config.write_text(json.dumps(checkpoint.config))


def granite_layer_types(checkpoint: Checkpoint) -> None:
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    kinds = checkpoint.config["layer_types"]
    checkpoint.config["layer_types"] = [older.get(kind, kind) for kind in kinds]


def draft_head(checkpoint: Checkpoint) -> None:
    """Qwen 3.5's head has a layer like the model's last, and four tensors of its own."""
    width, layers = checkpoint.config["hidden_size"], checkpoint.config["num_hidden_layers"]
    last = f".layers.{layers - 1}."
    shapes = {
        f"layers.0.{name.split(last)[1]}": tuple(tensor.shape)
        for name, tensor in checkpoint.stored.items()
        if last in name
    }
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes |= {f"{name}.weight": (width,) for name in norms} | {"fc.weight": (width, 2 * width)}
    for name, shape in shapes.items():
        checkpoint.stored[f"mtp.{name}"] = (torch.randn(shape) * 0.25).bfloat16()


def fp8(checkpoint: Checkpoint, block: tuple[int, int], ending: str) -> list[str]:
    """Rounds the projections to E4M3, with a scale for each block. Returns their modules."""
    modules = []
    for name, weights in list(checkpoint.stored.items()):
        if not name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            continue
        rows, columns = (torch.arange(size) // step for size, step in zip(weights.shape, block))
        # Scales that differ widely show a weight that gets its neighbour's.
        least = weights.abs().max() / 400
        scales = (least * (1 + 7 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1))).bfloat16()
        spread = scales.float()[rows][:, columns]
        codes = (weights / spread).to(torch.float8_e4m3fn)
        checkpoint.stored |= {name: codes, name + ending: scales}
        if name in checkpoint.decoded:
            checkpoint.decoded[name] = codes.float() * spread
        modules.append(name.removesuffix(".weight"))
    return modules


def block_fp8(checkpoint: Checkpoint) -> None:
    """Qwen's layout, with blocks that do not divide the matrices."""
    fp8(checkpoint, (24, 20), "_scale_inv")
    checkpoint.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [24, 20],
    }


def tensor_fp8(checkpoint: Checkpoint) -> None:
    """Mistral's layout, with one number for each matrix and one for its input."""
    for module in fp8(checkpoint, (1 << 20, 1 << 20), "_scale_inv"):
        scale = f"{module}.weight_scale_inv"
        checkpoint.stored[scale] = checkpoint.stored[scale].reshape(())
        checkpoint.stored[f"{module}.activation_scale"] = torch.tensor(0.5)
    checkpoint.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
    }


def compressed_fp8(checkpoint: Checkpoint) -> None:
    """LLM Compressor's FP8_DYNAMIC, with a scale for each row."""
    fp8(checkpoint, (1, 1 << 20), "_scale")
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", "block_structure": None}
    checkpoint.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "transform_config": {},
    }


def mxfp4(checkpoint: Checkpoint) -> None:
    """Gives gpt-oss's experts random codes and scales."""
    for name in [name for name in checkpoint.stored if name.endswith(("up_proj", "down_proj"))]:
        experts, inputs, outputs = checkpoint.stored.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, codes.shape[:-1], dtype=torch.uint8)
        checkpoint.stored |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        checkpoint.decoded[name] = convert_moe_packed_tensors(codes, scales).contiguous()
    checkpoint.config["quantization_config"] = {"quant_method": "mxfp4"}

"""Runs llama.cpp's converter on a tiny checkpoint, and describes the GGUF for the tests."""

import hashlib
import importlib
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

# These come from exp and log, whose last bit differs between libraries.
INEXACT = ("ssm_a", "per_dim_scale.weight")

Settings = dict[str, Any]


def converted(source: Path, folder: Path, flags: list[str]) -> Settings:
    """Describes the GGUF that llama.cpp's converter writes."""
    script = str(source / "convert_hf_to_gguf.py")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "out.gguf"
        with mock.patch("sys.argv", [script, str(folder), "--outfile", str(output), *flags]):
            runpy.run_path(script, run_name="__main__")
        return described(output)


def described(path: Path) -> Settings:
    reader = importlib.import_module("gguf").GGUFReader(path)
    names = ("name", "basename", "finetune", "size_label")
    ignored: tuple[str, ...] = ("GGUF.", "tokenizer.", *(f"general.{name}" for name in names))
    # Kiln gives YaRN's magnitude as `attn_factor`, which can hold any `mscale`.
    ignored += ("mistral3.rope.scaling.yarn_log_multiplier",)
    keys = {key: field.contents() for key, field in reader.fields.items()}
    # Granite 4 gets the sizes of blocks that the model does not have.
    ignored += ("granite.ssm.",)
    own = keys["general.architecture"]
    if keys.get(f"{own}.expert_count") == 0:
        ignored += (f"{own}.expert_",)
    return {
        "keys": {key: value for key, value in keys.items() if not key.startswith(ignored)},
        "tensors": {
            tensor.name: [
                tensor.tensor_type.name,
                tensor.shape.tolist(),
                tensor.data.flatten().tolist()
                if tensor.name.endswith(INEXACT)
                else hashlib.sha256(tensor.data.tobytes()).hexdigest()[:16],
            ]
            for tensor in reader.tensors
        },
    }


def prepare_converter(source: Path) -> None:
    sys.path += [str(source), str(source / "gguf-py")]
    # The converter knows only published tokenizers.
    model = importlib.import_module("conversion.base").TextModel
    model.get_vocab_base_pre = lambda *_: "default"
    model._set_vocab_sentencepiece = lambda *_: None
    for module, name in [
        ("llama", "LlamaModel"),
        ("gemma", "Gemma3Model"),
        ("granite", "GraniteHybridModel"),
        ("bert", "XLMRobertaModel"),
    ]:
        getattr(importlib.import_module(f"conversion.{module}"), name).set_vocab = lambda _: None
    # Otherwise this drops the embedding of [IMG_BREAK], without which llama.cpp loads no Pixtral.
    keep_all = importlib.import_module("conversion.base").ModelBase.filter_tensors
    importlib.import_module("conversion.llava").LlavaVisionModel.filter_tensors = keep_all
    # Kiln leaves these matrices apart, which every version of llama.cpp reads.
    importlib.import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    qwen4 = importlib.import_module("conversion.qwen4exp").Qwen4ExpTextModel
    qwen4._SHARED_INPUT_MERGES = ()
    set_parameters = qwen4.set_gguf_parameters

    # The converter knows a layer with an indexer only by the name that transformers has replaced.
    def with_older_layer_types(model: Any) -> None:
        kinds = model.hparams["layer_types"]
        model.hparams["layer_types"] = [kind.replace("indexed", "full") for kind in kinds]
        set_parameters(model)

    qwen4.set_gguf_parameters = with_older_layer_types

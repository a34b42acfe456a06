"""Writes tests/data/checkpoints: a tiny random checkpoint of each family that Kiln converts.

Beside each is expected.json, with what transformers makes of it. Some also get llama_cpp.json,
which describes the file that llama.cpp's converter makes. Needs torch, transformers, sentencepiece,
protobuf, and llama.cpp's source.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import published_layouts as layouts
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from peer_converter import converted, prepare_converter
from sentencepiece import sentencepiece_model_pb2

ROOT = Path(__file__).resolve().parent.parent / "tests/data/checkpoints"
TEXT = "The kiln's  hot: 1280 °C, and the potter's pots\nare in the fire."
CORPUS = ["The potter fires the pots in the kiln, and the kiln's heat hardens them at 1280."] * 9
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
VOCABULARY = 304

Settings = dict[str, Any]


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def byte_level(name: str) -> Callable[[Path], None]:
    def save(folder: Path) -> None:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(CORPUS, vocab_size=280, show_progress=False)
        model = json.loads(trained.to_str())["model"]
        merges = [tuple(pair) for pair in model["merges"]]
        getattr(transformers, name)(vocab=model["vocab"], merges=merges).save_pretrained(folder)

    return save


def sentence_piece(name: str, *, as_json: bool) -> Callable[[Path], None]:
    def save(folder: Path) -> None:
        gemma = name == "GemmaTokenizer"
        start, end = ("<bos>", "<eos>") if gemma else ("<s>", "</s>")
        with (folder / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(CORPUS),
                model_writer=file,
                model_type="bpe",
                vocab_size=300,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=not gemma,
                bos_piece=start,
                eos_piece=end,
                minloglevel=2,
            )
        settings = {"tokenizer_class": name, "add_bos_token": True, "legacy": False}
        write_json(
            folder / "tokenizer_config.json",
            settings | {"bos_token": start, "eos_token": end, "chat_template": TEMPLATE},
        )
        if as_json:
            getattr(transformers, name).from_pretrained(folder).save_pretrained(folder)
            # transformers notes the folder that it loaded from.
            saved = folder / "tokenizer_config.json"
            settings = json.loads(saved.read_text())
            write_json(saved, {k: v for k, v in settings.items() if str(folder) not in str(v)})
            (folder / "tokenizer.model").unlink()

    return save


def phi3_tokenizer(folder: Path) -> None:
    LLAMA(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    # llama.cpp looks this token up in any model with Phi-3 in its name.
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained(folder)


def word_piece(folder: Path) -> None:
    letters = "abcdefghijklmnopqrstuvwxyz0128"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "pot", "##ter", *"':,."]
    lines = [*words, *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(lines) + "\n")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    mean_pooling(folder)


def mpnet_tokenizer(folder: Path) -> None:
    word_piece(folder)
    # The model takes token 1 for padding, which has no position.
    words = (folder / "vocab.txt").read_text().split()
    lines = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *words[5:]]
    (folder / "vocab.txt").write_text("\n".join(lines) + "\n")
    (folder / "tokenizer_config.json").unlink()
    transformers.MPNetTokenizer.from_pretrained(folder).save_pretrained(folder)


def unigram(folder: Path) -> None:
    # One rule stands in for NFKC, whose table is larger than all the checkpoints together.
    rules = folder / "rules.tsv"
    rules.write_text("A\t20\n54\t74\n")
    model = folder / "sentencepiece.bpe.model"
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=40,
            hard_vocab_limit=False,
            normalization_rule_tsv=str(rules),
            minloglevel=2,
        )
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.read_bytes())
    specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    transformers.XLMRobertaTokenizer(
        vocab=specials + [(piece.piece, piece.score) for piece in proto.pieces[3:]],
        _spm_precompiled_charsmap=proto.normalizer_spec.precompiled_charsmap,
    ).save_pretrained(folder)
    rules.unlink()
    model.unlink()


def embedding_gemma(folder: Path) -> None:
    GEMMA(folder)
    mean_pooling(folder, ("2_Dense", "Dense"), ("3_Dense", "Dense"), ("4_Normalize", "Normalize"))
    for name, inputs, outputs in [("2_Dense", 32, 64), ("3_Dense", 64, 32)]:
        settings = {"in_features": inputs, "out_features": outputs, "bias": False}
        identity = {"activation_function": "torch.nn.modules.linear.Identity"}
        write_json(folder / name / "config.json", settings | identity)
        weights = {"linear.weight": (torch.randn(outputs, inputs) * 0.25).bfloat16()}
        safetensors.torch.save_file(weights, folder / name / "model.safetensors")


def mean_pooling(folder: Path, *further: tuple[str, str]) -> None:
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *further]
    write_json(
        folder / "modules.json",
        [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
    )
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})


GPT2 = byte_level("GPT2Tokenizer")
QWEN = byte_level("Qwen2Tokenizer")
LLAMA = sentence_piece("LlamaTokenizer", as_json=True)
GEMMA = sentence_piece("GemmaTokenizer", as_json=True)

SIZES: Settings = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODER = SIZES | {"num_key_value_heads": 1, "tie_word_embeddings": True, "rope_theta": 500.0}
EXPERTS = DECODER | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWED = DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
GEMMA3 = WINDOWED | {
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [1.0, 2.0, 3.0, 5.0],
}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
GRANITE = DECODER | {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
GRANITE4 = GRANITE | {
    "intermediate_size": 64,
    "shared_intermediate_size": 64,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
}
MAMBA = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
GPT_OSS = DECODER | {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "intermediate_size": 64,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
QWEN35 = DECODER | {
    "num_hidden_layers": 2,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
# The budget is less than the text's length, so the indexer has to choose.
QWEN4 = QWEN35 | {
    "mtp_num_hidden_layers": 0,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
# The shards are of unequal size, and too many for their names to sort as their numbers do.
NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 20,
    "make_ngram_vocab_size_divisible_by": 1,
    "split_ngram_parts": 11,
    "eos_token_id": 220,
}
GEMMA4 = DECODER | {
    "num_hidden_layers": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "pad_token_id": 0,
}
ROBERTA = SIZES | {"vocab_size": 48, "pad_token_id": 1, "type_vocab_size": 1}


@dataclass
class Case:
    model: str
    tokenizer: Callable[[Path], None]
    config: Settings
    saving: Settings = field(default_factory=dict)
    # These turn what transformers saves into what the model's maker publishes.
    layout: tuple[layouts.Layout, ...] = ()
    # The flags for llama.cpp's converter, if its result is to be described.
    peer: list[str] | None = None


CASES = {
    "llama": Case(
        "LlamaForCausalLM",
        LLAMA,
        DECODER | {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": False},
        {"max_shard_size": "40KB"},
    ),
    "mistral": Case(
        "MistralForCausalLM",
        sentence_piece("LlamaTokenizer", as_json=False),
        DECODER | {"sliding_window": 8},
    ),
    "mixtral": Case("MixtralForCausalLM", LLAMA, DECODER | {"num_local_experts": 3}),
    "qwen2": Case(
        "Qwen2ForCausalLM",
        QWEN,
        DECODER | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    ),
    "qwen2moe": Case(
        "Qwen2MoeForCausalLM",
        QWEN,
        EXPERTS | {"shared_expert_intermediate_size": 32, "tie_word_embeddings": False},
    ),
    "qwen3": Case("Qwen3ForCausalLM", QWEN, DECODER | {"head_dim": 32}),
    "qwen3moe": Case(
        "Qwen3MoeForCausalLM",
        QWEN,
        EXPERTS | {"norm_topk_prob": True},
        {"save_original_format": False},  # leaves the experts stacked
    ),
    "gemma": Case(
        "GemmaForCausalLM",
        sentence_piece("GemmaTokenizer", as_json=False),
        DECODER | {"head_dim": 16},
    ),
    "gemma2": Case(
        "Gemma2ForCausalLM",
        GEMMA,
        WINDOWED
        | {"num_hidden_layers": 2, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": Case("Gemma3ForCausalLM", GEMMA, GEMMA3 | {"num_hidden_layers": 6}),
    "gemma3-multimodal": Case(
        "Gemma3ForConditionalGeneration",
        GEMMA,
        {"text_config": GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "gemma4-unified": Case(
        "Gemma4UnifiedForConditionalGeneration",
        GEMMA,
        {
            "text_config": GEMMA4,
            "vision_config": {
                "patch_size": 1,
                "mm_embed_dim": 4,
                "mm_posemb_size": 4,
                "output_proj_dims": 4,
            },
            "audio_config": {"audio_embed_dim": 4},
        },
        peer=[],
    ),
    "phi3": Case(
        "Phi3ForCausalLM",
        phi3_tokenizer,
        DECODER
        | {
            "rope_scaling": LONG_ROPE,
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 8,
        },
    ),
    "gpt2": Case("GPT2LMHeadModel", GPT2, SIZES | {"n_inner": 64}),
    "bert": Case("BertModel", word_piece, SIZES | {"vocab_size": 72}),
    "mpnet": Case("MPNetModel", mpnet_tokenizer, SIZES | {"vocab_size": 72, "pad_token_id": 1}),
    "smollm3": Case(
        "SmolLM3ForCausalLM",
        GPT2,
        DECODER | {"num_hidden_layers": 4},
        layout=(layouts.compressed_fp8,),
        peer=[],
    ),
    "ministral3": Case(
        "Ministral3ForCausalLM",
        GPT2,
        DECODER
        | {
            "head_dim": 16,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
        },
        layout=(layouts.tensor_fp8,),
        peer=[],
    ),
    "qwen35-mtp": Case("Qwen3_5ForCausalLM", QWEN, QWEN35, layout=(layouts.draft_head,), peer=[]),
    "qwen35moe-mtp": Case(
        "Qwen3_5MoeForCausalLM",
        QWEN,
        EXPERTS | QWEN35 | {"shared_expert_intermediate_size": 32},
        layout=(layouts.draft_head, layouts.block_fp8),
        peer=[],
    ),
    "qwen4": Case("Qwen4ForCausalLM", QWEN, QWEN4 | {"output_gate_type": None}),
    "qwen4exp": Case(
        "Qwen4ExpForCausalLM",
        QWEN,
        EXPERTS | QWEN4 | NGRAMS | {"shared_expert_intermediate_size": 32},
        peer=["--no-mtp"],
    ),
    "gemma4-assistant": Case(
        "Gemma4AssistantForCausalLM",
        GEMMA,
        {
            "text_config": GEMMA4
            | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
            "backbone_hidden_size": 64,
            "use_ordered_embeddings": True,
            "num_centroids": 4,
        },
        peer=[],
    ),
    "gpt-oss": Case(
        "GptOssForCausalLM",
        GPT2,
        GPT_OSS | {"rope_scaling": YARN | {"truncate": False}},
        layout=(layouts.mxfp4,),
        peer=[],
    ),
    "gpt-oss-bf16": Case(
        "GptOssForCausalLM",
        GPT2,
        GPT_OSS | {"num_hidden_layers": 1, "rope_scaling": YARN},
        peer=[],
    ),
    "granite": Case("GraniteForCausalLM", GPT2, GRANITE, peer=[]),
    "granitemoe": Case("GraniteMoeForCausalLM", GPT2, GRANITE | {"num_local_experts": 3}, peer=[]),
    "granite4": Case(
        "GraniteMoeHybridForCausalLM",
        GPT2,
        GRANITE4 | {"layer_types": ["attention"], "position_embedding_type": "rope"},
        layout=(layouts.granite_layer_types,),
        peer=[],
    ),
    "granitehybrid": Case(
        "GraniteMoeHybridForCausalLM",
        GPT2,
        GRANITE4 | MAMBA,
        layout=(layouts.granite_layer_types,),
        peer=[],
    ),
    "granitehybrid-moe": Case(
        "GraniteMoeHybridForCausalLM",
        GPT2,
        GRANITE4
        | MAMBA
        | {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32},
        layout=(layouts.granite_layer_types,),
        peer=[],
    ),
    "lfm2": Case(
        "Lfm2ForCausalLM",
        GPT2,
        DECODER
        | {
            "num_hidden_layers": 2,
            "full_attn_idxs": [1],
            "intermediate_size": 60,
            "block_multiple_of": 32,
        },
        peer=[],
    ),
    "xlm-roberta": Case("XLMRobertaModel", unigram, ROBERTA, peer=[]),
    "xlm-roberta-reranker": Case(
        "XLMRobertaForSequenceClassification",
        unigram,
        ROBERTA | {"id2label": {0: "relevance"}},
        peer=[],
    ),
    "roberta": Case(
        "RobertaForMaskedLM", byte_level("RobertaTokenizer"), ROBERTA | {"vocab_size": VOCABULARY}
    ),
    "embeddinggemma": Case(
        "Gemma3TextModel",
        embedding_gemma,
        GEMMA3 | {"num_hidden_layers": 6, "use_bidirectional_attention": True},
        peer=["--sentence-transformers-dense-modules"],
    ),
}


def save_model(case: Case, folder: Path) -> None:
    kind = getattr(transformers, case.model)
    # transformers fills in the dictionaries that it is given.
    model = kind(kind.config_class(**json.loads(json.dumps(case.config))))
    torch.manual_seed(0)
    # The usual initial values, ones and zeros, would hide a norm or a bias in the wrong place.
    for weights in model.parameters():
        weights.data = torch.randn_like(weights) * 0.25 + (weights.data == 1)
    model.to(torch.bfloat16).save_pretrained(folder, **case.saving)


def expected(case: Case, folder: Path) -> Settings:
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    model = getattr(transformers, case.model).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = torch.tensor([ids])
    with torch.no_grad():
        if case.model.endswith("ForSequenceClassification"):
            name, values = "scores", model(tokens).logits[0]
        elif model.can_generate():
            name, values = "last_logits", model(tokens).logits[0, -1]
        else:
            name, values = "embedding", model.base_model(tokens).last_hidden_state[0].mean(0)
    for dense in sorted(folder.glob("*_Dense/model.safetensors")):
        values = safetensors.torch.load_file(dense)["linear.weight"].float() @ values
    return {"text": TEXT, "ids": ids, name: [round(value, 3) for value in values.tolist()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", help="the checkpoints to write; all by default")
    arguments = parser.parse_args()
    prepare_converter(arguments.llama_cpp)
    for name in arguments.names or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            save_model(case, folder)
            case.tokenizer(folder)
            with layouts.applied(case.layout, folder):
                # A draft head gives nothing without its model.
                if "Assistant" not in case.model:
                    write_json(folder / "expected.json", expected(case, folder))
            if case.peer is not None:
                model = converted(arguments.llama_cpp, folder, ["--outtype", "f32", *case.peer])
                write_json(folder / "llama_cpp.json", {"model": model})
            for path in folder.glob("*.json"):
                write_json(path, json.loads(path.read_text()))
            shutil.rmtree(ROOT / name, ignore_errors=True)
            shutil.copytree(folder, ROOT / name)


if __name__ == "__main__":
    main()

"""Writes tests/data/text/vocabularies.json: tiny vocabularies as GGUF metadata, with the ids that
the libraries that trained them give. Needs `pip install protobuf sentencepiece tokenizers`."""

import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

CORPUS = [
    "The keeper of the little zoo counted 12 animals at dawn, and then she counted them again.",
    "It's the other keeper's turn: he'll count 1200 ants, and they're not keen on that!",
    "Hello there, hello world. A café opens at 10; the naïve owl sleeps.  Then   all is still.",
    "世界 の 動物 aaaa aaaaaaaa",
] * 5
TEXTS = [
    "",
    " ",
    "The keeper counted 1234567 animals.",
    "  Hello,   WORLD!\n\n\tIt'S  \n the other  ",
    "café cafe\u0301 ﬁne Ａnts",
    "世界🦀🦀 の\u00a0zoo\u3000\u3000owl",
    "aaaaaaaaaaa a/b\r\nkeeperOfThe zoo's",
]
# As published, with the look-ahead that Kiln does without.
PATTERNS = {
    "gpt-2": [r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"],
    "llama-bpe": [
        (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
    ],
    "tiny_aya": [
        r"\d{1,3}(?=(?:\d{3})*\b)",
        (
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ),
    ],
}
Json = dict[str, Any]
OUTPUT = Path(__file__).resolve().parent.parent / "tests/data/text/vocabularies.json"
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6


def from_sentencepiece(model: str, keys: Callable[[bytes], Json], **options: Any) -> Json:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=file, minloglevel=2, **options
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    ids = range(len(trained))
    kinds = [(trained.is_unknown, UNKNOWN), (trained.is_control, CONTROL), (trained.is_byte, BYTE)]
    metadata = {
        "model": model,
        "tokens": [trained.id_to_piece(id) for id in ids],
        "scores": [trained.get_score(id) for id in ids],
        "token_type": [next((kind for test, kind in kinds if test(id)), NORMAL) for id in ids],
        **keys(file.getvalue()),
    }
    return {"metadata": metadata, "ids": trained.encode(TEXTS)}


def unigram() -> Json:
    def keys(model: bytes) -> Json:
        return {
            "precompiled_charsmap": list(
                ModelProto.FromString(model).normalizer_spec.precompiled_charsmap
            ),
            "add_space_prefix": True,
            "remove_extra_whitespaces": True,
            "unknown_token_id": 0,
            "eos_token_id": 2,
        }

    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write(
            "FB01\t66 69\nFF21\t41\n65 301\tE9\n57\t77\n57 4F\t6F\nA0\t20\n3000\t20\nA\t20\n"
        )
        rules.flush()
        return from_sentencepiece("t5", keys, vocab_size=70, normalization_rule_tsv=rules.name)


def from_tokenizers(tokenizer: Any, trainer: Any, special: dict[str, int], **keys: Any) -> Json:
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [special.get(token, NORMAL) for token in tokens]
    metadata = {"tokens": tokens, "token_type": kinds, **keys}
    if "merges" in model:
        metadata["merges"] = [" ".join(pair) for pair in model["merges"]]
    return {"metadata": metadata, "ids": [tokenizer.encode(text).ids for text in TEXTS]}


def splitter(name: str) -> list[Any]:
    return [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]


def byte_bpe() -> Json:
    special = dict.fromkeys(["<s>", "<|im_start|>", "<|im_end|>"], CONTROL)
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splitter("llama-bpe"), letters])
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=[*special], initial_alphabet=letters.alphabet()
    )
    return from_tokenizers(
        tokenizer, trainer, special, model="gpt2", pre="llama-bpe", bos_token_id=0
    )


def gemma4() -> Json:
    special = {"<bos>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    trainer = trainers.BpeTrainer(vocab_size=360, special_tokens=[*special])
    return from_tokenizers(tokenizer, trainer, special, model="gemma4", bos_token_id=0)


def wordpiece() -> Json:
    special = dict.fromkeys(["[UNK]", "[CLS]", "[SEP]"], CONTROL)
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.WordPieceTrainer(vocab_size=100, special_tokens=[*special])
    ids = {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    made = from_tokenizers(tokenizer, trainer, special, model="bert", **ids)
    made["metadata"]["tokens"] = [
        token if token in special else token[2:] if token.startswith("##") else "▁" + token
        for token in made["metadata"]["tokens"]
    ]
    return made


def words(name: str) -> list[list[str]]:
    split = pre_tokenizers.Sequence(splitter(name)).pre_tokenize_str
    return [[word for word, _ in split(text)] for text in TEXTS]


llama = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
fixture = {
    "texts": TEXTS,
    "words": {name: words(name) for name in PATTERNS},
    "gpt2": byte_bpe(),
    "gemma4": gemma4(),
    "llama": from_sentencepiece("llama", lambda _: {}, vocab_size=370, **llama),
    "bert": wordpiece(),
    "t5": unigram(),
}
lines = [
    f'"{key}":{json.dumps(value, ensure_ascii=False, separators=(",", ":"))}'
    for key, value in fixture.items()
]
OUTPUT.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

"""Writes tests/data/text/words.json: how each pre-tokenizer that llama.cpp names cuts one text.

The names and patterns are read from llama.cpp's source, and run by the `tokenizers` library, whose
engine has the look-ahead that Kiln does without. Needs `pip install tokenizers`.
"""

import argparse
import ast
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Regex, normalizers, pre_tokenizers

OUTPUT = Path(__file__).resolve().parent.parent / "tests/data/text/words.json"
TEXT = (
    "It'S theKeeper's 1234567 ants,12 of  them   (naïve\u0301)?!\n/a.b\r\n\n x\t\ty $+`|é\u200cd"
    " 世界の12345한글，ㄅไทย… [\u200cINST] IMGIMGABZ<sentinel:7> a_b" + " " * 24 + "z  "
)
STRING = r'"(?:[^"\\\n]|\\.)*"'
THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
# llama.cpp has code for these, or a spelling that suits its own engine.
PUBLISHED = {
    r"\p{AFMoE_digits}": THOUSANDS,
    r"(?=(\d{3})+(?!\d))": THOUSANDS,
    r"((?=[\p{L}\p{M}])([^a-z]))": r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"((?=[\p{L}\p{M}])([^A-Z]))": r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
}
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPACES = normalizers.Replace(" ", "▁")
NORMALIZERS = {
    "SARVAM_MOE": [SPACES],
    "DOMYN_SMALL": [SPACES],
    "SOPRANO": [normalizers.Lowercase(), normalizers.Replace(Regex(r"\s+"), " ")],
    "NEMOTRON_3_5_EMBD": [normalizers.Replace(f"{edge}\u200c", edge) for edge in "[<"],
}


def patterns_by_type(source: str) -> dict[str, list[str]]:
    switch = source[source.index("struct llm_tokenizer_bpe :") :]
    switch = switch[: switch.index("struct llm_tokenizer_bpe_session")]
    switch = re.sub(r"^\s*//.*|\s// .*", "", switch, flags=re.MULTILINE)
    patterns = {"KIMI_K2": [KIMI]}
    for case in switch.split("break;")[:-1]:
        found = [ast.literal_eval(literal) for literal in re.findall(STRING, case)]
        for adapted, published in PUBLISHED.items():
            found = [pattern.replace(adapted, published) for pattern in found]
        for kind in re.findall(r"PRE_TYPE_(\w+):", case) or ["DEFAULT"]:
            patterns.setdefault(kind, found)
    return patterns


def words(kind: str, patterns: list[str]) -> list[str]:
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    if kind == "WHITESPACE":
        steps = [pre_tokenizers.WhitespaceSplit()]
    text = normalizers.Sequence(NORMALIZERS.get(kind, [])).normalize_str(TEXT)
    split = [word for word, _ in pre_tokenizers.Sequence(steps).pre_tokenize_str(text)]
    if kind == "MMBERT":
        mark = pre_tokenizers.Metaspace().pre_tokenize_str
        marked = [[line] if line[0] == "\n" else [word for word, _ in mark(line)] for line in split]
        return [word for line in marked for word in line]
    return split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    source = (parser.parse_args().llama_cpp / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    patterns = patterns_by_type(source)
    branch = r'((?:tokenizer_pre == "[^"]+"[\s|]*)+)\) \{\s*pre_type = \w+_PRE_TYPE_(\w+);([^}]*)'
    groups: dict[str, list[str]] = {}
    for condition, kind, rest in re.findall(branch, source):
        # Gemma 4's vocabulary is not cut into words.
        if kind != "GEMMA4":
            facts = {flag: f"{flag} = true" in rest for flag in ("ignore_merges", "add_bos")}
            group = json.dumps(facts | {"words": words(kind, patterns[kind])}, ensure_ascii=False)
            groups.setdefault(group, []).extend(re.findall(r'"([^"]+)"', condition))
    lines = ",\n".join(f'{{"names": {json.dumps(names)}, {it[1:]}' for it, names in groups.items())
    OUTPUT.write_text(f'{{"text": {json.dumps(TEXT)}, "types": [\n{lines}\n]}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()

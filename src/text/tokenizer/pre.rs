//! What each value of `tokenizer.ggml.pre` means.
//!
//! GGUF stores only a name for a byte-level vocabulary's rules. The names are llama.cpp's, and the
//! patterns are those of each model's published tokenizer.

use kiln_base::{Cause, Error, Result};

use super::split::SplitRule::{self, Isolate, Thousands, Words};

pub struct PreType {
    /// The values of `tokenizer.ggml.pre` that select it, separated by spaces.
    names: &'static str,
    pub rules: &'static [SplitRule],
    /// A word that is in the vocabulary is taken whole, even if the merges would not reach it.
    pub ignore_merges: bool,
    /// Whether to add BOS if the file does not say.
    pub add_bos: bool,
}

impl PreType {
    pub fn named(name: &str) -> Result<&'static Self> {
        let has_name = |pre: &&Self| pre.names.split(' ').any(|known| known == name);
        TABLE.iter().find(has_name).ok_or_else(|| {
            let first_names = TABLE.iter().filter_map(|pre| pre.names.split(' ').next());
            Error::from(Cause::UnknownPreTokenizer {
                name: name.into(),
                known: first_names.collect::<Vec<_>>().join(", "),
            })
        })
    }

    const fn new(names: &'static str, rules: &'static [SplitRule]) -> Self {
        Self {
            names,
            rules,
            ignore_merges: false,
            add_bos: false,
        }
    }

    const fn ignore_merges(mut self) -> Self {
        self.ignore_merges = true;
        self
    }

    const fn add_bos(mut self) -> Self {
        self.add_bos = true;
        self
    }
}

#[rustfmt::skip]
pub static TABLE: &[PreType] = &[
    PreType::new("gpt-2 phi-2 mpt olmo jais gigachat exaone4 mellum a.x-4.0 trillion \
                  granite-docling modern-bert roberta-bpe jina-v1-en jina-v2-code jina-v2-de \
                  jina-v2-es jina-de jina-es",
        &[GPT2]),
    PreType::new("starcoder smollm command-r refact codeshell exaone minerva-7b mellum2",
        &[DIGIT, GPT2]),
    PreType::new("llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano",
        &[CL100K]).ignore_merges().add_bos(),
    PreType::new("dbrx smaug-bpe chatglm-bpe", &[CL100K]),
    PreType::new("glm4 glm5", &[CL100K]).ignore_merges(),
    PreType::new("qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez grok-2 solar-open kormo \
                  f2llmv2",
        &[QWEN2]),
    PreType::new("qwen35", &[QWEN35]),
    PreType::new("tekken pixtral", &[TEKKEN]).ignore_merges().add_bos(),
    PreType::new("gpt-4o llama4 minimax-m2 kanana2", &[O200K]),
    PreType::new("tiny_aya cohere2moe", &[Thousands(r"\d+\b"), O200K]),
    PreType::new("kimi-k2", &[KIMI]),
    PreType::new("deepseek-v3 hunyuan-dense joyai-llm", DEEPSEEK_V3),
    PreType::new("deepseek-llm", DEEPSEEK_LLM),
    PreType::new("deepseek-coder", DEEPSEEK_CODER),
    PreType::new("falcon", &[Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS]),
    PreType::new("bloom poro-chat gpt3-finnish", &[BLOOM]),
    PreType::new("viking", &[BLOOM, DIGIT]),
    // This is llama.cpp's fallback for files that predate the key.
    PreType::new("default", &[Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, NUMBER, THREE_DIGITS]),
];

const DIGIT: SplitRule = Isolate(r"\p{N}");
const NUMBER: SplitRule = Isolate(r"\p{N}+");
const THREE_DIGITS: SplitRule = Isolate("[0-9]{3}");
const LINE_BREAK: SplitRule = Isolate(r"[\r\n]");
const BLOOM: SplitRule = Isolate(r" ?[^(\s|.,!?…。，、।۔،)]+");

const GPT2: SplitRule = Words(r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");

const CL100K: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const QWEN2: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const QWEN35: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const TEKKEN: SplitRule = Words(concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));

const O200K: SplitRule = Words(concat!(
    r"(?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)",
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
));

const KIMI: SplitRule = Words(concat!(
    r"\p{Han}+|(?:[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]*)",
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const DEEPSEEK_V3: &[SplitRule] = &[
    Isolate(r"\p{N}{1,3}"),
    Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+"),
    Words(concat!(
        r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+",
    )),
];

const DEEPSEEK_SCRIPTS: SplitRule = Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF]+");

const DEEPSEEK_CODER: &[SplitRule] = &[
    LINE_BREAK,
    Isolate(r"\s?\p{L}+"),
    Isolate(r"\s?\p{P}+"),
    DEEPSEEK_SCRIPTS,
    DIGIT,
];

const DEEPSEEK_LLM: &[SplitRule] = &[
    LINE_BREAK,
    // This lists the cased letters. Those that NFC would change are escaped, so that an editor
    // cannot normalise them.
    Isolate(concat!(
        r"\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚ",
        r"Ḁ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-\u1F7Dᾀ-ᾴᾶ-ᾼ\u1FBEῂ-ῄῆ-ῌῐ-\u1FD3ῖ-\u1FDBῠ-Ῥῲ-ῴῶ-ῼℂℇℊ-ℓℕℙ-ℝℤ",
        r"\u2126ℨ\u212A-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ",
        r"\x{10400}-\x{1044F}\x{104B0}-\x{104D3}\x{104D8}-\x{104FB}\x{10C80}-\x{10CB2}",
        r"\x{10CC0}-\x{10CF2}\x{118A0}-\x{118DF}\x{1E900}-\x{1E943}]+",
    )),
    Isolate(r"\s?[!-/:-~！-／：-～‘-‟\u3000-\u3002]+"),
    Isolate(r"\s+$"),
    DEEPSEEK_SCRIPTS,
    NUMBER,
];

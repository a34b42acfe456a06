//! What each value of `tokenizer.ggml.pre` means.
//!
//! GGUF stores only a name for a BPE vocabulary's rules. The names are llama.cpp's, and the
//! patterns are those of each model's published tokenizer, most of them as llama.cpp records them.

use std::borrow::Cow;

use kiln_base::{Cause, Error, Result};

use super::SPACE;
use super::split::SplitRule::{self, Isolate, Phrases, Remove, Thousands, Words, WordsAndPowers};

/// What the merges start from.
#[derive(Clone, Copy)]
pub enum Alphabet {
    Bytes,
    Characters,
}

type Normalize = fn(&str) -> Cow<str>;

pub struct PreType {
    /// The values of `tokenizer.ggml.pre` that select it, separated by spaces.
    names: &'static str,
    pub alphabet: Alphabet,
    /// Rewrites the text before it is split.
    pub normalize: Normalize,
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
            alphabet: Alphabet::Bytes,
            normalize: |text| text.into(),
            rules,
            ignore_merges: false,
            add_bos: false,
        }
    }

    const fn ignore_merges(mut self) -> Self {
        self.ignore_merges = true;
        self
    }

    const fn over_characters(mut self) -> Self {
        self.alphabet = Alphabet::Characters;
        self
    }

    const fn after(mut self, normalize: Normalize) -> Self {
        self.normalize = normalize;
        self
    }

    const fn add_bos(mut self) -> Self {
        self.add_bos = true;
        self
    }
}

#[rustfmt::skip]
static TABLE: &[PreType] = &[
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
                  f2llmv2 domyn-edge bailingmoe bailingmoe2 llada-moe",
        &[QWEN2]),
    PreType::new("qwen35", &[QWEN35]),
    PreType::new("tekken pixtral", &[TEKKEN]).ignore_merges().add_bos(),
    PreType::new("gpt-4o llama4 minimax-m2 kanana2 talkie", &[O200K]),
    PreType::new("inkling2 granite-embed-multi-97m", &[O200K]).ignore_merges(),
    PreType::new("tiny_aya cohere2moe", &[Thousands(r"\d+\b"), O200K]),
    PreType::new("kimi-k2", &[KIMI]),
    PreType::new("deepseek-v3 hunyuan-dense joyai-llm hy_v4",
        &[UP_TO_THREE_DIGITS, HAN_AND_KANA, DEEPSEEK_V3]),
    PreType::new("deepseek-llm", DEEPSEEK_LLM),
    PreType::new("deepseek-coder", DEEPSEEK_CODER),
    PreType::new("falcon", &[Isolate(r"[\p{P}$+<=>^~|`]+"), GPT2, THREE_DIGITS]),
    PreType::new("bloom poro-chat gpt3-finnish", &[BLOOM]),
    PreType::new("viking", &[BLOOM, DIGIT]),
    PreType::new("afmoe", &[THOUSANDS, AFMOE_SCRIPTS, DEEPSEEK_V3]),
    PreType::new("chameleon", CHAMELEON).add_bos(),
    PreType::new("exaone-moe", &[EXAONE_MOE]),
    PreType::new("flint", &[UP_TO_THREE_DIGITS, HAN_AND_KANA, FLINT]),
    PreType::new("jais-2", &[WordsAndPowers(CL100K_PATTERN)]),
    PreType::new("k2-horizon", &[K2_HORIZON]),
    PreType::new("laguna", &[LINE_FEEDS, QWEN2]),
    PreType::new("minicpm5", &[UP_TO_THREE_DIGITS, CL100K]).ignore_merges(),
    PreType::new("nemotron-3.5-embed", &[TEKKEN]).after(unmask_tags).ignore_merges().add_bos(),
    PreType::new("seed-coder", &[SEED_CODER]),
    PreType::new("spark2_5", &[UP_TO_THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),
    PreType::new("superbpe", &[NUMBER, Thousands(r"\d+")]),
    PreType::new("tekken-num3", &[TEKKEN_NUMBERS, THOUSANDS]).ignore_merges().add_bos(),
    PreType::new("ufakzeka", &[UFAKZEKA]),
    PreType::new("youtu", &[YOUTU_SCRIPTS, YOUTU]).ignore_merges(),
    PreType::new("zonos3", &[Phrases(r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*")]),
    PreType::new("sarvam-moe domyn-small", &[LINE_FEEDS]).over_characters().after(spell_spaces),
    PreType::new("mmbert", &[LINE_FEEDS, Isolate("▁[^▁]*")]).over_characters().after(mark_words),
    PreType::new("soprano", &[DIGIT, SOPRANO]).over_characters().after(fold_case_and_spaces),
    PreType::new("whitespace", &[Remove(r"\s+")]).over_characters(),
    // This is llama.cpp's fallback for files that predate the key.
    PreType::new("default", &[Isolate(r"[\p{P}$+<=>^~|]+"), GPT2, NUMBER, THREE_DIGITS]),
];

fn spell_spaces(text: &str) -> Cow<'_, str> {
    text.replace(' ', SPACE).into()
}

/// Spells the spaces, and makes each line start with one.
fn mark_words(text: &str) -> Cow<'_, str> {
    let mut marked = String::with_capacity(text.len());
    for line in spell_spaces(text).split_inclusive('\n') {
        if line != "\n" && !line.starts_with(SPACE) {
            marked.push_str(SPACE);
        }
        marked.push_str(line);
    }
    marked.into()
}

/// Lowers the case, and makes one space of each run of whitespace.
fn fold_case_and_spaces(text: &str) -> Cow<'_, str> {
    let mut folded = String::with_capacity(text.len());
    for letter in text.chars() {
        if !letter.is_whitespace() {
            folded.extend(letter.to_lowercase());
        } else if !folded.ends_with(' ') {
            folded.push(' ');
        }
    }
    folded.into()
}

/// Removes the zero-width non-joiner that keeps a tag in a text from being a control token.
fn unmask_tags(text: &str) -> Cow<'_, str> {
    (text.replace("[\u{200C}", "[").replace("<\u{200C}", "<")).into()
}

const DIGIT: SplitRule = Isolate(r"\p{N}");
const NUMBER: SplitRule = Isolate(r"\p{N}+");
const THREE_DIGITS: SplitRule = Isolate("[0-9]{3}");
const UP_TO_THREE_DIGITS: SplitRule = Isolate(r"\p{N}{1,3}");
const THOUSANDS: SplitRule = Thousands(r"\p{N}+");
const HAN_AND_KANA: SplitRule = Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+");
const LINE_FEEDS: SplitRule = Isolate(r"\n+");
const LINE_BREAK: SplitRule = Isolate(r"[\r\n]");
const BLOOM: SplitRule = Isolate(r" ?[^(\s|.,!?…。，、।۔،)]+");

const GPT2: SplitRule = Words(r"'(?:s|t|re|ve|m|ll|d)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+");

const CL100K_PATTERN: &str = concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
);
const CL100K: SplitRule = Words(CL100K_PATTERN);

const QWEN2: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const QWEN35: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

/// The words of Tekken and o200k, which end where lower case turns to upper, and then `$rest`.
macro_rules! cased_words {
    ($($rest:literal),+) => {
        Words(concat!(
            r"(?:[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)",
            $($rest),+
        ))
    };
}

const TEKKEN: SplitRule = cased_words!(r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+");
const TEKKEN_NUMBERS: SplitRule = cased_words!(r"|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+");

const O200K: SplitRule = cased_words!(
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
);

const FLINT: SplitRule = cased_words!(
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+"
);

const YOUTU: SplitRule = cased_words!(
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
);

const YOUTU_SCRIPTS: SplitRule = Isolate(concat!(
    r"[\uAC00-\uD7A3\u3131-\u318E]+|[！…“”‘’—：；，\u3001-\u303F\uFE30-\uFE4F]+",
    r"|[\u3105-\u312F]+|[\u4E00-\u9FA5\u3040-\u30FF]+",
));

const EXAONE_MOE: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]",
));

const K2_HORIZON: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}\u200C\u200D]+",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const SEED_CODER: SplitRule = Words(concat!(
    r"'(?i:s|t|re|ve|m|ll|d)|[^\r\n\p{L}\p{N}]?\p{L}+",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+",
));

const UFAKZEKA: SplitRule =
    Words(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+");

const SOPRANO: SplitRule = Isolate(r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+");

const CHAMELEON: &[SplitRule] = &[
    Isolate("<sentinel:[0-9]+>"),
    Isolate("IMGIMG[A-I]{1,4}Z"),
    Isolate(r"[\t\n]| {4}| {2}"),
    DIGIT,
    Isolate(r"[\p{P}[:punct:]]"),
    GPT2,
];

const KIMI: SplitRule = Words(concat!(
    r"\p{Han}+|(?:[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}--\p{Han}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}--\p{Han}]*)",
    r"(?i:'(?:s|t|re|ve|m|ll|d))?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
));

const DEEPSEEK_V3: SplitRule = Words(concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+",
));

const SPARK: SplitRule = Words(concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+|[\r\n]",
));

/// Han, kana, Thai, Lao, Khmer, Myanmar and Hangul.
const AFMOE_SCRIPTS: SplitRule = Isolate(concat!(
    r"[\u4E00-\u9FFF\u3400-\u4DBF\u8C48-\uFAFF\u3040-\u30FF\uFF65-\uFF9F\u2F00-\u2FDF\u0E40-\u0EFF",
    r"\u1780-\u17FF\u1000-\u109F\uAA60-\uAA7F\uA9E0-\uA9FF\uAC00-\uD7AF\u1100-\u11FF]+",
));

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

//! Recognises the normalizer, the pre-tokenizer and the post-processor around BPE. GGUF cannot
//! store them in full, but only a name and a few flags.

use kiln_base::{Result, quoted};
use kiln_formats::gguf::Metadata;
use serde_json::Value;

use super::{TokenizerJson, unsupported};

/// One step of a pre-tokenizer, where it splits the text.
#[derive(Debug, PartialEq)]
enum PreTokenizerStep<'a> {
    /// Each match of the pattern is a piece.
    Pattern(&'a str),
    /// Each digit is a piece.
    Digits,
    /// GPT-2's pattern, which is built into the byte-level step.
    Gpt2,
    /// A step that none of the known pre-tokenizers has.
    Other(&'a str),
}

use PreTokenizerStep::{Digits, Gpt2, Pattern};

// The patterns are as each model's tokenizer.json has them.
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// Returns llama.cpp's `tokenizer.ggml.pre` for a byte-level tokenizer.
pub(super) fn name(tokenizer: &TokenizerJson) -> Result<&'static str> {
    if !is_byte_level(tokenizer) {
        return Err(unsupported(
            "has neither byte-level tokens nor a byte fallback",
        ));
    }
    let mut normalizers = steps(&tokenizer.normalizer).into_iter().map(kind);
    if let Some(other) = normalizers.find(|&kind| kind != "NFC") {
        return Err(unsupported(&format!(
            "has the normalizer {}",
            quoted(other)
        )));
    }
    let splits = steps(&tokenizer.pre_tokenizer)
        .into_iter()
        .filter_map(split);
    let splits: Vec<_> = splits.collect();
    Ok(match splits[..] {
        [Gpt2] => "gpt-2",
        [Digits, Gpt2] => "smollm",
        [Pattern(LLAMA3)] if has_tekkens_vocabulary(tokenizer) => "tekken",
        // The two differ only in whether a word of the vocabulary is taken whole.
        [Pattern(LLAMA3)] if tokenizer.model.ignore_merges => "llama-bpe",
        [Pattern(LLAMA3)] => "smaug-bpe",
        [Pattern(QWEN2)] => "qwen2",
        [Pattern(QWEN35)] => "qwen35",
        [Pattern(TEKKEN)] => "tekken",
        [Pattern(GPT4O)] => "gpt-4o",
        _ => {
            let shown = quoted(&format!("{splits:?}").replace(['"', '\\'], ""));
            return Err(unsupported(&format!("has the pre-tokenizer {shown}")));
        }
    })
}

/// Mistral Small 3.1, among others, was published with Llama 3's pattern by mistake, and trained
/// with Tekken's. transformers corrects it under the setting `fix_mistral_regex`.
fn has_tekkens_vocabulary(tokenizer: &TokenizerJson) -> bool {
    let mut added = tokenizer.added_tokens.iter();
    added.any(|token| (token.id, token.content.as_str()) == (3, "[INST]"))
}

fn split(step: &Value) -> Option<PreTokenizerStep<'_>> {
    // Isolating the matches and removing what lies between them come to the same for these
    // patterns, which match every character.
    let keeps_matches =
        step["behavior"] == "Isolated" || (step["behavior"] == "Removed" && step["invert"] == true);
    Some(match (kind(step), step["pattern"]["Regex"].as_str()) {
        ("ByteLevel", _) if step["add_prefix_space"] == true => {
            PreTokenizerStep::Other("add_prefix_space")
        }
        ("ByteLevel", _) if step["use_regex"] == false => return None,
        ("ByteLevel", _) => Gpt2,
        ("Digits", _) if step["individual_digits"] == true => Digits,
        ("Split", Some(pattern)) if keeps_matches => Pattern(pattern),
        (other, _) => PreTokenizerStep::Other(other),
    })
}

pub(super) fn is_byte_level(tokenizer: &TokenizerJson) -> bool {
    let mut steps = steps(&tokenizer.pre_tokenizer).into_iter();
    steps.any(|step| kind(step) == "ByteLevel")
}

/// Sets the keys for what is done to a text before it is split.
pub(super) fn describe_preparation(tokenizer: &TokenizerJson, metadata: &mut Metadata) {
    let mut adds_space = false;
    let stages = [&tokenizer.normalizer, &tokenizer.pre_tokenizer];
    for step in stages.into_iter().flat_map(steps) {
        match (kind(step), step["prepend_scheme"].as_str()) {
            ("NFC", _) => metadata.set("tokenizer.ggml.normalizer.nfc", true),
            // This is how older files put SentencePiece's space before the text.
            ("Prepend", _) => adds_space = true,
            ("Metaspace", None) => adds_space = step["add_prefix_space"] != false,
            ("Metaspace", Some(scheme)) => {
                adds_space = scheme != "never";
                metadata.set("tokenizer.ggml.metaspace.prepend_scheme", scheme);
            }
            _ => {}
        }
    }
    metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
}

/// The special token that the post-processor puts before a text, and the one after it.
pub(super) fn bos_and_eos(tokenizer: &TokenizerJson) -> [Option<&str>; 2] {
    let steps = steps(&tokenizer.post_processor);
    if let Some(step) = steps.iter().find(|step| kind(step) == "RobertaProcessing") {
        return ["cls", "sep"].map(|role| step[role][0].as_str());
    }
    let pieces = steps.iter().find_map(|step| step["single"].as_array());
    let pieces = pieces.map_or(&[][..], Vec::as_slice);
    [pieces.first(), pieces.last()].map(|piece| piece?["SpecialToken"]["id"].as_str())
}

/// A stage's steps, with its sequences flattened. The JSON parser bounds the depth.
pub(super) fn steps(stage: &Value) -> Vec<&Value> {
    let mut lists = ["normalizers", "pretokenizers", "processors"].into_iter();
    match lists.find_map(|list| stage[list].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

pub(super) fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tekkens_vocabulary_is_split_as_tekken_despite_llama_3s_pattern() {
        for (id, expected) in [(3, "tekken"), (128_011, "llama-bpe")] {
            let tokenizer = json!({
                "model": {"vocab": {}, "ignore_merges": true},
                "added_tokens": [{"id": id, "content": "[INST]"}],
                "pre_tokenizer": {"pretokenizers": [
                    {"type": "Split", "pattern": {"Regex": LLAMA3}, "behavior": "Isolated"},
                    {"type": "ByteLevel", "use_regex": false},
                ]},
            });
            let tokenizer = serde_json::from_value(tokenizer).unwrap();
            assert_eq!(name(&tokenizer).unwrap(), expected);
        }
    }
}

//! Supplies what Ollama's converter leaves out of a vocabulary.
//!
//! Ollama's own engine knows each architecture's tokenizer, so its files can do with less than
//! llama.cpp's. The facts come from its `convert/`, `llama/compat/` and `model/models/`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use kiln_base::Result;
use kiln_formats::gguf::{Metadata, StringArray};

use super::SPACE;
use super::vocabulary::{Token, TokenType};

/// Each entry is a token with its id, and the pre-tokenizer of the vocabulary that it identifies.
const LANDMARKS: &[(usize, &str, &str)] = &[
    (128_000, "<|begin_of_text|>", "llama-bpe"),
    (128_009, "<|eot_id|>", "llama-bpe"),
    (3, "[INST]", "tekken"),
];

fn architecture(metadata: &Metadata) -> Result<&str> {
    Ok(metadata.get("general.architecture")?.unwrap_or_default())
}

fn is_gemma(metadata: &Metadata) -> Result<bool> {
    Ok(architecture(metadata)?.starts_with("gemma"))
}

fn tokens(metadata: &Metadata) -> Result<&StringArray> {
    metadata.require("tokenizer.ggml.tokens")
}

/// Returns `tokenizer.ggml.pre`. The converter knows a few patterns by their hashes, and writes
/// `default` for all others.
pub fn pre_tokenizer(metadata: &Metadata) -> Result<Option<&str>> {
    let named = metadata.get::<&str>("tokenizer.ggml.pre")?;
    let named = named.filter(|name| !name.is_empty());
    let tokens = tokens(metadata)?;
    Ok(match (architecture(metadata)?, named) {
        ("gptoss", _) => Some("gpt-4o"),
        // OLMo and Phi-4 have Llama 3's pattern, but neither its BOS nor its whole words.
        ("olmo2" | "olmo3" | "phi3", Some("llama-bpe")) if is_ollamas(metadata) => Some("dbrx"),
        ("glmocr", _) => Some("glm4"),
        (_, Some(name)) if name != "default" => named,
        ("command-r", _) => Some("command-r"),
        ("glm4moelite", _) => Some("glm4"),
        ("laguna", _) => Some("laguna"),
        ("lfm2" | "lfm2moe", _) => Some("lfm2"),
        ("llama4", _) => Some("llama4"),
        ("mistral3" | "nemotron_h" | "nemotron_h_moe", _) => Some("tekken"),
        ("olmo3", _) => Some("dbrx"),
        ("phi3", _) => Some("gpt-4o"),
        ("qwen35" | "qwen35moe", _) => Some("qwen35"),
        (family, _) if family.starts_with("qwen") => Some("qwen2"),
        _ => (LANDMARKS.iter())
            .find(|(id, text, _)| tokens.get(*id) == Some(text.as_bytes()))
            .map_or(named, |(.., pre)| Some(pre)),
    })
}

/// Unlike llama.cpp's converter, Ollama's writes scores beside merges, and says whether to add each
/// special token.
fn is_ollamas(metadata: &Metadata) -> bool {
    let has = |key| metadata.value(&format!("tokenizer.ggml.{key}")).is_some();
    has("scores") && has("merges") || has("add_padding_token") || has("add_unknown_token")
}

/// Whether the model needs its BOS, whatever the file says. Up to release 0.24 the converter turns
/// BOS off if `tokenizer_config.json` does not mention it, as Llama 3's does not.
pub fn needs_bos(metadata: &Metadata, bos: Token) -> bool {
    is_ollamas(metadata) && matches!(bos.text, b"<|begin_of_text|>" | b"<bos>")
}

/// Whether a vocabulary that is marked `gpt2` is SentencePiece's. The converter marks it so if the
/// checkpoint has only a `tokenizer.json`.
pub fn is_sentencepiece_as_gpt2(metadata: &Metadata) -> Result<bool> {
    let tokens = tokens(metadata)?;
    let has = |text: &str| tokens.iter().any(|token| token == text.as_bytes());
    Ok(metadata.get("tokenizer.ggml.model")? == Some("gpt2")
        && metadata.get("tokenizer.ggml.pre")? == Some("default")
        && has("<0x0A>")
        && has(SPACE))
}

/// Whether a SentencePiece vocabulary puts a space before a text, which the converter never says.
pub fn adds_space_prefix(metadata: &Metadata) -> Result<bool> {
    Ok(!is_gemma(metadata)?)
}

/// Corrects the types of the tokens.
pub fn retype(metadata: &Metadata, kinds: &mut [TokenType]) -> Result<()> {
    let model: &str = metadata.require("tokenizer.ggml.model")?;
    let has_bytes = model == "llama" || is_sentencepiece_as_gpt2(metadata)?;
    let is_gemma = model == "llama" && is_gemma(metadata)?;
    let scores = match is_gemma {
        true => metadata.get::<Vec<f32>>("tokenizer.ggml.scores")?,
        false => None,
    };
    let scores = scores.unwrap_or_default();
    for ((id, text), kind) in (0..).zip(tokens(metadata)?.iter()).zip(kinds) {
        let token = Token {
            id,
            text,
            kind: *kind,
        };
        let is_tag = text.starts_with(b"<") && text.ends_with(b">");
        *kind = match token.kind {
            TokenType::Added if is_padding(text) => TokenType::Unused,
            // A `tokenizer.json` does not mark its bytes.
            TokenType::Normal if has_bytes && token.as_byte().is_some() => TokenType::Byte,
            TokenType::Normal if is_gemma && text == b"<start_of_turn>" => TokenType::Control,
            // SentencePiece's user-defined pieces lose their type, but keep a score of 0.
            TokenType::Normal if is_tag && scores.get(id as usize) == Some(&0.0) => {
                TokenType::Added
            }
            kind => kind,
        };
    }
    Ok(())
}

/// Whether the converter made a token up, to fill the rows of the embeddings.
fn is_padding(text: &[u8]) -> bool {
    [("[PAD", "]"), ("<dummy", ">")].iter().any(|(start, end)| {
        let number = text.strip_prefix(start.as_bytes());
        let number = number.and_then(|rest| rest.strip_suffix(end.as_bytes()));
        number.is_some_and(|digits| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
    })
}

/// Decodes the normalisation rules of snowflake-arctic-embed2, which are base64 with a string for
/// each letter.
pub fn charsmap(letters: &StringArray) -> Option<Vec<u8>> {
    let text: Vec<u8> = letters.iter().flatten().copied().collect();
    STANDARD_PAD_INDIFFERENT.decode(text).ok()
}

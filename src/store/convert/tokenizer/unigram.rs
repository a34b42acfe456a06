//! SentencePiece's unigram model, as XLM-RoBERTa's `tokenizer.json` has it. GGUF calls it `t5`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::Metadata;

use super::pipeline::{kind, steps};
use super::vocabulary::GgufVocab;
use super::{TokenizerJson, TokenizerModelJson, Vocab, unsupported};
use crate::convert::checkpoint::TOKENIZER;

/// Turns a list of scored pieces into the ids, scores and unknown token that other models have.
pub(super) fn index(model: &mut TokenizerModelJson) {
    let Vocab::Scored(pieces) = &mut model.vocab else {
        return;
    };
    let (texts, scores): (Vec<_>, Vec<_>) = std::mem::take(pieces).into_iter().unzip();
    model.unk_token = model.unk_id.and_then(|id| texts.get(id).cloned());
    model.vocab = Vocab::Ids(texts.into_iter().zip(0..).collect());
    model.scores = Some(scores);
    // Old files do not name their kind.
    model.kind.get_or_insert("Unigram".into());
}

pub(super) fn describe(
    tokenizer: &TokenizerJson,
    vocabulary: &GgufVocab,
    metadata: &mut Metadata,
) -> Result<()> {
    let model = &tokenizer.model;
    let unknown = model.unk_token.as_ref().and_then(|it| vocabulary.id(it));
    let Some(unknown) = unknown.filter(|_| !model.byte_fallback) else {
        return Err(unsupported(
            "is `Unigram` with a byte fallback or without an unknown token",
        ));
    };
    metadata.set("tokenizer.ggml.model", "t5");
    metadata.set("tokenizer.ggml.pre", "default");
    metadata.set("tokenizer.ggml.scores", &vocabulary.scores(model)[..]);
    metadata.set("tokenizer.ggml.unknown_token_id", unknown as u32);
    describe_preparation(tokenizer, metadata)
}

fn describe_preparation(tokenizer: &TokenizerJson, metadata: &mut Metadata) -> Result<()> {
    let (mut marks_spaces, mut joins_spaces) = (false, false);
    let stages = [&tokenizer.normalizer, &tokenizer.pre_tokenizer];
    for step in stages.into_iter().flat_map(steps) {
        match kind(step) {
            "Precompiled" => {
                let text = step["precompiled_charsmap"].as_str().unwrap_or_default();
                let charsmap = BASE64_STANDARD.decode(text).map_err(|_| {
                    Error::Corrupt(format!("{TOKENIZER} has an invalid `precompiled_charsmap`"))
                })?;
                metadata.set("tokenizer.ggml.precompiled_charsmap", &charsmap[..]);
            }
            "Metaspace" => marks_spaces = true,
            // Each version of transformers spells SentencePiece's `remove_extra_whitespaces` with
            // other steps.
            "WhitespaceSplit" | "Strip" => joins_spaces = true,
            "Replace"
                if step["pattern"]["Regex"] == " {2,}"
                    && matches!(step["content"].as_str(), Some(" " | "▁")) =>
            {
                joins_spaces = true;
            }
            other => return Err(unsupported(&format!("has the step {}", quoted(other)))),
        }
    }
    if !marks_spaces {
        return Err(unsupported("is `Unigram` without SentencePiece's rules"));
    }
    metadata.set("tokenizer.ggml.remove_extra_whitespaces", joins_spaces);
    Ok(())
}

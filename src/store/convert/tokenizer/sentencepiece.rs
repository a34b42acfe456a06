//! Reads SentencePiece's `tokenizer.model` as the `tokenizer.json` that means the same.
//!
//! The file is a protocol buffer, and the field numbers are those of `sentencepiece_model.proto`.

use std::collections::HashMap;
use std::path::Path;

use kiln_base::{Error, Result, files};
use prost::Message;
use serde_json::json;

use super::vocabulary::MAX_TOKENS;
use super::{AddedToken, TokenizerJson, Vocab, unsupported};
use crate::convert::checkpoint::{ADDED_TOKENS, SENTENCEPIECE};
use crate::convert::config::Config;
use crate::convert::{lfs, text_file};

/// This is many times the largest file in use.
const MAX_BYTES: usize = 64 << 20;

/// The value of `TrainerSpec.ModelType` for BPE.
const BPE: i32 = 2;

// The values of `SentencePiece.Type` that mark an added token.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The fields of the file that GGUF keeps. prost skips the others.
#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<PieceProto>,
    #[prost(message, optional, tag = "2")]
    trainer_spec: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer_spec: Option<NormalizerSpec>,
}

/// A view of [`ModelProto`] that allocates nothing, because its pieces have no size.
#[derive(Message)]
struct PieceCount {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<()>,
}

#[derive(Message)]
struct PieceProto {
    #[prost(string, tag = "1")]
    piece: String,
    #[prost(float, tag = "2")]
    score: f32,
    /// The default is `NORMAL`.
    #[prost(int32, required, tag = "3", default = "1")]
    kind: i32,
}

#[derive(Message)]
struct TrainerSpec {
    /// The default is `UNIGRAM`.
    #[prost(int32, required, tag = "3", default = "1")]
    model_type: i32,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, required, tag = "3", default = "true")]
    add_dummy_prefix: bool,
}

pub(super) fn read(folder: &Path, settings: &Config) -> Result<TokenizerJson> {
    let path = folder.join(SENTENCEPIECE);
    let bytes = files::map(&path)?;
    lfs::refuse_pointer(&bytes, &path)?;
    let corrupt = || Error::Corrupt(format!("{} is not a SentencePiece model", path.display()));
    let proto = ModelProto::parse(&bytes).ok_or_else(corrupt)?;
    let mut tokenizer = with_pieces(proto.pieces).ok_or_else(corrupt)?;
    let trainer = proto.trainer_spec.unwrap_or_default();
    let normalizer = proto.normalizer_spec.unwrap_or_default();
    if trainer.model_type != BPE || !normalizer.precompiled_charsmap.is_empty() {
        return Err(unsupported("is SentencePiece other than plain BPE"));
    }
    if folder.join(ADDED_TOKENS).exists() {
        let more: HashMap<String, usize> = text_file::read_json(&folder.join(ADDED_TOKENS))?;
        let more = more.into_iter().map(|(content, id)| AddedToken {
            id,
            content,
            special: false,
        });
        tokenizer.added_tokens.extend(more);
    }
    let adds_space = settings.get("add_prefix_space")?;
    let scheme = match adds_space.unwrap_or(normalizer.add_dummy_prefix) {
        false => "never",
        true if settings.get("legacy")? == Some(true) => "always",
        true => "first",
    };
    Ok(TokenizerJson {
        pre_tokenizer: json!({"type": "Metaspace", "prepend_scheme": scheme}),
        post_processor: json!({"single": [{"SpecialToken": {}}, {"Sequence": {}}]}),
        ..tokenizer
    })
}

impl ModelProto {
    fn parse(bytes: &[u8]) -> Option<Self> {
        // A piece can be two bytes in the file and many times that in memory, so the pieces are
        // counted before any is stored.
        if bytes.len() > MAX_BYTES {
            return None;
        }
        let count = PieceCount::decode(bytes).ok()?.pieces.len();
        (1..=MAX_TOKENS)
            .contains(&count)
            .then(|| Self::decode(bytes).ok())?
    }
}

/// Builds a tokenizer whose vocabulary is `pieces`. Returns `None` if a piece occurs twice.
fn with_pieces(pieces: Vec<PieceProto>) -> Option<TokenizerJson> {
    let mut tokenizer = TokenizerJson::default();
    let (mut ids, mut scores) = (HashMap::new(), Vec::new());
    for (id, PieceProto { piece, score, kind }) in pieces.into_iter().enumerate() {
        if kind == UNKNOWN {
            tokenizer.model.unk_token = Some(piece.clone());
        }
        if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) {
            tokenizer.added_tokens.push(AddedToken {
                id,
                content: piece.clone(),
                special: kind != USER_DEFINED,
            });
        }
        scores.push(score);
        if ids.insert(piece, id).is_some() {
            return None;
        }
    }
    tokenizer.model.vocab = Vocab::Ids(ids);
    tokenizer.model.scores = Some(scores);
    tokenizer.model.byte_fallback = true;
    Some(tokenizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The piece `a` with a score of -1, and the unknown piece `?`.
    const PIECES: &[u8] = b"\x0a\x08\x0a\x01a\x15\0\0\x80\xbf\x0a\x05\x0a\x01?\x18\x02";
    const BPE_TRAINER: &[u8] = b"\x12\x02\x18\x02";

    fn read_bytes(fields: &[&[u8]]) -> Result<TokenizerJson> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(SENTENCEPIECE), fields.concat()).unwrap();
        read(
            folder.path(),
            &Config::read_optional(&folder.path().join("absent"))?,
        )
    }

    fn error_of(fields: &[&[u8]]) -> String {
        read_bytes(fields).err().unwrap().to_string()
    }

    #[test]
    fn absent_fields_have_their_proto2_defaults() {
        let tokenizer = read_bytes(&[PIECES, BPE_TRAINER]).unwrap();
        assert_eq!(tokenizer.model.scores, Some(vec![-1.0, 0.0]));
        assert_eq!(tokenizer.model.unk_token.as_deref(), Some("?"));
        assert_eq!(tokenizer.added_tokens.len(), 1);
        for (normalizer, scheme) in [
            (&b""[..], "first"),
            (b"\x1a\0", "first"),
            (b"\x1a\x02\x18\0", "never"),
        ] {
            let tokenizer = read_bytes(&[PIECES, BPE_TRAINER, normalizer]).unwrap();
            assert_eq!(tokenizer.pre_tokenizer["prepend_scheme"], scheme);
        }
        assert!(error_of(&[PIECES]).contains("other than plain BPE"));
        assert!(
            error_of(&[PIECES, BPE_TRAINER, b"\x1a\x03\x12\x01x"]).contains("other than plain BPE")
        );
    }

    #[test]
    fn pieces_that_repeat_or_are_too_many_or_not_utf_8_are_refused() {
        let flood = b"\x0a\0".repeat(MAX_TOKENS + 1);
        assert!(ModelProto::parse(&flood).is_none());
        for pieces in [&PIECES.repeat(2)[..], &flood, b"\x0a\x03\x0a\x01\xff"] {
            assert!(error_of(&[pieces, BPE_TRAINER]).contains("not a SentencePiece model"));
        }
    }
}

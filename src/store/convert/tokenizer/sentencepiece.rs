//! Reads SentencePiece's `tokenizer.model` as the `tokenizer.json` that means the same.
//!
//! The file is a protocol buffer, and the field numbers are those of `sentencepiece_model.proto`.

use std::collections::HashMap;
use std::path::Path;

use kiln_base::{Error, Result, files};
use serde_json::json;

use super::{AddedToken, Model, Tokenizer, Vocab, unsupported};
use crate::convert::checkpoint::{self, ADDED_TOKENS, SENTENCEPIECE};
use crate::convert::config::Config;
use crate::convert::text_file;

/// Many times the largest file in use.
const MAX_BYTES: usize = 64 << 20;

const BPE: u64 = 2;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

#[derive(Default)]
struct Proto {
    ids: HashMap<String, usize>,
    scores: Vec<f32>,
    added_tokens: Vec<AddedToken>,
    unknown: Option<String>,
    is_bpe: bool,
    normalizes: bool,
    omits_space: bool,
}

pub(super) fn read(folder: &Path, settings: &Config) -> Result<Tokenizer> {
    let path = folder.join(SENTENCEPIECE);
    let bytes = files::map(&path)?;
    checkpoint::refuse_lfs_pointer(&bytes, &path)?;
    let proto = (bytes.len() <= MAX_BYTES).then(|| Proto::parse(&bytes));
    let Some(mut proto) = proto.flatten().filter(|proto| !proto.ids.is_empty()) else {
        let fault = format!("{} is not a SentencePiece model", path.display());
        return Err(Error::Corrupt(fault));
    };
    if !proto.is_bpe || proto.normalizes {
        return Err(unsupported("is SentencePiece other than plain BPE"));
    }
    if folder.join(ADDED_TOKENS).exists() {
        let more: HashMap<String, usize> = text_file::read_json(&folder.join(ADDED_TOKENS))?;
        let more = more.into_iter().map(|(content, id)| AddedToken {
            id,
            content,
            special: false,
        });
        proto.added_tokens.extend(more);
    }
    let adds_space = settings.get("add_prefix_space")?;
    let scheme = match adds_space.unwrap_or(!proto.omits_space) {
        false => "never",
        true if settings.get("legacy")? == Some(true) => "always",
        true => "first",
    };
    Ok(Tokenizer {
        model: Model {
            vocab: Vocab::Ids(proto.ids),
            scores: Some(proto.scores),
            byte_fallback: true,
            unk_token: proto.unknown,
            ..Model::default()
        },
        added_tokens: proto.added_tokens,
        pre_tokenizer: json!({"type": "Metaspace", "prepend_scheme": scheme}),
        post_processor: json!({"single": [{"SpecialToken": {}}, {"Sequence": {}}]}),
        ..Tokenizer::default()
    })
}

impl Proto {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut proto = Self::default();
        each_field(bytes, |number, field| match (number, field) {
            (1, Field::Bytes(piece)) => proto.add_piece(piece),
            (2, Field::Bytes(trainer)) => each_field(trainer, |number, field| {
                proto.is_bpe |= matches!((number, field), (3, Field::Integer(BPE)));
                Some(())
            }),
            (3, Field::Bytes(normalizer)) => each_field(normalizer, |number, field| {
                proto.normalizes |= matches!((number, field), (2, Field::Bytes([_, ..])));
                proto.omits_space |= matches!((number, field), (3, Field::Integer(0)));
                Some(())
            }),
            _ => Some(()),
        })?;
        Some(proto)
    }

    fn add_piece(&mut self, piece: &[u8]) -> Option<()> {
        let (mut text, mut score, mut kind) = ("", 0.0, 0);
        each_field(piece, |number, field| {
            match (number, field) {
                (1, Field::Bytes(bytes)) => text = str::from_utf8(bytes).ok()?,
                (2, Field::Bytes(bytes)) => score = f32::from_le_bytes(bytes.try_into().ok()?),
                (3, Field::Integer(value)) => kind = value,
                _ => {}
            }
            Some(())
        })?;
        let id = self.scores.len();
        if kind == UNKNOWN {
            self.unknown = Some(text.into());
        }
        if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) {
            self.added_tokens.push(AddedToken {
                id,
                content: text.into(),
                special: kind != USER_DEFINED,
            });
        }
        self.scores.push(score);
        self.ids.insert(text.into(), id).is_none().then_some(())
    }
}

#[derive(Clone, Copy)]
enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
}

/// Calls `visit` with the number and value of each field of a message.
fn each_field<'a>(
    mut bytes: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !bytes.is_empty() {
        let key = varint(&mut bytes)?;
        let field = match key & 7 {
            0 => Field::Integer(varint(&mut bytes)?),
            1 => Field::Bytes(bytes.split_off(..8)?),
            2 => {
                let len = usize::try_from(varint(&mut bytes)?).ok()?;
                Field::Bytes(bytes.split_off(..len)?)
            }
            5 => Field::Bytes(bytes.split_off(..4)?),
            _ => return None,
        };
        visit(key >> 3, field)?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

//! Pictures and sounds among the tokens of a prompt.
//!
//! As in transformers, a file's markers are spelt out before the text is tokenized, so that a marker's
//! line break merges with one beside it.

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Cause, Error, Result};

use crate::Tokenizer;
use crate::tokenizer::TextOrToken;

/// llama.cpp's mark for the place of a file in a plain prompt.
pub const MEDIA_MARKER: &str = "<__media__>";

/// What a model makes of media.
pub trait MediaLayouts {
    /// What its chat template writes for such media, or why it cannot read them.
    fn placeholder(&self, kind: MediaKind) -> Result<&str>;

    /// What stands for a file in the prompt. This is called once for each, in the prompt's order.
    fn layout(&self, media: &Media) -> Result<Vec<MediaPiece>>;

    /// What is wrong with a file, if it cannot be decoded. Asking does not put it in the prompt.
    fn damage(&self, _: &Media) -> Result<Option<String>> {
        Ok(None)
    }
}

pub enum MediaPiece {
    /// Text that may spell control tokens.
    Marker(String),
    /// Ids that go into the prompt as they are.
    Rows(Vec<u32>),
}

/// The layouts of a model that reads only text.
pub struct TextOnly;

impl MediaLayouts for TextOnly {
    fn placeholder(&self, kind: MediaKind) -> Result<&str> {
        Err(Cause::NoProjector { kind }.into())
    }

    fn layout(&self, media: &Media) -> Result<Vec<MediaPiece>> {
        self.placeholder(media.kind).map(|_| Vec::new())
    }
}

/// A part of a prompt that goes through no chat template.
#[derive(Clone, Debug)]
pub enum Part {
    /// Text that may spell control tokens.
    Markup(String),
    /// Text in which their spellings stay text.
    Text(String),
    Media(Media),
}

impl Part {
    /// Puts each file in the place of a [`MEDIA_MARKER`]. If the text has none, they come before it.
    pub fn list(markup: &str, media: Vec<Media>) -> Result<Vec<Self>> {
        let (markers, files) = (markup.matches(MEDIA_MARKER).count(), media.len());
        let mut media = media.into_iter().map(Self::Media);
        if markers == 0 {
            return Ok(media.chain([Self::Markup(markup.into())]).collect());
        } else if markers != files {
            return Err(Error::Input(format!(
                "the prompt has {MEDIA_MARKER} {markers} time(s), for {files} file(s); write it once for each"
            )));
        }
        let texts = markup
            .split(MEDIA_MARKER)
            .map(|text| Self::Markup(text.into()));
        Ok(texts
            .flat_map(|text| [Some(text), media.next()])
            .flatten()
            .collect())
    }
}

/// A prompt on its way to the tokenizer.
pub(crate) struct Pieces<'a> {
    tokenizer: &'a Tokenizer,
    list: Vec<TextOrToken<Vec<u8>>>,
}

impl<'a> Pieces<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let list = Vec::new();
        Self { tokenizer, list }
    }

    pub fn push(&mut self, piece: TextOrToken<&[u8]>) {
        match (piece, self.list.last_mut()) {
            (TextOrToken::Token(id), _) => self.list.push(TextOrToken::Token(id)),
            (TextOrToken::Text([]), _) => {}
            (TextOrToken::Text(text), Some(TextOrToken::Text(last))) => last.extend(text),
            (TextOrToken::Text(text), _) => self.list.push(TextOrToken::Text(text.into())),
        }
    }

    fn push_markup(&mut self, markup: &str) {
        for piece in self.tokenizer.split_at_control(markup.as_bytes()) {
            self.push(piece);
        }
    }

    pub fn push_media(&mut self, media: &Media, layouts: &dyn MediaLayouts) -> Result<()> {
        for piece in layouts.layout(media)? {
            match piece {
                MediaPiece::Marker(markup) => self.push_markup(&markup),
                MediaPiece::Rows(ids) => self.list.extend(ids.into_iter().map(TextOrToken::Token)),
            }
        }
        Ok(())
    }

    pub fn encode(self) -> Result<Vec<u32>> {
        self.tokenizer.encode_pieces(self.list)
    }
}

impl Tokenizer {
    /// Encodes a prompt with media, and adds the model's special tokens.
    pub fn encode_parts(&self, parts: &[Part], layouts: &dyn MediaLayouts) -> Result<Vec<u32>> {
        let mut pieces = Pieces::new(self);
        for part in parts {
            match part {
                Part::Markup(markup) => pieces.push_markup(markup),
                Part::Text(text) => pieces.push(TextOrToken::Text(text.as_bytes())),
                Part::Media(media) => pieces.push_media(media, layouts)?,
            }
        }
        Ok(self.with_special(pieces.encode()?))
    }
}

//! A message's text with its pictures and sounds, put together from the parts that clients send.

use std::fmt;

use kiln_base::media::Media;
use serde_json::Value;

use super::inline_media::{data_in_part, media_in_part};
use super::message::{Attachment, Message, omission};
use crate::Part;

/// Texts that follow each other are joined by a line break, as in llama.cpp. Nothing is put beside a
/// picture or a sound, as in transformers.
#[derive(Clone, Debug, Default)]
pub struct Content {
    text: String,
    media: Vec<Attachment>,
    starts_with_text: Option<bool>,
    ends_with_text: bool,
    /// Why the first part that has a note in its place could not be read.
    fault: Option<String>,
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self {
            text,
            starts_with_text: Some(true),
            ends_with_text: true,
            ..Self::default()
        }
    }
}

impl From<Media> for Content {
    fn from(media: Media) -> Self {
        Self {
            media: vec![Attachment { at: 0, media }],
            starts_with_text: Some(false),
            ..Self::default()
        }
    }
}

impl FromIterator<Content> for Content {
    fn from_iter<Parts: IntoIterator<Item = Self>>(parts: Parts) -> Self {
        let mut whole = Self::default();
        parts.into_iter().for_each(|part| whole.push(part));
        whole
    }
}

impl Content {
    /// Reads a part whose `text` the caller has found. It may have a file too: a client with one type
    /// for all parts sends an empty text beside a picture. A fault's message starts with `place`.
    pub fn of_part(part: &Value, text: Option<&str>, place: impl fmt::Display) -> Self {
        let file = || {
            let kind = part["type"].as_str().unwrap_or_default();
            let unreadable = |fault| Self::unreadable(kind, format!("{place}{fault}"));
            media_in_part(part).map_or_else(unreadable, Self::from)
        };
        match text {
            Some(text) if data_in_part(part).is_none() => text.to_owned().into(),
            None | Some("") => file(),
            Some(text) => Self::from_iter([file(), text.to_owned().into()]),
        }
    }

    /// A note in the place of a part that cannot be read. `kind` is the part's type in any API.
    pub fn unreadable(kind: &str, fault: String) -> Self {
        let note = omission(kind, &fault);
        Self {
            fault: Some(fault),
            ..note.into()
        }
    }

    /// Refuses it if a part could not be read. A user can send a message again without that part. A
    /// tool's result keeps the note instead, because it stays in an agent's history, where refusing
    /// it would end the conversation.
    pub fn complete(self) -> Result<Self, String> {
        self.fault.clone().map_or(Ok(self), Err)
    }

    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.media.is_empty()
    }

    /// Its text, for a place that takes nothing else.
    pub fn into_text(self) -> Result<String, String> {
        match self.media.is_empty() {
            true => Ok(self.complete()?.text),
            false => Err("a picture or a sound cannot go here; send only text".into()),
        }
    }

    pub fn push(&mut self, part: Self) {
        let Some(starts_with_text) = part.starts_with_text else {
            return;
        };
        if self.ends_with_text && starts_with_text {
            self.text.push('\n');
        }
        self.starts_with_text.get_or_insert(starts_with_text);
        self.ends_with_text = part.ends_with_text;
        self.fault = self.fault.take().or(part.fault.clone());
        part.append_to_parts(&mut self.text, &mut self.media);
    }

    /// Adds it to the end of a message, with nothing between.
    pub fn append_to(self, message: &mut Message) {
        self.append_to_parts(&mut message.content, &mut message.media);
    }

    fn append_to_parts(self, text: &mut String, media: &mut Vec<Attachment>) {
        media.extend(self.media.into_iter().map(|it| Attachment {
            at: text.len() + it.at,
            ..it
        }));
        *text += &self.text;
    }

    pub fn into_message(self, role: impl Into<String>) -> Message {
        Message {
            media: self.media,
            ..Message::new(role, self.text)
        }
    }
}

impl Message {
    /// Adds Ollama's `images`. File N takes the place of `[img-N]` in the text, and each `[img]`
    /// takes the first file that is left. The others come before the text.
    pub fn place_images(&mut self, files: Vec<Media>) {
        let mut files = Vec::from_iter(files.into_iter().map(Some));
        // Taking a tag out would move the places of the files that it has already.
        if !files.is_empty() && self.media.is_empty() {
            let (tagged, mut next) = (std::mem::take(&mut self.content), 0);
            let mut pieces = tagged.split("[img");
            self.content.extend(pieces.next());
            for piece in pieces {
                let placed = piece.split_once(']').and_then(|(number, rest)| {
                    while files.get(next).is_some_and(Option::is_none) {
                        next += 1;
                    }
                    let index = match number {
                        "" => next,
                        _ => number.strip_prefix('-')?.parse().ok()?,
                    };
                    Some((files.get_mut(index)?.take()?, rest))
                });
                match placed {
                    Some((media, rest)) => {
                        let at = self.content.len();
                        self.media.push(Attachment { at, media });
                        self.content += rest;
                    }
                    None => self.content.extend(["[img", piece]),
                }
            }
        }
        let untagged = files.into_iter().flatten();
        (self.media).splice(..0, untagged.map(|media| Attachment { at: 0, media }));
    }

    /// Its files, and the texts between them, which `text` makes into parts.
    pub fn parts(&self, text: fn(String) -> Part) -> Vec<Part> {
        let (mut parts, mut done) = (Vec::new(), 0);
        let files = self.media.iter().map(|it| (it.at, Some(&it.media)));
        for (at, media) in files.chain([(usize::MAX, None)]) {
            let at = self.content.floor_char_boundary(at);
            if at > done {
                parts.push(text(self.content[done..at].into()));
                done = at;
            }
            parts.extend(media.cloned().map(Part::Media));
        }
        parts
    }
}

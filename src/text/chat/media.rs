//! Carries a conversation's pictures and sounds through its template.
//!
//! Each becomes a *mark* in its message's text: a word that nobody can guess, and that survives
//! whatever is done to a text on the way. A template that knows media gets typed parts instead, as in
//! transformers, and the marks then take the places of what it wrote for those.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Error, Result};
use serde_json::{Value, json};

use super::message::{Message, omission};
use crate::Tokenizer;
use crate::media::{MEDIA_MARKER, MediaLayouts, Pieces};
use crate::tokenizer::TextOrToken;

/// The digits of a file's number in its mark.
const DIGITS: usize = 8;

pub struct MediaMarks<'a> {
    layouts: &'a dyn MediaLayouts,
    /// What every mark starts with.
    secret: String,
    files: Vec<Media>,
}

enum Segment<'t> {
    Text(&'t str),
    File(usize),
}

impl<'a> MediaMarks<'a> {
    /// Writes the marks into `messages`, whose roles have their usual names.
    pub fn new(messages: &mut Cow<[Message]>, layouts: &'a dyn MediaLayouts) -> Result<Self> {
        let mut marks = Self {
            layouts,
            secret: format!("m{:016x}", RandomState::new().hash_one(0)),
            files: Vec::new(),
        };
        if messages.iter().all(|it| it.media.is_empty()) {
            return Ok(marks);
        }
        for message in (messages.to_mut().iter_mut()).filter(|it| !it.media.is_empty()) {
            let (mut marked, mut done) = (String::new(), 0);
            for attachment in std::mem::take(&mut message.media) {
                let at = message.content.floor_char_boundary(attachment.at).max(done);
                marked += &message.content[std::mem::replace(&mut done, at)..at];
                let (media, is_result) = (attachment.media, message.role == "tool");
                // A user can send a message again without its picture. A tool's result stays in an
                // agent's history, where refusing it would end the conversation.
                let obstacle = match layouts.placeholder(media.kind) {
                    Ok(_) if is_result => layouts.damage(&media)?,
                    Ok(_) => None,
                    Err(_) if is_result => Some(what_is_read(layouts)),
                    Err(error) => return Err(error),
                };
                if let Some(reason) = obstacle {
                    let [before, after] = [!marked.is_empty(), done < message.content.len()]
                        .map(|has_text| if has_text { "\n" } else { "" });
                    marked.extend([before, &omission(media.kind.name(), &reason), after]);
                } else {
                    marked += &marks.mark(marks.files.len());
                    marks.files.push(media);
                }
            }
            message.content = marked + &message.content[done..];
        }
        Ok(marks)
    }

    fn mark(&self, file: usize) -> String {
        format!("{}{file:0DIGITS$}", self.secret)
    }

    fn segments<'t>(&self, text: &'t str) -> Vec<Segment<'t>> {
        let mut parts = text.split(&self.secret);
        let mut segments = Vec::from_iter(parts.next().map(Segment::Text));
        for part in parts {
            let file = part.get(..DIGITS).and_then(|digits| digits.parse().ok());
            match file.filter(|&file: &usize| file < self.files.len()) {
                Some(file) => {
                    segments.extend([Segment::File(file), Segment::Text(&part[DIGITS..])])
                }
                // The template has cut the mark, so its file will be missed.
                None => segments.push(Segment::Text(part)),
            }
        }
        segments.retain(|segment| !matches!(segment, Segment::Text("")));
        segments
    }

    fn placeholder(&self, file: usize) -> &str {
        (self.layouts.placeholder(self.files[file].kind)).unwrap_or_default()
    }

    /// Renders turns that may have marks in their text, and returns a prompt with the same marks.
    pub fn render(
        &self,
        turns: Vec<Value>,
        render: impl Fn(Vec<Value>) -> Result<String>,
    ) -> Result<String> {
        if self.files.is_empty() {
            return render(turns);
        }
        let (mut typed, mut files, mut texts) = (turns.clone(), Vec::new(), Vec::new());
        for (turn, typed) in turns.iter().zip(&mut typed) {
            let Some(content) = turn["content"]
                .as_str()
                .filter(|it| it.contains(&self.secret))
            else {
                continue;
            };
            let part = |segment| match segment {
                Segment::Text(text) => {
                    texts.push(text.trim());
                    json!({"type": "text", "text": text})
                }
                Segment::File(file) => {
                    files.push(file);
                    json!({"type": self.files[file].kind.name()})
                }
            };
            typed["content"] = self.segments(content).into_iter().map(part).collect();
        }
        let typed = render(typed)
            .ok()
            .and_then(|it| self.with_marks(&it, &files));
        match typed {
            Some(prompt) if texts.iter().all(|text| prompt.contains(text)) => Ok(prompt),
            // A template for transcription shows the sound alone, and only as a part.
            Some(prompt) => match render(turns) {
                Ok(plain) if files.iter().all(|&it| plain.contains(&self.mark(it))) => Ok(plain),
                _ => Ok(prompt),
            },
            None => render(turns),
        }
    }

    /// Puts marks in the places of the template's placeholders, if it wrote just one for each file.
    fn with_marks(&self, mut prompt: &str, files: &[usize]) -> Option<String> {
        let mut marked = String::new();
        for &file in files {
            let (before, after) = prompt.split_once(self.placeholder(file))?;
            marked.extend([before, &self.mark(file)]);
            prompt = after;
        }
        marked += prompt;
        (files
            .iter()
            .all(|&file| !marked.contains(self.placeholder(file))))
        .then_some(marked)
    }

    /// The prompt's text as it is shown, with a [`MEDIA_MARKER`] for each file.
    pub fn shown(&self, prompt: String) -> String {
        if self.files.is_empty() {
            return prompt;
        }
        let text = |segment| match segment {
            Segment::Text(text) => text,
            Segment::File(_) => MEDIA_MARKER,
        };
        self.segments(&prompt).into_iter().map(text).collect()
    }

    /// Tokenizes a prompt, with each file's layout in the place of its mark.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        prompt: Vec<TextOrToken<Vec<u8>>>,
    ) -> Result<Vec<u32>> {
        if self.files.is_empty() {
            return tokenizer.encode_pieces(prompt);
        }
        let (mut pieces, mut is_shown) = (Pieces::new(tokenizer), vec![false; self.files.len()]);
        for piece in &prompt {
            let text = match piece {
                TextOrToken::Text(text) => String::from_utf8_lossy(text),
                &TextOrToken::Token(id) => {
                    pieces.push(TextOrToken::Token(id));
                    continue;
                }
            };
            for segment in self.segments(&text) {
                match segment {
                    Segment::Text(text) => pieces.push(TextOrToken::Text(text.as_bytes())),
                    Segment::File(file) => {
                        is_shown[file] = true;
                        pieces.push_media(&self.files[file], self.layouts)?;
                    }
                }
            }
        }
        match is_shown.contains(&false) {
            true => Err(Error::Input(
                "the chat template leaves out a message that has a picture or a sound; put that in \
                 the user's message"
                    .into(),
            )),
            false => pieces.encode(),
        }
    }
}

fn what_is_read(layouts: &dyn MediaLayouts) -> String {
    let is_read = |kind: &MediaKind| layouts.placeholder(*kind).is_ok();
    match [MediaKind::Image, MediaKind::Audio]
        .into_iter()
        .find(is_read)
    {
        Some(kind) => format!("this model reads only text and {}", kind.plural()),
        None => "this model reads only text".into(),
    }
}

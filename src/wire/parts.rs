//! The parts of a message's content, in Anthropic's API and in Responses.

use kiln_base::media::Media;
use kiln_text::Content;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::TextOr;

/// A part that has to be text.
pub struct TextPart(pub String);

/// A text, a picture or a sound. A part that cannot be read is refused.
pub struct MessagePart(Content);

/// A part of a tool's result, in which a note stands for what cannot be read.
pub struct ResultPart(Content);

/// A picture or a sound that is given as a bare string of base64.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct InlineMedia(pub Media);

impl<'de> Deserialize<'de> for TextPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let content = ResultPart::deserialize(deserializer)?.0;
        content.into_text().map(Self).map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for MessagePart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let content = ResultPart::deserialize(deserializer)?.0;
        content.complete().map(Self).map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for ResultPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let part = Value::deserialize(deserializer)?;
        read(&part).map(Self).map_err(D::Error::custom)
    }
}

impl TryFrom<String> for InlineMedia {
    type Error = String;

    fn try_from(data: String) -> Result<Self, String> {
        kiln_text::decode_media(&data).map(Self)
    }
}

impl From<MessagePart> for Content {
    fn from(part: MessagePart) -> Self {
        part.0
    }
}

impl From<ResultPart> for Content {
    fn from(part: ResultPart) -> Self {
        part.0
    }
}

pub fn join<Part: Into<Content>>(content: TextOr<Part>) -> Content {
    match content {
        TextOr::Text(text) => text.into(),
        TextOr::List(parts) => parts.into_iter().map(Into::into).collect(),
    }
}

pub fn join_texts(content: TextOr<TextPart>) -> String {
    let parts = content.into_list(TextPart).into_iter();
    Vec::from_iter(parts.map(|part| part.0)).join("\n")
}

/// Reads a part, and the parts that it holds. Anthropic's search results and documents keep their
/// titles and sources, which a model needs in order to cite them.
pub fn read(part: &Value) -> Result<Content, String> {
    let kind = part["type"]
        .as_str()
        .ok_or("expected an object with a type")?;
    let body = match (kind, part["source"]["type"].as_str()) {
        ("search_result", _) => &part["content"],
        ("document", Some("content")) => &part["source"]["content"],
        ("document", Some("text")) => &part["source"]["data"],
        _ => {
            let mut texts = ["text", "refusal", "tool_name"].into_iter();
            return match texts.find_map(|name| part[name].as_str()) {
                None if kind.ends_with("text") => Err("text is required".into()),
                text => Ok(Content::of_part(part, text, "")),
            };
        }
    };
    let headings = [
        ("title", "Title"),
        ("source", "Source"),
        ("context", "Context"),
    ];
    let headings = headings.map(|(name, label)| Some(format!("{label}: {}", part[name].as_str()?)));
    let mut content = Content::from_iter(headings.into_iter().flatten().map(Content::from));
    content.push(match body {
        Value::String(text) => text.clone().into(),
        Value::Array(parts) => parts.iter().map(read).collect::<Result<_, _>>()?,
        _ => Content::unreadable(kind, format!("the {kind} is empty; give its content")),
    });
    Ok(content)
}

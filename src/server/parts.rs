//! The parts of a message's content, in any API, as text.

use kiln_base::quoted;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::fields::TEXT_ONLY;
use crate::http::TextOr;

/// A part that has to be text. One of another kind is refused by name.
pub struct TextPart(pub String);

/// A part of a tool's result, in which a note stands for what is not text. A user can send a message
/// again without its picture, but a result stays in an agent's history, where refusing it would end
/// the conversation.
pub struct ResultPart(String);

impl<'de> Deserialize<'de> for TextPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text_of(&Value::deserialize(deserializer)?)
            .map(Self)
            .map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for ResultPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let part = Value::deserialize(deserializer)?;
        text_or_note(&part).map(Self).map_err(D::Error::custom)
    }
}

impl From<TextPart> for String {
    fn from(part: TextPart) -> Self {
        part.0
    }
}

impl From<ResultPart> for String {
    fn from(part: ResultPart) -> Self {
        part.0
    }
}

pub fn join<Part: Into<String>>(content: TextOr<Part>) -> String {
    match content {
        TextOr::Text(text) => text,
        TextOr::List(parts) => Vec::from_iter(parts.into_iter().map(Into::into)).join("\n"),
    }
}

pub fn text_of(part: &Value) -> Result<String, String> {
    read(part, text_of)
}

fn text_or_note(part: &Value) -> Result<String, String> {
    read(part, text_or_note).or_else(|fault| match part["type"].as_str() {
        Some(kind) if !kind.ends_with("text") => Ok(kiln_text::media_note(kind)),
        _ => Err(fault),
    })
}

/// Reads a part, and with `inner` the parts that it holds. Anthropic's search results and documents
/// keep their titles and sources, which a model needs in order to cite them.
fn read(part: &Value, inner: fn(&Value) -> Result<String, String>) -> Result<String, String> {
    let kind = part["type"]
        .as_str()
        .ok_or("expected an object with a type")?;
    let no_text = || {
        format!(
            "a part of the type {} has no text; {TEXT_ONLY}",
            quoted(kind)
        )
    };
    let body = match (kind, part["source"]["type"].as_str()) {
        ("search_result", _) => &part["content"],
        ("document", Some("content")) => &part["source"]["content"],
        ("document", Some("text")) => &part["source"]["data"],
        _ => {
            let mut texts = ["text", "refusal", "tool_name"].into_iter();
            return texts
                .find_map(|name| Some(part[name].as_str()?.into()))
                .ok_or_else(no_text);
        }
    };
    let headings = [
        ("title", "Title"),
        ("source", "Source"),
        ("context", "Context"),
    ];
    let headings = headings.map(|(name, label)| Some(format!("{label}: {}", part[name].as_str()?)));
    let mut lines = Vec::from_iter(headings.into_iter().flatten());
    match body {
        Value::String(text) => lines.push(text.clone()),
        Value::Array(parts) => {
            lines.extend(parts.iter().map(inner).collect::<Result<Vec<_>, _>>()?)
        }
        _ => return Err(no_text()),
    }
    Ok(lines.join("\n"))
}

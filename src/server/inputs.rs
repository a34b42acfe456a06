//! The forms in which the APIs give text: strings, token ids, and the parts of a message.

use kiln_base::quoted;
use kiln_engine::{Engine, MAX_CHOICES, Prompt, Refusal, Request};
use kiln_text::{EncodeOptions, Infill};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::fields::TEXT_ONLY;
use super::http::{Answer, ApiError, Body, TextOr};

/// A text, token ids, or ids and texts mixed.
#[derive(Clone)]
pub struct Mixed(Vec<Piece>);

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a string or a token id")]
enum Piece {
    Token(u32),
    Text(String),
}

impl<'de> Deserialize<'de> for Mixed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(
            TextOr::deserialize(deserializer)?.into_list(Piece::Text),
        ))
    }
}

impl Mixed {
    pub fn as_text(&self) -> Option<&str> {
        match &self.0[..] {
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// Special tokens are added only to a text that comes first.
    pub fn encode(&self, engine: &Engine, mut options: EncodeOptions) -> Answer<Vec<u32>> {
        let mut tokens = Vec::new();
        for piece in &self.0 {
            match piece {
                Piece::Token(token) => tokens.push(*token),
                Piece::Text(text) => {
                    tokens.extend(engine.tokenizer().encode(text.as_bytes(), options)?)
                }
            }
            options.add_special = false;
        }
        Ok(tokens)
    }

    pub fn to_prompt(&self, engine: &Engine) -> Answer<Prompt> {
        let options = EncodeOptions {
            add_special: true,
            parse_special: true,
        };
        Ok(match self.as_text() {
            Some(text) => Prompt::Text(text.into()),
            None => Prompt::Tokens(self.encode(engine, options)?),
        })
    }
}

/// One input or several. An array with an id in it is one.
pub fn list(body: &Body, field: &str) -> Answer<Vec<Mixed>> {
    match body.at(field).as_array() {
        Some(items) if items.is_empty() => Err(ApiError::invalid(field, "the array is empty")),
        Some(items) if !items.iter().any(Value::is_number) => body.require(field),
        _ => Ok(vec![body.require(field)?]),
    }
}

/// The prompts of a request that is otherwise `request`.
pub fn prompts(body: &Body, request: &Request) -> Answer<Vec<Mixed>> {
    let prompts = list(body, "prompt")?;
    if prompts.len() * request.choices > MAX_CHOICES {
        let fault = format!("one request has at most {MAX_CHOICES} replies; send fewer prompts");
        return Err(ApiError::invalid("prompt", fault));
    }
    Ok(prompts)
}

/// Gives `request` a prompt for the gap in `infill`, which leaves room for the reply.
pub fn fill_in(engine: &Engine, mut infill: Infill, request: Request) -> Answer<Request> {
    let context = engine.info().context;
    infill.budget = context - request.max_tokens.unwrap_or(usize::MAX).min(context / 4);
    let tokens = engine.tokenizer().infill(&infill);
    let tokens = tokens.map_err(Refusal::Unsupported)?;
    Ok(Request {
        prompt: Prompt::Tokens(tokens),
        ..request
    })
}

/// The text of a content part in any API. A part of another kind is refused by name.
pub struct TextPart(pub String);

impl<'de> Deserialize<'de> for TextPart {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Part {
            r#type: String,
            #[serde(alias = "refusal", alias = "tool_name")]
            text: Option<String>,
        }
        let part = Part::deserialize(deserializer)?;
        let fault = || {
            format!(
                "a part of the type {} has no text; {TEXT_ONLY}",
                quoted(&part.r#type)
            )
        };
        part.text.map(Self).ok_or_else(|| D::Error::custom(fault()))
    }
}

pub fn join(content: TextOr<TextPart>) -> String {
    let parts = content.into_list(TextPart).into_iter().map(|part| part.0);
    parts.collect::<Vec<_>>().join("\n")
}

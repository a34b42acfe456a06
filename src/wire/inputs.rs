//! The forms in which the APIs give a prompt: strings, token ids, and llama.cpp's object with media.

use kiln_engine::{Engine, MAX_CHOICES, Overflow, Prompt, Refusal, Request};
use kiln_text::{EncodeOptions, Infill, Part};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::parts::{InlineMedia, TextPart};
use crate::{ApiError, ApiResult, Body, TextOr};

/// A prompt or an embedding input: a text, token ids, or a mix of the two.
#[derive(Clone)]
pub struct TextOrTokens(Vec<PromptSegment>);

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected a string or a token id")]
enum PromptSegment {
    Token(u32),
    Text(String),
    /// A text with pictures or sounds in it, which is always the only segment.
    #[serde(skip)]
    Parts(Vec<Part>),
}

impl<'de> Deserialize<'de> for TextOrTokens {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let given = Value::deserialize(deserializer)?;
        // llama.cpp wraps a text in an object, so that it can have media beside it.
        let files = Option::<Vec<InlineMedia>>::deserialize(&given["multimodal_data"]);
        let files = files.map_err(|fault| D::Error::custom(format!("multimodal_data: {fault}")))?;
        let files = Vec::from_iter(files.into_iter().flatten().map(|file| file.0));
        let text = match (&given["prompt_string"], &given["content"]) {
            (text, _) if !files.is_empty() => {
                let text = text
                    .as_str()
                    .ok_or(D::Error::missing_field("prompt_string"))?;
                let parts = Part::list(text, files).map_err(D::Error::custom)?;
                TextOr::List(vec![PromptSegment::Parts(parts)])
            }
            (Value::String(text), _) => TextOr::Text(text.clone()),
            (_, parts @ Value::Array(_)) => {
                let parts = Vec::<TextPart>::deserialize(parts).map_err(D::Error::custom)?;
                TextOr::Text(parts.into_iter().map(|part| part.0).collect())
            }
            _ => TextOr::deserialize(given).map_err(D::Error::custom)?,
        };
        Ok(Self(text.into_list(PromptSegment::Text)))
    }
}

impl TextOrTokens {
    pub fn as_text(&self) -> Option<&str> {
        match &self.0[..] {
            [PromptSegment::Text(text)] => Some(text),
            _ => None,
        }
    }

    /// Special tokens are added only to a text that comes first.
    pub fn encode(&self, engine: &Engine, mut options: EncodeOptions) -> ApiResult<Vec<u32>> {
        let mut tokens = Vec::new();
        for piece in &self.0 {
            match piece {
                PromptSegment::Token(token) => tokens.push(*token),
                PromptSegment::Text(text) => {
                    tokens.extend(engine.tokenizer().encode(text.as_bytes(), options)?)
                }
                PromptSegment::Parts(_) => {
                    let fault = "a picture or a sound has no tokens to embed, score or return; \
                                 send only text";
                    return Err(ApiError::invalid("multimodal_data", fault));
                }
            }
            options.add_special = false;
        }
        Ok(tokens)
    }

    pub fn to_prompt(&self, engine: &Engine) -> ApiResult<Prompt> {
        Ok(match &self.0[..] {
            [PromptSegment::Text(text)] => Prompt::Text(text.clone()),
            [PromptSegment::Parts(parts)] => Prompt::Parts(parts.clone()),
            _ => Prompt::Tokens(self.to_tokens(engine)?),
        })
    }

    /// Tokenizes a prompt, unless it is far too long for a context that will not be shifted.
    pub fn to_tokens(&self, engine: &Engine) -> ApiResult<Vec<u32>> {
        if engine.defaults().overflow == Overflow::Stop {
            let texts = self.0.iter().filter_map(|piece| match piece {
                PromptSegment::Text(text) => Some(text.as_str()),
                PromptSegment::Token(_) | PromptSegment::Parts(_) => None,
            });
            engine.check_size(&String::from_iter(texts))?;
        }
        let options = EncodeOptions {
            add_special: true,
            parse_special: true,
        };
        self.encode(engine, options)
    }
}

/// Reads one input or several. An array that holds a token id is a single input.
pub fn list(body: &Body, field: &str) -> ApiResult<Vec<TextOrTokens>> {
    match body.at(field).as_array() {
        Some(items) if items.is_empty() => Err(ApiError::invalid(field, "the array is empty")),
        Some(items) if !items.iter().any(Value::is_number) => body.require(field),
        _ => Ok(vec![body.require(field)?]),
    }
}

/// Reads the prompts, and checks that with `request`'s choices they are not too many replies.
pub fn prompts(body: &Body, request: &Request) -> ApiResult<Vec<TextOrTokens>> {
    let prompts = list(body, "prompt")?;
    if prompts.len() * request.choices > MAX_CHOICES {
        let fault = format!("one request has at most {MAX_CHOICES} replies; send fewer prompts");
        return Err(ApiError::invalid("prompt", fault));
    }
    Ok(prompts)
}

/// Gives `request` a fill-in-the-middle prompt, short enough to leave room for the reply.
pub fn infill_request(engine: &Engine, mut infill: Infill, request: Request) -> ApiResult<Request> {
    let template = engine.template().filter(|it| it.has_suffix());
    // Like Ollama, this uses the template only for a suffix, and it has no place for other files.
    if let Some(template) =
        template.filter(|_| !infill.suffix.is_empty() && infill.extra.is_empty())
    {
        let tokens = template.fill_in(
            engine.tokenizer(),
            &(infill.prefix + &infill.middle),
            &infill.suffix,
        )?;
        let prompt = Prompt::Tokens(tokens);
        return Ok(Request { prompt, ..request });
    }
    let context = engine.info().context;
    infill.budget = context - request.max_tokens.unwrap_or(usize::MAX).min(context / 4);
    let tokens = engine.tokenizer().infill(&infill);
    let tokens = tokens.map_err(Refusal::Unsupported)?;
    Ok(Request {
        prompt: Prompt::Tokens(tokens),
        ..request
    })
}

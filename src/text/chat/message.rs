//! A conversation, which serde reads and writes in OpenAI's shape.

use std::sync::Arc;

use kiln_base::media::Media;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::ChatTemplate;
use super::content::Content;
use super::event::Event;
use super::inline_media::{decode_media, part_for};
use crate::{Grammar, Part};

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Whether a reply may hold several calls. `None` allows that if the model's format does.
    pub parallel_tool_calls: Option<bool>,
    /// The grammar that the answer must follow. Reasoning before the answer is not constrained.
    pub format: Option<Grammar>,
    /// Further variables for the template, such as `enable_thinking`.
    pub arguments: Map<String, Value>,
    pub ending: Ending,
    /// Whether reasoning stays in the text, with its tags, instead of being reported separately.
    pub raw_reasoning: bool,
    /// A prompt with far more tokens than this is refused before all of it has been tokenized.
    pub token_limit: Option<usize>,
    /// A template for this conversation alone, in place of the model's.
    pub template: Option<Arc<ChatTemplate>>,
    /// Whether the model's default system message and opening messages are not to be added.
    pub is_complete: bool,
    /// The tokens of earlier turns, which go before the rendered messages.
    pub earlier_tokens: Vec<u32>,
}

impl Conversation {
    /// The tools that the model is shown.
    pub(super) fn offered(&self) -> &[Tool] {
        match self.tool_choice {
            ToolChoice::None => &[],
            _ => &self.tools,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// Ask for the assistant's turn. If the last message is the assistant's, it is continued.
    #[default]
    Reply,
    /// Render only the messages, without a generation prompt.
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "WireMessage")]
pub struct Message {
    /// The role is `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    pub content: String,
    /// Its pictures and sounds, in the order of their places.
    pub media: Vec<Attachment>,
    pub reasoning_content: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
    pub name: Option<String>,
}

/// A picture or a sound, and the byte of its message's text that it comes before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    pub at: usize,
    pub media: Media,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            ..Self::default()
        }
    }

    /// Puts a picture or a sound before the text, after any that are there.
    pub fn attach(&mut self, media: Media) {
        let index = self.media.partition_point(|it| it.at == 0);
        self.media.insert(index, Attachment { at: 0, media });
    }

    pub fn is_instruction(&self) -> bool {
        matches!(&*self.role, "system" | "developer")
    }

    /// Adds the next piece of a reply.
    pub fn absorb(&mut self, event: &Event) {
        match event {
            Event::Text(text) => self.content += text,
            Event::Reasoning(text) => *self.reasoning_content.get_or_insert_default() += text,
            Event::Call { id, name, .. } => self.tool_calls.push(ToolCall {
                id: id.clone(),
                name: name.clone(),
                arguments: String::new(),
            }),
            Event::Arguments { delta, .. } => {
                if let Some(call) = self.tool_calls.last_mut() {
                    call.arguments += delta;
                }
            }
        }
    }
}

/// Replaces the names that other APIs and templates have for the roles.
pub(super) fn usual_role(role: &str) -> &str {
    match role {
        "function" | "ipython" | "observation" => "tool",
        "model" | "ai" => "assistant",
        "human" => "user",
        role => role,
    }
}

/// A message as clients send it. Clients have several names for some fields, and may send more than
/// one.
#[derive(Deserialize)]
struct WireMessage {
    role: String,
    #[serde(default, deserialize_with = "content")]
    content: Content,
    /// Ollama's field for pictures, in which it takes sound too.
    images: Option<Vec<String>>,
    refusal: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    /// The single call of OpenAI's older API.
    function_call: Option<WireCall>,
    tool_call_id: Option<String>,
    name: Option<String>,
    tool_name: Option<String>,
}

impl TryFrom<WireMessage> for Message {
    type Error = String;

    fn try_from(wire: WireMessage) -> Result<Self, String> {
        let refusal = Content::from(wire.refusal.unwrap_or_default());
        let parts = [wire.content, refusal].into_iter();
        let mut content = Content::from_iter(parts.filter(|part| !part.is_empty()));
        let mut images = Vec::new();
        for (at, data) in wire.images.iter().flatten().enumerate() {
            match decode_media(data) {
                Ok(media) => images.push(media),
                Err(fault) => {
                    let fault = format!("images[{at}]: {fault}");
                    content.push(Content::unreadable("image", fault));
                }
            }
        }
        if usual_role(&wire.role) != "tool" {
            content = content.complete()?;
        }
        let mut message = content.into_message(wire.role);
        message.place_images(images);
        let mut tool_calls = wire.tool_calls.unwrap_or_default();
        // Some clients repeat the first of `tool_calls` in the older field.
        if let Some(function) = wire.function_call.filter(|_| tool_calls.is_empty()) {
            tool_calls.push(Wrapped { id: None, function }.into());
        }
        Ok(Self {
            reasoning_content: wire.reasoning_content.or(wire.reasoning).or(wire.thinking),
            tool_calls,
            tool_call_id: wire.tool_call_id,
            name: wire.name.or(wire.tool_name),
            ..message
        })
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let part = |part| match part {
            Part::Text(text) | Part::Markup(text) => json!({"type": "text", "text": text}),
            Part::Media(media) => part_for(&media),
        };
        let content: Value = match self.media.is_empty() {
            true => self.content.as_str().into(),
            false => self.parts(Part::Text).into_iter().map(part).collect(),
        };
        let calls = Some(&self.tool_calls).filter(|calls| !calls.is_empty());
        let fields = [
            ("role", json!(self.role)),
            ("content", content),
            ("reasoning_content", json!(self.reasoning_content)),
            ("tool_calls", json!(calls)),
            ("tool_call_id", json!(self.tool_call_id)),
            ("name", json!(self.name)),
        ];
        serializer.collect_map(fields.into_iter().filter(|(_, value)| !value.is_null()))
    }
}

/// The note that stands for a part which is left out. `kind` is the part's type in any of the APIs,
/// such as `image_url`, `input_audio` or `document`.
pub(super) fn omission(kind: &str, reason: &str) -> String {
    let known = ["image", "audio", "video"];
    let noun = known.into_iter().find(|noun| kind.contains(noun));
    format!("[{} omitted: {reason}]", noun.unwrap_or("file"))
}

/// Reads a string, or a list of content parts.
fn content<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Content, D::Error> {
    let read = |(at, part): (usize, &Value)| {
        let text = part.as_str().or(part["text"].as_str());
        let text = text.or(part["refusal"].as_str());
        Content::of_part(part, text, format_args!("content[{at}]: "))
    };
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(Content::default()),
        Value::String(text) => Ok(text.into()),
        Value::Array(parts) => Ok(parts.iter().enumerate().map(read).collect()),
        _ => Err(D::Error::custom("expected a string or a list of parts")),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Wrapped<WireCall>", into = "Value")]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

impl ToolCall {
    /// Parses the arguments leniently. A call that was cut short also comes back as history, and
    /// must not make the conversation fail.
    pub(super) fn parsed_arguments(&self) -> Map<String, Value> {
        match serde_json::from_str(&self.arguments) {
            Ok(Value::Object(object)) => object,
            _ if self.arguments.trim().is_empty() => Map::new(),
            _ => Map::from_iter([("arguments".into(), self.arguments.as_str().into())]),
        }
    }
}

#[derive(Deserialize)]
struct Wrapped<T> {
    id: Option<String>,
    function: T,
}

#[derive(Deserialize)]
struct WireCall {
    name: String,
    #[serde(default)]
    arguments: Value,
}

impl From<Wrapped<WireCall>> for ToolCall {
    fn from(Wrapped { id, function }: Wrapped<WireCall>) -> Self {
        Self {
            id: id.unwrap_or_default(),
            name: function.name,
            arguments: match function.arguments {
                Value::String(text) => text,
                Value::Null => "{}".into(),
                object => object.to_string(),
            },
        }
    }
}

impl From<ToolCall> for Value {
    fn from(call: ToolCall) -> Self {
        let function = json!({"name": call.name, "arguments": call.arguments});
        json!({"id": call.id, "type": "function", "function": function})
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Wrapped<WireTool>", into = "Value")]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema.
    pub parameters: Option<Value>,
}

#[derive(Deserialize)]
struct WireTool {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
}

impl Tool {
    /// The schema of the arguments, which are always an object.
    pub(super) fn schema(&self) -> Value {
        let given = self.parameters.as_ref().and_then(Value::as_object);
        let mut schema = given.cloned().unwrap_or_default();
        let has_no_parameters = schema.is_empty();
        schema.insert("type".into(), "object".into());
        if has_no_parameters {
            schema.insert("properties".into(), json!({}));
        }
        schema.into()
    }
}

impl From<Wrapped<WireTool>> for Tool {
    fn from(Wrapped { function, .. }: Wrapped<WireTool>) -> Self {
        Self {
            name: function.name,
            description: function.description,
            parameters: function.parameters,
        }
    }
}

impl From<Tool> for Value {
    /// Writes every field, because templates use them without checking that they exist.
    fn from(tool: Tool) -> Self {
        let function = json!({
            "name": tool.name,
            "description": tool.description.as_deref().unwrap_or_default(),
            "parameters": tool.schema(),
        });
        json!({"type": "function", "function": function})
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
    /// The model is shown all the tools, which keeps the prompt's prefix, and may call only these.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}

impl TryFrom<Value> for ToolChoice {
    type Error = &'static str;

    fn try_from(json: Value) -> Result<Self, Self::Error> {
        fn name(tool: &Value) -> Option<&str> {
            tool["function"]["name"].as_str().or(tool["name"].as_str())
        }
        if json["type"] == "allowed_tools" {
            // Chat Completions nests the fields, and Responses does not.
            let allowed = json.get("allowed_tools").unwrap_or(&json);
            let tools = allowed["tools"].as_array();
            let tools = tools.ok_or("expected a list of tools in allowed_tools")?;
            // A hosted tool, such as web search, has no name. It is never offered to the model.
            let is_hosted = |tool: &Value| {
                let kind = tool["type"].as_str();
                kind.is_some_and(|kind| !matches!(kind, "function" | "custom"))
            };
            let names = tools.iter().filter(|tool| !is_hosted(tool));
            let names = names.map(|tool| name(tool.get("custom").unwrap_or(tool)).map(Into::into));
            let names = names.collect::<Option<_>>();
            return Ok(Self::Allowed {
                names: names.ok_or("expected a name for each function in allowed_tools")?,
                required: match allowed["mode"].as_str() {
                    Some("required") => true,
                    Some("auto") => false,
                    _ if allowed["mode"].is_null() => false,
                    _ => return Err("expected auto or required as the mode of allowed_tools"),
                },
            });
        }
        match (json.as_str(), name(&json)) {
            _ if json.is_null() => Ok(Self::Auto),
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required" | "any"), _) => Ok(Self::Required),
            (_, Some(name)) => Ok(Self::Named(name.into())),
            _ => Err("expected auto, none, required, allowed_tools, or a function with its name"),
        }
    }
}

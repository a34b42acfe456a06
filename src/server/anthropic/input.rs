//! Converts Anthropic's messages and their content blocks to a conversation.

use kiln_text::{Content, Conversation, Message, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields;
use crate::http::{ApiError, ApiResult, JsonBody, TextOr};
use crate::parts::{self, ResultPart};

#[derive(Deserialize)]
struct InputMessage {
    role: String,
    content: TextOr<InputBlock>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        #[serde(default)]
        content: TextOr<ResultPart>,
        is_error: Option<bool>,
    },
    Image(Map<String, Value>),
    Document(Map<String, Value>),
    SearchResult(Map<String, Value>),
    /// A block that only Anthropic can read, from a conversation that began there. It is dropped.
    #[serde(
        rename = "redacted_thinking",
        alias = "server_tool_use",
        alias = "web_search_tool_result"
    )]
    Opaque {},
}

#[derive(Deserialize)]
struct AnthropicTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    /// This field belongs to OpenAI's API, and is read only to refuse it.
    function: Option<Value>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum AnthropicToolChoice {
    Auto {},
    Any {},
    None {},
    Tool { name: String },
}

pub fn conversation(body: &JsonBody) -> ApiResult<Conversation> {
    let system = parts::join_texts(body.get("system")?.unwrap_or_default());
    let mut messages = Vec::new();
    for (at, turn) in body
        .require::<Vec<InputMessage>>("messages")?
        .into_iter()
        .enumerate()
    {
        append_turn(&mut messages, turn)
            .map_err(|fault| ApiError::invalid(format!("messages[{at}]"), fault))?;
    }
    if !system.is_empty() && !messages.is_empty() {
        messages.insert(0, Message::new("system", system));
    }
    let mut conversation = fields::conversation(body, "messages", messages)?;
    conversation.tools = tools(body)?;
    conversation.tool_choice = match body.get("tool_choice")? {
        None | Some(AnthropicToolChoice::Auto {}) => ToolChoice::Auto,
        Some(AnthropicToolChoice::Any {}) => ToolChoice::Required,
        Some(AnthropicToolChoice::None {}) => ToolChoice::None,
        Some(AnthropicToolChoice::Tool { name }) => ToolChoice::Named(name),
    };
    conversation.parallel_tool_calls = body
        .flag("tool_choice.disable_parallel_tool_use")?
        .then_some(false);
    if let Some(kind) = body.get::<String>("thinking.type")? {
        fields::set_thinking(&mut conversation, kind != "disabled");
    }
    if let Some(effort) = body.get::<String>("output_config.effort")? {
        conversation
            .arguments
            .insert("reasoning_effort".into(), effort.into());
    }
    Ok(conversation)
}

/// Appends a turn. The tool results in it become messages of their own, ahead of its text.
fn append_turn(messages: &mut Vec<Message>, turn: InputMessage) -> Result<(), String> {
    let (mut message, mut contents, before) =
        (Message::new(&turn.role, ""), Vec::new(), messages.len());
    for block in turn.content.into_list(|text| InputBlock::Text { text }) {
        match block {
            InputBlock::Text { text } => contents.push(text.into()),
            InputBlock::Thinking { thinking } => {
                *message.reasoning_content.get_or_insert_default() += &thinking
            }
            InputBlock::ToolUse { id, name, input } => {
                let arguments = input.to_string();
                message.tool_calls.push(ToolCall {
                    id,
                    name,
                    arguments,
                });
            }
            InputBlock::ToolResult {
                tool_use_id,
                content,
                is_error,
            } => {
                // Chat templates have no place for `is_error`, so the text says it.
                let prefix = if is_error == Some(true) {
                    "Error: "
                } else {
                    ""
                };
                let mut result = Message::new("tool", prefix);
                result.tool_call_id = Some(tool_use_id);
                parts::join(content).append_to(&mut result);
                messages.push(result);
            }
            InputBlock::Document(fields) => contents.push(read_block("document", fields)?),
            InputBlock::SearchResult(fields) => contents.push(read_block("search_result", fields)?),
            InputBlock::Image(fields) => contents.push(read_block("image", fields)?),
            InputBlock::Opaque {} => {}
        }
    }
    if messages.len() == before || !contents.is_empty() {
        Content::from_iter(contents).append_to(&mut message);
        messages.push(message);
    }
    Ok(())
}

fn read_block(kind: &str, mut fields: Map<String, Value>) -> Result<Content, String> {
    fields.insert("type".into(), kind.into());
    parts::read(&fields.into())?.complete()
}

fn tools(body: &JsonBody) -> ApiResult<Vec<Tool>> {
    let mut tools = Vec::new();
    for (at, tool) in body
        .get::<Vec<AnthropicTool>>("tools")?
        .into_iter()
        .flatten()
        .enumerate()
    {
        match (tool.r#type.as_deref(), tool.name) {
            (None | Some("custom"), Some(name)) => tools.push(Tool {
                name,
                description: tool.description,
                parameters: tool.input_schema,
            }),
            (None | Some("custom"), None) => {
                return Err(ApiError::invalid(
                    format!("tools[{at}]"),
                    "name is required",
                ));
            }
            (Some(hosted), _) => fields::skip_declared_tool(
                &format!("tools[{at}]"),
                hosted,
                tool.function.is_some(),
            )?,
        }
    }
    Ok(tools)
}

//! Converts the Responses API's input items to a conversation.

use std::collections::HashMap;

use kiln_base::quoted;
use kiln_text::{Conversation, Message, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fields;
use crate::http::{ApiError, ApiResult, JsonBody, TextOr};
use crate::inputs::{self, TextPart};

/// This is not a tagged enum, because a message may omit its type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct InputItem {
    r#type: Option<String>,
    role: Option<String>,
    content: TextOr<TextPart>,
    summary: TextOr<TextPart>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: TextOr<TextPart>,
}

#[derive(Deserialize)]
struct ResponsesTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    format: Option<Value>,
    /// This field belongs to chat completions, and is read only to refuse it.
    function: Option<Value>,
    /// The members of a namespace.
    tools: Option<Vec<ResponsesTool>>,
}

/// The tools as the client declared them, keyed by the function name that the model sees.
pub type DeclaredTools = HashMap<String, DeclaredTool>;

pub struct DeclaredTool {
    pub namespace: Option<String>,
    pub name: String,
    /// A custom tool takes free text, which the model passes as the one argument `input`.
    pub is_custom: bool,
}

pub fn conversation(body: &JsonBody) -> ApiResult<(Conversation, DeclaredTools)> {
    let instructions = body
        .get::<String>("instructions")?
        .filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    let items = body
        .require::<TextOr<InputItem>>("input")?
        .into_list(|text| InputItem {
            role: Some("user".into()),
            content: TextOr::Text(text),
            ..InputItem::default()
        });
    for (at, item) in items.into_iter().enumerate() {
        append_item(&mut messages, item)
            .map_err(|fault| ApiError::invalid(format!("input[{at}]"), fault))?;
    }
    let (mut conversation, mut declared) = (
        fields::conversation(body, "input", messages)?,
        DeclaredTools::new(),
    );
    for declaration in body.get::<Vec<ResponsesTool>>("tools")?.unwrap_or_default() {
        declare(declaration, None, &mut conversation.tools, &mut declared)?;
    }
    conversation.tool_choice = match &body.at("tool_choice")["name"] {
        Value::String(name) => ToolChoice::Named(name.clone()),
        _ => body.get("tool_choice")?.unwrap_or_default(),
    };
    conversation.parallel_tool_calls = body.get("parallel_tool_calls")?;
    fields::set_effort(&mut conversation, body.get("reasoning.effort")?);
    Ok((conversation, declared))
}

fn append_item(messages: &mut Vec<Message>, item: InputItem) -> Result<(), String> {
    let require = |field: Option<String>, name| field.ok_or_else(|| format!("{name} is required"));
    let content = inputs::join(item.content);
    match item.r#type.as_deref().unwrap_or("message") {
        "message" => match require(item.role, "role")?.as_str() {
            "assistant" => assistant_message(messages).content += &content,
            role => messages.push(Message::new(role, content)),
        },
        "reasoning" => {
            let text = if content.is_empty() {
                inputs::join(item.summary)
            } else {
                content
            };
            *assistant_message(messages)
                .reasoning_content
                .get_or_insert_default() += &text;
        }
        "function_call" | "custom_tool_call" => {
            assistant_message(messages).tool_calls.push(ToolCall {
                id: require(item.call_id, "call_id")?,
                name: qualified(item.namespace.as_deref(), &require(item.name, "name")?),
                arguments: match item.input {
                    Some(input) => json!({ "input": input }).to_string(),
                    None => require(item.arguments, "arguments")?,
                },
            })
        }
        "function_call_output" | "custom_tool_call_output" => messages.push(Message {
            tool_call_id: Some(require(item.call_id, "call_id")?),
            ..Message::new("tool", inputs::join(item.output))
        }),
        // These record a hosted search, in a conversation that began with another provider.
        hosted @ ("web_search_call" | "file_search_call") => fields::skip_hosted_tool(hosted),
        other => {
            return Err(format!(
                "an item of the type {} is not supported",
                quoted(other)
            ));
        }
    }
    Ok(())
}

/// Returns the assistant's current message. Reasoning, text and tool calls are separate items in
/// this API, but a chat template expects them in one message.
fn assistant_message(messages: &mut Vec<Message>) -> &mut Message {
    if messages.last().is_none_or(|last| last.role != "assistant") {
        messages.push(Message::new("assistant", ""));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{namespace}__{name}"))
}

fn declare(
    tool: ResponsesTool,
    namespace: Option<&str>,
    tools: &mut Vec<Tool>,
    declared: &mut DeclaredTools,
) -> ApiResult<()> {
    let name = || {
        tool.name
            .clone()
            .ok_or_else(|| ApiError::invalid("tools", "a tool has no name"))
    };
    let is_custom = match tool.r#type.as_str() {
        "function" => false,
        "custom" => true,
        "namespace" => {
            let (name, mut members) = (name()?, tool.tools.into_iter().flatten());
            return members.try_for_each(|member| declare(member, Some(&name), tools, declared));
        }
        hosted => return fields::skip_declared_tool("tools", hosted, tool.function.is_some()),
    };
    let (name, namespace) = (name()?, namespace.map(String::from));
    let function = qualified(namespace.as_deref(), &name);
    tools.push(Tool {
        name: function.clone(),
        description: tool.description,
        parameters: if is_custom {
            Some(free_text(tool.format))
        } else {
            tool.parameters
        },
    });
    declared.insert(
        function,
        DeclaredTool {
            namespace,
            name,
            is_custom,
        },
    );
    Ok(())
}

/// A custom tool's grammar is shown to the model, and not enforced.
fn free_text(format: Option<Value>) -> Value {
    let mut input = json!({ "type": "string" });
    if let Some(grammar) = format
        .as_ref()
        .and_then(|format| format["definition"].as_str())
    {
        input["description"] = format!("Text in this grammar:\n{grammar}").into();
    }
    json!({ "type": "object", "properties": { "input": input }, "required": ["input"] })
}

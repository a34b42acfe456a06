//! Converts the Responses API's input items to a conversation.

use std::collections::HashMap;

use kiln_base::quoted;
use kiln_text::{Conversation, Message, Tool, ToolCall, ToolChoice};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::store::Session;
use crate::fields;
use crate::http::{self, ApiError, ApiResult, JsonBody, TextOr};
use crate::parts::{self, MessagePart, ResultPart, TextPart};

/// More tools than a template accepts. Reading stops here, which bounds its work.
const MAX_DECLARED: usize = 2048;

/// This is not a tagged enum, because a message may omit its type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct InputItem {
    r#type: Option<String>,
    role: Option<String>,
    content: TextOr<MessagePart>,
    summary: TextOr<TextPart>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: TextOr<ResultPart>,
    tools: Vec<ResponsesTool>,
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

/// The items of a conversation, as clients send them.
pub struct InputItems {
    pub all: Vec<Value>,
    /// This many at the start come from the previous response.
    inherited: usize,
    _reservations: Vec<OwnedSemaphorePermit>,
}

impl InputItems {
    /// Reads the input, after the items of `previous_response_id`, and with its references looked up.
    pub fn read(body: &JsonBody, session: &Session) -> ApiResult<Self> {
        const PREVIOUS: &str = "previous_response_id";
        let mut reservations = Vec::new();
        let mut look_up = |id: &str, of_response, field: &str| {
            let (items, reservation) = session
                .items(id, of_response)
                .map_err(|it| it.in_field(field))?;
            reservations.push(reservation);
            ApiResult::Ok(items)
        };
        let (mut all, given) = match body.get::<String>(PREVIOUS)? {
            None => (Vec::new(), body.require::<TextOr<Value>>("input")?),
            Some(id) => (
                look_up(&id, true, PREVIOUS)?,
                body.get("input")?.unwrap_or_default(),
            ),
        };
        let inherited = all.len();
        let given = given.into_list(|text| json!({ "role": "user", "content": text }));
        for (at, item) in given.into_iter().enumerate() {
            let is_reference = match item["type"].as_str() {
                Some(kind) => kind == "item_reference",
                None => item["role"].is_null(),
            };
            match item["id"].as_str().filter(|_| is_reference) {
                Some(id) => all.extend(look_up(id, false, &format!("input[{at}]"))?),
                None => all.push(item),
            }
        }
        Ok(Self {
            all,
            inherited,
            _reservations: reservations,
        })
    }
}

pub fn conversation(
    body: &JsonBody,
    items: &InputItems,
) -> ApiResult<(Conversation, DeclaredTools)> {
    let instructions = body
        .get::<String>("instructions")?
        .filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    let mut declarations = body.get::<Vec<ResponsesTool>>("tools")?.unwrap_or_default();
    let listed = declarations.len();
    for (at, item) in items.all.iter().enumerate() {
        let field = match at.checked_sub(items.inherited) {
            Some(at) => format!("input[{at}]"),
            None => "previous_response_id".into(),
        };
        let item: InputItem = http::read(&field, item)?;
        match item.r#type.as_deref() {
            Some("additional_tools") => declarations.extend(item.tools),
            _ => {
                append_item(&mut messages, item).map_err(|fault| ApiError::invalid(field, fault))?
            }
        }
    }
    let (mut conversation, mut declared) = (
        fields::conversation(body, "input", messages)?,
        DeclaredTools::new(),
    );
    for (at, declaration) in declarations.into_iter().enumerate() {
        let mut tools = Vec::new();
        declare(declaration, None, &mut tools, &mut declared)?;
        // An item may declare a tool again, since it stays in the conversation. The last one holds.
        if at >= listed {
            (conversation.tools).retain(|old| tools.iter().all(|new| new.name != old.name));
        }
        conversation.tools.extend(tools);
        if conversation.tools.len() > MAX_DECLARED {
            return Err(ApiError::invalid("tools", "there are too many; give fewer"));
        }
    }
    conversation.tool_choice = tool_choice(body)?;
    conversation.parallel_tool_calls = body.get("parallel_tool_calls")?;
    fields::set_effort(&mut conversation, body.get("reasoning.effort")?);
    Ok((conversation, declared))
}

/// Reads `tool_choice`, in which a tool of a namespace has that beside its name.
fn tool_choice(body: &JsonBody) -> ApiResult<ToolChoice> {
    let qualify = |tool: &mut Value| {
        if let Some(name) = tool["name"].as_str() {
            tool["name"] = qualified(tool["namespace"].as_str(), name).into();
        }
    };
    let mut choice = body.at("tool_choice").clone();
    qualify(&mut choice);
    let allowed = choice.get_mut("tools").and_then(Value::as_array_mut);
    allowed.into_iter().flatten().for_each(qualify);
    http::read("tool_choice", &choice)
}

fn append_item(messages: &mut Vec<Message>, item: InputItem) -> Result<(), String> {
    let require = |field: Option<String>, name| field.ok_or_else(|| format!("{name} is required"));
    let content = parts::join(item.content);
    match item.r#type.as_deref().unwrap_or("message") {
        "message" => match require(item.role, "role")?.as_str() {
            "assistant" => content.append_to(assistant_message(messages)),
            role => messages.push(content.into_message(role)),
        },
        "reasoning" => {
            let text = if content.is_empty() {
                parts::join_texts(item.summary)
            } else {
                content.into_text()?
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
            ..parts::join(item.output).into_message("tool")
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

//! `/v1/chat/completions`

use std::sync::Arc;

use kiln_engine::{Engine, Prompt, Request};
use kiln_text::sample::Probabilities;
use kiln_text::{Conversation, Ending, Event, Message, Tokenizer, Tool};
use serde_json::{Value, json};

use super::Endpoint;
use super::chunks::{ChoiceDelta, ChoiceFormat, ResponseOptions};
use crate::completion::Completion;
use crate::{ApiError, ApiResult, Body};
use crate::{fields, logprobs};

const WRITES_TEXT: &str = "Kiln answers only in text, so ask for that alone";

const REFUSED: &[(&str, &str)] = &[
    ("functions function_call", "use tools and tool_choice"),
    ("audio", WRITES_TEXT),
    ("echo", "leave it out"),
];

pub struct ChatCompletion(Request);

impl Endpoint for ChatCompletion {
    type Format = ChatChoices;

    fn parse(body: &Body) -> ApiResult<(Self, ResponseOptions)> {
        let mut request = fields::request(body)?;
        request.prompt = Prompt::Chat(conversation(body)?);
        request.sampling.n_probs = logprobs::requested(body)?.or(request.sampling.n_probs);
        let options = ResponseOptions::new(body, request.choices)?;
        Ok((Self(request), options))
    }

    fn prepare(self, engine: &Engine) -> ApiResult<(Vec<Request>, ChatChoices)> {
        Ok((vec![self.0], ChatChoices(engine.tokenizer().clone())))
    }
}

pub fn conversation(body: &Body) -> ApiResult<Conversation> {
    body.refuse(REFUSED)?;
    body.refuse(&[("chat_template", &body.template_remedy)])?;
    if fields::strings(body, "modalities")?
        .iter()
        .any(|kind| kind != "text")
    {
        return Err(ApiError::invalid("modalities", WRITES_TEXT));
    }
    if !body.at("web_search_options").is_null() {
        fields::skip_hosted_tool("web_search");
    }
    let mut conversation = Conversation {
        tools: tools(body)?,
        tool_choice: body.get("tool_choice")?.unwrap_or_default(),
        parallel_tool_calls: body.get("parallel_tool_calls")?,
        ..fields::conversation(body, "messages", body.require("messages")?)?
    };
    set_ending(body, &mut conversation)?;
    fields::set_effort(&mut conversation, body.get("reasoning_effort")?);
    Ok(conversation)
}

/// Decides how the prompt ends. By default, a final assistant message is continued.
fn set_ending(body: &Body, conversation: &mut Conversation) -> ApiResult<()> {
    const CONTINUE: &str = "continue_final_message";
    let asks = body.get("add_generation_prompt")?.unwrap_or(true);
    let last = conversation.messages.last();
    let is_begun = last.is_some_and(|it| it.role == "assistant" && it.tool_calls.is_empty());
    match body.get(CONTINUE)? {
        Some(true) if !is_begun => {
            let fault = "end the messages with one of the assistant's that has no tool calls";
            return Err(ApiError::invalid(CONTINUE, fault));
        }
        None | Some(false) if !asks => conversation.ending = Ending::Closed,
        // Continuing an empty message is the same as beginning a new turn.
        Some(false) if is_begun => conversation.messages.push(Message::new("assistant", "")),
        _ => {}
    }
    Ok(())
}

pub fn tools(body: &Body) -> ApiResult<Vec<Tool>> {
    let mut tools = Vec::new();
    for (at, tool) in body
        .get::<Vec<Value>>("tools")?
        .unwrap_or_default()
        .into_iter()
        .enumerate()
    {
        let field = format!("tools[{at}]");
        let invalid = |fault: String| ApiError::invalid(&field, fault);
        match tool["type"].as_str().unwrap_or("function") {
            "function" => tools
                .push(serde_json::from_value(tool).map_err(|error| invalid(error.to_string()))?),
            "custom" => return Err(invalid("use a function, or /v1/responses".into())),
            hosted => fields::skip_declared_tool(&field, hosted, !tool["function"].is_null())?,
        }
    }
    Ok(tools)
}

pub struct ChatChoices(Arc<Tokenizer>);

impl ChatChoices {
    fn logprobs(&self, tokens: &[u32], probabilities: &[Probabilities]) -> Option<Value> {
        (!probabilities.is_empty())
            .then(|| json!({ "content": logprobs::entries(&self.0, tokens, probabilities) }))
    }
}

impl ChoiceFormat for ChatChoices {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn full_fields(&mut self, _: usize, completion: &Completion) -> Value {
        let Completion {
            message,
            tokens,
            logprobs,
            ..
        } = completion;
        let has_content = !message.content.is_empty() || message.tool_calls.is_empty();
        let mut wire =
            json!({ "role": "assistant", "content": has_content.then_some(&message.content) });
        if let Some(reasoning) = &message.reasoning_content {
            wire["reasoning_content"] = json!(reasoning);
        }
        if !message.tool_calls.is_empty() {
            wire["tool_calls"] = json!(message.tool_calls);
        }
        json!({ "message": wire, "logprobs": self.logprobs(tokens, logprobs) })
    }

    fn first(&mut self, _: usize) -> Option<Value> {
        Some(json!({ "delta": { "role": "assistant", "content": "" }, "logprobs": null }))
    }

    fn chunk_fields(&mut self, _: usize, output: ChoiceDelta) -> Value {
        let (mut delta, mut calls) = (json!({}), Vec::<Value>::new());
        for part in output.parts {
            match part {
                Event::Text(text) => extend(&mut delta["content"], text),
                Event::Reasoning(text) => extend(&mut delta["reasoning_content"], text),
                Event::Call { index, id, name } => calls.push(json!({
                    "index": index, "id": id, "type": "function",
                    "function": { "name": name, "arguments": "" },
                })),
                // Clients expect each tool call to appear at most once in a chunk.
                Event::Arguments { index, delta } => match calls.last_mut() {
                    Some(call) if call["index"] == *index => {
                        extend(&mut call["function"]["arguments"], delta)
                    }
                    _ => calls.push(json!({ "index": index, "function": { "arguments": delta } })),
                },
            }
        }
        if !calls.is_empty() {
            delta["tool_calls"] = calls.into();
        }
        json!({ "delta": delta, "logprobs": self.logprobs(output.tokens, output.logprobs) })
    }
}

fn extend(field: &mut Value, more: &str) {
    *field = format!("{}{more}", field.as_str().unwrap_or_default()).into();
}

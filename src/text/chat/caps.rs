//! Detects a chat template's capabilities, by rendering small conversations and inspecting the
//! result.

use serde_json::{Value, json};

use super::formats::{Arguments, GENERIC, ToolCallFormat};
use super::message::Tool;
use crate::template::Template;

/// The call ids for probing. They have nine characters because some templates check the length.
const IDS: [&str; 2] = ["probe0001", "probe0002"];

/// What a template can render. Whatever it cannot, Kiln writes into the text of the messages.
#[derive(Clone, Copy)]
pub struct TemplateCaps {
    pub system: bool,
    /// Whether it renders a system message that is not the first message.
    pub later_system: bool,
    pub tools: bool,
    pub calls: Option<CallEncoding>,
    pub parallel_calls: bool,
    pub results: bool,
    pub format: &'static ToolCallFormat,
}

/// The form in which a template expects a message with tool calls.
#[derive(Clone, Copy)]
pub struct CallEncoding {
    pub text_arguments: bool,
    pub null_content: bool,
}

impl TemplateCaps {
    pub fn probe(template: &Template) -> Self {
        let tool = Tool {
            name: "probe_tool".into(),
            description: Some("probe_purpose".into()),
            parameters: Some(json!({"properties": {"x": {"type": "string", "description": "x"}}})),
        };
        let render = |messages: &[&Value], tools: Option<&Tool>| {
            let variables = json!({
                "messages": messages, "tools": tools.map(|tool| [tool]),
                "add_generation_prompt": true, "bos_token": "", "eos_token": "",
            });
            template.render(&variables).unwrap_or_default()
        };
        let say = |role, content| json!({"role": role, "content": content});
        let (user, system) = (&say("user", "Hi"), &say("system", "probe_rule"));
        let plain = &say("assistant", "Yes");
        let result = &json!({
            "role": "tool", "content": "probe_result", "name": tool.name, "tool_call_id": IDS[0],
        });

        let tools = render(&[user], Some(&tool)).contains("probe_purpose");
        let replay = |message: &Value| render(&[user, message, result], tools.then_some(&tool));
        let encodings = [(false, false), (true, false), (false, true), (true, true)];
        let mut encodings =
            encodings
                .into_iter()
                .map(|(text_arguments, null_content)| CallEncoding {
                    text_arguments,
                    null_content,
                });
        let calls = encodings.find(|encoding| {
            let text = replay(&encoding.message(1));
            // The arguments must come out as JSON, and neither as a Python dictionary nor as JSON
            // escaped within a string.
            let is_garbled = text.contains("'probe0001x'") || text.contains("probe0001x\\");
            text.contains("probe0001x") && !is_garbled
        });

        let can_write = |format: &&ToolCallFormat| matches!(format.arguments, Arguments::Json);
        let native = ToolCallFormat::of(template.source());
        let native = native.filter(|format| can_write(format) || tools && calls.is_some());
        let calls = calls.filter(|_| native.is_some());
        let before_result = calls.map_or_else(|| plain.clone(), |encoding| encoding.message(1));
        Self {
            system: render(&[system, user], None).contains("probe_rule")
                || render(&[user], None).is_empty(),
            later_system: render(&[user, plain, system, user], None).contains("probe_rule"),
            tools: tools && native.is_some(),
            calls,
            parallel_calls: calls.is_none_or(|it| replay(&it.message(2)).contains("probe0002x")),
            results: native.is_some() && replay(&before_result).contains("probe_result"),
            format: native.unwrap_or(&GENERIC),
        }
    }
}

impl CallEncoding {
    fn message(self, count: usize) -> Value {
        let call = |id: &&str| {
            let mut arguments = json!({"x": format!("{id}x")});
            if self.text_arguments {
                arguments = arguments.to_string().into();
            }
            let function = json!({"name": "probe_tool", "arguments": arguments});
            json!({"id": id, "type": "function", "function": function})
        };
        let calls = Vec::from_iter(IDS[..count].iter().map(call));
        let content = (!self.null_content).then_some("");
        json!({"role": "assistant", "content": content, "tool_calls": calls})
    }
}

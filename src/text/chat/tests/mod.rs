//! The templates here are written for the tests, after the layout of each family's published one.

mod history;
mod replies;

use serde_json::{Value, from_value, json};

use super::*;
use crate::sample::Grammars;
use crate::text::fixtures::{parsed, with_added, with_control};

fn tools() -> Vec<Tool> {
    let parameters = json!({
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1},
            "code": {"type": ["string", "null"], "pattern": "^[0-9]+$", "maxLength": 4},
            "unit": {"enum": ["C", "F"]},
            "live": {"type": "boolean"},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        },
        "required": ["city"],
        "$defs": {"stop": {"type": "object", "properties": {"at": {"type": "string"}}}},
    });
    let weather = json!({"name": "get_weather", "description": "Rain?", "parameters": parameters});
    from_value(json!([{"function": {"name": "get"}}, {"function": weather}])).unwrap()
}

fn chat(messages: Value) -> Conversation {
    Conversation {
        messages: from_value(messages).unwrap(),
        ..Conversation::default()
    }
}

fn question() -> Conversation {
    Conversation {
        tools: tools(),
        ..chat(json!([{"role": "user", "content": "Hi"}]))
    }
}

/// Puts `assistant`, which renders the message `m`, into a plain frame.
fn template(assistant: &str) -> ChatTemplate {
    let source = format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}[{{{{ m.role }}}}]\
         {{% if m.role == 'assistant' %}}{{% set calls = m.tool_calls or [] %}}{assistant}\
         {{% else %}}{{{{ m.content }}}}{{% endif %}}{{% endfor %}}\
         {{{{ '[assistant]' if add_generation_prompt }}}}"
    );
    ChatTemplate::new(&source).unwrap()
}

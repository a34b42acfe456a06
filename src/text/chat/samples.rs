//! Templates and conversations for tests and fuzzing. The templates are written for them, after the
//! layout of each family's published one.

use serde_json::{Value, from_value, json};

use super::{ChatTemplate, Conversation, Message, Tool};

pub fn tools() -> Vec<Tool> {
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

pub fn chat(messages: Value) -> Conversation {
    Conversation {
        messages: from_value(messages).unwrap(),
        ..Conversation::default()
    }
}

pub fn question() -> Conversation {
    Conversation {
        tools: tools(),
        ..chat(json!([{"role": "user", "content": "Hi"}]))
    }
}

/// A conversation with a message for each letter of `order`, and the words that have to reach its
/// prompt. A letter is a role's first, or `c` for an assistant's message with a call.
pub fn lettered(order: &str) -> (Conversation, Vec<String>) {
    let (mut messages, mut words) = (Vec::new(), Vec::new());
    for (index, letter) in order.chars().enumerate() {
        let mut roles = ["system", "developer", "user", "tool"].into_iter();
        let role = roles.find(|role| role.starts_with(letter));
        let (text, city) = (format!("_text{index}_"), format!("_city{index}_"));
        let mut message = json!({"role": role.unwrap_or("assistant"), "content": text});
        words.push(text);
        if letter == 'c' {
            let function = json!({"name": "get_weather", "arguments": {"city": city}});
            message["tool_calls"] = json!([{"id": format!("call_{index}"), "function": function}]);
            words.push(city);
        }
        messages.push(message);
    }
    (chat(messages.into()), words)
}

/// Puts `assistant`, which renders the message `m`, into a plain frame.
pub fn template(assistant: &str) -> ChatTemplate {
    let source = format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}[{{{{ m.role }}}}]\
         {{% if m.role == 'assistant' %}}{{% set calls = m.tool_calls or [] %}}{assistant}\
         {{% else %}}{{{{ m.content }}}}{{% endif %}}{{% endfor %}}\
         {{{{ '[assistant]' if add_generation_prompt }}}}"
    );
    ChatTemplate::new(&source).unwrap()
}

/// A family's special tokens, and how its template writes an assistant's message. `N` is a call's
/// name, `A` its arguments as JSON, and `V` the value of the argument `k`. What stands between `⟦`
/// and `⟧` is written only if there are calls.
#[rustfmt::skip]
pub const FAMILIES: [(&str, &str); 20] = [
    ("<tool_call> </tool_call> <think> </think>",
     "<think>\nR\n</think>\n\nT{% for c in calls %}¶<tool_call>\n{\"name\": \"N\", \
      \"arguments\": A}\n</tool_call>{% endfor %}"),
    ("<tool_call> </tool_call>",
     "T¶{% for c in calls %}¶<tool_call>\n<function=N>\nEACH<parameter={{ k }}>\nV\n</parameter>\n\
      {% endfor %}</function>\n</tool_call>{% endfor %}"),
    ("<|python_tag|>", "{% for c in calls[:1] %}{\"name\": \"N\", \"parameters\": A}{% else %}T\
      {% endfor %}"),
    ("[TOOL_CALLS]", "T⟦[TOOL_CALLS][{% for c in calls %}{\"name\": \"N\", \"arguments\": A, \
      \"id\": \"{{ c.id }}\"}{{ ', ' if not loop.last }}{% endfor %}]⟧"),
    ("[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
     "[THINK]R[/THINK]T{% for c in calls %}[TOOL_CALLS]N[CALL_ID]{{ c.id }}[ARGS]A{% endfor %}"),
    (DEEPSEEK, "T⟦<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>function\
      <｜tool▁sep｜>N\n\
      ```json\n{{ '' + c.function.arguments }}\n```<｜tool▁call▁end｜>{% endfor %}\
      <｜tool▁calls▁end｜>⟧"),
    (DEEPSEEK, "T⟦<｜tool▁calls▁begin｜>{% for c in calls %}<｜tool▁call▁begin｜>N<｜tool▁sep｜>A\
      <｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>⟧"),
    ("｜DSML｜", "T⟦¶¶<｜DSML｜tool_calls>\n{% for c in calls %}<｜DSML｜invoke name=\"N\">\nEACH\
      <｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">V\
      </｜DSML｜parameter>\n\
      {% endfor %}</｜DSML｜invoke>\n{% endfor %}</｜DSML｜tool_calls>⟧"),
    ("<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
     "\n<think>R</think>\nT{% for c in calls %}¶<tool_call>N\nEACH<arg_key>{{ k }}</arg_key>\n\
      <arg_value>V</arg_value>\n{% endfor %}</tool_call>{% endfor %}"),
    ("<|tool_call> <tool_call|> <|\"|> <|channel> <channel|>",
     "{% macro put(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}\
      {% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}}\
      {% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}]\
      {% else %}{{ v | tojson }}{% endif %}{% endmacro %}<|channel>thought\nR\n<channel|>T\
      {% for c in calls %}<|tool_call>call:N{{ put(c.function.arguments) }}<tool_call|>\
      {% endfor %}"),
    ("<|channel|> <|message|> <|start|> <|end|> <|return|> <|constrain|>",
     "<|channel|>analysis<|message|>R<|end|><|start|>assistant{% for c in calls[:1] %} \
      to=functions.N<|channel|>commentary json<|message|>A{% else %}\
      <|channel|>final<|message|>T{% endfor %}"),
    ("<|channel|> <|message|> <|start|> <|end|> <|return|> <|constrain|>",
     "{% if m.content %}<|channel|>{{ 'commentary' if calls else 'final' }}<|message|>T\
      {{ '<|end|><|start|>assistant' if calls }}{% endif %}\
      {% for c in calls[:1] %}<|channel|>commentary to=functions.N <|constrain|>json<|message|>A\
      {% endfor %}"),
    // No table knows the notations from here on.
    ("‡ <ponder> </ponder>",
     "{% macro put(k, v) %}‡<{{ k }}>{% if v is mapping %}{% for k, x in v | items %}\
      {{ put(k, x) }}{% endfor %}{% elif v is string %}{{ v }}{% elif v is sequence %}\
      {% for x in v %}{{ put('li', x) }}{% endfor %}{% else %}{{ v | tojson }}{% endif %}\
      ‡</{{ k }}>{% endmacro %}<ponder>R</ponder>T⟦‡<acts>{% for c in calls %}‡<act of=\"N\">\
      EACH{{ put(k, v) }}{% endfor %}‡</act>{% endfor %}‡</acts>⟧"),
    ("<|run|> <|ran|>", "T⟦<|run|>[{% for c in calls %}N(EACH{{ k }}={{ ([v] | string)[1:-1] }}\
      {{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|ran|>⟧"),
    ("<|use|>", "T{% for c in calls %}<|use|><do name=\"N\">\
      EACH<with name=\"{{ k }}\">{{ v }}</with>\
      {% endfor %}</do>{% endfor %}"),
    ("<|use|>", "T{% for c in calls %}<|use|><N>\
      EACH<{{ k }}>V</{{ k }}>{% endfor %}</N>{% endfor %}"),
    ("<|mind|> <|mouth|> <|hand|> <|with|>",
     "<|mind|>R<|mouth|>T{% for c in calls %}<|hand|>N<|with|>\
      {\"tool\": \"N\", \"input\": A}{% endfor %}"),
    ("<|go|> <|is|> <|ok|>",
     "T{% for c in calls %}<|go|>N #{{ loop.index }}<|ok|>EACH<|is|>{{ k }} as \
      {{ 'text' if v is string else 'count' if v is number else 'data' }}<|ok|>V<|ok|>;{% endfor %}\
      <|go|><|ok|>{% endfor %}"),
    ("<|none|>", "T{% for c in calls %}¶>> use: N\nwith: \
      {{ c.function.arguments | tojson(indent=2) }}{% endfor %}"),
    // This template does not support calls, so they are written in the generic format.
    ("<|none|>", "T"),
];

const DEEPSEEK: &str = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> \
    <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";

/// Builds the template of an entry of [`FAMILIES`], by expanding its single-letter placeholders.
pub fn family(short: &str) -> ChatTemplate {
    let short = short.replace("EACH", "{% for k, v in c.function.arguments | items %}");
    let (mut source, letters) = (String::new(), Vec::from_iter(short.chars()));
    for (index, &letter) in letters.iter().enumerate() {
        let is_capital = |at| letters.get(at).is_some_and(char::is_ascii_uppercase);
        let same = letter.to_string();
        source += match letter {
            '⟦' => "{% if calls %}",
            '⟧' => "{% endif %}",
            '¶' => "{{ '\\n' }}",
            _ if is_capital(index + 1) || is_capital(index.wrapping_sub(1)) => &same,
            'R' => "{{ m.reasoning_content }}",
            'T' => "{{ m.content }}",
            'N' => "{{ c.function.name }}",
            'A' => "{{ c.function.arguments | tojson }}",
            'V' => "{{ v if v is string else v | tojson }}",
            _ => &same,
        };
    }
    template(&source)
}

/// The first of the assistant's turns that calls `tool`, in a prompt from a [`template`].
pub fn turn_with_call<'a>(prompt: &'a str, tool: &str) -> &'a str {
    let mut turns = prompt.split("[assistant]").skip(1);
    turns.find(|turn| turn.contains(tool)).unwrap()
}

pub fn calling(arguments: &Value) -> Message {
    let calls = json!([
        {"function": {"name": "get_weather", "arguments": arguments}},
        {"function": {"name": "get"}},
    ]);
    let message = json!({
        "role": "assistant", "content": "Let me look.", "reasoning": "Is 1 < 2?",
        "tool_calls": calls,
    });
    from_value(message).unwrap()
}

//! Turns the variables of a Jinja template into the data that Ollama gives a Go template.

use gotmpl::Value;
use serde_json::Value as Json;

use super::values::{Printing, Types, any, map, string};
use super::{Entry, GoTemplate};

/// A message, with those of the same role that follow it.
struct Turn<'a> {
    role: &'a str,
    content: String,
    first: &'a Json,
    calls: Vec<&'a Json>,
}

/// The executions whose output makes the prompt, each with its data.
pub fn runs(template: &GoTemplate, variables: &Json, types: &mut Types) -> Vec<(Entry, Value)> {
    let switch = variables["enable_thinking"].as_bool();
    let effort = variables["reasoning_effort"].as_str();
    let think = switch.or((template.thinks() || effort.is_some()).then_some(true));
    let level = match effort.unwrap_or("medium") {
        _ if think != Some(true) => "",
        "max" if template.is_harmony() => "high",
        level => level,
    };
    let data = |fields: &[(&str, Value)]| {
        let thinking = [
            ("Think", Value::Bool(think == Some(true))),
            ("ThinkLevel", text(level)),
            ("IsThinkSet", Value::Bool(think.is_some())),
        ];
        map(fields.iter().cloned().chain(thinking))
    };

    if variables["suffix"].is_string() {
        let fields = [
            ("Prompt", string(&variables["prompt"])),
            ("Suffix", string(&variables["suffix"])),
            ("Response", text("")),
        ];
        return vec![(Entry::Whole, data(&fields))];
    }
    let turns = collate(items(&variables["messages"]));
    if !template.mentions("messages") {
        let exchanges = exchanges(&turns);
        let run = |(index, [system, prompt, response]): (usize, &[&str; 3])| {
            let fields = [
                ("System", text(system)),
                ("Prompt", text(prompt)),
                ("Response", text(response)),
            ];
            match index + 1 == exchanges.len() {
                true => (Entry::UpToResponse, data(&fields)),
                false => (Entry::Whole, data(&fields)),
            }
        };
        return exchanges.iter().enumerate().map(run).collect();
    }
    let systems = turns.iter().filter(|turn| turn.role == "system");
    let system = Vec::from_iter(systems.map(|turn| &*turn.content)).join("\n\n");
    let tools = list(items(&variables["tools"]), |it| tool(it, types));
    let fields = [
        ("System", text(&system)),
        ("Tools", nil_if_empty(tools, "null", types)),
        ("Messages", list(&turns, |turn| message(turn, types))),
        ("Response", text("")),
    ];
    vec![(Entry::Whole, data(&fields))]
}

fn text(text: &str) -> Value {
    Value::String(text.into())
}

fn items(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn list<T>(items: impl IntoIterator<Item = T>, convert: impl FnMut(T) -> Value) -> Value {
    Value::List(items.into_iter().map(convert).collect())
}

/// Joins neighbouring messages of one role, apart from tools' results.
fn collate(messages: &[Json]) -> Vec<Turn<'_>> {
    let mut turns: Vec<Turn> = Vec::new();
    for message in messages {
        let [role, content] = ["role", "content"].map(|key| message[key].as_str().unwrap_or(""));
        let calls = items(&message["tool_calls"]);
        match turns.last_mut() {
            Some(last) if last.role == role && role != "tool" => {
                last.content.extend(["\n\n", content]);
                // Ollama loses these, and with them what the results that follow answer.
                last.calls.extend(calls);
            }
            _ => turns.push(Turn {
                role,
                content: content.into(),
                first: message,
                calls: calls.iter().collect(),
            }),
        }
    }
    turns
}

/// A legacy template is run for each exchange of a system message, a prompt and a response.
fn exchanges<'a>(turns: &'a [Turn]) -> Vec<[&'a str; 3]> {
    let (mut exchanges, mut open) = (Vec::new(), [""; 3]);
    for turn in turns {
        let mut roles = ["system", "user", "assistant"].into_iter();
        if let Some(place) = roles.position(|role| role == turn.role) {
            if open[place + 1..].iter().any(|later| !later.is_empty()) {
                exchanges.push(std::mem::take(&mut open));
            }
            open[place] = &turn.content;
        }
    }
    exchanges.push(open);
    exchanges
}

fn message(turn: &Turn, types: &mut Types) -> Value {
    let calls = list(turn.calls.iter().zip(0..), |(call, index)| {
        let arguments = match &call["function"]["arguments"] {
            object @ Json::Object(_) => any(object),
            _ => map([]),
        };
        let arguments = types.printed_as_json(arguments);
        let function = types.structure([
            ("Index", "Index", Value::Int(index)),
            ("Name", "Name", string(&call["function"]["name"])),
            ("Arguments", "Arguments", arguments),
        ]);
        types.structure([
            ("ID", "ID", string(&call["id"])),
            ("Function", "Function", function),
        ])
    });
    let first = turn.first;
    let name = if turn.role == "tool" {
        &first["name"]
    } else {
        &Json::Null
    };
    let [images, calls] = [Value::List([].into()), calls].map(|it| match it.is_truthy() {
        true => it,
        false => nil_if_empty(it, "[]", types),
    });
    types.structure([
        ("Role", "Role", text(turn.role)),
        ("Content", "Content", text(&turn.content)),
        ("Thinking", "Thinking", string(&first["reasoning_content"])),
        ("Images", "Images", images),
        ("ToolCalls", "ToolCalls", calls),
        ("ToolName", "ToolName", string(name)),
        ("ToolCallID", "ToolCallID", string(&first["tool_call_id"])),
    ])
}

/// A collection that prints as its JSON. An empty one is Go's `nil`, and prints as `empty`.
fn nil_if_empty(value: Value, empty: &str, types: &mut Types) -> Value {
    match value.is_truthy() {
        true => types.printed_as_json(value),
        false => types.register(value, Json::Null, Printing::Text(empty.into())),
    }
}

/// Ollama keeps only some keywords of a schema, and the model sees no others.
fn tool(tool: &Json, types: &mut Types) -> Value {
    let (function, schema) = (&tool["function"], &tool["function"]["parameters"]);
    let properties = match properties(schema, types) {
        Some(properties) => types.printed_as_json(map(properties)),
        None => nil_if_empty(map([]), "{}", types),
    };
    let parameters = types.structure([
        ("Type", "type", string(&schema["type"])),
        ("Defs", "$defs?", any(&schema["$defs"])),
        ("Items", "items?", any(&schema["items"])),
        (
            "Required",
            "required?",
            list(items(&schema["required"]), string),
        ),
        ("Properties", "properties", properties),
    ]);
    let function = types.structure([
        ("Name", "name", string(&function["name"])),
        (
            "Description",
            "description",
            string(&function["description"]),
        ),
        ("Parameters", "parameters", parameters),
    ]);
    let tool = types.structure([
        ("Type", "type", text("function")),
        ("Items", "items?", Value::Nil),
        ("Function", "function", function),
    ]);
    types.printed_as_json(tool)
}

fn properties<'a>(schema: &'a Json, types: &mut Types) -> Option<Vec<(&'a str, Value)>> {
    let properties = schema["properties"].as_object()?.iter();
    Some(Vec::from_iter(
        properties.map(|(name, it)| (&**name, property(it, types))),
    ))
}

fn property(schema: &Json, types: &mut Types) -> Value {
    let kind = match &schema["type"] {
        Json::Array(names) if names.len() != 1 => list(names, string),
        Json::Null => types.register(list([], string), Json::Null, Printing::Text("".into())),
        given => {
            let name = items(given).first().unwrap_or(given);
            let printing = Printing::Text(name.as_str().unwrap_or_default().into());
            types.register(list([name], string), name.clone(), printing)
        }
    };
    // Unlike a tool's own, nested properties keep their order.
    let nested = properties(schema, types).map_or(Value::Nil, |properties| {
        let json = properties.iter().map(|(name, it)| (*name, types.json(it)));
        let json = json.collect();
        types.register(map(properties), json, Printing::Json)
    });
    let alternatives = list(items(&schema["anyOf"]), |it| property(it, types));
    types.structure([
        ("AnyOf", "anyOf?", alternatives),
        ("Type", "type?", kind),
        ("Items", "items?", any(&schema["items"])),
        (
            "Description",
            "description?",
            string(&schema["description"]),
        ),
        ("Enum", "enum?", list(items(&schema["enum"]), any)),
        ("Properties", "properties?", nested),
        (
            "Required",
            "required?",
            list(items(&schema["required"]), string),
        ),
    ])
}

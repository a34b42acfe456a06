//! Writes tool calls as a model would, for a template that cannot render them.

use serde_json::Value;

use super::formats::{Arguments, Nested, TagFormat, ToolCallFormat};
use super::pattern::written;
use crate::template::dumps;

/// Writes calls in `format`, given each call's name and its arguments.
pub fn write_calls(format: &ToolCallFormat, calls: &[(String, Value)]) -> String {
    let first = format.first.first().or(format.leading.first());
    let mut text = String::new();
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let start = format.next.first().filter(|_| index > 0).or(first);
        let [start, after_name, after_arguments] = [
            start,
            format.after_name.first(),
            format.after_arguments.first(),
        ]
        .map(|marker| written(marker.map_or("", |it| it), index, name));
        let arguments = match &format.arguments {
            Arguments::Json => dumps(arguments),
            Arguments::Tagged(tags) => tagged(tags, arguments),
            Arguments::Quoted(quote) => quoted(quote, arguments),
            Arguments::Python => {
                let pairs =
                    members(arguments).map(|(key, value)| format!("{key}={}", dumps(value)));
                Vec::from_iter(pairs).join(", ") + ")"
            }
        };
        text += &format!("{start}{name}{after_name}{arguments}{after_arguments}");
    }
    text + &written(format.close.first().map_or("", |it| it), 0, "")
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn tagged(tags: &TagFormat, object: &Value) -> String {
    (members(object).map(|(key, value)| element(tags, key, value))).collect()
}

fn element(tags: &TagFormat, key: &str, value: &Value) -> String {
    let (open, text) = match (value, &tags.nested) {
        (Value::String(text), _) => (&tags.text, text.clone()),
        (Value::Object(_), Nested::Elements(_)) => (&tags.json, tagged(tags, value)),
        (Value::Array(items), Nested::Elements(name)) => {
            let items = items.iter().map(|item| element(tags, name, item));
            (&tags.json, items.collect())
        }
        _ => (&tags.json, dumps(value)),
    };
    let [start, open, end] = [&tags.key, &open[0], &tags.end[0]].map(|it| written(it, 0, key));
    format!("{start}{key}{open}{text}{end}")
}

fn quoted(quote: &str, value: &Value) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => {
            let items = Vec::from_iter(items.iter().map(|item| quoted(quote, item)));
            format!("[{}]", items.join(","))
        }
        Value::Object(_) => {
            let pairs =
                members(value).map(|(key, value)| format!("{key}:{}", quoted(quote, value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(","))
        }
        _ => dumps(value),
    }
}

//! Translates JSON Schema into Lark.
//!
//! The [`reader`] brings a schema into [`normal_form`], and lists what it had to pass over. The
//! [`writer`] turns the normal form into rules, in JSON or in another notation. Both modes take the
//! same path: a strict schema is one for which the list must be empty.

mod arrays;
mod bounds;
mod formats;
mod json;
mod normal_form;
mod number_spellings;
mod numbers;
mod objects;
mod omissions;
mod overlap;
mod pattern;
mod prune;
mod reader;
mod references;
mod strings;
mod variants;
mod writer;

use kiln_base::{Error, Result, one_line};
use serde_json::Value;

use super::lark::Lark;
use reader::{Mode, Reader};

pub use json::{BLANK, ESCAPE, Json};
pub use normal_form::{ANY, ArraySchema, NodeId, ObjectSchema, Schema, Variant};
pub use omissions::warn_once;
pub use pattern::{Regex, Spelling};
pub use reader::UnlistedKeys;
pub use strings::StringSchema;
pub use writer::{Dialect, KeyOrder, Writer, members};

const MAX_DEPTH: usize = 64;
const TOO_LARGE: &str = "is too large for a grammar";

/// Returns Lark source for the schema, or an error for the first part that cannot be enforced.
pub fn strict(json: &Value) -> Result<String> {
    check_is_schema(json)?;
    if !is_within_depth(json, MAX_DEPTH) {
        return Err(Error::Input(format!(
            "the JSON schema is more than {MAX_DEPTH} levels deep; flatten it"
        )));
    }
    let (schema, omissions) = Reader::read(json, Mode::Strict);
    if let Some((at, problem)) = omissions.located(json).next() {
        let at = one_line(&at);
        return Err(Error::Input(format!(
            "the JSON schema is wrong at {at}: {problem}; change it"
        )));
    }
    let mut lark = Lark::default();
    if !lark.reserve(schema.symbols(KeyOrder::Listed)) {
        let fault = format!("the JSON schema {TOO_LARGE}; simplify it");
        return Err(Error::Input(fault));
    }
    let start = in_listed_order(&mut lark, &schema);
    lark.define("start", &start);
    Ok(lark.source)
}

/// Returns Lark source for what can be enforced of the schema, and logs the rest.
pub fn lenient(json: &Value) -> Result<String> {
    check_is_schema(json)?;
    let mut lark = Lark::default();
    lark.subject = Some("the response format".into());
    let read = Reader::read(json, Mode::Lenient);
    let start = best_effort(&mut lark, json, read, KeyOrder::Listed, in_listed_order);
    lark.define("start", &start);
    Ok(lark.source)
}

/// Defines the rule for a tool's arguments with `write`, and returns its name. This cannot fail:
/// clients send tools that they did not write, and one odd schema must not fail every request.
pub fn tool(
    lark: &mut Lark,
    json: &Value,
    keys: UnlistedKeys,
    write: impl Fn(&mut Lark, &Schema) -> String,
) -> String {
    let read = Reader::read(json, Mode::Tool(keys));
    best_effort(lark, json, read, KeyOrder::Any, write)
}

/// The schema of a tool's arguments, as [`tool`] enforces it at its widest. Its root has only objects.
pub fn of_tool(json: &Value) -> Schema {
    Reader::read(json, Mode::Tool(UnlistedKeys::Allowed)).0
}

fn best_effort(
    lark: &mut Lark,
    json: &Value,
    (schema, omissions): (Schema, omissions::Omissions),
    order: KeyOrder,
    write: impl Fn(&mut Lark, &Schema) -> String,
) -> String {
    let subject = lark.subject.get_or_insert_with(|| "a tool".into()).clone();
    omissions.log(json, &subject);
    let is_object = |variant: &Variant| matches!(variant, Variant::Object(_));
    let has_only_objects = schema.variants(schema.root).iter().all(is_object);
    let widest = lark.shared(&format!("widest {has_only_objects}"), |lark| {
        let body = write(lark, &Schema::widest(has_only_objects));
        lark.rule(&body)
    });
    if !lark.reserve(schema.symbols(order)) {
        warn_once(&format!(
            "the schema of {subject} {TOO_LARGE}, so it is not enforced"
        ));
        return widest;
    }
    let body = write(lark, &schema);
    lark.rule_with_fallback(&body, &widest, &subject)
}

fn in_listed_order(lark: &mut Lark, schema: &Schema) -> String {
    Writer::new(schema, &Json::Fixed, KeyOrder::Listed).value(lark, schema.root)
}

fn check_is_schema(json: &Value) -> Result<()> {
    let fault = r#"the JSON schema is not an object; give one such as {"type": "object"}"#;
    ((json.is_object() || json.is_boolean()).then_some(()))
        .ok_or_else(|| Error::Input(fault.into()))
}

fn is_within_depth(json: &Value, room: usize) -> bool {
    match json {
        Value::Array(items) => room > 0 && items.iter().all(|it| is_within_depth(it, room - 1)),
        Value::Object(map) => room > 0 && map.values().all(|it| is_within_depth(it, room - 1)),
        _ => true,
    }
}

fn list(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

/// Identifies a value within its document.
fn address(json: &Value) -> usize {
    std::ptr::from_ref(json).addr()
}

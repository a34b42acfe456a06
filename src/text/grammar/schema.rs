//! Prepares a JSON schema for llguidance.

use kiln_base::{Error, Result};
use serde_json::{Map, Value, json};

use super::bounds::{self, SIDES};
use super::validate::{Subschemas, inexact};

const MAX_DEPTH: usize = 64;

/// Returns a Lark expression for the schema. Whatever cannot be enforced will be an error.
pub fn strict(schema: &Value) -> Result<String> {
    check(schema)?;
    if schema.is_object() {
        Subschemas::of(schema).check_keywords()?;
    }
    expression(schema, false)
}

/// Does what [`strict`] does, but ignores the keywords that cannot be enforced. Clients send tools
/// that they did not write, and one odd schema among them should not fail every request.
pub fn lenient(schema: &Value) -> Result<String> {
    expression(schema, true)
}

/// Refuses a schema that no notation could follow.
pub fn check(schema: &Value) -> Result<()> {
    check_depth(schema)?;
    Subschemas::of(schema).check_min_length()
}

fn check_depth(schema: &Value) -> Result<()> {
    fn fits(json: &Value, room: usize) -> bool {
        match json {
            Value::Array(items) => room > 0 && items.iter().all(|item| fits(item, room - 1)),
            Value::Object(map) => room > 0 && map.values().all(|item| fits(item, room - 1)),
            _ => true,
        }
    }
    let fault = || format!("the JSON schema is more than {MAX_DEPTH} levels deep; flatten it");
    (fits(schema, MAX_DEPTH).then_some(())).ok_or_else(|| Error::Input(fault()))
}

fn expression(schema: &Value, is_lenient: bool) -> Result<String> {
    check_depth(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => {
            let fault = r#"the JSON schema is not an object; give one such as {"type": "object"}"#;
            return Err(Error::Input(fault.into()));
        }
    };
    let mut fractions = Vec::new();
    visit(&mut schema, &mut |part| {
        // Only a lenient schema still has constants that llguidance would round. They are dropped,
        // so that the model can write them exactly.
        part.retain(|key, value| !matches!(&**key, "enum" | "const") || inexact(value).is_none());
        bounds::narrow(part);
        let all = SIDES.iter().flat_map(|side| side.bounds(part));
        fractions.extend(all.filter(|bound| bound.fract() != 0.0));
    });
    visit(&mut schema, &mut |part| {
        bounds::step_inside(part, &fractions)
    });
    let mut is_composed = false;
    visit(&mut schema, &mut |part| is_composed |= composes(part));
    if !is_composed {
        visit(&mut schema, &mut close);
    }
    // With fixed separators, the keys and punctuation are forced tokens, and the model cannot
    // generate endless whitespace.
    schema["x-guidance"] = json!({
        "item_separator": ", ",
        "key_separator": ": ",
        "whitespace_flexible": false,
        "lenient": is_lenient,
        "coerce_one_of": is_lenient,
    });
    Ok(format!("%json {schema}"))
}

/// Whether an object's properties may be spread over several schemas.
fn composes(schema: &Map<String, Value>) -> bool {
    let has = |key: &str| schema.contains_key(key);
    let parts = schema.get("allOf").and_then(Value::as_array);
    parts.is_some_and(|parts| parts.len() > 1)
        || has("properties") && ["allOf", "anyOf", "oneOf", "$ref"].into_iter().any(has)
}

/// Restricts an object to its listed properties, as llama.cpp does, unless the schema mentions
/// others.
fn close(schema: &mut Map<String, Value>) {
    let Some(Value::Object(listed)) = schema.get("properties") else {
        return;
    };
    let mut required = schema
        .get("required")
        .and_then(Value::as_array)
        .into_iter()
        .flatten();
    let is_whole = required.all(|name| name.as_str().is_some_and(|n| listed.contains_key(n)));
    let others = ["additionalProperties", "patternProperties", "minProperties"];
    if is_whole && !others.iter().any(|key| schema.contains_key(*key)) {
        schema.insert("additionalProperties".into(), false.into());
    }
}

/// Calls `each` on a schema and on every schema inside it.
fn visit(schema: &mut Value, each: &mut impl FnMut(&mut Map<String, Value>)) {
    let map = match schema {
        Value::Array(list) => return list.iter_mut().for_each(|item| visit(item, each)),
        Value::Object(map) => map,
        _ => return,
    };
    each(map);
    for (key, inner) in map {
        match (key.as_str(), inner) {
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                named.values_mut().for_each(|item| visit(item, each));
            }
            (
                "items" | "prefixItems" | "additionalProperties" | "anyOf" | "oneOf" | "allOf",
                inner,
            ) => visit(inner, each),
            _ => {}
        }
    }
}

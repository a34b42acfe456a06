//! Random schemas and values for property tests, and a validator that follows the specification
//! keyword by keyword and shares nothing with the grammar.

use fastrand::Rng;
use regex_automata::meta::Regex;
use serde_json::{Map, Value, json};

const KEYS: [&str; 6] = ["a", "ab", "b", "x", "xa", "yz"];
/// None of these reads as JSON, so a notation without quotes keeps them apart from other values.
const WORDS: [&str; 6] = ["", "a", "cab", "abca", "é\"", "x y"];

pub fn is_valid(schema: &Value, value: &Value) -> bool {
    match schema {
        Value::Object(map) => (map.keys()).all(|key| holds(schema, key, value)),
        _ => schema != false,
    }
}

fn holds(schema: &Value, keyword: &str, value: &Value) -> bool {
    let given = &schema[keyword];
    let options = given.as_array().map_or(&[][..], Vec::as_slice);
    let count = |size: usize| match keyword.starts_with("min") {
        true => size as u64 >= given.as_u64().unwrap(),
        false => size as u64 <= given.as_u64().unwrap(),
    };
    let matches = |pattern: &str, text: &str| Regex::new(pattern).unwrap().is_match(text);
    match (keyword, value) {
        ("type", _) => match given.as_str().unwrap() {
            "boolean" => value.is_boolean(),
            "integer" => value.as_f64().is_some_and(|n| n.fract() == 0.0),
            "string" => value.is_string(),
            "array" => value.is_array(),
            "object" => value.is_object(),
            name => panic!("the oracle has no type {name}"),
        },
        ("enum", _) => options.contains(value),
        ("anyOf", _) => options.iter().any(|it| is_valid(it, value)),
        ("allOf", _) => options.iter().all(|it| is_valid(it, value)),
        ("minimum", Value::Number(number)) => number.as_f64() >= given.as_f64(),
        ("maximum", Value::Number(number)) => number.as_f64() <= given.as_f64(),
        ("pattern", Value::String(text)) => matches(given.as_str().unwrap(), text),
        ("minLength" | "maxLength", Value::String(text)) => count(text.chars().count()),
        ("minItems" | "maxItems", Value::Array(items)) => count(items.len()),
        ("items", Value::Array(items)) => items.iter().all(|it| is_valid(given, it)),
        ("uniqueItems", Value::Array(items)) => {
            (0..items.len()).all(|at| !items[..at].contains(&items[at]))
        }
        ("maxProperties", Value::Object(map)) => count(map.len()),
        ("required", Value::Object(map)) => {
            (options.iter()).all(|it| map.contains_key(it.as_str().unwrap()))
        }
        ("propertyNames", Value::Object(map)) => map.keys().all(|it| is_valid(given, &json!(it))),
        ("additionalProperties", Value::Object(map)) => map.iter().all(|(key, item)| {
            let patterns = schema["patternProperties"]
                .as_object()
                .into_iter()
                .flatten();
            let matching = patterns.filter(|it| matches(it.0, key)).map(|it| it.1);
            let mut schemas = Vec::from_iter(matching.chain(schema["properties"].get(key)));
            if schemas.is_empty() {
                schemas.push(given);
            }
            schemas.into_iter().all(|it| is_valid(it, item))
        }),
        _ => true,
    }
}

/// A schema that some value fits, and whose values are all short.
pub fn random_schema(rng: &mut Rng, depth: usize) -> Value {
    let choices = json!({"enum": ["a", "cab", 2, null]});
    match rng.usize(..if depth == 0 { 6 } else { 10 }) {
        0 => json!({"type": "boolean"}),
        1 => json!({"type": "integer", "minimum": rng.i32(-2..2), "maximum": rng.i32(2..12)}),
        2 => json!({"type": "string", "pattern": "^[a-c]+$", "maxLength": 3}),
        3 => json!({"type": "string", "minLength": rng.u8(..2), "maxLength": 3}),
        4 => choices,
        5 => json!({"type": "array", "items": choices, "uniqueItems": true, "maxItems": 3}),
        6 => json!({"anyOf": [random_schema(rng, depth - 1), random_schema(rng, depth - 1)]}),
        7 => {
            let items = random_schema(rng, depth - 1);
            json!({"type": "array", "items": items, "minItems": rng.u8(..2), "maxItems": 2})
        }
        _ => random_object(rng, depth - 1),
    }
}

/// Every such schema has `additionalProperties`, under which [`holds`] checks all the members.
pub fn random_object(rng: &mut Rng, depth: usize) -> Value {
    let mut names = ["a", "ab", "b"];
    rng.shuffle(&mut names);
    let names = &names[..rng.usize(1..=3)];
    let listed = names
        .iter()
        .map(|it| (it.to_string(), random_schema(rng, depth)));
    let properties = Map::from_iter(listed);
    let required = Vec::from_iter(names.iter().filter(|_| rng.bool()));
    let mut schema = json!({
        "type": "object", "properties": properties, "required": required,
        "additionalProperties": false,
    });
    if rng.bool() {
        schema["additionalProperties"] = random_schema(rng, 0);
    }
    if rng.bool() {
        schema["patternProperties"] = json!({"^x": random_schema(rng, 0)});
    }
    let limits =
        json!({"propertyNames": {"pattern": "^[abxy][abz]?$"}, "maxProperties": rng.u8(3..6)});
    json!({"type": "object", "allOf": [schema, limits]})
}

/// A value that often fits the schema, and otherwise nearly does.
pub fn random_value(rng: &mut Rng, schema: &Value) -> Value {
    let pick = |rng: &mut Rng, key| rng.choice(schema[key].as_array()?);
    if let Some(option) = pick(rng, "anyOf").or(schema["allOf"].get(0)) {
        return random_value(rng, option);
    } else if let Some(member) = pick(rng, "enum") {
        return member.clone();
    }
    match schema["type"].as_str().filter(|_| rng.u8(..16) > 0) {
        Some("boolean") => rng.bool().into(),
        Some("string") => (*rng.choice(&WORDS).unwrap()).into(),
        Some("array") => (0..rng.u8(..4))
            .map(|_| random_value(rng, &schema["items"]))
            .collect(),
        Some("object") => {
            let (mut keys, mut map) = (KEYS, Map::new());
            rng.shuffle(&mut keys);
            for key in keys {
                let listed = schema["properties"].get(key);
                let pattern = schema["patternProperties"]
                    .get("^x")
                    .filter(|_| key.starts_with('x'));
                let item = listed
                    .or(pattern)
                    .unwrap_or(&schema["additionalProperties"]);
                if rng.u8(..8) < if listed.is_some() { 6 } else { 1 } {
                    map.insert(key.into(), random_value(rng, item));
                }
            }
            map.into()
        }
        _ => rng.i32(-1..5).into(),
    }
}

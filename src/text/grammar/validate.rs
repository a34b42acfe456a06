//! Validates a JSON schema and reports where a fault is, which llguidance does not.

use std::collections::HashMap;

use kiln_base::{Error, Result, one_line};
use serde_json::Value;

use super::bounds::{INEXACT, LARGEST, SIDES};
use super::min_length::{self, Alternative};

const TYPES: [&str; 7] = [
    "object", "array", "string", "number", "integer", "boolean", "null",
];
const FORMATS: [&str; 10] = [
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
];

/// The schemas that a value may be checked against: the root, those within it, and those that they
/// refer to.
pub struct Subschemas<'a> {
    /// Each subschema, with its JSON pointer.
    list: Vec<(&'a Value, String)>,
    indices: HashMap<*const Value, usize>,
}

impl<'a> Subschemas<'a> {
    pub fn of(root: &'a Value) -> Self {
        let (mut list, mut indices) = (Vec::new(), HashMap::new());
        let mut pending = vec![(root, String::from("#"))];
        while let Some((schema, at)) = pending.pop() {
            if indices.contains_key(&std::ptr::from_ref(schema)) {
                continue;
            }
            indices.insert(std::ptr::from_ref(schema), list.len());
            pending.extend(target(root, schema).map(|(it, at)| (it, at.into())));
            for (key, inner) in schema.as_object().into_iter().flatten() {
                match (key.as_str(), inner) {
                    ("properties" | "patternProperties", Value::Object(named)) => {
                        pending.extend(named.iter().map(|(name, it)| {
                            let name = name.replace('~', "~0").replace('/', "~1");
                            (it, format!("{at}/{key}/{name}"))
                        }));
                    }
                    ("items" | "prefixItems" | "anyOf" | "oneOf" | "allOf", Value::Array(all)) => {
                        let place = |(index, it)| (it, format!("{at}/{key}/{index}"));
                        pending.extend(all.iter().enumerate().map(place));
                    }
                    ("items" | "additionalProperties", _) => {
                        pending.push((inner, format!("{at}/{key}")));
                    }
                    _ => {}
                }
            }
            list.push((schema, at));
        }
        Self { list, indices }
    }

    pub fn check_keywords(&self) -> Result<()> {
        for (schema, at) in &self.list {
            if !schema.is_object() && !schema.is_boolean() {
                return Err(wrong(at, "a schema must be an object"));
            }
            for (key, value) in schema.as_object().into_iter().flatten() {
                if let Some(problem) = problem(schema, key, value) {
                    return Err(wrong(&format!("{at}/{key}"), &problem));
                }
            }
        }
        Ok(())
    }

    pub fn check_min_length(&self) -> Result<()> {
        // The first rules are the subschemas. A rule for each choice within them is appended.
        let mut rules = vec![Vec::new(); self.list.len()];
        let mut owners = Vec::from_iter(0..self.list.len());
        for (index, &(schema, _)) in self.list.iter().enumerate() {
            let mut alternative = Alternative::default();
            let referred = target(self.list[0].0, schema).map(|(it, _)| it);
            for part in referred.into_iter().chain(list(&schema["allOf"])) {
                alternative.add(self.alternative(part), 1);
            }
            let any_of =
                |key| Vec::from_iter(list(&schema[key]).iter().map(|it| self.alternative(it)));
            let values = list(&schema["enum"]).iter().chain(schema.get("const"));
            let choices = [
                any_of("anyOf"),
                any_of("oneOf"),
                Vec::from_iter(values.map(|it| Alternative::of_chars(it.to_string().len()))),
                Vec::from_iter(types(schema).iter().map(|name| self.typed(schema, name))),
            ];
            for choice in choices
                .into_iter()
                .filter(|alternatives| !alternatives.is_empty())
            {
                alternative.add(Alternative::of_rule(rules.len()), 1);
                rules.push(choice);
                owners.push(index);
            }
            rules[index].push(alternative);
        }
        match min_length::fault(&rules, 0..self.list.len()) {
            Some((rule, fault)) => {
                let at = &self.list[owners[rule]].1;
                Err(wrong(at, &format!("this value {fault}")))
            }
            None => Ok(()),
        }
    }

    fn alternative(&self, schema: &Value) -> Alternative {
        let index = self.indices.get(&std::ptr::from_ref(schema));
        index.map_or_else(Alternative::default, |&index| Alternative::of_rule(index))
    }

    fn typed(&self, schema: &Value, name: &Value) -> Alternative {
        let mut alternative = Alternative::of_chars(1);
        if name == "object" {
            for key in list(&schema["required"]).iter().filter_map(Value::as_str) {
                let is_free = schema.get("patternProperties").is_none();
                let other = schema.get("additionalProperties").filter(|_| is_free);
                let value = schema["properties"].get(key).or(other);
                alternative.add(Alternative::of_chars(key.len()), 1);
                alternative.add(self.alternative(value.unwrap_or(&Value::Null)), 1);
            }
        } else if name == "array" {
            let mut missing = schema["minItems"].as_u64().unwrap_or(0);
            for item in list(&schema["prefixItems"]) {
                alternative.add(self.alternative(item), missing.min(1));
                missing = missing.saturating_sub(1);
            }
            alternative.add(self.alternative(&schema["items"]), missing);
        } else if name == "string" {
            let pattern = schema["pattern"].as_str().unwrap_or_default();
            alternative.add(Alternative::of_chars(super::shortest_match(pattern)), 1);
        }
        alternative
    }
}

/// Finds a number in `value` that llguidance would round.
pub fn inexact(value: &Value) -> Option<&Value> {
    match value {
        Value::Array(items) => items.iter().find_map(inexact),
        Value::Object(map) => map.values().find_map(inexact),
        _ => (value.as_f64().filter(|n| n.abs() >= INEXACT)).map(|_| value),
    }
}

/// Returns what is wrong with one keyword. A keyword for a type that the schema rules out has no
/// effect, so it is never at fault.
fn problem(schema: &Value, key: &str, value: &Value) -> Option<String> {
    let types = types(schema);
    let may_be = |name: &str| types.is_empty() || types.iter().any(|it| it == name);
    let demand = |is_met: bool, what: &str| (!is_met).then(|| format!("this must be {what}"));
    let is_number = may_be("number") || may_be("integer");
    let is_count = || demand(value.is_u64(), "a whole number, 0 or more");
    let is_among = |names: &[&str], it: &Value| names.iter().any(|name| it == name);
    if let Some(side) = (SIDES.iter()).find(|it| [it.inclusive, it.exclusive].contains(&key)) {
        let is_flag = key == side.exclusive && value.is_boolean();
        let is_bound = value.as_f64().is_some_and(|n| n * side.inward <= LARGEST);
        return demand(!is_number || is_flag || is_bound, "a number within ±9e18");
    }
    match key {
        "type" => demand(
            types.iter().all(|it| is_among(&TYPES, it)),
            &format!("among {}", TYPES.join(", ")),
        ),
        "enum" | "anyOf" | "oneOf" | "allOf" if !value.is_array() => demand(false, "an array"),
        "enum" | "const" => inexact(value).map(|number| {
            format!("{number} is too large to be written exactly, unless it is a string")
        }),
        "$ref" => demand(value.is_string(), "a string"),
        "multipleOf" if is_number => demand(value.as_f64() > Some(0.0), "a number above 0"),
        "minLength" | "maxLength" if may_be("string") => is_count(),
        "minItems" | "maxItems" if may_be("array") => is_count(),
        "minProperties" | "maxProperties" if may_be("object") => is_count(),
        "prefixItems" if may_be("array") => demand(value.is_array(), "an array"),
        "properties" | "patternProperties" if may_be("object") => {
            demand(value.is_object(), "an object")
        }
        "required" if may_be("object") => demand(
            value.is_array() && list(value).iter().all(Value::is_string),
            "an array of names",
        ),
        "format" if may_be("string") => demand(
            is_among(&FORMATS, value) || value == "unknown",
            &format!("one of {}", FORMATS.join(", ")),
        ),
        "pattern" if may_be("string") => {
            let Some(pattern) = value.as_str() else {
                return demand(false, "a string");
            };
            let pattern = llguidance::regex_to_lark(pattern, "dw");
            let error = regex_automata::util::syntax::parse(&pattern)
                .err()?
                .to_string();
            Some(error.lines().last()?.trim_start_matches("error: ").into())
        }
        _ => None,
    }
}

fn target<'a>(root: &'a Value, schema: &'a Value) -> Option<(&'a Value, &'a str)> {
    let at = schema["$ref"].as_str()?;
    Some((root.pointer(at.strip_prefix('#')?)?, at))
}

fn list(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn types(schema: &Value) -> &[Value] {
    match schema.get("type") {
        Some(Value::Array(names)) => names,
        name => name.map_or(&[], std::slice::from_ref),
    }
}

fn wrong(at: &str, problem: &str) -> Error {
    let at = one_line(at);
    Error::Input(format!(
        "the JSON schema is wrong at {at}: {problem}; change it"
    ))
}

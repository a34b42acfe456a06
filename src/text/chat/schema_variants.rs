//! Reads a tool's schema, for the formats that do not write arguments as JSON.

use serde_json::Value;

/// Bounds the work on one schema, because references can make a small schema expand to a vast one.
const MAX_STEPS: usize = 4096;

/// One of the forms that a value may take.
#[derive(Clone, Copy)]
pub enum SchemaVariant<'a> {
    Exactly(&'a Value),
    /// The name of a type, and the schema that has its other keywords.
    Typed(&'a str, &'a Value),
}

const ANY: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];

/// Lists the forms that a value of `schema` may take. It follows `$ref` within `root`, `anyOf`,
/// `oneOf`, `enum` and lists of types.
pub fn variants<'a>(schema: &'a Value, root: &'a Value) -> Vec<SchemaVariant<'a>> {
    let (mut found, mut open) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_STEPS {
        let Some(schema) = open.pop() else { break };
        let list = |key: &str| schema[key].as_array().filter(|list| !list.is_empty());
        let target = schema["$ref"]
            .as_str()
            .and_then(|path| path.strip_prefix('#'));
        if let Some(value) = schema.get("const") {
            found.push(SchemaVariant::Exactly(value));
        } else if let Some(values) = list("enum") {
            found.extend(values.iter().map(SchemaVariant::Exactly));
        } else if let Some(name) = schema["type"].as_str().filter(|name| is_type(name)) {
            found.push(SchemaVariant::Typed(name, schema));
        } else if let Some(names) = list("type") {
            let names = names
                .iter()
                .filter_map(Value::as_str)
                .filter(|name| is_type(name));
            found.extend(names.map(|name| SchemaVariant::Typed(name, schema)));
        } else if let Some(target) = target.and_then(|path| root.pointer(path)) {
            open.push(target);
        } else if let Some(options) = list("anyOf").or(list("oneOf")) {
            open.extend(options.iter().rev());
        } else if let Some(parts) = list("allOf") {
            open.push(&parts[0]);
        } else {
            found.extend(ANY.map(|name| SchemaVariant::Typed(name, schema)));
        }
        if found.len() + open.len() > MAX_STEPS {
            found.clear();
            break;
        }
    }
    if found.is_empty() {
        found.extend(ANY.map(|name| SchemaVariant::Typed(name, &Value::Null)));
    }
    found
}

fn is_type(name: &str) -> bool {
    name == "integer" || ANY.contains(&name)
}

impl SchemaVariant<'_> {
    pub fn is_text(self) -> bool {
        matches!(
            self,
            Self::Typed("string", _) | Self::Exactly(Value::String(_))
        )
    }

    /// Whether `value` has this form. Apart from a constant, only its type is checked.
    pub fn fits(self, value: &Value) -> bool {
        match self {
            Self::Exactly(only) => only == value,
            Self::Typed("integer", _) => value.as_f64().is_some_and(|n| n.fract() == 0.0),
            Self::Typed("number", _) => value.is_number(),
            Self::Typed("boolean", _) => value.is_boolean(),
            Self::Typed("null", _) => value.is_null(),
            Self::Typed("array", _) => value.is_array(),
            Self::Typed("object", _) => value.is_object(),
            Self::Typed(..) => value.is_string(),
        }
    }
}

/// The schema of an object's property.
pub fn property<'a>(object: &'a Value, name: &str) -> &'a Value {
    (object["properties"].get(name)).unwrap_or(&object["additionalProperties"])
}

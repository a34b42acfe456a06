//! A JSON Schema, followed for a few tokens. Read leniently, no schema may be refused.

use std::path::PathBuf;

use kiln_base::Result;
use kiln_text::Grammar;
use serde_json::{Value, json};

use super::{Reached, gbnf};

pub fn run(settings: u8, source: &[u8], reached: &mut Reached) -> Result<()> {
    let Ok(schema @ Value::Object(_)) = serde_json::from_slice(source) else {
        return Ok(());
    };
    *reached = Reached::Parsed;
    if settings % 2 == 1 {
        return gbnf::follow(&Grammar::JsonSchema(schema), settings, reached);
    }
    gbnf::follow(&Grammar::LenientJsonSchema(schema), settings, reached).expect("a lenient schema");
    Ok(())
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let schemas = [
        json!({
            "type": "object",
            "properties": {
                "day": {"type": "string", "format": "date"},
                "code": {"type": "string", "pattern": "^[A-Z]{2,3}(-\\d+)?$", "maxLength": 12},
                "next": {"$ref": "#"},
            },
            "required": ["day"],
            "propertyNames": {"minLength": 2},
            "additionalProperties": {"type": "integer", "minimum": -5, "exclusiveMaximum": 300},
        }),
        json!({
            "type": "array",
            "prefixItems": [{"const": 1}, {"type": "number", "multipleOf": 0.25}],
            "items": {"$ref": "#/$defs/item"},
            "minItems": 2,
            "maxItems": 9,
            "$defs": {"item": {"oneOf": [{"type": "null"}, {"enum": ["a", 2, [3]]}]}},
        }),
        json!({"allOf": [
            {"patternProperties": {"^x_": {"type": "boolean"}}, "maxProperties": 4},
            {"anyOf": [{"required": ["x_1"]}, {"minProperties": 2}]},
        ]}),
        json!({"items": {"enum": ["red", "green"]}, "type": ["array", "null"], "uniqueItems": true}),
    ];
    let both = |schema: Value| [0, 1].map(|settings| (settings, format!("{schema:#}").into()));
    schemas.into_iter().flat_map(both).collect()
}

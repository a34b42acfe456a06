//! Tells the type of an argument from the tool's schema, for the notations that do not show it.

use std::sync::Arc;

use serde_json::Value;

use crate::grammar::schema::{self, NodeId, Schema, Variant};

/// The schema of one call, as its grammar has it. It is read when it is first needed.
#[derive(Clone, Default)]
pub struct ArgumentTypes(Option<Arc<Schema>>);

impl ArgumentTypes {
    /// Whether the argument can only be a string.
    pub fn is_text(&mut self, parameters: &Value, key: &str) -> bool {
        let (schema, nodes) = self.nodes(parameters, key);
        (nodes.iter()).all(|&node| schema.variants(node).iter().all(Variant::is_string))
    }

    /// Converts an unquoted argument to JSON. It is kept as it is if the schema allows that value,
    /// and otherwise becomes a string.
    pub fn typed(&mut self, parameters: &Value, key: &str, text: &str) -> String {
        // Some templates print values as Python does, and their models learnt that.
        let spelt = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let (schema, nodes) = self.nodes(parameters, key);
        let fits = |value: &Value| nodes.iter().any(|&node| schema.fits(node, value));
        let string = Value::from(text);
        match serde_json::from_str::<Value>(spelt) {
            Ok(value) if !value.is_string() && (fits(&value) || !fits(&string)) => spelt.into(),
            _ => string.to_string(),
        }
    }

    /// The nodes that the argument may fit: one for each of the root's variants that allows it.
    fn nodes(&mut self, parameters: &Value, key: &str) -> (&Schema, Vec<NodeId>) {
        let schema = (self.0).get_or_insert_with(|| Arc::new(schema::of_tool(parameters)));
        let nodes = schema.objects().map(|object| object.value(key));
        let mut nodes = Vec::from_iter(nodes.filter(|&node| !schema.is_empty(node)));
        if nodes.is_empty() {
            nodes.push(schema::ANY);
        }
        (schema, nodes)
    }
}

//! Tells the type of an argument from the tool's schema, for the notations that do not show it.

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;

use crate::grammar::schema::{self, NodeId, ObjectSchema, Schema, Variant};

/// The most variants of the root under which one call is read.
const MAX_READINGS: usize = 64;

/// The schema of one call, as its grammar has it.
#[derive(Clone)]
pub struct ArgumentTypes {
    pub schema: Arc<Schema>,
    /// The node that the arguments fit: the schema's root, or one variant of it.
    pub root: NodeId,
    /// A node for each variant of `root`, if they differ in their types.
    variants: Range<NodeId>,
}

impl ArgumentTypes {
    pub fn new(parameters: &Value) -> Self {
        let mut schema = schema::of_tool(parameters);
        // Variants that differ only in what they require give each key the same type.
        let types = |object: &ObjectSchema| {
            let listed = object
                .properties
                .iter()
                .map(|it| (it.name.clone(), it.value));
            (
                Vec::from_iter(listed),
                Vec::from_iter(object.others.iter().map(|it| it.1)),
            )
        };
        let is_union =
            (schema.objects().zip(schema.objects().skip(1))).any(|(a, b)| types(a) != types(b));
        Self {
            root: schema.root,
            variants: if is_union { schema.split_root() } else { 0..0 },
            schema: Arc::new(schema),
        }
    }

    pub fn is_union(&self) -> bool {
        !self.variants.is_empty()
    }

    /// Has `read` convert a whole call under each variant of a union, and returns the valid reading
    /// that agrees most with the listed properties. `first` is the reading under the whole union.
    pub fn best_reading(&self, first: &str, read: impl Fn(Self) -> String) -> Option<String> {
        let (schema, first) = (&self.schema, first.parse::<Value>().ok()?);
        let is_possible = |root: &NodeId| {
            let mut required = schema.objects_of(*root).flat_map(|it| it.required());
            required.all(|it| {
                first.get(&it.name).is_some_and(|value| {
                    schema.constants(it.value).is_none()
                        || schema.fits(it.value, value)
                        || schema.fits(it.value, &value.to_string().into())
                })
            })
        };
        let is_as_listed = |(key, value): &(&String, &Value)| {
            (schema.objects().filter_map(|it| it.listed(key))).any(|it| schema.fits(it, value))
        };
        let roots = self.variants.clone().filter(is_possible).take(MAX_READINGS);
        let readings = roots.filter_map(|root| {
            let json = read(Self {
                root,
                variants: 0..0,
                ..self.clone()
            });
            let value = json.parse().ok().filter(|it| schema.fits(root, it))?;
            let members = Value::as_object(&value)?;
            let unexpected = members.iter().filter(|it| !is_as_listed(it)).count();
            let strings = members.values().filter(|it| it.is_string()).count();
            Some(((unexpected, strings), json))
        });
        readings.min_by_key(|it| it.0).map(|it| it.1)
    }

    /// Whether the argument can only be a string.
    pub fn is_text(&self, key: &str) -> bool {
        let mut variants = self
            .nodes(key)
            .into_iter()
            .flat_map(|it| self.schema.variants(it));
        variants.all(Variant::is_string)
    }

    /// Converts an unquoted argument to JSON. It is kept as it is if the schema allows that value,
    /// and otherwise becomes a string.
    pub fn typed(&self, key: &str, text: &str) -> String {
        // Some templates print values as Python does, and their models learnt that.
        let spelt = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let (schema, nodes) = (&self.schema, self.nodes(key));
        let fits = |value: &Value| nodes.iter().any(|&node| schema.fits(node, value));
        let string = Value::from(text);
        match serde_json::from_str::<Value>(spelt) {
            Ok(value) if !value.is_string() && (fits(&value) || !fits(&string)) => spelt.into(),
            _ => string.to_string(),
        }
    }

    /// The nodes that the argument may fit: one for each of the root's variants that allows it.
    fn nodes(&self, key: &str) -> Vec<NodeId> {
        let schema = &self.schema;
        let nodes = schema.objects_of(self.root).map(|object| object.value(key));
        let mut nodes = Vec::from_iter(nodes.filter(|&node| !schema.is_empty(node)));
        if nodes.is_empty() {
            nodes.push(schema::ANY);
        }
        nodes
    }
}

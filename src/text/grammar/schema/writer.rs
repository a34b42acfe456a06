//! Writes a schema's normal form as Lark rules.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::normal_form::{ANY, ArraySchema, NodeId, ObjectSchema, Schema, Variant};
use super::pattern::Regex;
use super::strings::StringSchema;
use crate::grammar::lark::{Lark, either, literal};
use crate::grammar::members::{Count, Members};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyOrder {
    /// Keys come as the schema lists them, so that most are forced tokens.
    Listed,
    /// Keys come as the model likes, and so do the spellings of numbers.
    Any,
}

/// How a notation with JSON's brackets writes what is between them. Each method returns a Lark
/// expression.
pub trait Dialect {
    fn comma(&self, lark: &mut Lark) -> String;

    /// The opening and the closing bracket, of `[]` or `{}`.
    fn brackets(&self, lark: &mut Lark, pair: [&str; 2]) -> [String; 2];

    /// One of these strings.
    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String;

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String;

    /// A key, and what stands between it and its value.
    fn key(&self, lark: &mut Lark, name: &str) -> String;

    /// Does what [`Self::key`] does for a class of keys. Returns `None` if none can be written.
    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String>;

    /// A number, a boolean or null, for use in a terminal.
    fn constant(&self, value: &Value) -> String {
        match value.as_f64() {
            Some(number) if value.is_f64() && number.fract() == 0.0 => format!(r"/{number}(\.0)?/"),
            _ => literal(&value.to_string()),
        }
    }
}

pub struct Writer<'a, D> {
    schema: &'a Schema,
    dialect: &'a D,
    order: KeyOrder,
    rules: HashMap<NodeId, String>,
    /// The nodes whose rules have a name but no definition yet.
    undefined: Vec<NodeId>,
}

impl<'a, D: Dialect> Writer<'a, D> {
    pub fn new(schema: &'a Schema, dialect: &'a D, order: KeyOrder) -> Self {
        Self {
            schema,
            dialect,
            order,
            rules: HashMap::new(),
            undefined: Vec::new(),
        }
    }

    /// Returns the rule for the values of a node that is not empty.
    pub fn value(&mut self, lark: &mut Lark, node: NodeId) -> String {
        let rule = self.rule(lark, node);
        self.finish(lark);
        rule
    }

    /// Returns an expression for the values of some variants.
    pub fn any_of<'v>(
        &mut self,
        lark: &mut Lark,
        variants: impl IntoIterator<Item = &'v Variant>,
    ) -> String {
        let expression = self.union(lark, variants);
        self.finish(lark);
        expression
    }

    fn finish(&mut self, lark: &mut Lark) {
        while let Some(node) = self.undefined.pop() {
            let body = self.union(lark, self.schema.variants(node));
            lark.define(&self.rules[&node], &body);
        }
    }

    fn rule(&mut self, lark: &mut Lark, node: NodeId) -> String {
        if let Some(rule) = self.rules.get(&node) {
            return rule.clone();
        }
        let variants = self.schema.variants(node);
        let mut postpone = |lark: &mut Lark| {
            self.undefined.push(node);
            lark.name()
        };
        // Many tools have the same free values and scalars, so those rules are shared.
        let rule = if node == ANY {
            lark.shared(std::any::type_name::<D>(), postpone)
        } else if variants.iter().any(Variant::is_container) {
            postpone(lark)
        } else {
            let body = self.union(lark, variants);
            lark.shared_rule(&body)
        };
        self.rules.insert(node, rule.clone());
        rule
    }

    fn union<'v>(
        &mut self,
        lark: &mut Lark,
        variants: impl IntoIterator<Item = &'v Variant>,
    ) -> String {
        let (mut options, mut texts, mut constants) = (Vec::new(), Vec::new(), Vec::new());
        for variant in variants {
            match variant {
                Variant::Const(Value::String(text)) => texts.push(text.as_str()),
                Variant::Const(value) => constants.push(self.dialect.constant(value)),
                Variant::Number(number) => {
                    let expression = match self.order {
                        KeyOrder::Listed => number.expression(),
                        KeyOrder::Any => number.in_any_spelling(lark),
                    };
                    options.push(lark.shared_rule(&expression));
                }
                Variant::String(string) => options.push(self.dialect.string(lark, string)),
                Variant::Array(array) => options.push(self.array(lark, array)),
                Variant::Object(object) => options.push(self.object(lark, object)),
            }
        }
        options.extend((!texts.is_empty()).then(|| self.dialect.texts(lark, &texts)));
        options.extend((!constants.is_empty()).then(|| lark.terminal(&constants.join(" | "))));
        either(options)
    }

    fn array(&mut self, lark: &mut Lark, array: &ArraySchema) -> String {
        let (comma, Count { min, max }) = (&self.dialect.comma(lark), array.count);
        let [open, close] = self.dialect.brackets(lark, ["[", "]"]);
        if array.unique.is_some() {
            let choices = self.schema.variants(array.items).iter();
            let members = Members {
                listed: choices.map(|it| (self.union(lark, [it]), false)).collect(),
                others: Vec::new(),
                count: array.count,
            };
            return format!("{open} {} {close}", members.in_any_order(lark, comma));
        }
        // The first item has no comma, so it is spelt out like those of a tuple.
        let spelt = (array.prefix.len().max(1) as u64).min(max.unwrap_or(u64::MAX));
        let more = Count {
            min: min.saturating_sub(spelt),
            max: max.map(|max| max - spelt),
        };
        let mut rest = match more.max {
            Some(0) => String::new(),
            _ => format!(
                "({comma} {}){}",
                self.rule(lark, array.items),
                more.repeats()
            ),
        };
        for index in (0..spelt).rev() {
            let item = self.rule(lark, array.item(index as usize));
            let comma = if index == 0 { "" } else { comma };
            rest = lark.shared_rule(&format!("{comma} {item} {rest}"));
            rest += if index < min { "" } else { "?" };
        }
        format!("{open} {rest} {close}")
    }

    fn object(&mut self, lark: &mut Lark, object: &ObjectSchema) -> String {
        let (schema, dialect) = (self.schema, self.dialect);
        let members = members(
            lark,
            (schema, object),
            |lark, name| dialect.key(lark, name),
            |lark, keys| dialect.other_key(lark, keys),
            |lark, _, value| self.rule(lark, value),
        );
        let [open, close] = dialect.brackets(lark, ["{", "}"]);
        let comma = dialect.comma(lark);
        let rest = match self.order {
            KeyOrder::Listed => members.in_order(lark, &comma, &close),
            KeyOrder::Any => members.in_any_order(lark, &comma) + " " + &close,
        };
        format!("{open} {rest}")
    }
}

/// Writes each member that an object may have, as its key and then its value.
pub fn members(
    lark: &mut Lark,
    (schema, object): (&Schema, &ObjectSchema),
    key: impl Fn(&mut Lark, &str) -> String,
    other_key: impl Fn(&mut Lark, &StringSchema) -> Option<String>,
    mut value: impl FnMut(&mut Lark, Option<&str>, NodeId) -> String,
) -> Members {
    let (mut listed, mut others) = (Vec::new(), Vec::new());
    for property in object
        .properties
        .iter()
        .filter(|it| !schema.is_empty(it.value))
    {
        let member = format!(
            "{} {}",
            key(lark, &property.name),
            value(lark, Some(&property.name), property.value)
        );
        listed.push((member, property.is_required));
    }
    // A listed key must not come back as another one, whose value has a different schema.
    let has_both = !object.properties.is_empty() && !object.others.is_empty();
    let names = object.properties.iter().map(|it| it.name.as_str());
    let names = has_both.then(|| Arc::new(Regex::one_of(names)));
    for (keys, node) in &object.others {
        let keys = names.as_ref().map_or(keys.clone(), |it| keys.excluding(it));
        others.extend(
            other_key(lark, &keys).map(|key| format!("{key} {}", value(lark, None, *node))),
        );
    }
    let count = object.count;
    Members {
        listed,
        others,
        count,
    }
}

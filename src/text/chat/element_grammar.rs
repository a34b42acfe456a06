//! The grammar of arguments that are nested elements, as in XML.

use std::collections::HashMap;

use super::argument_grammar::{bare_key, tagged_value, through};
use super::lark::{ANY_TEXT, Lark, NOTHING, control, either, sequence, terminal};
use super::syntax::Tags;
use crate::grammar::lark::literal;
use crate::grammar::schema::{
    ANY, ArraySchema, Json, KeyOrder, NodeId, ObjectSchema, Schema, Variant, Writer, members,
};

/// Returns an expression for the arguments. `item` is the name of an array's items.
pub fn arguments(lark: &mut Lark, schema: &Schema, tags: &Tags, item: &str) -> String {
    let mut elements = Elements {
        schema,
        tags,
        item,
        start: lark.shared_rule(&sequence(&tags.key.0)),
        rules: HashMap::new(),
        undefined: Vec::new(),
    };
    let objects = schema.objects().map(|object| elements.object(lark, object));
    let expression = either(Vec::from_iter(objects));
    while let Some(key) = elements.undefined.pop() {
        let body = elements.value(lark, key.0.as_deref(), key.1);
        lark.define(&elements.rules[&key], &body);
    }
    expression
}

/// An element's name, unless it may have any, and the schema of its value.
type Element = (Option<String>, NodeId);

struct Elements<'a> {
    schema: &'a Schema,
    tags: &'a Tags,
    item: &'a str,
    /// The rule for what stands before an element's name.
    start: String,
    /// The rules for what follows a name. They are named first, since a schema may be recursive.
    rules: HashMap<Element, String>,
    undefined: Vec<Element>,
}

impl Elements<'_> {
    fn rule(&mut self, lark: &mut Lark, name: Option<&str>, node: NodeId) -> String {
        let element = (name.map(String::from), node);
        if let Some(rule) = self.rules.get(&element) {
            return rule.clone();
        }
        let mut postpone = |lark: &mut Lark| {
            self.undefined.push(element.clone());
            lark.name()
        };
        // Most tools allow further keys with free values, so those rules are shared.
        let rule = match node {
            ANY => lark.shared(&format!("element {name:?}"), postpone),
            _ => postpone(lark),
        };
        self.rules.insert(element, rule.clone());
        rule
    }

    fn value(&mut self, lark: &mut Lark, name: Option<&str>, node: NodeId) -> String {
        let (schema, tags) = (self.schema, self.tags.of_key(name));
        let (mut containers, mut scalars) = (Vec::new(), Vec::new());
        for variant in schema.variants(node) {
            match variant {
                Variant::Array(array) => containers.push(self.array(lark, array)),
                Variant::Object(object) => containers.push(self.object(lark, object)),
                scalar => scalars.push(scalar.clone()),
            }
        }
        let (open, mut options) = (sequence(&tags.json.0[0].0), Vec::new());
        let is_free = |it: &Variant| matches!(it, Variant::String(string) if string.is_plain());
        let is_text = tags.key.0.iter().all(|atom| control(atom).is_none());
        // Another variant of the root may give this name an array or an object.
        let mut rivals = schema.objects().filter_map(|it| it.listed(name?));
        let may_have_members = !containers.is_empty()
            || rivals.any(|it| schema.variants(it).iter().any(Variant::is_container));
        if may_have_members && is_text && scalars.iter().any(is_free) {
            // The lexer cannot backtrack, so a string must not begin as a member does.
            let member = format!(r"{} /[^\x2f]/ {ANY_TEXT}", terminal(&tags.key.0));
            let text = through(lark, &[format!("({ANY_TEXT} & ~({member}))")], &tags.end);
            options.push(format!("{open} {text}"));
        } else if !scalars.is_empty() {
            let mut writer = Writer::new(schema, &Json::Fixed, KeyOrder::Any);
            options.push(tagged_value(lark, &mut writer, &scalars, &tags));
        }
        if !containers.is_empty() {
            let end = through(lark, &[NOTHING.into()], &tags.end);
            options.push(format!("{open} {} {end}", either(containers)));
        }
        either(options)
    }

    fn array(&mut self, lark: &mut Lark, array: &ArraySchema) -> String {
        let (name, mut count) = (self.item, array.count);
        let mut item = |lark: &mut Lark, node| {
            let value = self.rule(lark, Some(name), node);
            format!("{} {} {value}", self.start, literal(name))
        };
        let spelt = (array.prefix.len() as u64).min(count.max.unwrap_or(u64::MAX));
        count.min = count.min.saturating_sub(spelt);
        count.max = count.max.map(|max| max - spelt);
        let mut rest = match count.max {
            Some(0) => NOTHING.into(),
            _ => format!("({}){}", item(lark, array.items), count.repeats()),
        };
        for index in (0..spelt).rev() {
            let items = format!("{} {rest}", item(lark, array.item(index as usize)));
            rest = lark.rule(&items) + if index < array.count.min { "" } else { "?" };
        }
        rest
    }

    fn object(&mut self, lark: &mut Lark, object: &ObjectSchema) -> String {
        let start = self.start.clone();
        let members = members(
            lark,
            (self.schema, object),
            |_, name| format!("{start} {}", literal(name)),
            |lark, keys| Some(format!("{start} {}", bare_key(lark, keys, "</>")?)),
            |lark, name, node| self.rule(lark, name, node),
        );
        members.in_any_order(lark, "")
    }
}

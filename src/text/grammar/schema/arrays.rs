//! The keywords for arrays.

use serde_json::Value;

use super::address;
use super::normal_form::{ArraySchema, NEVER};
use super::reader::{Conjunction, Part, Reader};
use crate::grammar::members::Count;

impl<'a> Reader<'a> {
    /// The arrays that fit `all`, and that equal `constant` if there is one.
    pub fn array(
        &mut self,
        all: &Conjunction<'a>,
        constant: Option<&'a [Value]>,
    ) -> Option<ArraySchema> {
        let tuples = Vec::from_iter(all.schemas.iter().map(|schema| self.tuple(schema)));
        let closed = (tuples.iter()).filter(|(_, rest)| rest.is_some_and(|it| it == false));
        let mut possible = Count::default();
        closed.for_each(|(prefix, _)| possible.limit(prefix.len() as u64));
        let mut count = self.count(all, ["minItems", "maxItems"], possible)?;

        let mut unique = None;
        for value in all.values("uniqueItems") {
            match value.as_bool() {
                Some(is_unique) => unique = unique.or(is_unique.then_some(address(value))),
                None => self.omit(value, "this must be true or false"),
            }
        }
        let mut length = tuples.iter().map(|it| it.0.len()).max().unwrap_or(0);
        if let Some(items) = constant {
            length = Some(items.len()).filter(|&length| count.contains(length))?;
            (count.min, count.max) = (length as u64, Some(length as u64));
        }
        let mut item = |index: usize| {
            let schemas = (tuples.iter()).filter_map(|(prefix, rest)| prefix.get(index).or(*rest));
            let exact = constant.map(|items| Part::Const(&items[index]));
            self.node(schemas.map(Part::Schema).chain(exact))
        };
        Some(ArraySchema {
            prefix: (0..length).map(&mut item).collect(),
            items: if constant.is_some() {
                NEVER
            } else {
                item(length)
            },
            count,
            unique,
        })
    }

    /// The schemas of the first items, and that of the others.
    fn tuple(&mut self, schema: &'a Value) -> (&'a [Value], Option<&'a Value>) {
        self.unenforced(schema, "contains");
        self.unenforced(schema, "unevaluatedItems");
        match (schema.get("prefixItems"), schema.get("items")) {
            // This is how the drafts before 2020 write a tuple.
            (_, Some(Value::Array(prefix))) => (prefix, schema.get("additionalItems")),
            (Some(Value::Array(prefix)), rest) => (prefix, rest),
            (Some(other), _) => {
                self.omit(other, "this must be an array");
                (&[], None)
            }
            (None, rest) => (&[], rest),
        }
    }
}

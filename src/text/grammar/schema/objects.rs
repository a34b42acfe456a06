//! The keywords for objects.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::list;
use super::normal_form::{NEVER, NodeId, ObjectSchema, Property, Variant};
use super::pattern::Regex;
use super::reader::{Conjunction, Mode, Part, Reader, TOO_COMPLEX, UnlistedKeys};
use super::strings::StringSchema;
use crate::grammar::members::Count;

/// Overlapping patterns divide the keys into exponentially many classes.
const MAX_KEY_CLASSES: usize = 256;
/// These are not enforced, and they may name keys that `properties` does not.
const CONDITIONAL: [&str; 4] = [
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
];

/// What one schema says about the value of each key.
struct KeyRules<'a> {
    listed: Option<&'a Map<String, Value>>,
    patterns: Vec<(Arc<Regex>, &'a Value)>,
    additional: Option<&'a Value>,
}

impl<'a> KeyRules<'a> {
    /// The schemas for the value of a key, which may have a name, and matches some patterns.
    fn parts(&self, name: Option<&str>, matches: impl Fn(&Arc<Regex>) -> bool) -> Vec<Part<'a>> {
        let mut schemas = Vec::from_iter(name.and_then(|name| self.listed?.get(name)));
        schemas.extend(
            self.patterns
                .iter()
                .filter(|it| matches(&it.0))
                .map(|it| it.1),
        );
        if schemas.is_empty() {
            schemas.extend(self.additional);
        }
        schemas.into_iter().map(Part::Schema).collect()
    }
}

impl<'a> Reader<'a> {
    /// The objects that fit `all`, and that equal `constant` if there is one.
    pub fn object(
        &mut self,
        all: &Conjunction<'a>,
        constant: Option<&'a Map<String, Value>>,
    ) -> Option<ObjectSchema> {
        let mut rules = Vec::from_iter(all.schemas.iter().map(|schema| self.key_rules(schema)));
        let mut required = self.required(all);
        required.extend(constant.into_iter().flat_map(Map::keys).map(String::as_str));
        let key_schemas = Vec::from_iter(all.values("propertyNames"));
        let key_variants = Vec::from_iter(key_schemas.iter().map(|it| self.string_variants(it)));

        // The names that `propertyNames` enumerates become properties, so that none can repeat.
        let enumerated = key_variants.iter().flatten().filter_map(|it| match it {
            Variant::Const(name) => name.as_str(),
            _ => None,
        });
        let listed = rules.iter().filter_map(|it| it.listed).flat_map(Map::keys);
        let mut seen = HashSet::new();
        let names = (listed.map(String::as_str).chain(enumerated)).chain(required.iter().copied());
        let names = Vec::from_iter(names.filter(|name| seen.insert(*name)));
        let required = HashSet::<&str>::from_iter(required);

        let mut object = ObjectSchema::default();
        let is_open = constant.is_none() && self.is_open(all, names.len());
        if is_open {
            object.others = self.others(&mut rules, &key_schemas, &key_variants, &names);
        } else if constant.is_none() {
            object.is_closed_by_default = rules.iter().all(|it| it.additional.is_none());
        }
        let cost = 1 + rules.len() + key_variants.iter().map(Vec::len).sum::<usize>() / 64;
        for name in names {
            if !self.spend(cost + name.len() / 16) {
                return None;
            }
            let key = Value::from(name);
            let is_allowed =
                (key_variants.iter()).all(|it| it.iter().any(|it| it.fits_scalar(&key)));
            let parts = (rules.iter()).flat_map(|it| it.parts(Some(name), |it| it.is_match(name)));
            let value = match constant.map(|map| map.get(name)) {
                Some(None) => NEVER,
                _ if !is_allowed => NEVER,
                exact => self.node(parts.chain(exact.flatten().map(Part::Const))),
            };
            object.properties.push(Property {
                name: name.into(),
                value,
                is_required: required.contains(name),
            });
        }
        let usable = object
            .properties
            .iter()
            .filter(|it| it.value != NEVER || it.is_required);
        let possible = Count {
            min: required.len() as u64,
            max: object.others.is_empty().then(|| usable.count() as u64),
        };
        object.count = self.count(all, ["minProperties", "maxProperties"], possible)?;
        Some(object)
    }

    fn key_rules(&mut self, schema: &'a Value) -> KeyRules<'a> {
        CONDITIONAL
            .iter()
            .for_each(|key| self.unenforced(schema, key));
        let [listed, patterns] = ["properties", "patternProperties"].map(|key| {
            let value = schema.get(key)?;
            if !value.is_object() {
                self.omit(value, "this must be an object");
            }
            Some(value.as_object())
        });
        let mut rules = KeyRules {
            listed: listed.flatten(),
            patterns: Vec::new(),
            additional: schema.get("additionalProperties"),
        };
        // Without all the names and patterns, there is no telling which keys are additional.
        if listed == Some(None) || patterns == Some(None) {
            rules.additional = None;
        }
        for (source, value) in patterns.flatten().into_iter().flatten() {
            match self.regex(source, value) {
                Some(regex) => rules.patterns.push((regex, value)),
                None => rules.additional = None,
            }
        }
        rules
    }

    fn required(&mut self, all: &Conjunction<'a>) -> Vec<&'a str> {
        let mut names = Vec::new();
        for value in all.values("required") {
            if !value.is_array() || !list(value).iter().all(Value::is_string) {
                self.omit(value, "this must be an array of names");
            }
            names.extend(list(value).iter().filter_map(Value::as_str));
        }
        names
    }

    /// Whether the object may have keys besides the `named` ones. JSON Schema allows them unless it
    /// says otherwise, but authors seldom mean that, and small models then invent keys. So, as in
    /// llama.cpp, one list of properties is taken as complete unless the schema speaks of others or
    /// the mode allows them.
    fn is_open(&self, all: &Conjunction<'a>, named: usize) -> bool {
        if self.mode == Mode::Tool(UnlistedKeys::Allowed) {
            // These can evaluate keys that are not named.
            let evaluating = [
                "additionalProperties",
                "patternProperties",
                "dependentSchemas",
                "anyOf",
                "if",
            ];
            return all.is_partial
                || !all.values("unevaluatedProperties").any(|it| it == false)
                || evaluating
                    .iter()
                    .any(|key| all.values(key).next().is_some());
        }
        let lists = Vec::from_iter(all.values("properties").filter_map(Value::as_object));
        let others = ["additionalProperties", "patternProperties", "propertyNames"];
        let mut mentions = others
            .iter()
            .chain(&CONDITIONAL)
            .flat_map(|key| all.values(key));
        // Within a tool's arguments, an empty list is how generators write a free dictionary.
        let is_dictionary = matches!(self.mode, Mode::Tool(_)) && !self.is_at_root && named == 0;
        let is_closed = lists.len() == 1
            && !is_dictionary
            && !all.is_partial
            && mentions.all(|it| it == false)
            && all
                .values("minProperties")
                .all(|it| it.as_f64() <= Some(named as f64));
        !is_closed
    }

    /// Divides the keys that are not `named` into classes, by the patterns that they match.
    fn others(
        &mut self,
        rules: &mut [KeyRules<'a>],
        key_schemas: &[&'a Value],
        key_variants: &[Vec<Variant>],
        named: &[&str],
    ) -> Vec<(StringSchema, NodeId)> {
        let mut classes = vec![StringSchema::default()];
        for rules in rules.iter_mut() {
            for (pattern, value) in std::mem::take(&mut rules.patterns) {
                if let Some(finer) = self.split(&classes, &pattern) {
                    classes = finer;
                    rules.patterns.push((pattern, value));
                } else {
                    self.omit(value, TOO_COMPLEX);
                    rules.additional = None;
                }
            }
        }
        let mut others = Vec::new();
        for class in classes {
            let matches = |it: &Arc<Regex>| class.patterns.iter().any(|own| Arc::ptr_eq(own, it));
            let value = self.node(rules.iter().flat_map(|it| it.parts(None, matches)));
            others.extend((value != NEVER).then_some((class, value)));
        }
        for (at, variants) in key_schemas.iter().zip(key_variants) {
            match self.restrict(&others, variants) {
                Some(narrower) => others = narrower,
                None => self.omit(at, TOO_COMPLEX),
            }
        }
        if !named.is_empty() && others.iter().any(|(keys, _)| !keys.is_plain()) {
            let named = Arc::new(Regex::one_of(named.iter().copied()));
            others.retain(|(keys, _)| self.is_empty(&keys.excluding(&named)) != Some(true));
        }
        others
    }

    fn split(
        &mut self,
        classes: &[StringSchema],
        pattern: &Arc<Regex>,
    ) -> Option<Vec<StringSchema>> {
        let mut finer = Vec::new();
        for class in classes {
            let (inside, outside) = (class.matching(pattern), class.excluding(pattern));
            if self.is_empty(&inside)? {
                finer.push(class.clone());
                continue;
            }
            finer.push(inside);
            finer.extend((!self.is_empty(&outside)?).then_some(outside));
        }
        (finer.len() <= MAX_KEY_CLASSES).then_some(finer)
    }

    /// Keeps the keys that fit one of the variants of a `propertyNames`.
    fn restrict(
        &mut self,
        others: &[(StringSchema, NodeId)],
        variants: &[Variant],
    ) -> Option<Vec<(StringSchema, NodeId)>> {
        let mut narrower = Vec::new();
        for variant in variants {
            let Variant::String(allowed) = variant else {
                continue;
            };
            for (keys, value) in others {
                let keys = keys.and(allowed);
                narrower.extend((!self.is_empty(&keys)?).then_some((keys, *value)));
            }
        }
        (narrower.len() <= MAX_KEY_CLASSES).then_some(narrower)
    }
}

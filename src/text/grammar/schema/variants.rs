//! Splits a conjunction of schemas into variants, by its `type`, `enum` and `const`.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::bounds::INEXACT;
use super::list;
use super::normal_form::Variant;
use super::reader::{Conjunction, Mode, Reader, size};

/// A set of types, with a bit for each.
type Types = u8;

const NULL: Types = 1;
const BOOLEAN: Types = 2;
const INTEGER: Types = 4;
const NUMBER: Types = INTEGER | 8;
const STRING: Types = 16;
const ARRAY: Types = 32;
const OBJECT: Types = 64;
const ALL: Types = 127;

/// Each type's name, and the names that schemas written by hand or from Python's types give it.
const NAMES: [(&str, Types, &[&str]); 7] = [
    ("object", OBJECT, &["dict", "map"]),
    ("array", ARRAY, &["list", "tuple", "set"]),
    ("string", STRING, &["str"]),
    ("number", NUMBER, &["float", "double"]),
    ("integer", INTEGER, &["int", "long"]),
    ("boolean", BOOLEAN, &["bool"]),
    ("null", NULL, &["none"]),
];

impl<'a> Reader<'a> {
    /// The variants of the values that fit `all` and equal each of `constants`.
    pub fn variants(&mut self, all: &Conjunction<'a>, constants: &[&'a Value]) -> Vec<Variant> {
        let types = self.types(all);
        let Some(members) = self.members(all, constants) else {
            let mut variants = self.scalars(all, types);
            if types & ARRAY != 0 {
                variants.extend(self.array(all, None).map(Variant::Array));
            }
            if types & OBJECT != 0 {
                variants.extend(self.object(all, None).map(Variant::Object));
            }
            return variants;
        };
        let scalars = self.scalars(all, types);
        let mut variants = self.fitting(all, &members, types, &scalars);
        // Where `enum` contradicts `type`, its members show best what the author meant.
        if variants.is_empty()
            && let Some(at) = all.values("type").next().or(all.schemas.first().copied())
            && self.relaxes(at)
        {
            let free = Conjunction::default();
            let scalars = self.scalars(&free, ALL);
            variants = self.fitting(&free, &members, ALL, &scalars);
        }
        variants
    }

    /// The variants of the strings that fit `schema`.
    pub fn string_variants(&mut self, schema: &'a Value) -> Vec<Variant> {
        let mut variants = Vec::new();
        for all in self.conjunctions(schema, &mut Vec::new()) {
            let types = self.types(&all) & STRING;
            let strings = self.scalars(&all, types);
            variants.extend(match self.members(&all, &[]) {
                Some(members) => self.fitting(&all, &members, types, &strings),
                None => strings,
            });
        }
        variants
    }

    fn scalars(&mut self, all: &Conjunction<'a>, types: Types) -> Vec<Variant> {
        let constants = [
            (NULL, Value::Null),
            (BOOLEAN, true.into()),
            (BOOLEAN, false.into()),
        ];
        let allowed = constants.into_iter().filter(|it| types & it.0 != 0);
        let mut variants = Vec::from_iter(allowed.map(|it| Variant::Const(it.1)));
        if types & NUMBER != 0 {
            let number = self.number(all, types & NUMBER == INTEGER);
            variants.extend(number.map(Variant::Number));
        }
        if types & STRING != 0 {
            variants.extend(self.string(all).map(Variant::String));
        }
        variants
    }

    /// The variants of those members of an enum that fit the other keywords.
    fn fitting(
        &mut self,
        all: &Conjunction<'a>,
        members: &[&'a Value],
        types: Types,
        scalars: &[Variant],
    ) -> Vec<Variant> {
        let variant = |&member: &&'a Value| match member {
            Value::Array(items) if types & ARRAY != 0 => {
                self.array(all, Some(items)).map(Variant::Array)
            }
            Value::Object(map) if types & OBJECT != 0 => {
                self.object(all, Some(map)).map(Variant::Object)
            }
            _ => (scalars.iter().any(|it| it.fits_scalar(member)))
                .then(|| Variant::Const(member.clone())),
        };
        members.iter().filter_map(variant).collect()
    }

    fn types(&mut self, all: &Conjunction<'a>) -> Types {
        let mut common = ALL;
        for schema in &all.schemas {
            let Some(value) = schema.get("type") else {
                continue;
            };
            let names = value
                .as_array()
                .map_or(std::slice::from_ref(value), |it| it);
            let mut types = (names.iter()).fold(0, |types, name| types | self.named(name, value));
            // This is OpenAPI's spelling. A validator of JSON Schema would refuse the null.
            if schema["nullable"] == true && self.mode != Mode::Strict {
                types |= NULL;
            }
            if common & types != 0 || !self.relaxes(value) {
                common &= types;
            }
        }
        common
    }

    fn named(&mut self, name: &Value, at: &Value) -> Types {
        self.spend(1);
        if let Some(known) = NAMES.iter().find(|it| name == it.0) {
            return known.1;
        }
        let names = NAMES.map(|it| it.0).join(", ");
        self.omit(at, format!("this must be among {names}"));
        let name = name.as_str().map_or("null".into(), str::to_lowercase);
        let meant = (NAMES.iter()).find(|it| it.0 == name || it.2.contains(&&*name));
        meant
            .filter(|it| it.1 != NULL || at.is_array())
            .map_or(ALL, |it| it.1)
    }

    /// The values that every `enum` and `const` lists, or `None` if there is no such keyword.
    fn members(
        &mut self,
        all: &Conjunction<'a>,
        constants: &[&'a Value],
    ) -> Option<Vec<&'a Value>> {
        let one = |it: &'a Value| (it, std::slice::from_ref(it));
        let mut lists = Vec::from_iter(
            constants
                .iter()
                .copied()
                .chain(all.values("const"))
                .map(one),
        );
        for value in all.values("enum") {
            match value.is_array() {
                true => lists.push((value, list(value))),
                false => self.omit(value, "this must be an array"),
            }
        }
        let mut common: Option<Vec<&Value>> = None;
        for (at, members) in lists {
            if !self.spend(size(at)) {
                return None;
            } else if let Some(number) = inexact(at) {
                let problem = "is too large to be read exactly, unless it is a string";
                self.omit(at, format!("{number} {problem}"));
                continue;
            }
            let mut unseen = HashSet::<String>::from_iter(members.iter().map(canonical));
            let mut kept = common.clone().unwrap_or_else(|| members.iter().collect());
            kept.retain(|it| unseen.remove(&canonical(it)));
            if !kept.is_empty() || !self.relaxes(at) {
                common = Some(kept);
            }
        }
        common
    }
}

/// A text that is the same for two values exactly if JSON Schema holds them equal.
pub fn canonical(value: &Value) -> String {
    match value {
        // Adding zero turns -0 into 0.
        Value::Number(number) => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!(
            "[{}]",
            Vec::from_iter(items.iter().map(canonical)).join(",")
        ),
        Value::Object(map) => {
            let sorted = BTreeMap::from_iter(map).into_iter();
            let members = sorted.map(|(key, it)| format!("{key:?}:{},", canonical(it)));
            format!("{{{}}}", String::from_iter(members))
        }
        _ => value.to_string(),
    }
}

/// Finds a number in `value` that a float may not hold.
fn inexact(value: &Value) -> Option<&Value> {
    match value {
        Value::Array(items) => items.iter().find_map(inexact),
        Value::Object(map) => map.values().find_map(inexact),
        _ => (value.as_f64().filter(|n| n.abs() >= INEXACT)).map(|_| value),
    }
}

//! Brings a JSON schema into normal form.
//!
//! A node stands for all the subschemas that one value must fit. Its references and combinators
//! are multiplied out into a union of [`Conjunction`]s, and each of those becomes variants. The
//! nodes inside a variant are only named then and expanded later, so recursion needs no care.

use std::collections::HashMap;
use std::sync::Arc;

use kiln_base::quoted;
use serde_json::Value;

use super::normal_form::{ANY, NEVER, NodeId, Schema, Variant};
use super::omissions::Omissions;
use super::pattern::Regex;
use super::references::References;
use super::{address, list};
use crate::grammar::members::Count;
use crate::grammar::min_length::MAX_CHARS;

/// References can make a small schema expand to a vast one, so the work is bounded in proportion
/// to the schema's size.
const BASE_FUEL: usize = 50_000;
const FUEL_PER_VALUE: usize = 64;
/// The most references and combinators that are followed in a row.
const MAX_NESTING: usize = 256;
/// The most conjunctions that two unions are multiplied into.
const MAX_PRODUCT: usize = 4096;
/// The most variants and keys that the parser follows at once. It has room for 20,000 items.
const MAX_CHOICES: usize = 16_000;
/// No reply has this many characters, so a greater maximum holds without being enforced.
const UNREACHABLE: u64 = 1 << 24;
pub const TOO_COMPLEX: &str = "this has too many combinations to follow";

/// The keywords that restrict a value or give it keys, apart from `$ref`.
const RESTRICTING: &str = "type enum const allOf anyOf oneOf not then else nullable $dynamicRef \
    $recursiveRef minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength \
    pattern format items prefixItems minItems maxItems uniqueItems contains unevaluatedItems \
    properties patternProperties additionalProperties propertyNames required minProperties \
    maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Strict,
    Lenient,
    /// This is lenient, and the root is an object.
    Tool(UnlistedKeys),
}

/// When a tool's object may have keys that its `properties` do not list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnlistedKeys {
    /// Unless the schema forbids them, which is JSON Schema's rule.
    Allowed,
    /// Only if the schema speaks of them, as in a response format.
    IfMentioned,
}

/// One of the things that a node's value must be.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Schema(&'a Value),
    Const(&'a Value),
}

/// Schemas that a value must all fit. Their references and combinators are already accounted for.
#[derive(Clone, Default)]
pub struct Conjunction<'a> {
    pub schemas: Vec<&'a Value>,
    /// The address of each `oneOf` on the way here, and the alternative that was taken.
    pub branches: Vec<(usize, usize)>,
    /// Whether a subschema was passed over, which may have allowed further keys.
    pub is_partial: bool,
}

pub struct Reader<'a> {
    pub mode: Mode,
    pub schema: Schema,
    pub omissions: Omissions,
    /// What each node stands for.
    pub parts: Vec<Vec<Part<'a>>>,
    /// For each variant of each node, its [`Conjunction::branches`].
    pub branches: Vec<Vec<Vec<(usize, usize)>>>,
    /// Whether keywords that contradict each other are passed over, and do not just match nothing.
    pub is_relaxed: bool,
    pub is_at_root: bool,
    pub regexes: HashMap<&'a str, Result<Arc<Regex>, String>>,
    ids: HashMap<Vec<(usize, bool)>, NodeId>,
    references: References<'a>,
    /// The draft that `$schema` names: 4, 6, 7, or a year.
    draft: u32,
    fuel: usize,
}

impl<'a> Reader<'a> {
    pub fn read(json: &'a Value, mode: Mode) -> (Schema, Omissions) {
        let uri = json["$schema"].as_str().unwrap_or_default();
        let draft = [4, 6, 7]
            .into_iter()
            .find(|n| uri.contains(&format!("/draft-0{n}/")))
            .unwrap_or(2020);
        let mut this = Self {
            mode,
            schema: Schema::widest(false),
            omissions: Omissions::default(),
            parts: vec![Vec::new(); NEVER + 1],
            branches: vec![Vec::new(); NEVER + 1],
            is_relaxed: false,
            is_at_root: false,
            regexes: HashMap::new(),
            ids: HashMap::from([(Vec::new(), ANY)]),
            references: References::of(json, draft),
            draft,
            fuel: BASE_FUEL + FUEL_PER_VALUE * size(json),
        };
        this.schema.root = this.node([Part::Schema(json)]);
        while this.schema.nodes.len() < this.parts.len() {
            this.expand(this.schema.nodes.len());
        }
        this.check_overlaps();
        this.prune();
        (this.schema, this.omissions)
    }

    /// Names the node of the values that fit all the parts.
    pub fn node(&mut self, parts: impl IntoIterator<Item = Part<'a>>) -> NodeId {
        let (mut kept, mut key) = (Vec::new(), Vec::new());
        for part in parts {
            self.spend(1);
            let part = match part {
                Part::Schema(schema) => match self.without_aliases(schema) {
                    Value::Bool(false) => return NEVER,
                    Value::Bool(true) => continue,
                    it @ Value::Object(map) if !restricts(it) && !map.contains_key("$ref") => {
                        continue;
                    }
                    schema => Part::Schema(schema),
                },
                constant => constant,
            };
            let identity = (address(part.json()), matches!(part, Part::Const(_)));
            if !key.contains(&identity) {
                key.push(identity);
                kept.push(part);
            }
        }
        *self.ids.entry(key).or_insert_with(|| {
            self.parts.push(kept);
            self.parts.len() - 1
        })
    }

    /// Follows references that add nothing, so that all uses of a definition share its node.
    fn without_aliases(&self, mut schema: &'a Value) -> &'a Value {
        for _ in 0..MAX_NESTING {
            match self.references.target(schema) {
                Some(target) if !restricts(schema) => schema = target,
                _ => break,
            }
        }
        schema
    }

    fn expand(&mut self, node: NodeId) {
        // No node may take all the fuel, so that the rest of the schema is still enforced.
        let reserve = self.fuel / 2;
        (self.fuel, self.is_at_root) = (self.fuel - reserve, node == self.schema.root);
        let parts = self.parts[node].clone();
        let mut found = self.union(&parts);
        // One subschema that nothing fits is its author's mistake. Several that exclude each other
        // are usual where unions meet.
        if found.is_empty() && parts.len() == 1 && self.mode != Mode::Strict {
            self.is_relaxed = true;
            found = self.union(&parts);
            self.is_relaxed = false;
        }
        let choices = found.iter().map(|(variant, _)| match variant {
            Variant::Const(_) => 0,
            Variant::Object(object) => 2 + object.properties.len() + object.others.len(),
            _ => 1,
        });
        let (mut variants, mut branches) = (self.schema.nodes[ANY].clone(), Vec::new());
        if self.fuel == 0 || choices.sum::<usize>() > MAX_CHOICES {
            self.omit(parts[0].json(), TOO_COMPLEX);
        } else {
            (variants, branches) = found.into_iter().unzip();
        }
        self.fuel += reserve;
        self.schema.nodes.push(variants);
        self.branches.push(branches);
    }

    fn union(&mut self, parts: &[Part<'a>]) -> Vec<(Variant, Vec<(usize, usize)>)> {
        let (mut union, mut constants) = (vec![Conjunction::default()], Vec::new());
        for part in parts {
            match *part {
                Part::Const(value) => constants.push(value),
                Part::Schema(schema) => {
                    let other = self.conjunctions(schema, &mut Vec::new());
                    union = self.product(union, other, schema);
                }
            }
        }
        let mut found = Vec::new();
        for all in union {
            if self.spend(all.schemas.len()) {
                let variants = self.variants(&all, &constants).into_iter();
                found.extend(variants.map(|variant| (variant, all.branches.clone())));
            }
        }
        found
    }

    /// Multiplies out one schema. `path` has the schemas that led to it.
    pub fn conjunctions(
        &mut self,
        schema: &'a Value,
        path: &mut Vec<usize>,
    ) -> Vec<Conjunction<'a>> {
        let map = match schema {
            Value::Bool(is_any) => return Vec::from_iter(is_any.then(Conjunction::default)),
            Value::Object(map) => map,
            _ => return self.unknown(schema, "a schema must be an object"),
        };
        if path.contains(&address(schema)) {
            return match self.is_relaxed {
                true => self.unknown(schema, "this value always refers to itself"),
                false => Vec::new(),
            };
        } else if path.len() >= MAX_NESTING || !self.spend(1 + map.len() / 8) {
            return self.unknown(schema, TOO_COMPLEX);
        }
        path.push(address(schema));
        let own = || {
            vec![Conjunction {
                schemas: vec![schema],
                ..Conjunction::default()
            }]
        };
        let mut union = vec![Conjunction::default()];
        for (key, value) in map {
            let factors = match key.as_str() {
                // Properties keep their place among those of the combinators.
                "properties" => vec![own()],
                "allOf" if value.is_array() => {
                    Vec::from_iter(list(value).iter().map(|it| self.conjunctions(it, path)))
                }
                _ => Vec::from_iter(self.applicator(schema, key, path)),
            };
            for factor in factors {
                union = self.product(union, factor, value);
            }
        }
        path.pop();
        match map.contains_key("properties") {
            true => union,
            false => self.product(union, own(), schema),
        }
    }

    /// Multiplies out a keyword that applies other schemas to the same value.
    fn applicator(
        &mut self,
        schema: &'a Value,
        key: &str,
        path: &mut Vec<usize>,
    ) -> Option<Vec<Conjunction<'a>>> {
        let value = &schema[key];
        Some(match (key, value) {
            ("$ref", Value::String(uri)) => match self.references.target(schema) {
                Some(target) => self.conjunctions(target, path),
                None => {
                    let uri = quoted(uri);
                    self.unknown(value, &format!("{uri} is not within the schema"))
                }
            },
            ("$ref", _) => self.unknown(value, "this must be a string"),
            ("anyOf" | "oneOf", Value::Array(options)) if options.is_empty() && self.is_relaxed => {
                self.unknown(value, "this must not be empty")
            }
            ("anyOf" | "oneOf", Value::Array(options)) => {
                let mut union = Vec::new();
                for (index, option) in options.iter().enumerate() {
                    for mut all in self.conjunctions(option, path) {
                        (all.branches).extend((key == "oneOf").then_some((address(value), index)));
                        union.push(all);
                    }
                }
                union
            }
            ("allOf" | "anyOf" | "oneOf", _) => self.unknown(value, "this must be an array"),
            ("not", Value::Bool(false)) => return None,
            // Zod writes `{"not": {}}` for a value that must be absent.
            ("not", Value::Bool(true)) => Vec::new(),
            ("not", Value::Object(inner)) if inner.is_empty() => Vec::new(),
            ("not", _) => {
                self.unenforced(schema, key);
                return None;
            }
            ("then" | "else", _) if schema.get("if").is_none() => return None,
            ("then" | "else" | "$dynamicRef" | "$recursiveRef", _) => {
                self.unenforced(schema, if key.starts_with('$') { key } else { "if" });
                partial()
            }
            _ => return None,
        })
    }

    fn product(
        &mut self,
        left: Vec<Conjunction<'a>>,
        mut right: Vec<Conjunction<'a>>,
        at: &Value,
    ) -> Vec<Conjunction<'a>> {
        if left.len().min(right.len()) > 1 && left.len() * right.len() > MAX_PRODUCT {
            right = self.unknown(at, TOO_COMPLEX);
        }
        let mut union = Vec::new();
        for (a, b) in left.iter().flat_map(|a| right.iter().map(move |b| (a, b))) {
            let copied = a.schemas.len() + a.branches.len() + b.schemas.len() + b.branches.len();
            if !self.spend(1 + (copied + a.schemas.len() * b.schemas.len()) / 16) {
                return partial();
            }
            let mut both = a.clone();
            let is_new = |it: &&&Value| !a.schemas.iter().any(|old| std::ptr::eq(*old, **it));
            both.schemas.extend(b.schemas.iter().filter(is_new));
            both.branches.extend(&b.branches);
            both.is_partial |= b.is_partial;
            union.push(both);
        }
        union
    }

    /// Passes over a subschema, and returns the union that stands in for it.
    fn unknown(&mut self, at: &Value, problem: &str) -> Vec<Conjunction<'a>> {
        self.omit(at, problem);
        partial()
    }

    pub fn omit(&mut self, at: &Value, problem: impl Into<String>) {
        self.omissions.add(address(at), problem);
    }

    /// Passes over `key`, if the schema has it and the schema's draft gives it a meaning.
    pub fn unenforced(&mut self, schema: &Value, key: &str) {
        let since = match key {
            "not" | "dependencies" => 4,
            "contains" => 6,
            "if" => 7,
            _ => 2019,
        };
        if let Some(value) = schema.get(key)
            && (self.draft >= since || self.mode != Mode::Strict)
        {
            self.omit(value, cannot_enforce(key));
        }
    }

    /// Whether to pass over a keyword that leaves no value to choose.
    pub fn relaxes(&mut self, at: &Value) -> bool {
        if self.is_relaxed {
            self.omit(at, "no value fits this together with the other keywords");
        }
        self.is_relaxed
    }

    /// Takes fuel, and returns whether any is left.
    pub fn spend(&mut self, steps: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(steps);
        self.fuel > 0
    }

    /// Reads a pair of keywords such as `minItems` and `maxItems`. Returns `None` if no count from
    /// `possible` fits them.
    pub fn count(
        &mut self,
        all: &Conjunction<'a>,
        [least, most]: [&str; 2],
        possible: Count,
    ) -> Option<Count> {
        let mut count = Count::default();
        let given = Vec::from_iter(all.values(least).map(|it| (it, true)));
        for (value, is_min) in given
            .into_iter()
            .chain(all.values(most).map(|it| (it, false)))
        {
            let Some(bound) = value.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0) else {
                self.omit(value, "this must be a whole number, 0 or more");
                continue;
            };
            let limit = if self.mode == Mode::Strict {
                UNREACHABLE
            } else {
                MAX_CHARS
            };
            match bound as u64 {
                bound if is_min && bound > limit => {
                    self.omit(
                        value,
                        format!("this needs more than {MAX_CHARS} characters"),
                    );
                }
                bound if is_min => count.min = count.min.max(bound),
                bound if bound < UNREACHABLE => count.limit(bound),
                _ => {}
            }
        }
        let ceiling = count.max.into_iter().chain(possible.max).min();
        if ceiling.is_none_or(|max| count.min.max(possible.min) <= max) {
            return Some(count);
        }
        let given = all.values(least).chain(all.values(most));
        given.fold(None, |_, value| self.relaxes(value).then(Count::default))
    }
}

impl<'a> Part<'a> {
    pub fn json(self) -> &'a Value {
        let (Self::Schema(json) | Self::Const(json)) = self;
        json
    }
}

impl<'a> Conjunction<'a> {
    /// The value of `key` in each schema that has it.
    pub fn values(&self, key: &str) -> impl Iterator<Item = &'a Value> {
        self.schemas.iter().filter_map(move |&it| it.get(key))
    }
}

pub fn cannot_enforce(key: &str) -> String {
    format!("it uses \"{key}\", which cannot be enforced here")
}

fn partial<'a>() -> Vec<Conjunction<'a>> {
    vec![Conjunction {
        is_partial: true,
        ..Conjunction::default()
    }]
}

fn restricts(schema: &Value) -> bool {
    let has_any =
        |map: &serde_json::Map<_, _>| RESTRICTING.split(' ').any(|it| map.contains_key(it));
    schema.as_object().is_none_or(has_any)
}

/// The number of values in `json`, where a long text counts as several.
pub fn size(json: &Value) -> usize {
    1 + match json {
        Value::String(text) => text.len() / 16,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(map) => map.iter().map(|(key, it)| key.len() / 16 + size(it)).sum(),
        _ => 0,
    }
}

//! The grammar of a call's arguments, from the tool's schema and the format's notation.

use std::collections::HashMap;

use kiln_base::Result;
use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Lark, any_spelling, control, either, sequence, terminal};
use super::pattern::{Marker, Pattern};
use super::schema_variants::{SchemaVariant, variants};
use super::syntax::{Notation, Tags};
use crate::grammar::{regex, schema};

const ANY_KEY: &str = "/[A-Za-z0-9_$@.-]{1,64}/";
/// A bound on a length or a count is ignored if it is larger than this.
const MAX_BOUND: u64 = 1 << 16;

/// Defines the rule for arguments of the schema `root`, and returns its name.
pub fn arguments(lark: &mut Lark, notation: &Notation, root: &Value) -> Result<String> {
    let body = match notation {
        Notation::Json => schema::lenient(root)?,
        Notation::Tagged(tags) => tagged(lark, tags, root)?,
        Notation::Quoted(quote) => Quoted::arguments(lark, quote, root)?,
    };
    Ok(lark.rule(&body))
}

/// An object's properties, the required ones first, and the number of required ones.
fn properties(object: &Value) -> (Vec<(&String, &Value)>, usize) {
    let names = object["required"].as_array();
    let is_required = |name: &str| names.is_some_and(|names| names.iter().any(|n| n == name));
    let all = object["properties"].as_object().into_iter().flatten();
    let (required, optional): (Vec<_>, Vec<_>) = all.partition(|(name, _)| is_required(name));
    let count = required.len();
    ([required, optional].concat(), count)
}

/// The schema of an object's values, if its keys are free.
fn free_values(object: &Value) -> Option<&Value> {
    let values = &object["additionalProperties"];
    let is_listed = match object["properties"].as_object() {
        Some(listed) => !listed.is_empty() || values.is_null(),
        None => false,
    };
    (!is_listed && *values != false).then_some(values)
}

fn bound(schema: &Value, key: &str) -> Option<u64> {
    schema[key].as_u64().filter(|&bound| bound <= MAX_BOUND)
}

fn repeats(least: u64, most: Option<u64>) -> String {
    let most = most.map_or(String::new(), |most| most.max(least).to_string());
    format!("{{{least},{most}}}")
}

/// Returns an expression for a string without quotes or escapes, and the marker that ends it.
fn bare_string(lark: &mut Lark, schema: &Value, end: &Marker) -> String {
    let mut constraints = Vec::from_iter(schema["pattern"].as_str().and_then(search));
    let (least, most) = (bound(schema, "minLength"), bound(schema, "maxLength"));
    if least.or(most).is_some() {
        constraints.push(format!("/(?s:.{})/", repeats(least.unwrap_or(0), most)));
    }
    if !constraints.is_empty() {
        let as_text = end
            .0
            .iter()
            .filter(|end| end.0.iter().all(|atom| control(atom).is_none()));
        constraints
            .extend(as_text.map(|end| format!("~({ANY_TEXT} {} {ANY_TEXT})", terminal(&end.0))));
    }
    let body = match constraints.is_empty() {
        true => ANY_TEXT.into(),
        false => format!("({})", constraints.join(" & ")),
    };
    lark.through_any(&body, end).unwrap_or_default()
}

/// Returns a terminal for the texts that contain a match of `pattern`, or `None` if the pattern has
/// look-around assertions.
fn search(pattern: &str) -> Option<String> {
    let anchored = |rest: Option<_>, whole| rest.map_or((whole, ANY_TEXT), |rest| (rest, ""));
    let (pattern, before) = anchored(pattern.strip_prefix('^'), pattern);
    let (pattern, after) = anchored(pattern.strip_suffix('$'), pattern);
    let parsed = regex_automata::util::syntax::parse(pattern).ok()?;
    let is_plain = parsed.properties().look_set().is_empty();
    is_plain.then(|| format!("({before} {} {after})", regex(pattern)))
}

/// Returns an expression for a value that is written as JSON. References in it are to the tool's
/// whole schema.
fn json_value(variant: SchemaVariant, root: &Value) -> Result<String> {
    let mut part = match variant {
        SchemaVariant::Exactly(value) => json!({"const": value}),
        SchemaVariant::Typed(name, Value::Object(keywords)) => {
            let mut part = Value::from(keywords.clone());
            part["type"] = name.into();
            part
        }
        SchemaVariant::Typed(name, _) => json!({"type": name}),
    };
    if rebase(&mut part) {
        let mut root = root.clone();
        rebase(&mut root);
        part["$defs"] = json!({"root": root});
    }
    schema::lenient(&part)
}

/// Points references at `$defs/root`. Returns whether there are any.
fn rebase(json: &mut Value) -> bool {
    let mut has_any = false;
    if let Some(Value::String(target)) = json.get_mut("$ref") {
        (*target, has_any) = (target.replacen('#', "#/$defs/root", 1), true);
    }
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| has_any |= rebase(item)),
        Value::Object(map) => map.values_mut().for_each(|item| has_any |= rebase(item)),
        _ => {}
    }
    has_any
}

fn tagged(lark: &mut Lark, tags: &Tags, root: &Value) -> Result<String> {
    let (key, end) = (sequence(&tags.key.0), any_spelling(&tags.end));
    let (text, json) = (sequence(&tags.text.0[0].0), sequence(&tags.json.0[0].0));
    let item = |lark: &mut Lark, name: &str, schema| {
        let mut options = Vec::new();
        for variant in variants(schema, root) {
            options.push(match variant {
                SchemaVariant::Exactly(Value::String(only)) => {
                    format!("{text} {} {end}", terminal(&Pattern::literal(only).0))
                }
                SchemaVariant::Typed("string", schema) => {
                    format!("{text} {}", bare_string(lark, schema, &tags.end))
                }
                SchemaVariant::Typed("boolean", _) => format!("{json} /[Tt]rue|[Ff]alse/ {end}"),
                SchemaVariant::Typed("null", _) => format!("{json} /null|None/ {end}"),
                _ => format!("{json} {} {end}", json_value(variant, root)?),
            });
        }
        Result::<_>::Ok(lark.rule(&format!("{key} {name} {}", either(options))))
    };
    if let Some(values) = free_values(root) {
        return Ok(item(lark, ANY_KEY, values)? + "*");
    }
    let (listed, required) = properties(root);
    let named =
        |(name, schema): (&String, _)| item(lark, &terminal(&Pattern::literal(name).0), schema);
    let items = listed.into_iter().map(named).collect::<Result<Vec<_>>>()?;
    Ok(lark.each_once(&items, required, ""))
}

/// Gemma 4's notation, in which nested values are not JSON either.
struct Quoted<'a> {
    lark: &'a mut Lark,
    quote: &'a Pattern,
    root: &'a Value,
    /// The rule of each schema, keyed by the schema's address so that a recursive schema
    /// terminates.
    rules: HashMap<*const Value, String>,
    undefined: Vec<(&'a Value, String)>,
}

impl<'a> Quoted<'a> {
    fn arguments(lark: &'a mut Lark, quote: &'a Pattern, root: &'a Value) -> Result<String> {
        let mut this = Self {
            lark,
            quote,
            root,
            rules: HashMap::new(),
            undefined: Vec::new(),
        };
        let start = this.rule(root);
        while let Some((schema, name)) = this.undefined.pop() {
            let options = variants(schema, root)
                .into_iter()
                .map(|variant| this.value(variant));
            let options = options.collect::<Result<Vec<_>>>()?;
            this.lark.define(&name, &either(options));
        }
        Ok(start)
    }

    fn rule(&mut self, schema: &'a Value) -> String {
        let rule = self.rules.entry(schema).or_insert_with(|| {
            let name = self.lark.name();
            self.undefined.push((schema, name.clone()));
            name
        });
        rule.clone()
    }

    fn value(&mut self, variant: SchemaVariant<'a>) -> Result<String> {
        let quote = sequence(&self.quote.0);
        Ok(match variant {
            SchemaVariant::Exactly(Value::String(only)) => {
                format!(
                    "{quote} {}",
                    sequence(&Pattern::literal(only).then(self.quote).0)
                )
            }
            SchemaVariant::Exactly(Value::Array(_) | Value::Object(_)) => self.rule(&Value::Null),
            SchemaVariant::Typed("string", schema) => {
                let end = Marker(vec![self.quote.clone()]);
                format!("{quote} {}", bare_string(self.lark, schema, &end))
            }
            SchemaVariant::Typed("array", schema) => {
                let (least, most) = (bound(schema, "minItems"), bound(schema, "maxItems"));
                let item = self.rule(&schema["items"]);
                let later = |count: u64| count.saturating_sub(1);
                let more = repeats(least.map_or(0, later), most.map(later));
                let optional = if least.unwrap_or(0) == 0 { "?" } else { "" };
                format!(r#""[" ({item} ("," {item}){more}){optional} "]""#)
            }
            SchemaVariant::Typed("object", schema) => {
                format!(r#""{{" {} "}}""#, self.members(schema))
            }
            _ => json_value(variant, self.root)?,
        })
    }

    fn members(&mut self, object: &'a Value) -> String {
        if let Some(values) = free_values(object) {
            let member = format!(r#"{ANY_KEY} ":" {}"#, self.rule(values));
            return format!(r#"({member} ("," {member})*)?"#);
        }
        let (listed, required) = properties(object);
        let member = |(name, schema): (&String, _)| {
            let key = terminal(&Pattern::literal(&format!("{name}:")).0);
            format!("{key} {}", self.rule(schema))
        };
        let members = Vec::from_iter(listed.into_iter().map(member));
        self.lark.each_once(&members, required, r#"",""#)
    }
}

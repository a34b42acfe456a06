//! The grammar of a call's arguments, from the tool's schema and the format's notation.
//!
//! A notation with brackets is a [`Dialect`] of the schema's [`Writer`]. One without them spells
//! the outermost [`members`] itself, and leaves the values inside to a writer.

use std::sync::Arc;

use kiln_base::Result;
use serde_json::Value;

use super::element_grammar;
use super::formats::Nested;
use super::lark::{ANY_TEXT, Lark, NOTHING, control, either, sequence, terminal};
use super::pattern::{Atom, Marker, Pattern, ReplyUnit};
use super::python_grammar::{self, Python};
use super::syntax::{Notation, Tags};
use crate::grammar::escaped;
use crate::grammar::lark::literal;
use crate::grammar::members::{MAX_SET_LEN, until_required};
use crate::grammar::schema::{
    self, BLANK, Dialect, Json, KeyOrder, ObjectSchema, Regex, Schema, Spelling, StringSchema,
    Variant, Writer, members,
};

/// A key that the schema does not list has at most this many characters, not counting the spaces
/// between them. With the spaces, it is still within what the parser reads.
const MAX_BARE_KEY_LEN: usize = 128;

/// Defines the rule for arguments of the schema `root`, and returns its name.
pub fn arguments(
    lark: &mut Lark,
    notation: &Notation,
    root: &Value,
    keys: schema::UnlistedKeys,
) -> Result<String> {
    let write = |lark: &mut Lark, schema: &Schema| match notation {
        Notation::Json => {
            // Any other blank space before the brace would make the parser see a mention.
            let gap = lark.shared_rule(&terminal(&[Atom::Whitespace]));
            format!("{gap} {}", bracketed(lark, schema, &Json::Flexible))
        }
        Notation::Python => python_grammar::arguments(lark, schema),
        Notation::Tagged(tags) => match &tags.nested {
            Nested::Json => tagged(lark, schema, tags, &Json::Flexible),
            Nested::Python => tagged(lark, schema, tags, &Python),
            Nested::Elements(item) => element_grammar::arguments(lark, schema, tags, item),
        },
        Notation::Quoted(quote) => bracketed(lark, schema, &Quoted(quote)),
    };
    Ok(schema::tool(lark, root, keys, write))
}

/// Returns the rule for optional blank space.
pub fn blank(lark: &mut Lark) -> String {
    lark.shared_rule(&format!("/{BLANK}/"))
}

/// Returns the terminal for a key without quotes and the sign after it. They are one lexeme because
/// a space may stand within the key or after it.
pub fn signed_key(lark: &mut Lark, key: &str, sign: char) -> String {
    let sign = lark.terminal(&format!("/ ?{sign}{BLANK}/"));
    lark.terminal(&format!("{key} {sign}"))
}

fn bracketed(lark: &mut Lark, schema: &Schema, dialect: &impl Dialect) -> String {
    Writer::new(schema, dialect, KeyOrder::Any).value(lark, schema.root)
}

fn tagged(lark: &mut Lark, schema: &Schema, tags: &Tags, dialect: &impl Dialect) -> String {
    let start = sequence(&tags.key.0);
    let after_key = tags.text.0.iter().chain(&tags.json.0);
    let slash = tags.are_named().then_some('/');
    let stops = String::from_iter(after_key.filter_map(first_letter).chain(slash));
    // The lexer cannot give back a space that it took for a part of a key.
    let is_spaced = tags.text.0[0].0.first() == Some(&Atom::Whitespace);
    let opening = |lark: &mut Lark, key: String| {
        let key = match is_spaced {
            true => lark.terminal(&format!(r#"{key} " "?"#)),
            false => key,
        };
        format!("{} {key}", lark.shared_rule(&start))
    };
    let mut writer = Writer::new(schema, dialect, KeyOrder::Any);
    let mut options = Vec::new();
    for object in schema.objects() {
        let members = members(
            lark,
            (schema, object),
            |lark, name| opening(lark, literal(name)),
            |lark, keys| bare_key(lark, keys, &stops).map(|key| opening(lark, key)),
            |lark, key, node| {
                let tags = tags.of_key(key);
                let value = tagged_value(lark, &mut writer, schema.variants(node), &tags);
                match key.filter(|_| tags.hide_types()) {
                    Some(key) => among_rivals(lark, (schema, object), key, value, &tags),
                    None => value,
                }
            },
        );
        options.push(members.in_any_order(lark, ""));
    }
    either(options)
}

/// Widens the `value` of a key that may be a string in another variant of the root. The lexer takes
/// such a string in one piece, so until a discriminator has ruled that variant out, a value of
/// several lexemes has to be one piece too, and only its start is checked.
fn among_rivals(
    lark: &mut Lark,
    (schema, object): (&Schema, &ObjectSchema),
    key: &str,
    value: String,
    tags: &Tags,
) -> String {
    let variants = |object: &ObjectSchema| schema.variants(object.value(key)).iter();
    let starts = String::from_iter(variants(object).map(|variant| match variant {
        Variant::Array(_) => r"\[",
        Variant::Object(_) => r"\{",
        Variant::Number(number) if number.has_multiples() => r"\-0-9",
        _ => "",
    }));
    if starts.is_empty() {
        return value;
    }
    let others = schema.objects().filter(|it| !std::ptr::eq(*it, object));
    let rivals = others.filter(|it| variants(it).any(|it| matches!(it, Variant::String(_))));
    let rivals = Vec::from_iter(rivals);
    if rivals.is_empty() {
        return value;
    }
    let whole = through(
        lark,
        &[format!("/{BLANK}[{starts}]/ {ANY_TEXT}")],
        &tags.end,
    );
    let whole = format!("{} {whole}", sequence(&tags.json.0[0].0));
    let discriminator = object.required().take(MAX_SET_LEN).position(|it| {
        let is_shared = |own| (rivals.iter()).any(|rival| schema.fits(rival.value(&it.name), own));
        (schema.constants(it.value)).is_some_and(|own| !own.into_iter().any(is_shared))
    });
    match discriminator {
        Some(index) => until_required(lark, index, &whole, &value),
        None => either([value, whole]),
    }
}

/// Returns the rule for what follows a key: a marker, the value, and the marker that ends it.
pub fn tagged_value(
    lark: &mut Lark,
    writer: &mut Writer<impl Dialect>,
    variants: &[Variant],
    tags: &Tags,
) -> String {
    let (mut texts, mut strings, mut scalars, mut nested) = (vec![], vec![], vec![], vec![]);
    for variant in variants {
        match variant {
            Variant::Const(Value::String(text)) => texts.push(literal(text)),
            Variant::String(string) => strings.push(string),
            // Some templates print values as Python does, and their models learnt that.
            Variant::Const(Value::Null) => scalars.push("/null|None/".into()),
            Variant::Const(Value::Bool(true)) => scalars.push("/[Tt]rue/".into()),
            Variant::Const(Value::Bool(false)) => scalars.push("/[Ff]alse/".into()),
            Variant::Const(number) => scalars.push(Json::Fixed.constant(number)),
            Variant::Number(number) if !number.has_multiples() => {
                scalars.push(number.in_any_spelling(lark))
            }
            _ => nested.push(variant),
        }
    }
    // The lexer cannot backtrack, so where the markers do not tell a string from another value,
    // the two must not begin alike. The parser reads a free string as JSON if that fits the schema.
    let mut limit = String::new();
    if tags.hide_types() {
        if strings.iter().any(|string| string.is_plain()) {
            (texts, scalars, nested) = (vec![], vec![], vec![]);
        } else if strings.iter().any(|string| string.fits_all_from(2)) {
            // The shortest array or object has two characters.
            nested.retain(|it| matches!(it, Variant::Number(_)));
        } else if nested.iter().any(|it| !matches!(it, Variant::Number(_))) {
            limit = r" & ~/[\[{](?s:.*)/".into();
        }
    }
    let (text, json) = (sequence(&tags.text.0[0].0), sequence(&tags.json.0[0].0));
    // Blank space around a value is padding, unless it could be a part of a string.
    let (mut lead, mut padding) = (String::new(), String::from(NOTHING));
    if !tags.hide_types() || strings.is_empty() {
        (lead, padding) = (blank(lark), lark.terminal(&format!("/{BLANK}/")));
        if !scalars.is_empty() {
            scalars = vec![format!("{padding} {} {padding}", either(scalars))];
        }
    }
    let mut options = Vec::new();
    for string in strings {
        options.push(format!(
            "{text} {}",
            bare_string(lark, string, &limit, &tags.end)
        ));
    }
    for (marker, values) in [(&text, texts), (&json, scalars)] {
        if !values.is_empty() {
            options.push(format!("{marker} {}", through(lark, &values, &tags.end)));
        }
    }
    if !nested.is_empty() {
        let end = through(lark, &[padding], &tags.end);
        options.push(format!(
            "{json} {lead} {} {end}",
            writer.any_of(lark, nested)
        ));
    }
    lark.shared_rule(&options.join(" | "))
}

/// Returns the rule for one of some terminals, and then a marker.
pub fn through(lark: &mut Lark, values: &[String], end: &Marker) -> String {
    let body = match values {
        [only] => only.clone(),
        _ => either(values.iter().cloned()),
    };
    lark.shared(&format!("through {body} {end:?}"), |lark| {
        let expression = lark.through_any(&body, end);
        lark.rule(&expression.unwrap_or(body))
    })
}

/// Returns the rule for a string without quotes or escapes, and the marker that ends it. `limit`
/// is a further term for the string's terminal.
fn bare_string(lark: &mut Lark, string: &StringSchema, limit: &str, end: &Marker) -> String {
    if string.is_plain() {
        return through(lark, &[ANY_TEXT.into()], end);
    }
    let mut body = lark.terminal_with_fallback(&string.terminal(Spelling::Bare), ANY_TEXT) + limit;
    for spelling in end.0.iter().filter(|it| is_text(&it.0)) {
        body += &format!(" & ~({ANY_TEXT} {} {ANY_TEXT})", terminal(&spelling.0));
    }
    let options = end.0.iter().map(|spelling| {
        // The parser takes the longest spelling, so what would complete one is not in the string.
        let longer = end
            .0
            .iter()
            .filter_map(|it| it.0.strip_suffix(&spelling.0[..]));
        let leads = longer.filter(|lead| is_text(lead) && lead.iter().any(is_letter));
        let limits = leads.map(|lead| format!(" & ~({ANY_TEXT} {})", terminal(lead)));
        let body = format!("({body}{})", String::from_iter(limits));
        through(lark, &[body], &Marker(vec![spelling.clone()]))
    });
    either(options)
}

/// Returns the terminal for a class of keys without quotes, or `None` if none can be written so.
/// Any of `stops` would end such a key.
pub fn bare_key(lark: &mut Lark, keys: &StringSchema, stops: &str) -> Option<String> {
    let letter = format!(
        r"[^\s\x00-\x1f{}]",
        String::from_iter(stops.chars().map(escaped))
    );
    let writable = format!("{letter}( ?{letter}){{0,{}}}", MAX_BARE_KEY_LEN - 1);
    if !keys.has_demands() && keys.excluded.len() <= 1 {
        let writable = lark.terminal(&format!("/{writable}/"));
        return Some(lark.terminal(&(writable + &keys.exclusions(Spelling::Bare))));
    }
    let keys = keys.matching(&Arc::new(Regex::search(&format!("^{writable}$")).ok()?));
    (keys.is_empty() != Some(true)).then(|| lark.terminal(&keys.terminal(Spelling::Bare)))
}

fn first_letter(pattern: &Pattern) -> Option<char> {
    pattern.0.iter().find_map(|atom| match atom {
        Atom::Exactly(unit) => Some(unit.as_char()),
        _ => None,
    })?
}

fn is_letter(atom: &Atom) -> bool {
    matches!(atom, Atom::Exactly(ReplyUnit::Char(_)))
}

fn is_text(atoms: &[Atom]) -> bool {
    atoms.iter().all(|atom| control(atom).is_none())
}

/// Gemma 4's notation: keys are bare, and a string stands between two marks, with no escapes.
struct Quoted<'a>(&'a Pattern);

impl Quoted<'_> {
    fn marker(&self) -> Marker {
        Marker(vec![self.0.clone()])
    }
}

impl Dialect for Quoted<'_> {
    fn comma(&self, lark: &mut Lark) -> String {
        Json::Flexible.comma(lark)
    }

    fn brackets(&self, lark: &mut Lark, pair: [&str; 2]) -> [String; 2] {
        Json::Flexible.brackets(lark, pair)
    }

    fn texts(&self, lark: &mut Lark, texts: &[&str]) -> String {
        let texts = Vec::from_iter(texts.iter().copied().map(literal));
        format!(
            "{} {}",
            sequence(&self.0.0),
            through(lark, &texts, &self.marker())
        )
    }

    fn string(&self, lark: &mut Lark, string: &StringSchema) -> String {
        format!(
            "{} {}",
            sequence(&self.0.0),
            bare_string(lark, string, "", &self.marker())
        )
    }

    fn key(&self, lark: &mut Lark, name: &str) -> String {
        signed_key(lark, &literal(name), ':')
    }

    fn other_key(&self, lark: &mut Lark, keys: &StringSchema) -> Option<String> {
        let stops = String::from_iter(":,{}".chars().chain(first_letter(self.0)));
        bare_key(lark, keys, &stops).map(|key| signed_key(lark, &key, ':'))
    }
}

//! Builds source in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::Value;

use super::{escaped, fallback};

pub const NOTHING: &str = "\"\"";
/// llguidance numbers its symbols with 16 bits. The rest is left for the rules around schemas.
const MAX_SCHEMA_SYMBOLS: usize = 56_000;
const MAX_SOURCE_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Lark {
    pub source: String,
    /// What the log calls the owner of the current schema. A strict schema has none.
    pub subject: Option<String>,
    names: usize,
    shared: HashMap<String, String>,
    reserved: usize,
}

impl Lark {
    /// Reserves a name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.source.extend([name, ": ", body, "\n"]);
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    /// Returns what `make` returned when it was first called with this key.
    pub fn shared(&mut self, key: &str, make: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(known) = self.shared.get(key) {
            return known.clone();
        }
        let made = make(self);
        self.shared.insert(key.into(), made.clone());
        made
    }

    pub fn shared_rule(&mut self, body: &str) -> String {
        self.shared(&format!("rule {body}"), |lark| lark.rule(body))
    }

    /// Names a terminal, which the lexer matches as one regular expression.
    pub fn terminal(&mut self, body: &str) -> String {
        self.shared(&format!("terminal {body}"), |lark| {
            let name = lark.name().to_ascii_uppercase();
            lark.define(&name, body);
            name
        })
    }

    /// Names a string's terminal, which in a lenient schema becomes `wider` if llguidance cannot
    /// follow `body`.
    pub fn terminal_with_fallback(&mut self, body: &str, wider: &str) -> String {
        let exact = self.terminal(body);
        let Some(subject) = self.subject.clone() else {
            return exact;
        };
        self.shared(&format!("fallback {exact}"), |lark| {
            let (wider, subject) = (lark.terminal(wider), format!("a string in {subject}"));
            lark.terminal(&fallback::annotated(&exact, &wider, &subject))
        })
    }

    /// Defines a rule that becomes the rule `wider` if llguidance rejects `body`.
    pub fn rule_with_fallback(&mut self, body: &str, wider: &str, subject: &str) -> String {
        let exact = self.rule(body);
        self.rule(&fallback::annotated(&exact, wider, subject))
    }

    /// Claims room for the symbols of a schema, and returns whether there was enough.
    pub fn reserve(&mut self, symbols: usize) -> bool {
        let fits =
            self.reserved + symbols <= MAX_SCHEMA_SYMBOLS && self.source.len() <= MAX_SOURCE_BYTES;
        self.reserved += if fits { symbols } else { 0 };
        fits
    }
}

pub fn either(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

/// An expression for exactly this text.
pub fn literal(text: &str) -> String {
    match text.contains(|letter: char| letter == '\\' || letter.is_control()) {
        true => format!("/{}/", String::from_iter(text.chars().map(escaped))),
        false => Value::from(text).to_string(),
    }
}

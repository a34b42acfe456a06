//! Emulates Python where its values behave differently from minijinja's.

use minijinja::Value;
use minijinja::value::ValueKind;

/// Python's `str(value)`, which writes very large and very small numbers with an exponent.
pub fn text(value: &Value) -> String {
    if value.kind() == ValueKind::Number
        && !value.is_integer()
        && let Ok(number) = f64::try_from(value.clone())
        && let Some((digits, exponent)) = format!("{number:e}").split_once('e')
        && let Ok(exponent @ (..-4 | 16..)) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    value.to_string()
}

/// Concatenates terms of which one is marked `safe`. Python then escapes the others as HTML.
pub fn markup_sum(terms: Vec<Value>) -> String {
    let escaped = |term: &Value| {
        let entities = [
            ('&', "&amp;"),
            ('<', "&lt;"),
            ('>', "&gt;"),
            ('\'', "&#39;"),
            ('"', "&#34;"),
        ];
        let entities = entities.into_iter().filter(|_| !term.is_safe());
        entities.fold(text(term), |text, (sign, entity)| {
            text.replace(sign, entity)
        })
    };
    terms.iter().map(escaped).collect()
}

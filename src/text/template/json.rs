//! The `tojson` filter, which in transformers is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::escape::MARK;
use super::{MAX_OUTPUT_BYTES, python};

const MAX_DEPTH: usize = 64;
const MAX_INDENT: usize = 64;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| {
        options
            .get::<Option<bool>>(name)
            .map(Option::unwrap_or_default)
    };
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
    };
    let mut writer = JsonWriter {
        json: String::new(),
        indent: indent.map(|width| width.min(MAX_INDENT)),
        comma,
        colon,
        ensure_ascii: flag("ensure_ascii")?,
        sort_keys: flag("sort_keys")?,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

/// Writes JSON with the same spacing as a template's `tojson`.
pub fn dumps(json: &serde_json::Value) -> String {
    let options = Kwargs::from_iter(Vec::<(String, Value)>::new());
    tojson(&Value::from(Serde(json)), options).unwrap_or_else(|_| json.to_string())
}

struct JsonWriter<'a> {
    json: String,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.json.len() > MAX_OUTPUT_BYTES {
            return Err(invalid("the value is too deep or too large for tojson"));
        }
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.json += &python::text(value),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.list(['{', '}'], keys, depth, |writer, key| {
                    writer.string(&key.to_string());
                    writer.json += writer.colon;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => return Err(invalid("tojson was given a value that JSON cannot hold")),
        }
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        items: impl IntoIterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.json.push(open);
        let mut empty = true;
        for item in items {
            if !std::mem::take(&mut empty) {
                self.json += self.comma;
            }
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !empty {
            self.new_line(depth);
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(' ', width * depth));
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' && letter != MARK {
                for unit in letter.encode_utf16(&mut [0; 2]) {
                    self.json += &format!("\\u{unit:04x}");
                }
            } else {
                self.json.push(letter);
            }
        }
    }
}

fn invalid(problem: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem)
}

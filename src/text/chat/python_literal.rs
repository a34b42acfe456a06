//! Converts Python's literals and keyword arguments to JSON, a character at a time.

use serde_json::Value;

#[derive(Clone, Default)]
pub struct PythonReader {
    /// How many brackets are open.
    depth: usize,
    /// The quote of the string that is open.
    quote: Option<char>,
    is_escaped: bool,
    /// A number, a constant or a keyword that has not ended yet.
    word: String,
    /// Whether a comma has been read. It is written only if an item follows, as JSON requires.
    has_comma: bool,
}

impl PythonReader {
    /// Reads keyword arguments, after their opening parenthesis. Returns whether `letter` was the
    /// closing one.
    pub fn push_argument(&mut self, letter: char, json: &mut String) -> bool {
        if self.depth == 0 {
            self.push('{', json);
        }
        let is_last = self.depth == 1 && self.quote.is_none() && letter == ')';
        self.push(if is_last { '}' } else { letter }, json);
        self.depth == 0
    }

    fn push(&mut self, letter: char, json: &mut String) {
        if let Some(quote) = self.quote {
            return self.push_quoted(quote, letter, json);
        } else if letter.is_whitespace() {
            // A key that the schema does not list may have spaces in it.
            return self.word.extend((!self.word.is_empty()).then_some(letter));
        }
        if std::mem::take(&mut self.has_comma) && !")]}".contains(letter) {
            *json += ", ";
        }
        if letter == '=' {
            // A key that is no identifier came in quotes, and has been written already.
            if !self.word.is_empty() {
                *json += &Value::from(std::mem::take(&mut self.word).trim_end()).to_string();
            }
            return *json += ": ";
        } else if !"()[]{},:'\"".contains(letter) {
            return self.word.push(letter);
        }
        self.end_word(json);
        match letter {
            ',' => self.has_comma = true,
            ':' => *json += ": ",
            '\'' | '"' => {
                self.quote = Some(letter);
                json.push('"');
            }
            '(' | '[' | '{' => {
                self.depth += 1;
                json.push(if letter == '{' { '{' } else { '[' });
            }
            _ => {
                self.depth = self.depth.saturating_sub(1);
                json.push(if letter == '}' { '}' } else { ']' });
            }
        }
    }

    fn push_quoted(&mut self, quote: char, letter: char, json: &mut String) {
        match (std::mem::take(&mut self.is_escaped), letter) {
            (false, '\\') => self.is_escaped = true,
            (false, _) if letter == quote => {
                self.quote = None;
                json.push('"');
            }
            (false, _) | (true, '\'' | '"' | '\\' | '/') => push_escaped(Some(letter), json),
            (true, 'b' | 'f' | 'n' | 'r' | 't' | 'u') => json.extend(['\\', letter]),
            (true, 'x') => *json += "\\u00",
            // Python keeps the backslash of an escape that it does not know.
            (true, _) => {
                *json += "\\\\";
                push_escaped(Some(letter), json);
            }
        }
    }

    fn end_word(&mut self, json: &mut String) {
        *json += match self.word.trim_end() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        self.word.clear();
    }
}

/// Converts a whole literal. The result is valid JSON only if the literal was valid.
pub fn to_json(literal: &str) -> String {
    let (mut reader, mut json) = (PythonReader::default(), String::new());
    for letter in literal.chars() {
        // Two words in a row are prose, and must not run together into a number.
        if letter.is_whitespace() && !reader.word.is_empty() {
            reader.end_word(&mut json);
            json.push(' ');
        }
        reader.push(letter, &mut json);
    }
    reader.end_word(&mut json);
    json + if reader.has_comma { "," } else { "" }
}

/// Appends a character as it is written within a JSON string.
pub fn push_escaped(letter: Option<char>, json: &mut String) {
    let quoted = Value::from(String::from_iter(letter)).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

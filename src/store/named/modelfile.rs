//! Reads and writes Ollama's Modelfile.
//!
//! An instruction is a word, in any case, and the rest of its line. A value that opens with `"` or
//! `"""` goes on to the first line that ends with the same, and has no escapes.

use std::fmt;

use kiln_base::{Error, Result, quoted};
use serde_json::{Value, json};

use super::parameters;
use super::settings::ModelSettings;
use crate::LocatedModel;

/// What word processors and web pages put in the place of an opening `"`.
const CURLY_QUOTES: [char; 4] = ['“', '”', '„', '‘'];

#[derive(Debug, Default, PartialEq)]
pub struct Modelfile {
    /// The model, by its path or its name, and any projectors.
    pub from: Vec<String>,
    pub adapters: Vec<String>,
    pub drafts: Vec<String>,
    pub settings: ModelSettings,
    /// The parameters that were left out, because Ollama no longer has them.
    pub deprecated: Vec<String>,
    /// The lines whose value opens with a curly quote. As in Ollama, that is a part of the value.
    pub curly_lines: Vec<usize>,
}

impl Modelfile {
    pub fn parse(text: &str) -> Result<Self> {
        let (mut modelfile, mut rest) = (Self::default(), text.trim_start());
        let (mut line, mut counted) = (1, 0);
        while !rest.is_empty() {
            let start = text.len() - rest.len();
            line += text[counted..start].matches('\n').count();
            counted = start;
            if opens_with_curly_quote(rest) {
                modelfile.curly_lines.push(line);
            }
            modelfile.instruction(&mut rest).map_err(|error| {
                let hint = (modelfile.curly_lines.last())
                    .map(|it| format!(" (line {it} has a curly quote where \" is needed)"));
                Error::Input(format!("line {line}: {error}{}", hint.unwrap_or_default()))
            })?;
            rest = rest.trim_start();
        }
        if modelfile.from.is_empty() {
            return Err(Error::Input(
                "there is no FROM line; add one with a model's path or name".into(),
            ));
        }
        modelfile.settings = modelfile.settings.normalized()?;
        Ok(modelfile)
    }

    fn instruction(&mut self, rest: &mut &str) -> Result<()> {
        if rest.starts_with('#') {
            *rest = &rest[line_end(rest, 0)..];
            return Ok(());
        }
        let (settings, name) = (&mut self.settings, word(rest));
        match &*name.to_ascii_uppercase() {
            "FROM" => self.from.push(path(name, rest)?),
            "ADAPTER" => self.adapters.push(path(name, rest)?),
            "DRAFT" => self.drafts.push(path(name, rest)?),
            "LICENSE" => settings.license.push(value(rest)?),
            "TEMPLATE" => settings.template = Some(value(rest)?),
            "SYSTEM" => settings.system = Some(value(rest)?),
            "RENDERER" => settings.renderer = Some(value(rest)?),
            "PARSER" => settings.parser = Some(value(rest)?),
            "REQUIRES" => settings.requires = Some(value(rest)?.trim_start_matches('v').into()),
            "MESSAGE" => match word(rest) {
                role @ ("system" | "user" | "assistant") => {
                    (settings.messages).push(json!({"role": role, "content": value(rest)?}))
                }
                role => {
                    let role = quoted(role);
                    return Err(Error::Input(format!(
                        "{role} is not a role; use system, user or assistant"
                    )));
                }
            },
            "PARAMETER" => match (word(rest), value(rest)?) {
                (name, _) if parameters::is_deprecated(name) => self.deprecated.push(name.into()),
                (name, text) => {
                    let slot = settings.parameters.entry(name).or_insert(Value::Null);
                    match (slot, parameters::parse(name, &text)?) {
                        (Value::Array(earlier), Value::Array(more)) => earlier.extend(more),
                        (slot, value) => *slot = value,
                    }
                }
            },
            _ => {
                return Err(Error::Input(format!(
                    "{} is not an instruction; use FROM, PARAMETER, TEMPLATE, SYSTEM, MESSAGE or \
                     ADAPTER, and put a text of several lines between \"\"\"",
                    quoted(name)
                )));
            }
        }
        Ok(())
    }

    /// The Modelfile that makes `model` again, with these settings.
    pub fn of(model: &LocatedModel, settings: ModelSettings) -> Self {
        let text = |path: &std::path::PathBuf| path.to_string_lossy().into_owned();
        Self {
            from: [&model.path]
                .into_iter()
                .chain(&model.projectors)
                .map(text)
                .collect(),
            adapters: model.adapters.iter().map(text).collect(),
            drafts: model.drafts.iter().map(text).collect(),
            settings,
            ..Self::default()
        }
    }
}

fn line_end(text: &str, from: usize) -> usize {
    text[from..]
        .find(['\n', '\r'])
        .map_or(text.len(), |at| from + at)
}

fn word<'a>(rest: &mut &'a str) -> &'a str {
    let (word, after) = rest.split_at(rest.find(char::is_whitespace).unwrap_or(rest.len()));
    *rest = after.trim_start_matches(|it: char| it.is_whitespace() && !"\r\n".contains(it));
    word
}

fn opens_with_curly_quote(mut instruction: &str) -> bool {
    let name = word(&mut instruction).to_ascii_uppercase();
    if name == "MESSAGE" || name == "PARAMETER" {
        word(&mut instruction);
    }
    !name.starts_with('#') && instruction.starts_with(CURLY_QUOTES)
}

/// An empty path would mean the Modelfile's folder, and so whatever lies in it.
fn path(instruction: &str, rest: &mut &str) -> Result<String> {
    let path = Some(value(rest)?).filter(|it| !it.trim().is_empty());
    path.ok_or_else(|| {
        Error::Input(format!(
            "{instruction} has no value; give it one on the same line"
        ))
    })
}

fn value(rest: &mut &str) -> Result<String> {
    let text = *rest;
    let quote = ["\"\"\"", "\""].into_iter().find(|it| text.starts_with(it));
    let (quote, mut start) = quote.map_or(("", 0), |quote| (quote, quote.len()));
    while start <= text.len() {
        let end = line_end(text, start);
        if let Some(last) = text[start..end].trim_end().strip_suffix(quote) {
            *rest = &text[end..];
            return Ok(text[quote.len()..start + last.len()].into());
        }
        start = end + 1;
    }
    Err(Error::Input(format!(
        "the value's {quote} is never closed; end a line with another"
    )))
}

impl fmt::Display for Modelfile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |head: &str, value: &str| {
            let is_bare = value == value.trim() && !value.contains(['\n', '\r']);
            match is_bare
                && !value.is_empty()
                && !value.starts_with('"')
                && !value.starts_with(CURLY_QUOTES)
            {
                true => writeln!(formatter, "{head} {value}"),
                false => writeln!(formatter, "{head} \"\"\"{value}\"\"\""),
            }
        };
        let settings = &self.settings;
        let texts = [
            ("FROM", &self.from[..]),
            ("ADAPTER", &self.adapters),
            ("DRAFT", &self.drafts),
            ("TEMPLATE", settings.template.as_slice()),
            ("SYSTEM", settings.system.as_slice()),
            ("RENDERER", settings.renderer.as_slice()),
            ("PARSER", settings.parser.as_slice()),
            ("REQUIRES", settings.requires.as_slice()),
        ];
        for (head, values) in texts {
            values.iter().try_for_each(|value| line(head, value))?;
        }
        for (name, value) in settings.parameter_values() {
            let text = value
                .as_str()
                .map_or_else(|| value.to_string(), String::from);
            if parameters::is_known(name) || parameters::is_deprecated(name) {
                line(&format!("PARAMETER {name}"), &text)?;
            }
        }
        for message in &settings.messages {
            let [role, content] = ["role", "content"].map(|it| message[it].as_str().unwrap_or(""));
            line(&format!("MESSAGE {}", role.escape_debug()), content)?;
        }
        settings
            .license
            .iter()
            .try_for_each(|it| line("LICENSE", it))
    }
}

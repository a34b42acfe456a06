//! The flags that constrain the output to a grammar.

use std::path::{Path, PathBuf};

use kiln_base::{Error, Result};
use kiln_text::Grammar;

use super::Outcome;

#[derive(clap::Args)]
#[command(next_help_heading = "Structured output")]
#[group(multiple = false)]
pub struct GrammarArgs {
    /// Write JSON that fits this schema; {} is any JSON
    #[arg(short, long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// The same, from a file (also -jf)
    #[arg(long, value_name = "FILE")]
    json_schema_file: Option<PathBuf>,
    /// Write text that fits this GBNF grammar
    #[arg(long, value_name = "GBNF")]
    grammar: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE")]
    grammar_file: Option<PathBuf>,
    /// Write text that this regular expression matches whole
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
}

impl GrammarArgs {
    pub fn grammar(&self) -> Outcome<Option<Grammar>> {
        if let Some(schema) = text_or_file(&self.json_schema, self.json_schema_file.as_deref())? {
            let schema = serde_json::from_str(&schema).map_err(|error| {
                Error::Input(format!("the schema is not JSON: {error}; correct it"))
            })?;
            return Ok(Some(Grammar::JsonSchema(schema)));
        }
        let gbnf = text_or_file(&self.grammar, self.grammar_file.as_deref())?;
        Ok((gbnf.map(Grammar::Gbnf)).or(self.regex.clone().map(Grammar::Regex)))
    }
}

/// Returns the value of a flag, or the content of the file that its `-file` variant names.
pub fn text_or_file(text: &Option<String>, file: Option<&Path>) -> Result<Option<String>> {
    match file {
        Some(path) => super::prompt::read_file(path).map(Some),
        None => Ok(text.clone()),
    }
}

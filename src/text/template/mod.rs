//! A model's chat template: Jinja, rendered as transformers does it, or Go, as Ollama does.

mod escape;
mod faults;
mod go;
mod jinja;
mod json;
mod namespace;
mod python;
mod source;
#[cfg(test)]
mod tests;

use kiln_base::Result;

use jinja::JinjaTemplate;

pub use escape::{Bookmark, ControlEscaper, control_tokens, separator, unescape};
pub use faults::{is_too_costly, too_many_steps, too_much_output};
pub use go::GoTemplate;
pub use json::dumps;

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// The most text that a template may render.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// One unit pays for an instruction, or for 64 bytes of data, so this bounds time and memory.
pub const MAX_STEPS: u64 = 8_000_000;

pub enum Template {
    Jinja(Box<JinjaTemplate>),
    Go(Box<GoTemplate>),
}

pub struct Rendered {
    pub text: String,
    pub steps: u64,
}

impl Template {
    /// Compiles a Jinja template.
    pub fn compile(source: &str) -> Result<Self> {
        Ok(Self::Jinja(JinjaTemplate::compile(source)?.into()))
    }

    pub fn as_go(&self) -> Option<&GoTemplate> {
        match self {
            Self::Jinja(_) => None,
            Self::Go(template) => Some(template),
        }
    }

    pub fn source(&self) -> &str {
        match self {
            Self::Jinja(template) => template.source(),
            Self::Go(template) => template.source(),
        }
    }

    /// `variables` have transformers' names and shapes, whatever the language.
    pub fn render(&self, variables: &serde_json::Value) -> Result<Rendered> {
        match self {
            Self::Jinja(template) => template.render(variables),
            Self::Go(template) => template.render(variables),
        }
    }
}

//! A model's Jinja chat template, rendered as transformers does it.

mod escape;
mod jinja;
mod json;
mod namespace;
mod python;
mod source;
#[cfg(test)]
mod tests;

pub use escape::{ControlEscaper, control_tokens, unescape};
pub use jinja::Template;
pub use json::dumps;

/// The most text that a template may render.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

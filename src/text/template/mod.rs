//! A model's Jinja chat template, rendered as transformers does it.

mod escape;
mod jinja;
mod json;
mod namespace;
mod python;
mod source;
#[cfg(test)]
mod tests;

pub use escape::{Bookmark, ControlEscaper, control_tokens, separator, unescape};
pub use jinja::{MAX_STEPS, Rendered, Template, is_too_costly, too_many_steps, too_much_output};
pub use json::dumps;

/// The most text that a template may render.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;

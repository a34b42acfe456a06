//! A model's Jinja chat template, rendered as transformers does it.

mod escape;
mod jinja;
mod json;
mod namespace;
mod python;
mod source;
#[cfg(test)]
mod tests;

pub use escape::{Shield, controls, reveal};
pub use jinja::Template;
pub use json::dumps;

//! Rewrites a GGUF model in other formats.

mod mixes;
mod recipe;

pub use recipe::{Adjustments, Recipe};

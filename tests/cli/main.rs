//! Drives the `kiln` binary as a user would.

mod errors;
mod ir;
mod logits;
mod plans;
mod real_model;
mod support;

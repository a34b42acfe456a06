//! Drives the `kiln` binary as a user would.

mod convert;
mod errors;
mod ir;
mod logits;
mod plans;
mod real_model;
mod store;
mod support;

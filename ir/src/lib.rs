//! Kiln's intermediate representation: a typed graph of model-level operations, its text form,
//! the passes over it, and the interpreter that defines what it means. It does no I/O.
//!
//! This crate is a part of `kiln-llm`, which pins its exact version. It is not an API of its own.

#![forbid(unsafe_code)]

mod allocate;
mod build;
mod expr;
mod graph;
mod infer;
mod interface;
mod interpret;
mod op;
pub mod passes;
mod step;
#[cfg(test)]
mod tests;
mod text;
mod types;
mod value;
mod verify;

pub use allocate::Allocation;
pub use expr::{Binary, Expr, Instruction, Unary};
pub use graph::{CacheRole, Graph, Layer, NamedOutput, Node};
pub use interface::{Demand, OutputSet};
pub use interpret::Interpreter;
pub use op::*;
pub use step::{FloatRows, Mark, PAGE, Position, Sequence, Step};
pub use types::{Bounds, Dim, Dtype, Rows, Symbol, Type, Window};
pub use value::Value;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{node}: {fault}")]
    Invalid { node: String, fault: String },
    #[error("line {line}: {fault}")]
    Syntax { line: usize, fault: String },
}

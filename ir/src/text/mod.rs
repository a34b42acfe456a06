//! The text form. Plans store it, so what it has once accepted it must always accept.
//!
//! ```text
//! graph = (node | "layer" ("input" | NUMBER | "output" | "draft"))* ["return" record]
//! node = NAME ("," NAME)* "=" WORD record [":" types]     one a line; `#` starts a comment
//! record = "(" [WORD "="] term ("," [WORD "="] term)* ")"
//! term = NAME | WORD | STRING | [WORD] record | "[" term ("," term)* "]"
//! ```
//!
//! A NAME starts with `%` or `@`. A field that has its default is left out. Types are for the
//! reader: the parser works them out again. A `layer` line holds for the nodes after it. `return`
//! names the outputs, as in `return(logits=%9)`; without it, the last value is the output `result`.

mod atoms;
mod dot;
mod parse;
mod print;
mod syntax;

use crate::{Op, Value};

/// The name of the output of a graph that has no `return`.
const IMPLIED_OUTPUT: &str = "result";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Term {
    Value(Value),
    /// A number or a keyword.
    Word(String),
    Text(String),
    List(Vec<Term>),
    /// A head and fields; the head and the keys may be empty.
    Record(String, Vec<(String, Term)>),
}

/// Something that an operation is made of. One description prints it, parses it and finds its
/// operands.
pub(crate) trait Field: Sized + PartialEq {
    fn to_term(&self) -> Term;

    fn from_term(term: &Term) -> Result<Self, String>;

    /// The value that a field has when the text leaves it out.
    fn implied() -> Option<Self> {
        None
    }

    fn each_value(&mut self, _visit: &mut dyn FnMut(&mut Value)) {}
}

impl Op {
    pub(crate) fn operands(&mut self) -> Vec<Value> {
        let mut operands = Vec::new();
        self.each_value(&mut |value| operands.push(*value));
        operands
    }
}

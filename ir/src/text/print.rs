//! Prints a graph.

use std::collections::HashSet;
use std::fmt::{self, Display, Formatter};

use super::parse::is_word_char;
use super::{Field, IMPLIED_OUTPUT, Term};
use crate::{Graph, Layer, Op, Param, Weight};

impl Graph {
    /// What the text form calls each value: `@` and its tensor, or `%` and its number.
    pub fn value_names(&self) -> Vec<String> {
        let mut taken = HashSet::new();
        let mut names = Vec::new();
        for node in self.nodes() {
            for value in &node.results {
                names.push(match &node.op {
                    Op::Weight(Weight { tensor, .. }) | Op::Param(Param { tensor, .. }) => {
                        let mut name = format!("@{}", tensor.replace(|c| !is_word_char(c), "_"));
                        while !taken.insert(name.clone()) {
                            name = format!("{name}.{}", value.0);
                        }
                        name
                    }
                    _ => format!("%{}", value.0),
                });
            }
        }
        names
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (names, mut layer) = (self.value_names(), Layer::default());
        for node in self.nodes() {
            if std::mem::replace(&mut layer, node.layer) != node.layer {
                match layer {
                    Layer::Input => writeln!(f, "layer input")?,
                    Layer::Block(number) => writeln!(f, "layer {number}")?,
                    Layer::Output => writeln!(f, "layer output")?,
                    Layer::Draft => writeln!(f, "layer draft")?,
                }
            }
            separated(f, &node.results, |f, value| {
                f.write_str(&names[value.index()])
            })?;
            f.write_str(" = ")?;
            term(f, &node.op.to_term(), &names)?;
            // A declaration already spells its type out.
            if !node.op.is_leaf() || self[node.results[0]].rows().is_some() {
                f.write_str(" : ")?;
                separated(f, &node.results, |f, &value| self[value].fmt(f))?;
            }
            writeln!(f)?;
        }
        if matches!(self.outputs(), [only] if only.name == IMPLIED_OUTPUT && only.value.index() + 1 == self.value_count())
        {
            return Ok(());
        }
        f.write_str("return(")?;
        separated(f, self.outputs(), |f, output| {
            write!(f, "{}={}", output.name, names[output.value.index()])
        })?;
        writeln!(f, ")")
    }
}

fn separated<T>(
    f: &mut Formatter,
    items: &[T],
    each: impl Fn(&mut Formatter, &T) -> fmt::Result,
) -> fmt::Result {
    for (index, item) in items.iter().enumerate() {
        f.write_str(if index > 0 { ", " } else { "" })?;
        each(f, item)?;
    }
    Ok(())
}

fn term(f: &mut Formatter, shown: &Term, names: &[String]) -> fmt::Result {
    match shown {
        Term::Value(value) => f.write_str(&names[value.index()]),
        Term::Word(word) => f.write_str(word),
        Term::Text(text) => write!(f, "\"{text}\""),
        Term::List(items) if matches!(items[..], [Term::Record(..), _, ..]) => {
            writeln!(f, "[")?;
            for item in items {
                f.write_str("    ")?;
                term(f, item, names)?;
                writeln!(f, ",")?;
            }
            f.write_str("]")
        }
        Term::List(items) => {
            f.write_str("[")?;
            separated(f, items, |f, item| term(f, item, names))?;
            f.write_str("]")
        }
        Term::Record(head, fields) => {
            write!(f, "{head}(")?;
            separated(f, fields, |f, (key, field)| {
                write!(f, "{key}{}", if key.is_empty() { "" } else { "=" })?;
                term(f, field, names)
            })?;
            f.write_str(")")
        }
    }
}

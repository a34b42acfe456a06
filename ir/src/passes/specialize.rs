//! Cuts a graph down to the inputs and outputs that one use of it needs.
//!
//! A model is lowered once, with every input and head that it has. The graph that generates and the
//! one that embeds are both cut from that, so neither pays for what only the other uses.

use super::Rebuild;
use super::simplify::{fold, remove_dead};
use crate::{Error, Expr, FloatInput, Graph, Input, Map, Op, Result};

/// Keeps the [`FloatInput`] inputs and the outputs with these names. The outputs
/// come in the given order. Any other input of floats becomes zero, as in a step that leaves it
/// out. Without [`FloatInput::EMBEDDINGS`] there are no media, so a decoder loses its spans.
pub fn specialize(graph: &Graph, floats: &[&str], outputs: &[&str]) -> Result<Graph> {
    let missing = |kind: &str, name: &str| Error::Invalid {
        node: "the graph".into(),
        fault: format!("it has no {kind} `{name}`"),
    };
    let is_input = |name: &&&str| graph.float_inputs().any(|input| input.name == **name);
    if let Some(name) = floats.iter().find(|name| !is_input(name)) {
        return Err(missing("input", name));
    }
    let has_only_tokens = !floats.contains(&FloatInput::EMBEDDINGS);
    let constant = |op: &Op| match op {
        Op::FloatInput(input) if !floats.contains(&&*input.name) => Some(0.0),
        Op::Input(Input::IsToken) if has_only_tokens => Some(1.0),
        _ => None,
    };
    let mut out = Rebuild::new(graph);
    for node in graph.nodes() {
        out.new.enter(node.layer);
        let mut op = out.rename(&node.op)?;
        if let Op::Attention(op) = &mut op {
            op.spans.take_if(|_| has_only_tokens && !op.bidirectional);
        }
        if let Op::Map(Map { expr }) = &mut op
            && node
                .operands
                .iter()
                .any(|&value| constant(graph.op_of(value)).is_some())
        {
            let folded = expr.rewrite(&mut |term| match term {
                Expr::Value(value) => constant(out.new.op_of(value)).map_or(term, Expr::Const),
                term => fold(term),
            });
            // A map takes its shape from its operands, so one of that shape has to remain.
            let has_shape = |&value: &crate::Value| out.new[value] == graph[node.results[0]];
            match folded {
                Expr::Value(same) if has_shape(&same) => {
                    out.bind(&node.results, &[same]);
                    continue;
                }
                folded if folded.values().iter().any(has_shape) => *expr = folded,
                _ => {}
            }
        }
        out.define(&node.results, op)?;
    }
    for name in outputs {
        let index = graph
            .output_index(name)
            .ok_or_else(|| missing("output", name))?;
        let value = out.value(graph.outputs()[index].value)?;
        out.new.declare_output(name, value)?;
    }
    let specialized = remove_dead(&out.new)?;
    specialized.verify()?;
    Ok(specialized)
}

//! Selects the output rows as early as possible.
//!
//! After the last attention no token affects another, so the rest of the last layer and the output
//! matrix need only the rows whose logits are wanted: in a prefill, one or none.

use std::collections::HashMap;

use super::{Rebuild, users};
use crate::{Dim, Dtype, Epilogue, Graph, Node, Op, Result, Symbol, Type, Value};

pub(super) fn to_outputs(graph: &Graph) -> Result<Graph> {
    let (nodes, users) = (graph.nodes(), users(graph));
    let has_tokens = |v: Value| {
        graph[v]
            .rows()
            .is_some_and(|r| r.count.symbol == Symbol::Tokens)
    };

    // A node can be narrowed if it works row by row and only its output rows are ever read.
    let mut narrow = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        let mut readers = node.results.iter().flat_map(|value| &users[value.index()]);
        narrow[index] = is_row_wise(graph, node)
            && has_tokens(node.results[0])
            && !node.results.iter().any(|&value| graph.is_output(value))
            && readers.all(|&user| narrow[user] || matches!(nodes[user].op, Op::Select(_)));
    }
    let needs_select = |value: Value| has_tokens(value) && !narrow[graph.producer(value)];
    let can_select = |value: Value| matches!(graph[value], Type::Rows(r) if (r.dtype, r.count) == (Dtype::F32, Dim::TOKENS));
    let narrowed = nodes.iter().zip(&narrow).filter(|(_, narrow)| **narrow);
    let mut inputs = narrowed.flat_map(|(node, _)| node.operands.iter().copied());
    if inputs.any(|value| needs_select(value) && !can_select(value)) {
        return Ok(graph.clone());
    }

    let mut out = Rebuild::new(graph);
    let mut selected = HashMap::new();
    for (node, &is_narrow) in nodes.iter().zip(&narrow) {
        match &node.op {
            op if op.is_leaf() => {}
            Op::Select(op) if narrow[graph.producer(op.x)] => {
                let x = out.value(op.x)?;

                out.bind(&node.results, &[x]);
            }
            op if is_narrow => {
                out.new.enter(node.layer);
                let op = out.rename_by(op, |out, old| {
                    let new = out.value(old)?;
                    if needs_select(old) && !selected.contains_key(&old) {
                        selected.insert(old, out.new.select_outputs(new)?);
                    }
                    Ok(selected.get(&old).copied().unwrap_or(new))
                })?;
                out.define(&node.results, op)?;
            }
            _ => out.copy(node)?,
        }
    }
    // Each selection added its own `Input::Outputs` node, and this merges them.
    super::simplify::merge_common(&out.finish()?)
}

fn is_row_wise(graph: &Graph, node: &Node) -> bool {
    let only_maps = |epilogue: &Epilogue| epilogue.rope.is_none() && epilogue.store.is_none();
    match &node.op {
        Op::Map(_) | Op::Slice(_) | Op::Concat(_) | Op::Route(_) => true,
        Op::Sinkhorn(_) | Op::Mean(_) => true,
        Op::Mix(op) => only_maps(&op.epilogue),
        Op::Norm(op) => only_maps(&op.epilogue),
        Op::Sum(op) => only_maps(&op.epilogue),
        Op::MatMul(op) => op.branches.iter().all(|branch| only_maps(&branch.epilogue)),
        Op::Gather(op) => only_maps(&op.epilogue) && !graph.op_of(op.rows).is_leaf(),
        _ => false,
    }
}

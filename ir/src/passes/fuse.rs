//! Fusion. A dense layer ends as five nodes: norm + QKV + RoPE + cache writes; attention; output
//! projection + residual; norm + gate + up + activation; down + residual.

use std::collections::HashMap;

use super::{Rebuild, users};
use crate::*;

/// A graph's nodes, free to be edited and removed. Values keep their old numbers and types, and a
/// fused node takes over the results of those that it absorbed.
struct Fuser<'a> {
    graph: &'a Graph,
    nodes: Vec<Option<Node>>,
    users: Vec<Vec<usize>>,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph) -> Self {
        let computed = |node: &Node| (!node.op.is_leaf()).then(|| node.clone());
        Self {
            graph,
            nodes: graph.nodes().iter().map(computed).collect(),
            users: users(graph),
        }
    }

    fn finish(self) -> Result<Graph> {
        let mut out = Rebuild::new(self.graph);
        (self.nodes.iter().flatten()).try_for_each(|node| out.copy(node))?;
        out.finish()
    }

    /// The operation behind `value`, if that is all it computes and one node alone reads it.
    fn private(&self, value: Value) -> Option<&Op> {
        let node = self.nodes[self.graph.producer(value)].as_ref()?;
        let is_unread_state =
            |v: &Value| self.graph[*v].is_state() && self.users[v.index()].is_empty();
        let is_private = node.results[0] == value
            && !matches!(&node.op, Op::MatMul(op) if op.branches.len() > 1)
            && self.users[value.index()].len() == 1;
        (is_private && node.results[1..].iter().all(is_unread_state)).then_some(&node.op)
    }

    /// Puts `op` in the place of node `index`, having absorbed the producers of `values`.
    fn replace(&mut self, index: usize, op: Op, values: &[Value]) {
        let mut further_results = Vec::new();
        for &value in values {
            let producer = self.nodes[self.graph.producer(value)].take();
            further_results.extend(producer.iter().flat_map(|node| &node.results[1..]));
        }
        if let Some(node) = &mut self.nodes[index] {
            node.op = op;
            node.results.extend::<Vec<Value>>(further_results);
        }
    }
}

/// Moves maps, rotations and cache writes into the node that computes their operand.
pub(super) fn epilogues(graph: &Graph) -> Result<Graph> {
    let mut fuser = Fuser::new(graph);
    for (index, node) in graph.nodes().iter().enumerate() {
        match node.op {
            Op::Map(Map { ref expr }) => fuse_map(&mut fuser, index, expr.clone()),
            Op::Rope(Rope { x, by }) => place(&mut fuser, index, x, |epilogue| {
                epilogue.rope.replace(by).is_none()
            }),
            Op::Write(Write { x, cache }) => place(&mut fuser, index, x, |epilogue| {
                epilogue.store.replace(cache).is_none()
            }),
            _ => {}
        }
    }
    fuser.finish()
}

/// Lets `edit` add to the epilogue that computes `x`; it says whether there was room.
fn place(fuser: &mut Fuser, index: usize, x: Value, edit: impl FnOnce(&mut Epilogue) -> bool) {
    let mut op = match fuser.private(x) {
        Some(Op::MatMul(op)) if op.stack != Stack::Single => return,
        Some(Op::Conv(_)) | None => return,
        Some(op) => op.clone(),
    };
    if op.epilogue_mut().is_some_and(edit) {
        fuser.replace(index, op, &[x]);
    }
}

fn substitute(expr: &Expr, leaf: Expr, with: &Expr) -> Expr {
    expr.rewrite(&mut |term| if term == leaf { with.clone() } else { term })
}

fn fuse_map(fuser: &mut Fuser, index: usize, mut expr: Expr) {
    let graph = fuser.graph;
    let shape = graph[graph.nodes()[index].results[0]];
    // The latest value is tried first, so that work moves as little as possible down the graph.
    let candidates = |expr: &Expr| {
        let mut values = expr.values();
        values.retain(|&value| graph[value] == shape);
        values.sort_by(|a, b| b.cmp(a));
        values
    };

    for value in candidates(&expr) {
        if let Some(Op::Map(inner)) = fuser.private(value) {
            let inlined = substitute(&expr, value.into(), &inner.expr);
            if inlined.is_within_limits() {
                expr = inlined;
                fuser.replace(index, Map { expr: expr.clone() }.into(), &[value]);
            }
        }
    }

    let open = |value: Value| {
        let mut op = fuser.private(value)?.clone();
        let epilogue = op
            .epilogue_mut()
            .filter(|epilogue| epilogue.rope.is_none())?;
        let computes = epilogue.map.clone().unwrap_or(Expr::Raw(0));
        Some((value, op, computes))
    };
    let mut producers = candidates(&expr).into_iter().filter_map(open);
    let Some((value, mut op, computes)) = producers.next() else {
        return;
    };
    let mut absorbed = vec![value];
    let gate = producers.find_map(|(value, gate, computes)| {
        Some((value, gate_weight(graph, &op, &gate)?, computes))
    });
    if let (Some((gate, weight, gate_computes)), Op::MatMul(matmul)) = (gate, &mut op) {
        matmul.branches[0].weights.insert(0, weight);
        let second = substitute(&computes, Expr::Raw(0), &Expr::Raw(1));
        expr = substitute(&expr, value.into(), &second);
        expr = substitute(&expr, gate.into(), &gate_computes);
        absorbed.push(gate);
    } else {
        expr = substitute(&expr, value.into(), &computes);
    }
    if let (true, Some(epilogue)) = (expr.is_within_limits(), op.epilogue_mut()) {
        epilogue.map = Some(expr);
        fuser.replace(index, op, &absorbed);
    }
}

/// The weight of `gate`, if it and `op` are single products of one input, as gate and up are.
fn gate_weight(graph: &Graph, op: &Op, gate: &Op) -> Option<Value> {
    let (Op::MatMul(a), Op::MatMul(b)) = (op, gate) else {
        return None;
    };
    match (&a.branches[0].weights[..], &b.branches[0].weights[..]) {
        (&[own], &[gate]) if same_input(graph, a, b) && graph[own] == graph[gate] => Some(gate),
        _ => None,
    }
}

fn same_input(graph: &Graph, a: &MatMul, b: &MatMul) -> bool {
    let cols = |op: &MatMul| graph[op.branches[0].weights[0]].width();
    (a.x, a.norm, a.stack, cols(a)) == (b.x, b.norm, b.stack, cols(b))
}

/// Makes the products of one input, such as Q, K and V, branches of one node.
pub(super) fn siblings(graph: &Graph) -> Result<Graph> {
    let mut fuser = Fuser::new(graph);
    // For each input, the last product of it that is still a node of its own.
    let mut last: HashMap<Value, usize> = HashMap::new();
    for (index, node) in graph.nodes().iter().enumerate() {
        let Op::MatMul(op) = &node.op else { continue };
        let host = *last.entry(op.x).or_insert(index);
        let is_ready =
            |&value: &Value| graph.producer(value) < host || graph.op_of(value).is_leaf();
        if let Some(Node {
            op: Op::MatMul(merged),
            results,
            ..
        }) = &mut fuser.nodes[host]
            && host != index
            && same_input(graph, merged, op)
            && merged.branches.len() + op.branches.len() <= MatMul::MAX_BRANCHES
            && node.operands.iter().all(is_ready)
            && !results
                .iter()
                .chain(&node.results)
                .any(|&value| graph.is_output(value))
        {
            merged.branches.extend(op.branches.iter().cloned());
            results.extend(&node.results);
            fuser.nodes[index] = None;
        } else {
            last.insert(op.x, index);
        }
    }
    fuser.finish()
}

/// Moves a norm into the matrix products that read it, if nothing else does.
pub(super) fn norms(graph: &Graph) -> Result<Graph> {
    let mut fuser = Fuser::new(graph);
    for (index, node) in graph.nodes().iter().enumerate() {
        let Op::Norm(norm) = &node.op else { continue };
        let (normed, users) = (node.results[0], &fuser.users[node.results[0].index()]);
        let takes_it = |&user: &usize| {
            let Node { op, operands, .. } = &graph.nodes()[user];
            let is_input = matches!(op, Op::MatMul(op)
                if op.x == normed && op.norm.is_none() && op.stack != Stack::Heads);
            is_input && !operands[1..].contains(&normed)
        };
        let is_plain = norm.by.group.is_none() && norm.epilogue == Epilogue::default();
        if !is_plain || users.is_empty() || graph.is_output(normed) || !users.iter().all(takes_it) {
            continue;
        }
        for &user in users {
            if let Some(Node {
                op: Op::MatMul(op), ..
            }) = &mut fuser.nodes[user]
            {
                (op.x, op.norm) = (norm.x, Some(norm.by));
            }
        }
        fuser.nodes[index] = None;
    }
    fuser.finish()
}

//! Constant folding, common subexpressions and dead code.

use std::collections::HashMap;

use super::Rebuild;
use crate::{Binary, Expr, Graph, Map, Op, Result, Value};

/// Evaluates what is constant in each map, and removes a map that then does nothing.
pub(super) fn fold_constants(graph: &Graph) -> Result<Graph> {
    let mut out = Rebuild::new(graph);
    for node in graph.nodes() {
        out.new.enter(node.layer);
        let mut op = out.rename(&node.op)?;
        if let Op::Map(Map { expr }) = &mut op {
            *expr = expr.rewrite(&mut fold);
            if let Expr::Value(same) = *expr {
                out.bind(&node.results, &[same]);
                continue;
            }
        }
        out.define(&node.results, op)?;
    }
    out.finish()
}

/// Folds one term, whose arguments are folded already.
pub(super) fn fold(term: Expr) -> Expr {
    use Binary::{Add, Div, Mul, Sub};
    use Expr::Const;
    let finite = |number: f32| number.is_finite().then_some(Const(number));
    let folded = match &term {
        Expr::Unary(function, x) => match **x {
            Const(x) => finite(function.eval(x)),
            _ => None,
        },
        Expr::Binary(function, a, b) => match (function, &**a, &**b) {
            (_, &Const(a), &Const(b)) => finite(function.eval(a, b)),
            (Add | Sub, x, Const(0.0)) | (Mul | Div, x, Const(1.0)) => Some(x.clone()),
            // Constants go to the right, where the other rules look for them.
            (Add | Mul, Const(_), _) => Some(fold(Expr::Binary(*function, b.clone(), a.clone()))),
            (Mul, Expr::Binary(Mul, x, inner), &Const(outer)) => match **inner {
                Const(inner) => finite(inner * outer).map(|both| fold(*x.clone() * both)),
                _ => None,
            },
            _ => None,
        },
        _ => None,
    };
    folded.unwrap_or(term)
}

/// Common subexpression elimination: keeps one of each set of equal nodes, such as the layers' RoPE
/// angles or a tied embedding.
pub(super) fn merge_common(graph: &Graph) -> Result<Graph> {
    let mut out = Rebuild::new(graph);
    let mut seen: HashMap<String, Vec<Value>> = HashMap::new();
    for node in graph.nodes() {
        out.new.enter(node.layer);
        let op = out.rename(&node.op)?;
        // Two states of one shape are still two states.
        let is_unique = |&value: &Value| graph[value].is_state();
        // A draft head runs without the model, so the two share only leaves.
        let key = format!("{op:?} {}", node.is_draft() && !op.is_leaf());
        match seen.get(&key) {
            Some(same) if !node.results.iter().any(is_unique) => out.bind(&node.results, same),
            _ => drop(seen.insert(key, out.define(&node.results, op)?)),
        }
    }
    out.finish()
}

/// Removes what no output depends on.
pub(super) fn remove_dead(graph: &Graph) -> Result<Graph> {
    let mut live = vec![false; graph.nodes().len()];
    for output in graph.outputs() {
        live[graph.producer(output.value)] = true;
    }
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if live[index] {
            (node.operands.iter()).for_each(|&value| live[graph.producer(value)] = true);
        }
    }
    let mut out = Rebuild::new(graph);
    for (node, _) in graph.nodes().iter().zip(live).filter(|(_, live)| *live) {
        out.new.enter(node.layer);
        out.copy(node)?;
    }
    out.finish()
}

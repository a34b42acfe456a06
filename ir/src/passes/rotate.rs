//! Rotates keys and values before they are quantised, as QuaRot does (Ashkboos et al., 2024).
//!
//! A few channels of a key are far larger than the rest, and set the scale of their whole block. A
//! Hadamard transform spreads them over all the channels. It is orthogonal, so scores stay the same
//! if the queries are rotated too, and rotating attention's result undoes that of the values.

use std::collections::HashMap;

use super::Rebuild;
use crate::{CacheRole, Graph, Hadamard, Op, Result, Type, Value, Write};

/// Rotates each cache of an unfused graph whose role `is_quantized`, if its heads allow it.
pub fn rotate_caches(graph: &Graph, is_quantized: impl Fn(CacheRole) -> bool) -> Result<Graph> {
    let sizes = sizes(graph, is_quantized);
    let size_for = |cache: Value| sizes.get(&graph.state_origin(cache)).copied();
    // The operand that a node wants rotated: what it writes, or its queries.
    let wanted = |op: &Op| match op {
        Op::Write(Write { x, cache }) => Some((*x, size_for(*cache)?)),
        op => reads(op).and_then(|it| Some((it.q, size_for(it.keys[0])?))),
    };
    let (nodes, mut out) = (graph.nodes(), Rebuild::new(graph));
    let mut rotated = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        out.new.enter(node.layer);
        let mut op = out.rename(&node.op)?;
        if let Some(own) = wanted(&node.op) {
            // A layer's transforms stand together, so that a GPU runs them in one dispatch.
            let ahead = nodes[index..].iter().take(LOOKAHEAD);
            let ahead = ahead.take_while(|it| it.layer == node.layer);
            for (old, size) in ahead.filter_map(|it| wanted(&it.op)) {
                if graph.producer(old) < index && !rotated.contains_key(&(old, size)) {
                    let x = out.value(old)?;
                    rotated.insert((old, size), out.new.add(Hadamard { x, size })?);
                }
            }
            match &mut op {
                Op::Write(op) => op.x = rotated[&own],
                Op::Attention(op) => op.q = rotated[&own],
                Op::SparseAttention(op) => op.q = rotated[&own],
                _ => unreachable!("no other node wants a rotation"),
            }
        }
        let x = out.define(&node.results, op)?[0];
        if let Some(size) = reads(&node.op).and_then(|it| size_for(it.values[0])) {
            let restored = out.new.add(Hadamard { x, size })?;
            out.bind(&node.results, &[restored]);
        }
    }
    let graph = out.finish()?;
    graph.verify().map(|()| graph)
}

/// How many nodes after the write of a layer's keys its attention is looked for.
const LOOKAHEAD: usize = 8;

/// What an attention node reads.
struct Reads {
    q: Value,
    keys: Vec<Value>,
    values: Vec<Value>,
    value_dim: usize,
}

fn reads(op: &Op) -> Option<Reads> {
    let (q, value_dim, (keys, values)) = match op {
        Op::Attention(op) => (op.q, op.value_dim, (vec![op.keys], vec![op.values])),
        Op::SparseAttention(op) => {
            let sets = op.sets.iter().map(|set| (set.keys, set.values));
            (op.q, op.value_dim, sets.unzip())
        }
        _ => return None,
    };
    Some(Reads {
        q,
        keys,
        values,
        value_dim,
    })
}

/// The size of the transform for each cache that gets one, by its declaration. Caches that meet one
/// query, or that add to one result, form a class and get the same.
fn sizes(graph: &Graph, is_quantized: impl Fn(CacheRole) -> bool) -> HashMap<Value, usize> {
    let mut parents = HashMap::new();
    let root = |parents: &HashMap<Value, Value>, cache: Value| {
        let chain = std::iter::successors(Some(cache), |it| parents.get(it).copied());
        chain.last().unwrap_or(cache)
    };
    // Each cache, with a length that its transform has to divide.
    let mut limits = Vec::new();
    for node in graph.nodes() {
        let reads = reads(&node.op);
        for &cache in &node.operands {
            if let Type::Cache { dim, .. } = graph[cache] {
                // An indexer's queries, or a fused write, would be left as they are.
                let is_known = reads.is_some() || matches!(node.op, Op::Write(_));
                limits.push((graph.state_origin(cache), if is_known { dim } else { 1 }));
            }
        }
        let Some(reads) = reads else { continue };
        limits.push((graph.state_origin(reads.values[0]), reads.value_dim));
        for pair in reads.keys.windows(2).chain(reads.values.windows(2)) {
            let [a, b] = [pair[0], pair[1]].map(|it| root(&parents, graph.state_origin(it)));
            parents.extend((a != b).then_some((a.max(b), a.min(b))));
        }
    }
    let mut classes = HashMap::new();
    for &(cache, len) in &limits {
        let class = classes.entry(root(&parents, cache));
        let (size, is_wanted) = class.or_insert((*Hadamard::SIZES.end(), false));
        *size = (1 << len.trailing_zeros()).min(*size);
        *is_wanted |= is_quantized(graph.cache_role(cache));
    }
    let size_of = |&(cache, _): &(Value, usize)| {
        let (size, is_wanted) = classes[&root(&parents, cache)];
        (is_wanted && Hadamard::SIZES.contains(&size)).then_some((cache, size))
    };
    limits.iter().filter_map(size_of).collect()
}

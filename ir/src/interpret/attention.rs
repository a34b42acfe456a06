//! The definition of attention.

use super::{Array, Interpreter, dot, softmax};
use crate::{Attention, Step, Type};

impl Interpreter<'_> {
    pub(super) fn attention(&self, op: &Attention, step: &Step) -> Array {
        let Type::Cache { heads, dim, window } = self.graph[op.keys] else {
            unreachable!("keys are a cache")
        };
        let gqa_group = self.graph[op.q].width() / dim / heads;
        let mut result = Array::new();
        for sequence in &step.sequences {
            for (row, position) in sequence.tokens() {
                let span = op.spans.map(|spans| &self.array(spans)[row]);
                let span = span.map(|span| span[0] as usize..span[1] as usize);
                let seen = op.visible(window, position, sequence.end(), span);
                let entries = |cache, head: usize| {
                    let dim = self.graph[cache].width() / heads;
                    let entry = move |at| &self.state[&self.entry(cache, step, sequence, at)];
                    seen.clone()
                        .map(move |at| &entry(at)[head / gqa_group * dim..][..dim])
                };
                let mut out = Vec::new();
                for (head, q) in self.array(op.q)[row].chunks(dim).enumerate() {
                    let cap =
                        |score: f32| op.soft_cap.map_or(score, |cap| cap * (score / cap).tanh());
                    let scores = entries(op.keys, head).map(|key| cap(op.scale * dot(q, key)));
                    let sink = op.sinks.map(|sinks| self.vector(sinks)[head]);
                    let weights = softmax(&scores.chain(sink).collect::<Vec<_>>());
                    let mut mixed = vec![0.0; op.value_dim];
                    for (value, weight) in entries(op.values, head).zip(weights) {
                        (mixed.iter_mut().zip(value)).for_each(|(sum, v)| *sum += weight * v);
                    }
                    out.extend(mixed);
                }
                result.push(out);
            }
        }
        result
    }
}

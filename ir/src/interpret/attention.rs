//! The definition of attention.

use super::{Array, Interpreter, dot, weighted_sum};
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
                    let slope = op.alibi_slope(head, heads * gqa_group).unwrap_or(0.0);
                    let score = |(key, at): (&[f32], usize)| {
                        let entry = Attention::bucket(position, at) * heads * gqa_group + head;
                        let bias = (op.relative_bias).map_or(0.0, |bias| self.vector(bias)[entry]);
                        cap(op.scale * dot(q, key)) - slope * position.abs_diff(at) as f32 + bias
                    };
                    let scores = entries(op.keys, head).zip(seen.clone()).map(score);
                    let sink = op.sinks.map(|sinks| self.vector(sinks)[head]);
                    let scores: Vec<_> = scores.chain(sink).collect();
                    out.extend(weighted_sum(
                        &scores,
                        entries(op.values, head),
                        op.value_dim,
                    ));
                }
                result.push(out);
            }
        }
        result
    }
}

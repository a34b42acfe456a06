//! The definitions of indexers and sparse attention.

use super::route::ranked;
use super::{Array, Interpreter, dot, weighted_sum};
use crate::{Indexer, Op, Scoring, Sequence, SparseAttention, Step, Type, Value};

impl Interpreter<'_> {
    /// Calls `token` with the row, the sequence and the position of each token.
    fn each_token(step: &Step, token: impl Fn(usize, &Sequence, usize) -> Vec<f32>) -> Array {
        let sequences = step.sequences.iter();
        let tokens = sequences.flat_map(|it| it.tokens().map(move |(row, at)| (row, it, at)));
        tokens.map(|(row, it, at)| token(row, it, at)).collect()
    }

    pub(super) fn indexer(&self, op: &Indexer, step: &Step) -> Array {
        let dim = self.graph[op.keys].width();
        Self::each_token(step, |row, sequence, position| {
            let heads: Vec<_> = self.array(op.q)[row].chunks(dim).collect();
            let product = |head: usize, at| {
                let key = &self.state[&self.entry(op.keys, step, sequence, at)];
                dot(heads[head], key)
            };
            let weight = |head: usize| op.weights.map_or(1.0, |it| self.array(it)[row][head]);
            let count = op.candidates(position);
            let score = |list: usize, block: usize| {
                let (first, last) = (block * op.block, (block + 1) * op.block - 1);
                match op.scoring {
                    _ if block + op.local >= count => f32::INFINITY,
                    Scoring::Lightning => (0..heads.len())
                        .map(|head| weight(head) * product(head, last).max(0.0))
                        .fold(0.0, |sum, term| sum + term),
                    Scoring::BlockMax => (first..=last.min(position))
                        .map(|at| product(list, at))
                        .fold(f32::MIN, f32::max),
                }
            };
            let list = |list| {
                let scores: Vec<_> = (0..count).map(|block| score(list, block)).collect();
                let mut picks = ranked(&scores);
                picks.resize(op.top, Indexer::NONE as usize);
                picks.sort();
                picks.into_iter().map(|block| block as f32)
            };
            (0..op.lists(heads.len())).flat_map(list).collect()
        })
    }

    /// The list of picks of one KV head.
    fn picks(&self, picks: Value, row: usize, head: usize) -> Vec<u32> {
        let Op::Indexer(indexer) = self.graph.op_of(picks) else {
            unreachable!("only an indexer picks")
        };
        let lists: Vec<_> = self.array(picks)[row].chunks(indexer.top).collect();
        let list = lists[head % lists.len()].iter();
        list.map(|&block| block as u32).collect()
    }

    pub(super) fn sparse_attention(&self, op: &SparseAttention, step: &Step) -> Array {
        Self::each_token(step, |row, sequence, position| {
            let (heads, dim, _) = self.cache_shape(op.sets[0].keys);
            let queries = self.array(op.q)[row].chunks(dim);
            let gqa_group = queries.len() / heads;
            let attend = |(head, q): (usize, &[f32])| {
                let (mut scores, mut values, own) = (Vec::new(), Vec::new(), head / gqa_group);
                for set in &op.sets {
                    let picks = set.picks.map(|picks| self.picks(picks, row, own));
                    let list = set.list(self.cache_shape(set.keys).2, position, picks.as_deref());
                    for at in (0..list.entries()).filter_map(|entry| list.get(entry)) {
                        let entry = |cache| {
                            let all = &self.state[&self.entry(cache, step, sequence, at)];
                            &all[own * (all.len() / heads)..]
                        };
                        scores.push(op.scale * dot(q, entry(set.keys)));
                        values.push(entry(set.values));
                    }
                }
                scores.extend(op.sinks.map(|sinks| self.vector(sinks)[head]));
                weighted_sum(&scores, values, op.value_dim)
            };
            queries.enumerate().flat_map(attend).collect()
        })
    }

    fn cache_shape(&self, cache: Value) -> (usize, usize, crate::Window) {
        match self.graph[cache] {
            Type::Cache { heads, dim, window } => (heads, dim, window),
            _ => unreachable!("keys are a cache"),
        }
    }
}

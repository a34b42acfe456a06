//! Decides where to cut a step, so that the stages of a split finish it soonest.
//!
//! As in GPipe, a stage works on one micro-batch while the next stage works on the one before. But
//! each micro-batch reads the weights again, so a cut gains only where the time grows with the
//! tokens: in a prompt's arithmetic, and in a batch's KV caches, recurrent states and experts. The
//! estimate here weighs one against the other. Its unit is the time that a GPU takes to read a
//! byte, and it takes all the GPUs to be equally fast. The constants are rough figures for
//! desktop cards, and have not been timed.

use std::collections::HashSet;
use std::ops::Range;

use kiln_formats::quant::Format;
use kiln_ir::{Attention, Bounds, Dim, Graph, MatMul, Op, Stack, Step, Type, Window};

use crate::micro_batch::{outputs_in, sequences_in};
use crate::segment::Segment;
use crate::state::CacheTypes;

/// The multiply-adds that a GPU does in the time that it reads a byte.
const MULTIPLY_ADDS_PER_BYTE: f64 = 64.0;
/// The bytes that a GPU reads in the time that it sends one to the host.
const READBACK_COST: f64 = 64.0;
/// The tokens in a GEMM's tile. A sequence is cut only into micro-batches of whole tiles.
const TILE: usize = 64;
/// More would gain little, since with this many, two stages are both busy nine tenths of the time.
const MAX_MICRO_BATCHES: usize = 16;
/// The estimate leaves out dispatches and submissions, so a cut has to promise this much.
const MIN_SPEEDUP: f64 = 1.1;

/// A route whose stages can work on different micro-batches at once.
pub struct Pipeline {
    stages: Vec<StageCost>,
    /// Whether no token attends to a later one, so that a sequence can be cut.
    is_causal: bool,
    /// The bytes in a row of the first output.
    row_bytes: usize,
}

/// What the time of one segment depends on. Layers that scale alike are summed, which keeps an
/// estimate cheap enough for every step.
#[derive(Default)]
struct StageCost {
    /// The matrix products, by their rows and the number of experts that each row chooses from.
    products: Vec<((Dim, usize), Work)>,
    /// The work of attending to one position, by window.
    attention: Vec<(Window, Work)>,
    /// The recurrent state of one sequence.
    recurrence: Work,
}

/// The bytes that are read once, and the arithmetic for each row that uses them.
#[derive(Clone, Copy, Default)]
struct Work {
    bytes: usize,
    multiply_adds: usize,
}

impl Pipeline {
    /// Returns `None` for a route that has to run whole steps. Each segment of `route` comes with
    /// the index of its stage.
    pub fn new(
        graph: &Graph,
        route: &[(usize, Segment)],
        cache_types: CacheTypes,
        is_asynchronous: impl Fn(usize) -> bool,
    ) -> Option<Self> {
        let (mut stages, mut visited) = (Vec::new(), HashSet::new());
        for (stage, segment) in route {
            // A stage keeps its activations between its segments, where another micro-batch would
            // overwrite them. Streamed weights would be uploaded once for each micro-batch.
            if !visited.insert(stage) || segment.is_streamed {
                return None;
            }
            let cost = StageCost::of(graph, segment, cache_types);
            if is_asynchronous(*stage) {
                stages.push(cost);
            } else if !cost.products.is_empty() {
                // The CPU may look up embeddings. With more, it sets the pace, and a cut would only
                // make it read its weights again.
                return None;
            }
        }
        (stages.len() > 1).then(|| Self {
            stages,
            is_causal: !(graph.nodes().iter())
                .any(|node| matches!(&node.op, Op::Attention(op) if op.bidirectional)),
            row_bytes: 4 * graph[graph.outputs()[0].value].width(),
        })
    }

    /// Returns the rows of each micro-batch, or `None` if the step is better left whole.
    pub fn plan(&self, step: &Step) -> Option<Vec<Range<usize>>> {
        // The outputs of the micro-batches are joined end to end.
        if !step.outputs.is_sorted() {
            return None;
        }
        let tokens = step.tokens.len();
        let (time, best) = (2..=MAX_MICRO_BATCHES.min(tokens))
            .map(|count| self.divide(step, tokens.div_ceil(count)))
            .map(|batches| (self.makespan(step, &batches), batches))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        let whole = self.makespan(step, std::slice::from_ref(&(0..tokens)));
        (time * MIN_SPEEDUP < whole).then_some(best)
    }

    /// Divides a step into micro-batches of at least `size` tokens, but for the last.
    fn divide(&self, step: &Step, size: usize) -> Vec<Range<usize>> {
        let tokens = step.tokens.len();
        if self.is_causal && step.spans.is_empty() && size >= TILE {
            let size = size.next_multiple_of(TILE);
            let starts = (0..tokens).step_by(size);
            return starts.map(|at| at..tokens.min(at + size)).collect();
        }
        let (mut batches, mut start) = (Vec::new(), 0);
        for end in step.sequences.iter().map(|sequence| sequence.rows.end) {
            if end - start >= size || end == tokens {
                batches.push(start..end);
                start = end;
            }
        }
        batches
    }

    /// Estimates the time from the start of the first micro-batch to the end of the last.
    fn makespan(&self, step: &Step, batches: &[Range<usize>]) -> f64 {
        let mut busy_until = vec![0.0; self.stages.len()];
        for rows in batches {
            let mut ready = 0.0;
            for (stage, busy_until) in self.stages.iter().zip(&mut busy_until) {
                ready = stage.time(step, rows.clone()) + f64::max(ready, *busy_until);
                *busy_until = ready;
            }
            // Whole rows come back along with their top k, before the next micro-batch overwrites
            // them.
            if step.top_k.is_some() && rows.end < step.tokens.len() {
                let bytes = outputs_in(step, rows.clone()).len() * self.row_bytes;
                busy_until[self.stages.len() - 1] += bytes as f64 * READBACK_COST;
            }
        }
        busy_until[self.stages.len() - 1]
    }
}

impl StageCost {
    fn of(graph: &Graph, segment: &Segment, cache_types: CacheTypes) -> Self {
        let mut cost = Self::default();
        for node in &graph.nodes()[segment.nodes.clone()] {
            match &node.op {
                Op::MatMul(op) => cost.add_product(graph, op),
                Op::Attention(op) => cost.add_attention(graph, op, cache_types),
                _ => {}
            }
            for &value in &node.operands {
                if let Type::Slot(width) = graph[value] {
                    // A step reads the state and writes it back. A token updates it and queries it.
                    cost.recurrence.add(2 * 4 * width, 2 * width);
                }
            }
        }
        cost
    }

    fn add_product(&mut self, graph: &Graph, op: &MatMul) {
        for &weight in op.branches.iter().flat_map(|branch| &branch.weights) {
            let Op::Weight(weight) = graph.op_of(weight) else {
                continue;
            };
            let (input, experts) = match op.stack {
                Stack::Experts(chosen) => (chosen, weight.stack),
                Stack::Single | Stack::Heads => (op.x, 1),
            };
            let len = weight.stack * weight.rows * weight.cols;
            if let Some((rows, format)) = graph[input].rows().zip(Format::from_name(&weight.format))
            {
                let work = entry(&mut self.products, (rows.count, experts));
                work.add(format.bytes(len), len / experts);
            }
        }
    }

    fn add_attention(&mut self, graph: &Graph, op: &Attention, types: CacheTypes) {
        let Type::Cache { heads, dim, window } = graph[op.keys] else {
            return;
        };
        let mut head_bytes = types.keys.bytes(dim);
        if op.values != op.keys {
            head_bytes += types.values.bytes(op.value_dim);
        }
        let query_heads = graph[op.q].width() / dim;
        let work = entry(&mut self.attention, window);
        work.add(heads * head_bytes, query_heads * (dim + op.value_dim));
    }

    /// Estimates the time of the micro-batch of these rows.
    fn time(&self, step: &Step, rows: Range<usize>) -> f64 {
        let bounds = Bounds {
            tokens: rows.len(),
            outputs: outputs_in(step, rows.clone()).len(),
        };
        let mut time = 0.0;
        for &((count, experts), work) in &self.products {
            // Only the experts that some row chooses are read. Rows are taken to choose at random.
            let rows = count.at(bounds) as f64;
            time += work.time(1.0 - (1.0 - 1.0 / experts as f64).powf(rows), rows);
        }
        for (sequence, _) in sequences_in(step, rows) {
            let tokens = sequence.rows.len();
            time += self.recurrence.time(1.0, tokens as f64);
            for (window, work) in &self.attention {
                // Each tile of queries reads the cache for itself, so a cut adds no readings.
                let positions = window.behind(sequence.position + tokens / 2).len() as f64;
                time += positions * work.time(tokens.div_ceil(TILE) as f64, tokens as f64);
            }
        }
        time
    }
}

impl Work {
    fn add(&mut self, bytes: usize, multiply_adds: usize) {
        self.bytes += bytes;
        self.multiply_adds += multiply_adds;
    }

    fn time(self, readings: f64, rows: f64) -> f64 {
        readings * self.bytes as f64 + rows * self.multiply_adds as f64 / MULTIPLY_ADDS_PER_BYTE
    }
}

fn entry<K: PartialEq>(sums: &mut Vec<(K, Work)>, key: K) -> &mut Work {
    let index = sums.iter().position(|(own, _)| *own == key);
    let index = index.unwrap_or_else(|| {
        sums.push((key, Work::default()));
        sums.len() - 1
    });
    &mut sums[index].1
}

#[cfg(test)]
mod tests {
    use kiln_ir::Sequence;

    use super::*;

    /// Two stages of one layer each, at about the sizes of Llama 3 8B in Q4_0. With more than one
    /// expert, a token chooses eight.
    fn pipeline(experts: usize, vocabulary: usize) -> Pipeline {
        let mut text = r#"%x0 = floats("x", width=4096) %outputs = input(outputs)"#.to_owned();
        for (n, next) in [(0, 1), (1, 2)] {
            let weight = |name: &str, stack, rows| {
                format!(
                    r#"@{name}{n} = weight("w", "q4_0", stack={stack}, rows={rows}, cols=4096)"#
                )
            };
            let feed_forward = match experts {
                1 => format!("%f{n} = matmul(%a{n}, by=[([@f{n}])])"),
                _ => format!(
                    "%scores{n} = slice(%a{n}, start=0, width={experts})
                    %chosen{n}, %odds{n} = route(%scores{n}, top=8, gating=softmax)
                    %each{n} = matmul(%a{n}, stack=experts(%chosen{n}), by=[([@f{n}])])
                    %f{n} = sum(%each{n}, rows=8)"
                ),
            };
            text += &format!(
                "\n{} {}
                %kv{n} = matmul(%x{n}, by=[([@kv{n}])])
                %old{n} = cache(heads=16, dim=128)
                %new{n} = write(%kv{n}, to=%old{n})
                %a{n} = attention(%x{n}, %new{n}, %new{n}, value_dim=128, scale=0.1)
                {feed_forward}
                %x{next} = slice(%f{n}, start=0, width=4096)",
                weight("kv", 1, 2048),
                weight("f", experts, if experts == 1 { 51200 } else { 4096 }),
            );
        }
        let graph: Graph = (text + "\n%y = select(%x2, %outputs)").parse().unwrap();
        let (nodes, half) = (graph.nodes().len(), graph.nodes().len() / 2 + 1);
        let route = [(0, Segment::of(0..half)), (1, Segment::of(half..nodes))];
        Pipeline {
            row_bytes: 4 * vocabulary,
            ..Pipeline::new(&graph, &route, CacheTypes::default(), |_| true).unwrap()
        }
    }

    /// The tokens in each micro-batch of a step whose `count` sequences each add `tokens` at
    /// `position`, and are sampled.
    fn sizes(pipeline: &Pipeline, count: usize, tokens: usize, position: usize) -> Vec<usize> {
        let sequence = |slot| Sequence {
            rows: slot * tokens..(slot + 1) * tokens,
            position,
            slot,
            tables: 0,
        };
        let step = Step {
            tokens: vec![0; count * tokens],
            sequences: (0..count).map(sequence).collect(),
            outputs: (1..=count).map(|end| (end * tokens - 1) as u32).collect(),
            top_k: Some(40),
            ..Step::default()
        };
        match pipeline.plan(&step) {
            Some(batches) => batches.iter().map(Range::len).collect(),
            None => vec![count * tokens],
        }
    }

    #[test]
    fn a_prompt_is_cut_into_whole_tiles_if_it_is_long() {
        let dense = pipeline(1, 1000);
        assert_eq!(sizes(&dense, 1, 512, 0), [128; 4]);
        assert_eq!(sizes(&dense, 1, 2048, 0), [256; 8]);
        assert_eq!(sizes(&dense, 1, 70, 0), [70]);
        // A draft is too short as well, however long its context.
        assert_eq!(sizes(&dense, 1, 16, 100_000), [16]);
    }

    #[test]
    fn a_decode_batch_is_cut_only_if_its_caches_outweigh_the_weights() {
        let dense = pipeline(1, 1000);
        assert_eq!(sizes(&dense, 1, 1, 100_000), [1]);
        // A layer has 123 MB of weights, against 7 MB of caches and then 537 MB.
        assert_eq!(sizes(&dense, 16, 1, 100), [16]);
        assert_eq!(sizes(&dense, 16, 1, 8192), [8, 8]);
        // Here the whole rows that a cut has to read back would take longer than the layers.
        assert_eq!(sizes(&pipeline(1, 1 << 20), 16, 1, 8192), [16]);
    }

    #[test]
    fn experts_need_a_longer_prompt_since_each_sees_a_part_of_it() {
        let sparse = pipeline(128, 1000);
        assert_eq!(sizes(&sparse, 1, 512, 0), [512]);
        assert!(sizes(&sparse, 1, 4096, 0).len() > 1);
        // A few tokens choose different experts, so a cut reads hardly any of them twice.
        assert!(sizes(&sparse, 4, 1, 100).len() > 1);
    }
}

//! The MoE router. It chooses each row's top-k experts by repeated argmax, and a work item is one
//! row.

use kiln_ir::{self as ir, Dim, ExpertGroups, Gating, Unary, Value};

use super::{Kernel, KernelLoader, StepContext};
use crate::memory::Scratch;
use crate::pool::ThreadPool;

/// The score of an expert that has already been chosen, or that is ruled out.
const EXCLUDED: f32 = f32::NEG_INFINITY;

pub struct RouteKernel {
    op: ir::Route,
    count: Dim,
    experts: Value,
    weights: Value,
}

impl RouteKernel {
    pub fn new(loader: &KernelLoader, op: &ir::Route, results: &[Value]) -> Self {
        Self {
            op: op.clone(),
            count: loader.rows(op.logits),
            experts: results[0],
            weights: results[1],
        }
    }
}

impl Kernel for RouteKernel {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let op = &self.op;
        let (experts, weights) = (
            cx.values.result(self.experts),
            cx.values.result(self.weights),
        );
        pool.run(self.count.at(cx.step.bounds()), &|row, scratch| {
            let logits = cx.values.row(op.logits, row);
            let [gates, scores, group_scores] = scratch.split([logits.len(); 3]);
            gate(op.gating, logits, gates);
            scores.copy_from_slice(gates);
            if let Some(bias) = op.bias {
                (scores.iter_mut().zip(cx.values.row(bias, 0))).for_each(|(s, bias)| *s += bias);
            }
            if let Some(groups) = op.groups {
                keep_top_groups(groups, scores, &mut group_scores[..groups.count]);
            }

            // SAFETY: each item has its own rows.
            let (experts, weights): (&mut [u32], &mut [f32]) = unsafe {
                (
                    experts.part(row * op.top, op.top),
                    weights.part(row * op.top, op.top),
                )
            };
            for (rank, (expert, weight)) in experts.iter_mut().zip(&mut *weights).enumerate() {
                let best = match op.given {
                    Some(given) => (cx.values.row(given, row)[rank] as usize).min(gates.len() - 1),
                    None => take_argmax(scores),
                };
                (*expert, *weight) = (best as u32, gates[best]);
            }
            if op.normalize {
                let total = weights.iter().sum::<f32>().max(1e-20);
                weights.iter_mut().for_each(|weight| *weight /= total);
            }
        });
    }
}

fn gate(gating: Gating, logits: &[f32], gates: &mut [f32]) {
    let pairs = gates.iter_mut().zip(logits);
    match gating {
        Gating::Sigmoid => pairs.for_each(|(gate, x)| *gate = 1.0 / (1.0 + (-x).exp())),
        Gating::SqrtSoftplus => pairs.for_each(|(gate, x)| *gate = Unary::Softplus.eval(*x).sqrt()),
        Gating::Softmax => {
            let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
            pairs.for_each(|(gate, x)| *gate = (x - max_logit).exp());
            let total: f32 = gates.iter().sum();
            gates.iter_mut().for_each(|gate| *gate /= total);
        }
    }
}

fn keep_top_groups(groups: ExpertGroups, scores: &mut [f32], group_scores: &mut [f32]) {
    let size = scores.len() / groups.count;
    for (group, total) in scores.chunks_exact(size).zip(&mut *group_scores) {
        let top2 = |[first, second]: [f32; 2], &x: &f32| [first.max(x), second.max(first.min(x))];
        *total = group.iter().fold([EXCLUDED; 2], top2)[..groups.best]
            .iter()
            .sum();
    }
    for _ in 0..groups.top {
        take_argmax(group_scores);
    }
    for (group, &total) in scores.chunks_exact_mut(size).zip(&*group_scores) {
        if total != EXCLUDED {
            group.fill(EXCLUDED);
        }
    }
}

fn take_argmax(scores: &mut [f32]) -> usize {
    let better = |best: usize, next: usize| {
        if scores[next] > scores[best] {
            next
        } else {
            best
        }
    };
    let best = (1..scores.len()).fold(0, better);
    scores[best] = EXCLUDED;
    best
}

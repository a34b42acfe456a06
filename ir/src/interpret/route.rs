//! The definition of routing.

use super::{Array, Interpreter, softmax};
use crate::{Gating, Route, Unary};

impl Interpreter<'_> {
    pub(super) fn route(&self, op: &Route) -> [Array; 2] {
        let (mut experts, mut weights) = (Array::new(), Array::new());
        for (row, logits) in self.array(op.logits).iter().enumerate() {
            let gates = match op.gating {
                Gating::Softmax => softmax(logits),
                Gating::Sigmoid => logits.iter().map(|&x| Unary::Sigmoid.eval(x)).collect(),
                Gating::SqrtSoftplus => {
                    (logits.iter().map(|&x| Unary::Softplus.eval(x).sqrt())).collect()
                }
            };
            let bias = |expert: usize| op.bias.map_or(0.0, |bias| self.vector(bias)[expert]);
            let scores: Vec<_> = (0..gates.len()).map(|e| gates[e] + bias(e)).collect();
            let mut chosen = ranked(&scores);
            if let Some(groups) = op.groups {
                let size = scores.len() / groups.count;
                let score = |g: &[f32]| ranked(g)[..groups.best].iter().map(|&e| g[e]).sum();
                let order = ranked(&scores.chunks(size).map(score).collect::<Vec<f32>>());
                chosen.retain(|expert| order[..groups.top].contains(&(expert / size)));
            }
            chosen.truncate(op.top);
            if let Some(given) = op.given {
                let expert = |&number: &f32| (number as usize).min(gates.len() - 1);
                chosen = self.array(given)[row].iter().map(expert).collect();
            }
            let total: f32 = chosen.iter().map(|&expert| gates[expert]).sum();
            let divisor = if op.normalize { total.max(1e-20) } else { 1.0 };
            experts.extend(chosen.iter().map(|&expert| vec![expert as f32]));
            weights.extend(chosen.iter().map(|&expert| vec![gates[expert] / divisor]));
        }
        [experts, weights]
    }
}

/// The indices, from the highest score down.
pub(super) fn ranked(scores: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order
}

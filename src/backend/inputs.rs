//! The values that the host works out from a step, for either backend.

use kiln_ir::{Angles, Graph, Input, Op, Step, Value};

use super::Weights;

/// An `input` or `angles` node.
pub struct HostInput {
    pub value: Value,
    source: Source,
}

enum Source {
    Column(Input),
    Angles(Angles, Option<Vec<f32>>),
}

impl HostInput {
    pub fn all(graph: &Graph, weights: &Weights, context: usize) -> Vec<Self> {
        let vector = |value| match graph.op_of(value) {
            Op::Param(param) => weights.vector(param),
            _ => unreachable!("only a parameter is a vector"),
        };
        let inputs = graph.nodes().iter().filter_map(|node| {
            let source = match &node.op {
                Op::Input(input) => Source::Column(*input),
                Op::Angles(op) => Source::Angles(op.clone(), op.divisors_for(context).map(vector)),
                _ => return None,
            };
            let value = node.results[0];
            Some(Self { value, source })
        });
        inputs.collect()
    }

    /// Writes the value's rows at the start of `out`; floats go in as their bits.
    pub fn fill(&self, step: &Step, out: &mut [u32]) {
        let mut column = |word: fn(usize) -> u32| {
            (out.iter_mut().zip(step.positions())).for_each(|(out, at)| *out = word(at));
        };
        match &self.source {
            Source::Column(Input::Positions) => column(|at| at as u32),
            Source::Column(Input::FloatPositions) => column(|at| (at as f32).to_bits()),
            Source::Column(Input::Tokens) => out[..step.tokens.len()].copy_from_slice(&step.tokens),
            Source::Column(Input::Segments) => {
                (out.iter_mut().zip(step.segments())).for_each(|(out, segment)| *out = segment);
            }
            Source::Column(Input::Outputs) => {
                out[..step.outputs.len()].copy_from_slice(&step.outputs);
            }
            Source::Angles(angles, divisors) => {
                let out: &mut [f32] = bytemuck::cast_slice_mut(out);
                let rows = out.chunks_exact_mut(2 * angles.frequencies.len());
                for (row, position) in rows.zip(step.positions()) {
                    angles.row(position, divisors.as_deref(), row);
                }
            }
        }
    }
}

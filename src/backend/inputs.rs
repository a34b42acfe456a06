//! The values that the host works out from a step, for either backend.

use kiln_ir::{Angles, FloatInput, Graph, Input, Op, Step, Value};

use crate::weights::Weights;

/// A node that the host fills from each step: `input`, `floats` or `angles`.
pub struct HostInput {
    pub value: Value,
    kind: InputKind,
}

enum InputKind {
    Column(Input),
    FloatInput(FloatInput),
    Angles(Angles, Option<Vec<f32>>),
}

impl HostInput {
    pub fn all(graph: &Graph, weights: &Weights, context: usize) -> Vec<Self> {
        let vector = |value| match graph.op_of(value) {
            Op::Param(param) => weights.vector(param),
            _ => unreachable!("only a parameter is a vector"),
        };
        let inputs = graph.nodes().iter().filter_map(|node| {
            let kind = match &node.op {
                Op::Input(input) => InputKind::Column(*input),
                Op::FloatInput(op) => InputKind::FloatInput(op.clone()),
                Op::Angles(op) => {
                    InputKind::Angles(op.clone(), op.divisors_for(context).map(vector))
                }
                _ => return None,
            };
            let value = node.results[0];
            Some(Self { value, kind })
        });
        inputs.collect()
    }

    /// Writes the value's rows at the start of `out`; floats go in as their bits.
    pub fn fill(&self, step: &Step, out: &mut [u32]) {
        let mut column = |word: fn(u32) -> u32| {
            (out.iter_mut().zip(step.each_position())).for_each(|(out, at)| *out = word(at[0]));
        };
        match &self.kind {
            InputKind::Column(Input::Positions) => column(|at| at),
            InputKind::Column(Input::FloatPositions) => column(|at| (at as f32).to_bits()),
            InputKind::Column(Input::Tokens) => {
                out[..step.tokens.len()].copy_from_slice(&step.tokens)
            }
            InputKind::Column(Input::Segments) => {
                (out.iter_mut().zip(step.segments())).for_each(|(out, segment)| *out = segment);
            }
            InputKind::Column(Input::Spans) => {
                let rows = out.as_chunks_mut().0.iter_mut();
                rows.zip(step.each_span())
                    .for_each(|(out, span)| *out = span);
            }
            InputKind::Column(Input::Outputs) => {
                out[..step.outputs.len()].copy_from_slice(&step.outputs);
            }
            InputKind::Column(Input::IsToken) => {
                (out.iter_mut().zip(step.is_token())).for_each(|(out, flag)| *out = flag.to_bits());
            }
            InputKind::FloatInput(input) => step.fill_floats(input, bytemuck::cast_slice_mut(out)),
            InputKind::Angles(angles, divisors) => {
                let out: &mut [f32] = bytemuck::cast_slice_mut(out);
                let rows = out.chunks_exact_mut(2 * angles.frequencies.len());
                for (row, position) in rows.zip(step.each_position()) {
                    angles.row(position, divisors.as_deref(), row);
                }
            }
        }
    }
}

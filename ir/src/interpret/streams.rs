//! The definitions of the operations on streams.

use super::{Array, Interpreter, dot, softmax};
use crate::{Mean, Mix, Sinkhorn};

impl Interpreter<'_> {
    pub(super) fn mix(&self, op: &Mix) -> Array {
        let ones = vec![1.0; op.inputs * op.outputs];
        let row = |(row, x): (usize, &Vec<f32>)| {
            let weights = op.weights.map_or(&ones, |it| &self.array(it)[row]);
            let width = x.len() / op.inputs;
            let number = |col: usize| {
                let streams: Vec<_> = x[col % width..].iter().step_by(width).copied().collect();
                dot(&streams, &weights[col / width * op.inputs..])
            };
            (0..op.outputs * width).map(number).collect()
        };
        self.array(op.x).iter().enumerate().map(row).collect()
    }

    pub(super) fn sinkhorn(&self, op: &Sinkhorn) -> Array {
        let transposed = |matrix: &Array| -> Array {
            let column = |col: usize| matrix.iter().map(|row| row[col]).collect();
            (0..op.streams).map(column).collect()
        };
        let row = |logits: &Vec<f32>| {
            let mut matrix: Array = logits.chunks(op.streams).map(softmax).collect();
            matrix.iter_mut().flatten().for_each(|x| *x += op.eps);
            for _ in 0..2 * op.iterations - 1 {
                matrix = transposed(&matrix);
                for line in &mut matrix {
                    let total = line.iter().sum::<f32>() + op.eps;
                    line.iter_mut().for_each(|x| *x /= total);
                }
            }
            matrix.concat()
        };
        self.array(op.x).iter().map(row).collect()
    }

    pub(super) fn mean(&self, op: &Mean) -> Array {
        let mean = |group: &[f32]| dot(group, &vec![1.0; op.group]) / op.group as f32;
        let row = |x: &Vec<f32>| x.chunks(op.group).map(mean).collect();
        self.array(op.x).iter().map(row).collect()
    }
}

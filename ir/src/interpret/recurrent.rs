//! The definitions of the operations that carry a slot from token to token.

use super::{Array, Interpreter, dot};
use crate::{Conv, DeltaRule, SsmScan, Step, Value};

impl Interpreter<'_> {
    /// Calls `token` with each row in turn and its sequence's slot.
    fn scan(
        &mut self,
        slot: Value,
        step: &Step,
        token: impl Fn(&Self, usize, &mut [f32]) -> Vec<f32>,
    ) -> Array {
        let mut result = Array::new();
        for sequence in &step.sequences {
            let key = (slot, sequence.slot);
            let mut state = match sequence.position {
                0 => vec![0.0; self.graph[slot].width()],
                _ => self.state[&key].clone(),
            };
            result.extend(
                sequence
                    .rows
                    .clone()
                    .map(|row| token(self, row, &mut state)),
            );
            self.state.insert(key, state);
        }
        result
    }

    pub(super) fn conv(&mut self, op: &Conv, step: &Step) -> Array {
        self.scan(op.slot, step, |this, row, past| {
            let x = &this.array(op.x)[row];
            let recent = [past, &x[..]].concat();
            past.copy_from_slice(&recent[x.len()..]);
            let column = |(c, taps): (usize, &[f32])| {
                let column: Vec<_> = recent[c..].iter().step_by(x.len()).copied().collect();
                dot(&column, taps)
            };
            let taps = this.vector(op.taps).chunks(recent.len() / x.len());
            taps.enumerate().map(column).collect()
        })
    }

    pub(super) fn ssm_scan(&mut self, op: &SsmScan, step: &Step) -> Array {
        let shape = op.shape;
        self.scan(op.slot, step, |this, row, state| {
            let (x, bc) = this.array(op.xbc)[row].split_at(shape.heads * shape.value_dim);
            let (b, c) = bc.split_at(bc.len() / 2);
            let column = |(i, s): (usize, &mut [f32])| {
                let head = i / shape.value_dim;
                let keys = shape.key_head(head) * shape.key_dim..;
                let dt = this.array(op.dt)[row][head];
                let decay = (dt * this.vector(op.a)[head]).exp();
                (s.iter_mut().zip(&b[keys.clone()]))
                    .for_each(|(s, b)| *s = decay * *s + dt * b * x[i]);
                dot(s, &c[keys]) + this.vector(op.d)[head] * x[i]
            };
            state
                .chunks_mut(shape.key_dim)
                .enumerate()
                .map(column)
                .collect()
        })
    }

    pub(super) fn delta_rule(&mut self, op: &DeltaRule, step: &Step) -> Array {
        let shape = op.shape;
        self.scan(op.slot, step, |this, row, state| {
            let (q, kv) = this.array(op.qkv)[row].split_at(shape.key_heads * shape.key_dim);
            let (k, v) = kv.split_at(q.len());
            let column = |(i, s): (usize, &mut [f32])| {
                let head = i / shape.value_dim;
                let unit = |all: &[f32]| -> Vec<f32> {
                    let x = &all[shape.key_head(head) * shape.key_dim..][..shape.key_dim];
                    let length = (dot(x, x) + op.eps).sqrt();
                    x.iter().map(|x| x / length).collect()
                };
                let (q, k) = (unit(q), unit(k));
                s.iter_mut()
                    .for_each(|s| *s *= this.array(op.decay)[row][head].exp());
                let delta = this.array(op.beta)[row][head] * (v[i] - dot(s, &k));
                s.iter_mut().zip(&k).for_each(|(s, k)| *s += delta * k);
                dot(s, &q) / (shape.key_dim as f32).sqrt()
            };
            state
                .chunks_mut(shape.key_dim)
                .enumerate()
                .map(column)
                .collect()
        })
    }
}

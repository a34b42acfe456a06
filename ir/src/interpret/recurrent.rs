//! The definitions of the operations that carry a slot from token to token.

use super::{Array, Interpreter, dot};
use crate::{Conv, DeltaRule, NgramLookup, Pool, SsmScan, Step, Value};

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
            for row in sequence.rows.clone() {
                result.push(token(self, row, &mut state));
                if let Some(marked) = step.marked_slot(row) {
                    self.state.insert((slot, marked), state.clone());
                }
            }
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
                let column: Vec<_> = recent[c..]
                    .iter()
                    .step_by(op.dilation * x.len())
                    .copied()
                    .collect();
                dot(&column, taps)
            };
            let taps = this.vector(op.taps);
            (taps.chunks(taps.len() / x.len()).enumerate().map(column)).collect()
        })
    }

    pub(super) fn ngram_lookup(&mut self, op: &NgramLookup, step: &Step) -> Array {
        self.scan(op.slot, step, |this, row, past| {
            let token = (this.array(op.is_token)[row][0] != 0.0).then_some(step.tokens[row]);
            let mut history: Vec<_> = past.iter().map(|&token| token as u32).collect();
            let mut rows = vec![0; op.hash.sizes.len()];
            op.hash.advance(token, &mut history, &mut rows);
            (past.iter_mut().zip(history)).for_each(|(past, token)| *past = token as f32);
            let table = this.array(op.table);
            (rows.iter().flat_map(|&row| table[row as usize].clone())).collect()
        })
    }

    /// Each column of `x` has a running softmax, in which a sum of 0 means that it is empty.
    pub(super) fn pool(&mut self, op: &Pool, step: &Step) -> Array {
        let positions: Vec<_> =
            (step.sequences.iter().flat_map(|it| it.position..it.end())).collect();
        self.scan(op.slot, step, |this, row, state| {
            let (x, place) = (&this.array(op.x)[row], positions[row] % op.block);
            let columns = state.as_chunks_mut::<{ Pool::COLUMN_STATE }>().0;
            // The columns before this one gather the start of the next block's pool.
            let own = if op.overlaps { x.len() / 2 } else { 0 };
            if place == 0 {
                columns.rotate_right(own);
                columns[..x.len() - own].fill(Default::default());
            }
            for (col, [most, sum, weighted]) in columns.iter_mut().enumerate() {
                let gate = op.gates.map_or(0.0, |gates| this.array(gates)[row][col])
                    + (op.bias).map_or(0.0, |bias| this.vector(bias)[place * x.len() + col]);
                let old = if *sum == 0.0 { gate } else { *most };
                *most = old.max(gate);
                let (kept, weight) = ((old - *most).exp(), (gate - *most).exp());
                (*sum, *weighted) = (*sum * kept + weight, *weighted * kept + weight * x[col]);
            }
            (columns[own..]
                .iter()
                .map(|[_, sum, weighted]| weighted / sum))
            .collect()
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
                let rates = per_row(this.vector(op.a), head, shape.heads);
                for ((s, b), a) in s.iter_mut().zip(&b[keys.clone()]).zip(rates) {
                    *s = (dt * a).exp() * *s + dt * b * x[i];
                }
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
                let decays = per_row(&this.array(op.decay)[row], head, shape.heads);
                (s.iter_mut().zip(decays)).for_each(|(s, decay)| *s *= decay.exp());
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

/// The number for each row of a head's state, from numbers for each head or for each such row.
fn per_row(numbers: &[f32], head: usize, heads: usize) -> impl Iterator<Item = &f32> {
    let len = numbers.len() / heads;
    numbers[head * len..][..len].iter().cycle()
}

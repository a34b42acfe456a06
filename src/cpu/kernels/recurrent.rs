//! Mamba 2's selective scan and the gated delta rule, which differ only in what they add to the
//! state.
//!
//! A work item is one head of one sequence, whose state stays in cache from token to token. The
//! state is `[value / LANES][key][LANES]`, so a lane owns one element of the output.

use kiln_ir::{self as ir, Recurrence, Value};

use super::{Kernel, KernelLoader, StepContext, Work};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::{Floats, MAX_LANES, Simd, math};

/// Sums over the keys use this many independent accumulators, to hide the latency of an addition.
const CHAINS: usize = 4;

enum UpdateRule {
    Ssm(ir::SsmScan),
    Delta(ir::DeltaRule),
}

pub struct ScanKernel<S> {
    s: S,
    rule: UpdateRule,
    shape: Recurrence,
    /// The byte offset of this layer's state in a slot.
    offset: usize,
    result: Value,
}

/// The coefficients for one token, where `S` is the state: `S = decay S + key (gain (value - recall
/// Sᵀ key))ᵀ` and `y = Sᵀ query + skip value`.
struct StateUpdate<'a> {
    value: &'a [f32],
    decay: f32,
    gain: f32,
    recall: Option<f32>,
    skip: f32,
}

impl<S: Simd> ScanKernel<S> {
    pub fn ssm(s: S, loader: &mut KernelLoader, op: &ir::SsmScan, result: Value) -> Self {
        Self::new(s, loader, UpdateRule::Ssm(op.clone()), op.shape, result)
    }

    pub fn delta(s: S, loader: &mut KernelLoader, op: &ir::DeltaRule, result: Value) -> Self {
        Self::new(s, loader, UpdateRule::Delta(op.clone()), op.shape, result)
    }

    fn new(
        s: S,
        loader: &mut KernelLoader,
        rule: UpdateRule,
        shape: Recurrence,
        result: Value,
    ) -> Self {
        Self {
            s,
            rule,
            shape,
            offset: loader.slot(shape.heads * Self::head_len(&shape)),
            result,
        }
    }

    fn head_len(shape: &Recurrence) -> usize {
        shape.key_dim.next_multiple_of(CHAINS) * shape.value_dim.next_multiple_of(S::LANES)
    }

    /// Returns one token's coefficients, and writes its key and query to the starts of `key` and
    /// `query`.
    #[inline(always)]
    fn update<'a>(
        &self,
        cx: &'a StepContext,
        (row, head): (usize, usize),
        key: &mut [f32],
        query: &mut [f32],
    ) -> StateUpdate<'a> {
        let Recurrence {
            key_dim, value_dim, ..
        } = self.shape;
        let (keys, own) = (
            self.shape.key_heads * key_dim,
            self.shape.key_head(head) * key_dim,
        );
        let per_head = |value| cx.values.row(value, row)[head];
        match &self.rule {
            UpdateRule::Ssm(op) => {
                let (x, bc) = cx
                    .values
                    .row(op.xbc, row)
                    .split_at(self.shape.heads * value_dim);
                key[..key_dim].copy_from_slice(&bc[own..][..key_dim]);
                query[..key_dim].copy_from_slice(&bc[keys + own..][..key_dim]);
                StateUpdate {
                    value: &x[head * value_dim..][..value_dim],
                    decay: (per_head(op.dt) * per_head(op.a)).exp(),
                    gain: per_head(op.dt),
                    recall: None,
                    skip: per_head(op.d),
                }
            }
            UpdateRule::Delta(op) => {
                let qkv = cx.values.row(op.qkv, row);
                for (out, start, divisor) in [(query, own, key_dim as f32), (key, keys + own, 1.0)]
                {
                    let x = &qkv[start..][..key_dim];
                    let scale = 1.0 / ((math::squares(self.s, x, 0.0) + op.eps) * divisor).sqrt();
                    for (out, x) in out.iter_mut().zip(x) {
                        *out = x * scale;
                    }
                }
                let decay = per_head(op.decay).exp();
                StateUpdate {
                    value: &qkv[2 * keys + head * value_dim..][..value_dim],
                    decay,
                    gain: per_head(op.beta),
                    recall: Some(decay),
                    skip: 0.0,
                }
            }
        }
    }

    #[inline(always)]
    fn apply(
        &self,
        update: &StateUpdate,
        key: &[f32],
        query: &[f32],
        state: &mut [f32],
        y: &mut [f32],
    ) {
        let s = self.s;
        let (keys, queries) = (key.as_chunks::<CHAINS>().0, query.as_chunks::<CHAINS>().0);
        let total = |sums: [S::F; CHAINS]| (sums[0] + sums[1]) + (sums[2] + sums[3]);
        let columns = update.value.chunks(S::LANES).zip(y.chunks_mut(S::LANES));
        for (state, (value, y)) in state.chunks_exact_mut(key.len() * S::LANES).zip(columns) {
            let value = math::load_or(s, value, 0.0);
            let mut delta = value;
            if let Some(recall) = update.recall {
                let mut sums = [s.splat(0.0); CHAINS];
                for (state, key) in state.chunks_exact(CHAINS * S::LANES).zip(keys) {
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = s
                            .load(&state[i * S::LANES..])
                            .mul_add(s.splat(key[i]), *sum);
                    }
                }
                delta = value - s.splat(recall) * total(sums);
            }
            let (added, decay) = (delta * s.splat(update.gain), s.splat(update.decay));
            let mut sums = [s.splat(0.0); CHAINS];
            for (state, (key, query)) in state
                .chunks_exact_mut(CHAINS * S::LANES)
                .zip(keys.iter().zip(queries))
            {
                for (i, sum) in sums.iter_mut().enumerate() {
                    let state = &mut state[i * S::LANES..];
                    let new = s.load(state).mul_add(decay, added * s.splat(key[i]));
                    new.store(state);
                    *sum = new.mul_add(s.splat(query[i]), *sum);
                }
            }
            let mut out = [0.0; MAX_LANES];
            value
                .mul_add(s.splat(update.skip), total(sums))
                .store(&mut out);
            y.copy_from_slice(&out[..y.len()]);
        }
    }
}

impl<S: Simd> Kernel for ScanKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (this, shape, len) = (&*self, self.shape, Self::head_len(&self.shape));
        let result = cx.values.result(this.result);
        pool.run(cx.step.sequences.len() * shape.heads, &|item, scratch| {
            let (sequence, head) = (&cx.step.sequences[item / shape.heads], item % shape.heads);
            let slot = cx.state.slots.shared(sequence.slot, this.offset);
            // SAFETY: each item has its own head, and each sequence its own slot.
            let state = unsafe { slot.part(head * len, len) };
            if sequence.position == 0 {
                state.fill(0.0);
            }
            let [key, query] = scratch.split([shape.key_dim.next_multiple_of(CHAINS); 2]);
            key.fill(0.0);
            query.fill(0.0);
            this.s.vectorize(
                #[inline(always)]
                || {
                    for row in sequence.rows.clone() {
                        let update = this.update(cx, (row, head), key, query);
                        let start = (row * shape.heads + head) * shape.value_dim;
                        // SAFETY: each item has its own head of its own rows.
                        let y = unsafe { result.part(start, shape.value_dim) };
                        this.apply(&update, key, query, state, y);
                    }
                },
            );
        });
    }

    fn work(&self, cx: &StepContext) -> Work {
        let len = self.shape.heads * self.shape.key_dim * self.shape.value_dim;
        let passes = 2 + usize::from(matches!(self.rule, UpdateRule::Delta(_)));
        Work {
            bytes: 4 * len * cx.step.sequences.len(),
            multiply_adds: passes * len * cx.step.tokens.len(),
        }
    }
}

//! Mamba 1's selective scan, in which every element of the state decays at a rate of its own.
//!
//! A work item is one vector of channels of one sequence, and a lane owns a channel. The state and
//! the rates are both `[channel / LANES][key][LANES]`.

use kiln_ir::{self as ir, Value};

use super::{Kernel, KernelLoader, StepContext, Work};
use crate::memory::Scratch;
use crate::pool::ThreadPool;
use crate::simd::{Floats, Simd, math};

pub struct SelectiveScanKernel<S> {
    s: S,
    op: ir::SsmScan,
    rates: Vec<f32>,
    /// The byte offset of this layer's state in a slot.
    offset: usize,
    result: Value,
}

impl<S: Simd> SelectiveScanKernel<S> {
    pub fn new(s: S, loader: &mut KernelLoader, op: &ir::SsmScan, result: Value) -> Self {
        let keys = op.shape.key_dim;
        let mut rates = vec![0.0; op.shape.heads.next_multiple_of(S::LANES) * keys];
        for (at, &rate) in loader.model.values.all::<f32>(op.a).iter().enumerate() {
            let (channel, key) = (at / keys, at % keys);
            rates[(channel / S::LANES * keys + key) * S::LANES + channel % S::LANES] = rate;
        }
        Self {
            s,
            op: op.clone(),
            offset: loader.slot(rates.len()),
            rates,
            result,
        }
    }

    /// Advances the channels from `first` on by one token, and returns their outputs.
    #[inline(always)]
    fn advance(&self, cx: &StepContext, row: usize, first: usize, state: &mut [f32]) -> S::F {
        let (s, op) = (self.s, &self.op);
        let (x, bc) = cx.values.row(op.xbc, row).split_at(op.shape.heads);
        let (b, c) = bc.split_at(op.shape.key_dim);
        let x = math::load_or(s, &x[first..], 0.0);
        let dt = math::load_or(s, &cx.values.row(op.dt, row)[first..], 0.0);
        let mut y = x * math::load_or(s, &cx.values.row(op.d, 0)[first..], 0.0);
        let rates = self.rates[first * op.shape.key_dim..].chunks_exact(S::LANES);
        let elements = state.chunks_exact_mut(S::LANES).zip(rates);
        for ((state, rate), (&b, &c)) in elements.zip(b.iter().zip(c)) {
            let decay = math::exp(s, dt * s.load(rate));
            let new = s.load(state).mul_add(decay, dt * x * s.splat(b));
            new.store(state);
            y = new.mul_add(s.splat(c), y);
        }
        y
    }
}

impl<S: Simd> Kernel for SelectiveScanKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (this, channels, keys) = (&*self, self.op.shape.heads, self.op.shape.key_dim);
        let (result, vectors) = (cx.values.result(this.result), channels.div_ceil(S::LANES));
        pool.run(cx.step.sequences.len() * vectors, &|item, _| {
            let (sequence, first) = (
                &cx.step.sequences[item / vectors],
                item % vectors * S::LANES,
            );
            // SAFETY: each item has its own channels.
            let state = unsafe { cx.slot(sequence, this.offset, first * keys, S::LANES * keys) };
            let len = S::LANES.min(channels - first);
            this.s.vectorize(
                #[inline(always)]
                || {
                    for row in sequence.rows.clone() {
                        let y = this.advance(cx, row, first, state);
                        // SAFETY: each item has its own channels of its own rows.
                        math::store_part::<S>(y, unsafe {
                            result.part(row * channels + first, len)
                        });
                        // SAFETY: each item has its own channels.
                        unsafe { cx.keep_if_marked(row, this.offset, first * keys, state) };
                    }
                },
            );
        });
    }

    fn work(&self, cx: &StepContext) -> Work {
        Work {
            bytes: 4 * self.rates.len() * (1 + cx.step.sequences.len()),
            multiply_adds: 3 * self.rates.len() * cx.step.tokens.len(),
        }
    }
}

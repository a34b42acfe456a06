//! Mamba 2's selective scan and the gated delta rule, which differ only in what they add to the
//! state.
//!
//! A work item is one head of one sequence, whose state stays in cache from token to token. The
//! state is `[value / LANES][key][LANES]`, so a lane owns one element of the output.

use std::array::from_fn;

use kiln_ir::{self as ir, Recurrence, Value};

use super::{Kernel, KernelLoader, StepContext, Work};
use crate::memory::{CACHE_LINE, Scratch};
use crate::pool::ThreadPool;
use crate::simd::{Floats, Simd, math};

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
    /// Whether each row of a head's state has a decay of its own.
    decays_by_row: bool,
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
            decays_by_row: matches!(&rule, UpdateRule::Delta(op)
                if op.decays_by_row(loader.graph)),
            rule,
            shape,
            offset: loader.slot(shape.heads * Self::head_len(&shape)),
            result,
        }
    }

    fn head_len(shape: &Recurrence) -> usize {
        shape.key_dim.next_multiple_of(CHAINS) * shape.value_dim.next_multiple_of(S::LANES)
    }

    /// Prefetches these columns of the next row, which is too far away for the hardware to do so.
    #[inline(always)]
    fn prefetch_next_row(&self, columns: &[f32], width: usize) {
        let bytes: &[u8] = bytemuck::cast_slice(columns);
        for offset in (0..bytes.len()).step_by(CACHE_LINE) {
            self.s.prefetch(bytes, 4 * width + offset);
        }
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
                    self.prefetch_next_row(x, qkv.len());
                    let scale = 1.0 / ((math::squares(self.s, x, 0.0) + op.eps) * divisor).sqrt();
                    for (out, x) in out.iter_mut().zip(x) {
                        *out = x * scale;
                    }
                }
                let decay = match self.decays_by_row {
                    true => 1.0,
                    false => per_head(op.decay).exp(),
                };
                let value = &qkv[2 * keys + head * value_dim..][..value_dim];
                self.prefetch_next_row(value, qkv.len());
                StateUpdate {
                    value,
                    decay,
                    gain: per_head(op.beta),
                    recall: Some(decay),
                    skip: 0.0,
                }
            }
        }
    }

    /// Writes the decay of each row of the state, and the key times that, which recalls from the
    /// state before its decay what the key would from the state after.
    #[inline(always)]
    fn row_decays(&self, logs: &[f32], key: &[f32], decays: &mut [f32], decayed_key: &mut [f32]) {
        let (s, lanes) = (self.s, S::LANES);
        let inputs = logs.chunks(lanes).zip(key.chunks(lanes));
        let outputs = decays.chunks_mut(lanes).zip(decayed_key.chunks_mut(lanes));
        for ((logs, key), (decays, decayed_key)) in inputs.zip(outputs) {
            let decay = math::exp(s, math::load_or(s, logs, 0.0));
            math::store_part::<S>(decay, decays);
            math::store_part::<S>(decay * math::load_or(s, key, 0.0), decayed_key);
        }
    }

    /// With `BY_ROW`, the decays among the `factors` take the place of the update's.
    #[inline(always)]
    fn apply<const BY_ROW: bool>(
        &self,
        update: &StateUpdate,
        factors: [&[f32]; 4],
        state: &mut [f32],
        y: &mut [f32],
    ) {
        let mut first = 0;
        while first < y.len() {
            let vectors = (y.len() - first).div_ceil(S::LANES);
            let (state, y) = (&mut state[first * factors[0].len()..], &mut y[first..]);
            first += if const { S::HAS_32_REGISTERS } && vectors >= 4 {
                self.apply_tile::<BY_ROW, 4>(update, factors, first, state, y)
            } else if const { !S::HAS_32_REGISTERS } && vectors >= 2 {
                self.apply_tile::<BY_ROW, 2>(update, factors, first, state, y)
            } else {
                self.apply_tile::<BY_ROW, 1>(update, factors, first, state, y)
            };
        }
    }

    /// Updates `C` vectors of columns from `first` on, which share the loads of the factors, and
    /// meanwhile prefetches the next ones. Returns how many columns those are.
    #[inline(always)]
    fn apply_tile<const BY_ROW: bool, const C: usize>(
        &self,
        update: &StateUpdate,
        [key, query, decays, recalling]: [&[f32]; 4],
        first: usize,
        state: &mut [f32],
        y: &mut [f32],
    ) -> usize {
        let (s, len, run_len) = (self.s, key.len() * S::LANES, CHAINS * S::LANES);
        let (keys, queries) = (key.as_chunks::<CHAINS>().0, query.as_chunks::<CHAINS>().0);
        let (decays, recalling) = (
            decays.as_chunks::<CHAINS>().0,
            recalling.as_chunks::<CHAINS>().0,
        );
        let total = |sums: [S::F; CHAINS]| (sums[0] + sums[1]) + (sums[2] + sums[3]);
        let mut values = [s.splat(0.0); C];
        for (c, value) in values.iter_mut().enumerate() {
            *value = math::load_or(s, &update.value[first + c * S::LANES..], 0.0);
        }

        let mut added = values;
        if let Some(recall) = update.recall {
            let mut sums = [[s.splat(0.0); CHAINS]; C];
            let mut columns: [_; C] = from_fn(|c| state[c * len..][..len].chunks_exact(run_len));
            for key in recalling {
                for (column, sums) in columns.iter_mut().zip(&mut sums) {
                    let state = column.next().expect("a row for each key");
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = s
                            .load(&state[i * S::LANES..])
                            .mul_add(s.splat(key[i]), *sum);
                    }
                }
            }
            for (added, sums) in added.iter_mut().zip(sums) {
                *added = *added - s.splat(recall) * total(sums);
            }
        }
        for added in &mut added {
            *added = *added * s.splat(update.gain);
        }

        let mut sums = [[s.splat(0.0); CHAINS]; C];
        let mut columns = state.chunks_exact_mut(len);
        let mut columns: [_; C] = from_fn(|_| {
            columns
                .next()
                .expect("whole tiles")
                .chunks_exact_mut(run_len)
        });
        for ((key, query), decays) in keys.iter().zip(queries).zip(decays) {
            let runs: [_; C] = from_fn(|c| columns[c].next().expect("a row for each key"));
            for i in 0..CHAINS {
                let (key, query) = (s.splat(key[i]), s.splat(query[i]));
                let decay = s.splat(if BY_ROW { decays[i] } else { update.decay });
                for (c, sums) in sums.iter_mut().enumerate() {
                    let state = &mut runs[c][i * S::LANES..];
                    if (4 * i * S::LANES).is_multiple_of(CACHE_LINE) {
                        s.prefetch(bytemuck::cast_slice(state), 4 * C * len);
                    }
                    let new = s.load(state).mul_add(decay, added[c] * key);
                    new.store(state);
                    sums[i] = new.mul_add(query, sums[i]);
                }
            }
        }
        for (c, (value, sums)) in values.into_iter().zip(sums).enumerate() {
            let out = value.mul_add(s.splat(update.skip), total(sums));
            math::store_part::<S>(out, &mut y[c * S::LANES..]);
        }
        C * S::LANES
    }
}

impl<S: Simd> Kernel for ScanKernel<S> {
    fn run(&mut self, cx: &StepContext, pool: &mut ThreadPool, _: &mut Scratch) {
        let (this, shape, len) = (&*self, self.shape, Self::head_len(&self.shape));
        let result = cx.values.result(this.result);
        // The columns of a head's state are independent, so spare threads get some of them each.
        let heads = cx.step.sequences.len() * shape.heads;
        let cols = (shape.value_dim.div_ceil((pool.threads() / heads).max(1)))
            .next_multiple_of(2 * S::LANES);
        let (parts, col_len) = (
            shape.value_dim.div_ceil(cols),
            shape.key_dim.next_multiple_of(CHAINS),
        );
        pool.run(heads * parts, &|item, scratch| {
            let (sequence, head) = (
                &cx.step.sequences[item / parts / shape.heads],
                item / parts % shape.heads,
            );
            let first = item % parts * cols;
            let (cols, place) = (
                cols.min(shape.value_dim - first),
                head * len + first * col_len,
            );
            let len = cols.next_multiple_of(S::LANES) * col_len;
            // SAFETY: each item has its own columns of its own head.
            let state = unsafe { cx.slot(sequence, this.offset, place, len) };
            let [key, query, decays, decayed_key] = scratch.split([col_len; 4]);
            key.fill(0.0);
            query.fill(0.0);
            this.s.vectorize(
                #[inline(always)]
                || {
                    for row in sequence.rows.clone() {
                        let mut update = this.update(cx, (row, head), key, query);
                        update.value = &update.value[first..];
                        let start = (row * shape.heads + head) * shape.value_dim + first;
                        // SAFETY: each item has its own columns of its own rows.
                        let y = unsafe { result.part(start, cols) };
                        match &this.rule {
                            UpdateRule::Delta(op) if this.decays_by_row => {
                                let logs = &cx.values.row(op.decay, row)[head * shape.key_dim..];
                                let logs = &logs[..shape.key_dim];
                                this.prefetch_next_row(logs, cx.values.width(op.decay));
                                this.row_decays(logs, key, decays, decayed_key);
                                this.apply::<true>(
                                    &update,
                                    [key, query, decays, decayed_key],
                                    state,
                                    y,
                                )
                            }
                            _ => this.apply::<false>(&update, [key, query, decays, key], state, y),
                        }
                        // SAFETY: as for the slot.
                        unsafe { cx.keep_if_marked(row, this.offset, place, state) };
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

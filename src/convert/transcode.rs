//! Re-encodes one tensor, a batch of rows at a time, with each batch shared among the cores.

use std::num::NonZero;
use std::{panic, thread};

use super::checkpoint::Source;
use crate::error::{Error, Result, quoted};
use crate::gguf::{Sink, TensorInfo};
use crate::progress::Progress;
use crate::quant::Encoder;

/// The weights in a batch. This bounds the memory in use, at 4 bytes each at most.
const BATCH: usize = 8 << 20;
/// The fewest weights that are worth starting a thread for.
const SHARE: usize = 64 << 10;

pub struct Job<'a> {
    name: String,
    pub source: Source<'a>,
    encoder: &'static Encoder,
    /// A vector counts as a column, so that a bias is reordered just as its matrix is.
    row_len: usize,
    /// The rows in a head, if they are to be reordered for RoPE.
    rotary_head: Option<usize>,
}

impl<'a> Job<'a> {
    pub fn new(
        name: String,
        source: Source<'a>,
        wanted: &'static Encoder,
        rotary_head: Option<usize>,
    ) -> Self {
        let (row_len, encoder) = match source.shape[..] {
            [_, len] if len.is_multiple_of(wanted.format.block_len) => (len, wanted),
            [_, len] => (len, &Encoder::F16),
            _ => (1, &Encoder::F32),
        };
        Self {
            name,
            source,
            encoder,
            row_len,
            rotary_head,
        }
    }

    pub fn falls_back_from(&self, wanted: &Encoder) -> bool {
        self.source.shape.len() > 1 && self.encoder.format != wanted.format
    }

    pub fn info(&self) -> TensorInfo {
        TensorInfo {
            name: self.name.clone(),
            dims: self.source.shape.iter().rev().copied().collect(),
            format: self.encoder.format,
        }
    }

    pub fn run(&self, sink: &mut Sink, progress: &dyn Progress) -> Result<()> {
        let rows = self.source.shape[0];
        let batch_rows = BATCH.div_ceil(self.row_len);
        let mut batch = Vec::new();
        for first in (0..rows).step_by(batch_rows) {
            let weights = batch_rows.min(rows - first) * self.row_len;
            batch.resize(self.encoder.format.bytes(weights), 0);
            self.encode_batch(first, &mut batch)?;
            sink(&batch)?;
            progress.advance(self.source.format.bytes(weights) as u64);
        }
        Ok(())
    }

    fn encode_batch(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let row_bytes = self.encoder.format.bytes(self.row_len);
        let share = (out.len() / row_bytes).div_ceil(cores);
        let share = share.max(SHARE / self.row_len);
        thread::scope(|scope| {
            let shares = out.chunks_mut(share * row_bytes).enumerate();
            let workers: Vec<_> = shares
                .map(|(n, out)| scope.spawn(move || self.encode_rows(first + n * share, out)))
                .collect();
            let mut outcomes = workers.into_iter().map(|worker| worker.join());
            outcomes.try_for_each(|outcome| outcome.unwrap_or_else(|p| panic::resume_unwind(p)))
        })
    }

    fn encode_rows(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let Source { format, bytes, .. } = self.source;
        let source_bytes = format.bytes(self.row_len);
        let rows = out.chunks_exact_mut(self.encoder.format.bytes(self.row_len));
        let mut weights = vec![0.0; self.row_len];
        for (row, out) in (first..).zip(rows) {
            let start = self.source_row(row) * source_bytes;
            format.decode(&bytes[start..][..source_bytes], &mut weights);
            self.check(&weights)?;
            self.encoder.encode(&weights, out);
        }
        Ok(())
    }

    /// transformers rotates a head's first half against its second, and GGUF's Llama rotates
    /// neighbours, so the two halves are interleaved.
    fn source_row(&self, row: usize) -> usize {
        self.rotary_head.map_or(row, |head| {
            let within = row % head;
            row - within + within / 2 + within % 2 * (head / 2)
        })
    }

    fn check(&self, weights: &[f32]) -> Result<()> {
        // NaN fails the comparison too. Without an early exit, the loop is vectorised.
        let fits = |all, weight: &f32| all & (weight.abs() <= self.encoder.largest);
        if weights.iter().fold(true, fits) {
            return Ok(());
        }
        let fault = if weights.iter().all(|weight| weight.is_finite()) {
            format!("weights too large for {}; use BF16", self.encoder.tag())
        } else {
            "NaN or infinite weights; use another copy of the model".into()
        };
        let name = quoted(&self.source.name);
        Err(Error::Unsupported(format!(
            "the checkpoint's tensor {name} has {fault}"
        )))
    }
}

//! Re-encodes one tensor, a batch of rows at a time, with each batch shared among the cores.

use std::num::NonZero;
use std::{panic, thread};

use super::checkpoint::Source;
use crate::error::{Error, Result, quoted};
use crate::gguf::{Sink, TensorInfo};
use crate::progress::Progress;
use crate::quant::{Encoder, F32};

/// The weights in a batch. This bounds the memory in use, at 4 bytes each at most.
const BATCH: usize = 8 << 20;
/// The fewest weights that are worth starting a thread for.
const SHARE: usize = 64 << 10;

/// How to make one tensor of the GGUF.
pub struct Job<'a> {
    /// Written one after another: one for each expert, or just one.
    pub sources: Vec<Source<'a>>,
    pub change: Change,
}

#[derive(Clone, Copy)]
pub enum Change {
    None,
    /// The two halves of each head of this many rows.
    Interleave(usize),
    Transpose,
    AddOne,
}

impl<'a> Job<'a> {
    /// A vector that the checkpoint has only as settings.
    pub fn of_floats(name: &str, floats: &'a [[u8; 4]]) -> Self {
        let source = Source {
            name: name.into(),
            shape: vec![floats.len()],
            format: &F32,
            bytes: floats.as_flattened(),
        };
        Self {
            sources: vec![source],
            change: Change::None,
        }
    }

    pub fn source_bytes(&self) -> u64 {
        let sizes = self.sources.iter().map(|source| source.bytes.len() as u64);
        sizes.sum()
    }

    pub fn run(&self, target: &TensorInfo, sink: &mut Sink, progress: &dyn Progress) -> Result<()> {
        let encoder = Encoder::of(target.format).expect("a recipe names only what can be encoded");
        // A vector counts as a column, so that a bias is reordered just as its matrix is.
        let row_len = match target.dims[..] {
            [len, _, ..] => len,
            _ => 1,
        };
        self.sources.iter().try_for_each(|source| {
            let rows = Rows {
                source,
                change: self.change,
                encoder,
                count: source.shape.iter().product::<usize>() / row_len,
                len: row_len,
            };
            rows.write(sink, progress)
        })
    }
}

/// A source, seen as the rows that are written.
struct Rows<'a> {
    source: &'a Source<'a>,
    change: Change,
    encoder: &'static Encoder,
    count: usize,
    len: usize,
}

impl Rows<'_> {
    fn write(&self, sink: &mut Sink, progress: &dyn Progress) -> Result<()> {
        let batch_rows = BATCH.div_ceil(self.len);
        let mut batch = Vec::new();
        for first in (0..self.count).step_by(batch_rows) {
            let weights = batch_rows.min(self.count - first) * self.len;
            batch.resize(self.encoder.format.bytes(weights), 0);
            self.encode_batch(first, &mut batch)?;
            sink(&batch)?;
            progress.advance(self.source.format.bytes(weights) as u64);
        }
        Ok(())
    }

    fn encode_batch(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let row_bytes = self.encoder.format.bytes(self.len);
        let share = (out.len() / row_bytes).div_ceil(cores);
        let share = share.max(SHARE / self.len);
        thread::scope(|scope| {
            let shares = out.chunks_mut(share * row_bytes).enumerate();
            let workers: Vec<_> = shares
                .map(|(n, out)| scope.spawn(move || self.encode(first + n * share, out)))
                .collect();
            let mut outcomes = workers.into_iter().map(|worker| worker.join());
            outcomes.try_for_each(|outcome| outcome.unwrap_or_else(|p| panic::resume_unwind(p)))
        })
    }

    fn encode(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let rows = out.chunks_exact_mut(self.encoder.format.bytes(self.len));
        let mut weights = vec![0.0; self.len];
        for (row, out) in (first..).zip(rows) {
            self.read(row, &mut weights);
            self.check(&weights)?;
            self.encoder.encode(&weights, out);
        }
        Ok(())
    }

    fn read(&self, row: usize, weights: &mut [f32]) {
        let Source { format, bytes, .. } = *self.source;
        let decode = |first: usize, out: &mut [f32]| {
            format.decode(
                &bytes[format.bytes(first)..][..format.bytes(out.len())],
                out,
            );
        };
        match self.change {
            Change::None => decode(row * self.len, weights),
            Change::Interleave(head) => {
                let within = row % head;
                let from = row - within + within / 2 + within % 2 * (head / 2);
                decode(from * self.len, weights);
            }
            Change::Transpose => {
                for (column, weight) in weights.chunks_mut(1).enumerate() {
                    decode(column * self.count + row, weight);
                }
            }
            Change::AddOne => {
                decode(row * self.len, weights);
                weights.iter_mut().for_each(|weight| *weight += 1.0);
            }
        }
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

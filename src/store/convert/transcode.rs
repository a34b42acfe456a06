//! Re-encodes one tensor, in chunks of rows that are spread over the cores.

use std::num::NonZero;
use std::ops::Range;
use std::thread;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, parallel, quoted};
use kiln_formats::gguf::{TensorInfo, TensorSink};
use kiln_formats::quant::{Encoder, F32};

use super::checkpoint::SourceTensor;

/// The weights that a thread takes at a time, rounded up to whole rows.
const CHUNK_WEIGHTS: usize = 1 << 19;

/// How to make one tensor of the GGUF.
pub struct TranscodeJob<'a> {
    /// The tensors to write one after another. An MoE tensor has one for each expert, and any other
    /// has just one.
    pub sources: Vec<SourceTensor<'a>>,
    pub transform: Transform,
    /// Is applied to each weight.
    pub map: Option<fn(f32) -> f32>,
}

#[derive(Clone, Copy)]
pub enum Transform {
    None,
    /// Interleaves the two halves of each head, which has this many rows.
    Interleave(usize),
    Transpose,
    /// After the first `skip` weights, turns each block `[outer, inner, run]` into
    /// `[inner, outer, run]`.
    Swap {
        skip: usize,
        outer: usize,
        inner: usize,
        run: usize,
    },
    /// Takes one of each two runs of this many weights.
    Frame {
        index: usize,
        run: usize,
    },
}

impl Transform {
    /// The number of the source's weights for each one that is written.
    fn stride(self) -> usize {
        match self {
            Self::Frame { .. } => 2,
            _ => 1,
        }
    }
}

impl<'a> TranscodeJob<'a> {
    /// Makes the job for a vector that is computed from the checkpoint's settings.
    pub fn of_floats(name: &str, floats: &'a [[u8; 4]]) -> Self {
        let source = SourceTensor {
            name: name.into(),
            shape: vec![floats.len()],
            format: &F32,
            bytes: floats.as_flattened(),
        };
        Self {
            sources: vec![source],
            transform: Transform::None,
            map: None,
        }
    }

    pub fn source_bytes(&self) -> u64 {
        let sizes = self.sources.iter().map(|source| source.bytes.len() as u64);
        sizes.sum::<u64>() / self.transform.stride() as u64
    }

    pub fn run(
        &self,
        target: &TensorInfo,
        sink: &mut TensorSink,
        progress: &dyn Progress,
    ) -> Result<()> {
        let encoder = Encoder::of(target.format).expect("a recipe names only what can be encoded");
        // A vector counts as a column, so that a bias is reordered just as its matrix is.
        let row_len = match target.dims[..] {
            [len, _, ..] => len,
            _ => 1,
        };
        self.sources.iter().try_for_each(|source| {
            let rows = RowTranscoder {
                source,
                transform: self.transform,
                map: self.map,
                encoder,
                count: source.shape.iter().product::<usize>() / self.transform.stride() / row_len,
                len: row_len,
            };
            rows.write(sink, progress)
        })
    }
}

/// Reads a source tensor as the rows that are to be written, and encodes them.
struct RowTranscoder<'a> {
    source: &'a SourceTensor<'a>,
    transform: Transform,
    map: Option<fn(f32) -> f32>,
    encoder: &'static Encoder,
    count: usize,
    len: usize,
}

impl RowTranscoder<'_> {
    fn write(&self, sink: &mut TensorSink, progress: &dyn Progress) -> Result<()> {
        let rows = CHUNK_WEIGHTS.div_ceil(self.len);
        let chunks = (0..self.count)
            .step_by(rows)
            .map(|first| first..self.count.min(first + rows));
        let threads = thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(chunks.len());
        parallel::map(
            threads,
            chunks.clone(),
            |chunk| self.encode(chunk),
            |encoded| {
                for (chunk, bytes) in chunks.zip(encoded) {
                    sink(&bytes?)?;
                    progress.advance(self.source.format.bytes(chunk.len() * self.len) as u64);
                }
                Ok(())
            },
        )
    }

    fn encode(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut weights = vec![0.0; rows.len() * self.len];
        for (row, weights) in rows.zip(weights.chunks_exact_mut(self.len)) {
            self.read(row, weights);
        }
        if let Some(map) = self.map {
            weights.iter_mut().for_each(|weight| *weight = map(*weight));
        }
        self.encoder.check(&weights).map_err(|fault| {
            let name = quoted(&self.source.name);
            Error::Unsupported(format!("the checkpoint's tensor {name} has {fault}"))
        })?;
        let mut encoded = vec![0; self.encoder.format.bytes(weights.len())];
        self.encoder.encode(&weights, &mut encoded);
        Ok(encoded)
    }

    fn read(&self, row: usize, weights: &mut [f32]) {
        let SourceTensor { format, bytes, .. } = *self.source;
        let decode = |first: usize, out: &mut [f32]| {
            format.decode(
                &bytes[format.bytes(first)..][..format.bytes(out.len())],
                out,
            );
        };
        match self.transform {
            Transform::None => decode(row * self.len, weights),
            Transform::Interleave(head) => {
                let within = row % head;
                let from = row - within + within / 2 + within % 2 * (head / 2);
                decode(from * self.len, weights);
            }
            Transform::Transpose => {
                for (column, weight) in weights.chunks_mut(1).enumerate() {
                    decode(column * self.count + row, weight);
                }
            }
            Transform::Swap {
                skip,
                outer,
                inner,
                run,
            } => {
                // A run is either whole rows or an even part of one.
                let piece = run.min(self.len);
                for (at, weights) in (row * self.len..)
                    .step_by(piece)
                    .zip(weights.chunks_mut(piece))
                {
                    let from = at.checked_sub(skip).map_or(at, |past| {
                        let within = past / run % (outer * inner);
                        at - within * run + (within % outer * inner + within / outer) * run
                    });
                    decode(from, weights);
                }
            }
            Transform::Frame { index, run } => {
                let at = row * self.len;
                decode((at / run * 2 + index) * run + at % run, weights);
            }
        }
    }
}

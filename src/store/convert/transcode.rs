//! Re-encodes one tensor, in chunks of rows that are spread over the cores.

use std::num::NonZero;
use std::ops::Range;
use std::thread;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result, parallel, quoted};
use kiln_formats::gguf::{TensorInfo, TensorSink};
use kiln_formats::quant::{Encoder, F32, Format};

use super::tensor::{Floats, SourceTensor, Values};

/// The weights that a thread takes at a time, rounded up to whole rows.
const CHUNK_WEIGHTS: usize = 1 << 19;

/// How to make one tensor of the GGUF.
pub struct TranscodeJob<'a> {
    /// The tensors to write one after another. An MoE tensor has one for each expert, a table of
    /// n-grams one for each shard, and any other has just one.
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
    /// Leaves out this many weights at the start.
    Skip(usize),
    /// Leaves out this many weights at the end.
    Truncate(usize),
    /// After the first `skip` weights, turns each block `[outer, inner, run]` into
    /// `[inner, outer, run]`.
    Swap {
        skip: usize,
        outer: usize,
        inner: usize,
        run: usize,
    },
    /// Takes one of each two runs of this many weights.
    Alternate {
        index: usize,
        run: usize,
    },
}

impl Transform {
    /// The number of weights that the source needs, for `len` to be written.
    pub fn source_len(self, len: usize) -> usize {
        match self {
            Self::Skip(rest) | Self::Truncate(rest) => rest + len,
            Self::Alternate { .. } => 2 * len,
            _ => len,
        }
    }

    /// The number of weights that stay together, out of a row of `len`. A run is either whole rows
    /// or an even part of one.
    fn piece(self, len: usize) -> usize {
        match self {
            Self::Swap { run, .. } | Self::Alternate { run, .. } => run.min(len),
            _ => len,
        }
    }

    /// The index in the source of the piece that is written at `at`, in rows of `len`.
    fn origin(self, at: usize, len: usize) -> usize {
        match self {
            Self::None | Self::Truncate(_) => at,
            Self::Interleave(head) => {
                let (row, within) = (at / len, at / len % head);
                (row - within + within / 2 + within % 2 * (head / 2)) * len
            }
            Self::Skip(skip) => skip + at,
            Self::Swap {
                skip,
                outer,
                inner,
                run,
            } => at.checked_sub(skip).map_or(at, |past| {
                let within = past / run % (outer * inner);
                at - within * run + (within % outer * inner + within / outer) * run
            }),
            Self::Alternate { index, run } => (at / run * 2 + index) * run + at % run,
        }
    }
}

impl<'a> TranscodeJob<'a> {
    /// Makes the job for a vector that is computed from the checkpoint's settings.
    pub fn of_floats(name: &str, floats: &'a [[u8; 4]]) -> Self {
        let values = Values::Floats(Floats::Plain(&F32, floats.as_flattened()));
        Self {
            sources: vec![SourceTensor::new(name, &[floats.len()], values)],
            transform: Transform::None,
            map: None,
        }
    }

    pub fn is_mxfp4(&self) -> bool {
        (self.sources.iter()).any(|source| matches!(source.values, Values::Mxfp4(_)))
    }

    pub fn run(
        &self,
        target: &TensorInfo,
        sink: &mut TensorSink,
        progress: &dyn Progress,
    ) -> Result<()> {
        // A vector counts as a column, so that a bias is reordered just as its matrix is.
        let len = match target.dims[..] {
            [len, _, ..] => len,
            _ => 1,
        };
        self.sources.iter().try_for_each(|source| {
            // Shards may differ in size, and only a lone source is ever written in part.
            let dims = match self.sources.len() {
                1 => &target.dims,
                _ => &source.shape,
            };
            let rows = RowTranscoder {
                source,
                job: self,
                format: target.format,
                count: dims.iter().product::<usize>() / len,
                len,
            };
            rows.write(sink, progress)
        })
    }
}

/// Reads a source tensor as the rows that are to be written, and encodes them.
struct RowTranscoder<'a> {
    source: &'a SourceTensor<'a>,
    job: &'a TranscodeJob<'a>,
    format: &'static Format,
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
            chunks,
            |chunk| self.encode(chunk),
            |encoded| {
                for bytes in encoded {
                    let bytes = bytes.map_err(|fault| {
                        let name = quoted(&self.source.name);
                        Error::Unsupported(format!("the checkpoint's tensor {name} has {fault}"))
                    })?;
                    sink(&bytes)?;
                    progress.advance(bytes.len() as u64);
                }
                Ok(())
            },
        )
    }

    /// The error says what is wrong with the weights.
    fn encode(&self, rows: Range<usize>) -> Result<Vec<u8>, String> {
        let (transform, total) = (self.job.transform, rows.len() * self.len);
        let piece = transform.piece(self.len);
        let origins = (rows.start * self.len..rows.end * self.len)
            .step_by(piece)
            .map(|at| self.source.locate(transform.origin(at, self.len)));
        let mut encoded = Vec::with_capacity(self.format.bytes(total));
        match self.source.values {
            Values::Mxfp4(blocks) => {
                for (first, _) in origins {
                    blocks.repack(first, piece, &mut encoded)?;
                }
            }
            Values::Floats(floats) => {
                let mut weights = vec![0.0; total];
                for (origin, weights) in origins.zip(weights.chunks_exact_mut(piece)) {
                    floats.decode(origin, weights);
                }
                if let Some(map) = self.job.map {
                    weights.iter_mut().for_each(|weight| *weight = map(*weight));
                }
                let encoder = Encoder::of(self.format).expect("a recipe names only encoders");
                encoder.check(&weights)?;
                encoded.resize(self.format.bytes(total), 0);
                encoder.encode(&weights, &mut encoded);
            }
        }
        Ok(encoded)
    }
}

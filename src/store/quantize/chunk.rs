//! Re-encodes a tensor in chunks, so that neither its size nor its shape decides the memory in use.

use std::ops::Range;

use kiln_base::{Error, Result, quoted};
use kiln_formats::gguf::{Gguf, Tensor};
use kiln_formats::quant::{Encoder, Format};

/// The weights that a thread takes at a time.
const CHUNK_WEIGHTS: usize = 1 << 19;
/// The number of weights that are decoded at a time. It is a whole number of blocks in any format,
/// and fits the L1 cache.
const DECODE_BATCH: usize = 1 << 12;

pub struct QuantizeJob<'a> {
    pub model: &'a Gguf,
    pub source: &'a Tensor,
    pub target: &'static Format,
    /// The importance of each column of each matrix in the tensor.
    pub importance: Option<&'a [f32]>,
}

impl QuantizeJob<'_> {
    /// Cuts the tensor into the ranges of weights that threads take, in order.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(0..self.source.dims.iter().product(), CHUNK_WEIGHTS)
    }

    pub fn encode(&self, chunk: Range<usize>) -> Result<Vec<u8>> {
        let (from, to) = (self.source.format, self.target);
        let bytes = &self.model.data(self.source)[from.bytes(chunk.start)..from.bytes(chunk.end)];
        // A tensor that keeps its format is checked, and copied.
        let encoder = Encoder::of(to).filter(|_| from != to);
        let mut encoded = vec![0; to.bytes(chunk.len())];
        let (mut weights, mut importance) = ([0.0; DECODE_BATCH], Vec::new());
        let runs = bytes
            .chunks(from.bytes(DECODE_BATCH))
            .zip(encoded.chunks_mut(to.bytes(DECODE_BATCH)));
        for (run, (bytes, out)) in cut(chunk, DECODE_BATCH).zip(runs) {
            let weights = &mut weights[..run.len()];
            from.decode(bytes, weights);
            let checked = encoder.unwrap_or(&Encoder::F32).check(weights);
            checked.map_err(|fault| {
                Error::Unsupported(format!(
                    "the tensor {} has {fault}",
                    quoted(&self.source.name)
                ))
            })?;
            match encoder {
                Some(encoder) => {
                    encoder.encode_weighted(weights, self.importance_of(run, &mut importance), out)
                }
                None => out.copy_from_slice(bytes),
            }
        }
        self.model.release(bytes);
        Ok(encoded)
    }

    /// The importance of each weight of `run`, which may cross rows and matrices.
    fn importance_of<'a>(&self, run: Range<usize>, out: &'a mut Vec<f32>) -> Option<&'a [f32]> {
        let ([cols, rows, ..], all) = (self.source.dims, self.importance?);
        out.clear();
        while out.len() < run.len() {
            let at = run.start + out.len();
            let rest_of_row = &all[at / (cols * rows) * cols..][at % cols..cols];
            out.extend(&rest_of_row[..rest_of_row.len().min(run.end - at)]);
        }
        Some(out)
    }
}

fn cut(Range { start, end }: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    (start..end)
        .step_by(len)
        .map(move |start| start..end.min(start + len))
}

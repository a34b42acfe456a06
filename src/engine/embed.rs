//! Turns texts into one row each: an embedding, or a classifier's scores.

use std::ops::ControlFlow;

use kiln_base::{Error, Result};
use kiln_ir::Bounds;

use crate::compile::Compiled;
use crate::models::Pooling;
use crate::runtime::{Feed, GraphLimits, Runtime, SequenceState, Sizes, Wanted};

/// Every sequence of a step has room in the KV cache for the longest text, so the sequences are
/// limited to about this many positions together.
const POSITIONS_AT_ONCE: usize = 4096;
/// The most sequences in a step. It is bounded because each also takes a slot of any recurrent
/// state.
const MAX_SEQUENCES: usize = 32;

/// A text's tokens, or those of a query and a document.
pub struct Passage {
    pub tokens: Vec<u32>,
    /// Where the document starts, if the model tells it from the query by its token type.
    pub second_text: Option<usize>,
}

pub struct Embedder {
    rows: PooledRows,
    normalize: bool,
    /// What the runtime has to be loaded with.
    pub sizes: Sizes,
}

/// The rows that are pooled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PooledRows {
    /// Nothing is pooled: a text's result is its tokens' rows, one after another.
    Each,
    All,
    First,
    Last,
}

impl Embedder {
    /// Makes an embedder for `passages` on a model that gives [`Pooling::input`], with steps of
    /// about `sizes.step`. Embeddings are L2-normalised if `normalize` is set; scores and rows that
    /// are not pooled never are.
    pub fn new(
        model: &Compiled,
        pooling: Pooling,
        normalize: bool,
        passages: &[Passage],
        sizes: Sizes,
    ) -> Self {
        let lengths = passages.iter().map(|passage| passage.tokens.len());
        let longest = lengths.fold(1, usize::max);
        let sequences = (POSITIONS_AT_ONCE / longest).min(passages.len());
        Self {
            normalize: normalize && pooling.normalizes(),
            ..Self::sized(model, pooling, sizes, longest, sequences)
        }
    }

    /// Makes an embedder for passages that are not known yet. It does not normalise.
    pub fn serving(model: &Compiled, pooling: Pooling, sizes: Sizes) -> Self {
        let sequences = match GraphLimits::of(&model.program.graph).is_recurrent {
            true => sizes.sequences,
            false => MAX_SEQUENCES,
        };
        let mut embedder = Self::sized(
            model,
            pooling,
            sizes,
            sizes.wanted_context(model),
            sequences,
        );
        embedder.sizes.pool = Some(embedder.sizes.step.tokens);
        embedder.sizes.longest = None;
        embedder
    }

    fn sized(
        model: &Compiled,
        pooling: Pooling,
        sizes: Sizes,
        longest: usize,
        sequences: usize,
    ) -> Self {
        let is_bidirectional = GraphLimits::of(&model.program.graph).is_bidirectional;
        let rows = match pooling {
            Pooling::None => PooledRows::Each,
            Pooling::Mean => PooledRows::All,
            Pooling::Cls => PooledRows::First,
            Pooling::Rank if is_bidirectional => PooledRows::First,
            Pooling::Rank | Pooling::Last => PooledRows::Last,
        };
        let sequences = sequences.clamp(1, MAX_SEQUENCES);
        let tokens = (sizes.step.tokens).max(if is_bidirectional { longest } else { 1 });
        let outputs = if rows == PooledRows::Last {
            sequences
        } else {
            tokens
        };
        Self {
            rows,
            normalize: false,
            sizes: Sizes {
                longest: Some(longest),
                step: Bounds { tokens, outputs },
                sequences,
                ..sizes
            },
        }
    }

    /// Passes each passage's row to `emit` in order, until that asks to stop.
    pub fn run(
        &self,
        runtime: &mut Runtime,
        mut passages: &[Passage],
        mut emit: impl FnMut(&[f32]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        while !passages.is_empty() {
            let count = self.fitting(runtime.bounds(), passages.iter());
            let (batch, rest) = passages.split_at(count.max(1));
            let begin = |passage: &Passage| {
                let mut sequence = runtime.begin()?;
                sequence.second_text = passage.second_text;
                Ok(sequence)
            };
            let mut sequences = batch.iter().map(begin).collect::<Result<Vec<_>>>()?;
            let pools = match count {
                0 => self.pool_chunked(runtime, &mut sequences[0], &batch[0]),
                _ => self.pool_batch(runtime, &mut sequences, batch),
            };
            sequences.into_iter().for_each(|ended| runtime.end(ended));
            for pool in pools? {
                if emit(&pool.finish(self.normalize)?)?.is_break() {
                    return Ok(());
                }
            }
            passages = rest;
        }
        Ok(())
    }

    /// The number of rows to ask for. A runtime gives the rows of a sequence's last tokens, so
    /// getting the first row takes all of them.
    fn outputs(&self, passage: &Passage) -> usize {
        if self.wants_every_row() {
            passage.tokens.len()
        } else {
            1
        }
    }

    pub fn wants_every_row(&self) -> bool {
        self.rows != PooledRows::Last
    }

    fn feed<'a>(&self, sequence: &'a mut SequenceState, passage: &'a Passage) -> Feed<'a> {
        Feed::new(sequence, &passage.tokens, self.outputs(passage))
    }

    /// How many of the first `passages` fit in one step.
    pub fn fitting<'a>(
        &self,
        bounds: Bounds,
        passages: impl Iterator<Item = &'a Passage>,
    ) -> usize {
        let (mut tokens, mut outputs) = (0, 0);
        let fits = |passage: &&Passage| {
            tokens += passage.tokens.len();
            outputs += self.outputs(passage);
            tokens <= bounds.tokens && outputs <= bounds.outputs
        };
        let first = passages.take(self.sizes.sequences);
        first.take_while(fits).count()
    }

    fn pool_batch(
        &self,
        runtime: &mut Runtime,
        sequences: &mut [SequenceState],
        passages: &[Passage],
    ) -> Result<Vec<Pooler>> {
        let feeds = sequences.iter_mut().zip(passages);
        let mut feeds: Vec<_> = feeds.map(|(to, passage)| self.feed(to, passage)).collect();
        let width = runtime.width();
        runtime.submit(&mut feeds, Wanted::default())?;
        let mut rows = runtime.wait()?.first().rows().chunks_exact(width);
        let pool = |passage| {
            let mut pool = Pooler::new(self.rows, width);
            let own = rows.by_ref().take(self.outputs(passage));
            own.for_each(|row| pool.add(row));
            pool
        };
        Ok(passages.iter().map(pool).collect())
    }

    /// Pools a passage that is longer than a step, by feeding it in chunks.
    fn pool_chunked(
        &self,
        runtime: &mut Runtime,
        sequence: &mut SequenceState,
        passage: &Passage,
    ) -> Result<Vec<Pooler>> {
        let mut pool = Pooler::new(self.rows, runtime.width());
        runtime.feed(self.feed(sequence, passage), |row| {
            pool.add(row);
            Ok(())
        })?;
        Ok(vec![pool])
    }
}

/// The running sum of one passage's rows.
struct Pooler {
    rows: PooledRows,
    sum: Vec<f64>,
    count: usize,
}

impl Pooler {
    fn new(rows: PooledRows, width: usize) -> Self {
        let (sum, count) = (vec![0.0; width], 0);
        Self { rows, sum, count }
    }

    fn add(&mut self, row: &[f32]) {
        if self.rows == PooledRows::Each && self.count > 0 {
            self.sum.extend(row.iter().copied().map(f64::from));
        } else if self.rows == PooledRows::All || self.count == 0 {
            (self.sum.iter_mut().zip(row)).for_each(|(sum, &x)| *sum += f64::from(x));
            self.count += 1;
        }
    }

    fn finish(self, normalize: bool) -> Result<Vec<f32>> {
        let mean = self.sum.iter().map(|sum| (sum / self.count as f64) as f32);
        let mut mean: Vec<_> = mean.collect();
        if !mean.iter().all(|x| x.is_finite()) {
            return Err(Error::Corrupt("the model's result is not finite".into()));
        } else if normalize {
            scale_to_unit(&mut mean);
        }
        Ok(mean)
    }
}

/// L2-normalises a row, unless it is all zeros.
pub(super) fn scale_to_unit(row: &mut [f32]) {
    let squares: f64 = row.iter().map(|&x| f64::from(x).powi(2)).sum();
    let length = squares.sqrt().max(f64::MIN_POSITIVE);
    (row.iter_mut()).for_each(|x| *x = (f64::from(*x) / length) as f32);
}

//! A program lowered for a target: buffers, modules and dispatches, with no device behind them yet.

use std::fmt;

use kiln_ir::{Bounds, PAGE, Sequence, Step, Value};

use super::matrix::{Matrix, Shard};
use super::wgsl::Source;

pub struct Blueprint {
    /// The largest step whose buffers can all be bound.
    pub bounds: Bounds,
    pub buffers: Vec<Buffer>,
    /// Each distinct one once.
    pub modules: Vec<Module>,
    /// In order. Those of every variant of a kernel are here, and a step skips the others.
    pub dispatches: Vec<Dispatch>,
    pub result: BufferId,
    /// The most tokens times splits that attention has room for.
    pub split_rows: usize,
}

/// The bytes of a blueprint's buffers.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub weights: usize,
    pub state: usize,
    pub activations: usize,
}

impl Blueprint {
    pub fn memory(&self) -> Memory {
        let mut memory = Memory::default();
        for buffer in &self.buffers {
            *match buffer.contents {
                Contents::Vectors(_) | Contents::Weights(..) => &mut memory.weights,
                Contents::State => &mut memory.state,
                Contents::Activations => &mut memory.activations,
            } += buffer.size.at(self.bounds);
        }
        memory
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [weights, state, activations] =
            [self.weights, self.state, self.activations].map(|bytes| bytes.div_ceil(1 << 20));
        write!(
            f,
            "{weights} MiB of weights, {state} of cache and {activations} of activations"
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

impl BufferId {
    /// What [`super::records`] describes.
    pub const INPUTS: Self = Self(0);
}

pub struct Buffer {
    pub contents: Contents,
    pub size: Size,
}

pub enum Contents {
    /// Written in each step before it is read.
    Activations,
    /// A cache or a slot.
    State,
    /// The parameters of a dispatch, each padded to [`Contents::VECTOR_STEP`] numbers.
    Vectors(Vec<Value>),
    Weights(Box<Matrix>, Shard),
}

impl Contents {
    /// A whole block, so that a matrix product needs no guard to read a gain.
    pub const VECTOR_STEP: usize = crate::quant::BLOCK;
}

/// `base + max(least, per_token * tokens, per_output * outputs)` bytes.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub base: usize,
    pub least: usize,
    pub per_token: usize,
    pub per_output: usize,
}

impl Size {
    pub fn fixed(base: usize) -> Self {
        Self {
            base,
            ..Self::default()
        }
    }

    /// In whole vectors, since a buffer may be bound as an array of them.
    pub fn at(self, bounds: Bounds) -> usize {
        let rows = (self.per_token * bounds.tokens).max(self.per_output * bounds.outputs);
        (self.base + self.least.max(rows))
            .max(1)
            .next_multiple_of(16)
    }
}

#[derive(Clone)]
pub struct Module {
    pub name: String,
    pub source: Source,
    /// For each storage binding, whether it is written. They follow the uniform at binding 0.
    pub writes: Vec<bool>,
}

pub struct Dispatch {
    pub module: usize,
    pub buffers: Vec<BufferId>,
    pub grid: Grid,
}

pub type Grid = Box<dyn Fn(&Extent) -> Launch + Send>;

/// What a dispatch comes to in one step.
#[derive(Clone, Copy, Default)]
pub struct Launch {
    /// With none, it is skipped.
    pub workgroups: usize,
    /// Roughly, its multiply-adds.
    pub work: usize,
}

/// The sizes of a step that decide which kernels run, and on what grids.
pub struct Extent<'a> {
    pub bounds: Bounds,
    pub sequences: &'a [Sequence],
    /// The length of the longest sequence.
    pub longest: usize,
    /// Whether sequences have too few new tokens to fill the query tiles of a prefill.
    pub is_decode: bool,
    /// How many workgroups share the pages of a sequence.
    pub splits: usize,
}

impl<'a> Extent<'a> {
    pub fn new(step: &'a Step, split_rows: usize) -> Self {
        const MOST_DECODE_TOKENS: usize = 8;
        /// Up to here a merge, which is a dispatch, costs more than splitting saves.
        const MOST_UNSPLIT_PAGES: usize = 2;
        let (bounds, sequences) = (step.bounds(), &step.sequences[..]);
        let longest = sequences.iter().map(Sequence::end).fold(0, usize::max);
        let is_decode = bounds.tokens <= MOST_DECODE_TOKENS.max(2 * sequences.len());
        let pages = longest.div_ceil(PAGE);
        let splits = match is_decode && pages > MOST_UNSPLIT_PAGES {
            true => (split_rows / bounds.tokens).clamp(1, pages),
            false => 1,
        };
        Self {
            bounds,
            sequences,
            longest,
            is_decode,
            splits,
        }
    }
}

impl Launch {
    /// Workgroups that each do `work`.
    pub fn of(workgroups: usize, work: usize) -> Self {
        let work = workgroups.saturating_mul(work);
        Self { workgroups, work }
    }

    /// For a kernel whose work is negligible.
    pub fn light(workgroups: usize) -> Self {
        Self::of(workgroups, 0)
    }
}

//! A program lowered for a target: buffers, modules and dispatches, with no device behind them yet.

use std::ops::Range;

use kiln_backend::Footprint;
use kiln_ir::{Bounds, Demand, PAGE, Sequence, Value};

use super::matrix::{GpuMatrix, WeightShard};
use super::schedule::Arithmetic;
use super::wgsl::WgslSource;

/// The largest k for top-k on the device, which is also the workgroup size of those kernels.
pub const MAX_TOP_K: usize = 256;

/// Up to this many tokens, attention uses its decode schedule, even if they are all of one
/// sequence.
pub const MOST_DECODE_TOKENS: usize = 8;

/// Up to this many pages, the extra dispatch that merges attention's splits costs more than
/// splitting saves.
pub const MAX_UNSPLIT_PAGES: usize = 2;

pub struct Blueprint {
    /// The largest step whose buffers can all be bound.
    pub bounds: Bounds,
    pub buffers: Vec<Buffer>,
    /// The distinct shader modules.
    pub modules: Vec<ShaderModule>,
    /// The dispatches in order. Those of every variant of a kernel are here, and a step skips the
    /// ones that it does not need.
    pub dispatches: Vec<Dispatch>,
    /// The kernels that can be tuned. It is empty unless every candidate was lowered.
    pub tuning_keys: Vec<TuningKey>,
    /// The top-k buffer, or `None` unless this share of the program computes a leading output.
    pub top_k: Option<TopK>,
    pub split_rows: SplitRows,
}

/// The most tokens times splits of attention: as many as fill the device, if there is room for
/// their partial results.
#[derive(Clone, Copy, Default)]
pub struct SplitRows {
    pub decode: usize,
    pub prefill: usize,
}

impl Blueprint {
    pub fn footprint(&self) -> Footprint {
        let mut total = Footprint::default();
        for buffer in &self.buffers {
            let sum = match buffer.contents {
                Contents::Vectors(_) | Contents::Weights(..) => &mut total.weights,
                Contents::State(_) => &mut total.cache,
                Contents::Values(_) | Contents::Scratch | Contents::Streamed(_) => {
                    &mut total.activations
                }
            };
            *sum = sum.saturating_add(buffer.size.at(self.bounds));
        }
        total
    }
}

/// Where the top k of a leading output go, and for how many outputs there is room.
#[derive(Clone, Copy)]
pub struct TopK {
    pub buffer: BufferId,
    pub outputs: usize,
}

/// A kernel that has several candidate schedules. One choice applies in all the layers that have
/// it.
pub struct TuningKey {
    pub name: String,
    /// The first node that has this kernel.
    pub node: usize,
    pub candidates: Vec<String>,
}

impl TuningKey {
    /// The index of a candidate in plain f32, which the others are held to.
    pub fn plain(&self) -> usize {
        let is_plain = |name: &String| name.starts_with(&Arithmetic::F32.to_string());
        self.candidates
            .iter()
            .rposition(is_plain)
            .expect("every kernel has one")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Candidate {
    pub key: usize,
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

impl BufferId {
    /// The buffer of a step's inputs, whose layout [`super::records`] describes.
    pub const INPUTS: Self = Self(0);
}

pub struct Buffer {
    pub contents: Contents,
    pub size: Size,
}

pub enum Contents {
    /// The buffer of this number in the program's allocation.
    Values(usize),
    /// Scratch memory, which each step writes before it reads.
    Scratch,
    State(StateBuffer),
    /// The parameters of a dispatch, each padded to [`Contents::VECTOR_STEP`] numbers.
    Vectors(Vec<Value>),
    Weights(Box<GpuMatrix>, WeightShard),
    /// A buffer that holds one of these streamed weights at a time.
    Streamed(Vec<StreamedWeight>),
}

/// Some pages of a KV cache, or the slots of a recurrent layer.
#[derive(Clone)]
pub struct StateBuffer {
    /// The cache group of the pages, or `None` for slots.
    pub group: Option<usize>,
    /// Whether the cache is the draft head's.
    pub is_draft: bool,
    pub places: Range<usize>,
    /// The size of each page or slot.
    pub bytes: usize,
}

/// Weights that live on the host, and come to the device just before their node runs.
pub struct StreamedWeight {
    pub node: usize,
    pub matrix: GpuMatrix,
    pub shard: WeightShard,
}

impl Contents {
    /// Vectors are padded to a whole block, so that a matmul needs no bounds check to read a gain.
    pub const VECTOR_STEP: usize = kiln_formats::quant::BLOCK;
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

    /// Returns the size in bytes, rounded up to whole 16-byte vectors, since a buffer may be bound
    /// as an array of them.
    pub fn at(self, bounds: Bounds) -> usize {
        let rows = (self.per_token * bounds.tokens).max(self.per_output * bounds.outputs);
        (self.base + self.least.max(rows))
            .max(1)
            .next_multiple_of(16)
    }
}

#[derive(Clone)]
pub struct ShaderModule {
    pub name: String,
    pub source: WgslSource,
    /// For each storage binding, whether it is written. They follow the uniform at binding 0.
    pub writes: Vec<bool>,
}

pub struct Dispatch {
    pub module: usize,
    pub node: usize,
    pub demand: Demand,
    /// The schedule that it belongs to, if it is being tuned. It runs only while that candidate is
    /// chosen.
    pub candidate: Option<Candidate>,
    pub buffers: Vec<BufferId>,
    pub grid: GridFn,
}

pub type GridFn = Box<dyn Fn(&StepExtent) -> Launch + Send>;

/// The size and the cost of a dispatch in one step.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Launch {
    /// The number of workgroups. A dispatch with none is skipped.
    pub workgroups: usize,
    /// The approximate number of multiply-adds.
    pub work: u64,
    /// The bytes of weights and state that it has to read.
    pub bytes: u64,
}

/// The sizes of a step that decide which kernels run, and on what grids.
pub struct StepExtent<'a> {
    pub bounds: Bounds,
    pub sequences: &'a [Sequence],
    /// The k of the leading output's top-k, or 0 for whole rows.
    pub top_k: usize,
    /// Whether sequences have too few new tokens to fill the query tiles of a prefill.
    pub is_decode: bool,
    /// The most workgroups among which split-KV attention divides the pages of a sequence.
    pub splits: usize,
}

impl<'a> StepExtent<'a> {
    pub fn new(
        bounds: Bounds,
        sequences: &'a [Sequence],
        top_k: usize,
        split_rows: SplitRows,
    ) -> Self {
        let longest = sequences.iter().map(Sequence::end).fold(0, usize::max);
        let is_decode = bounds.tokens <= MOST_DECODE_TOKENS.max(2 * sequences.len());
        let pages = longest.div_ceil(PAGE);
        let rows = if is_decode {
            split_rows.decode
        } else {
            split_rows.prefill
        };
        let splits = match pages > MAX_UNSPLIT_PAGES {
            true => (rows / bounds.tokens).clamp(1, pages),
            false => 1,
        };
        Self {
            bounds,
            sequences,
            top_k,
            is_decode,
            splits,
        }
    }
}

/// Multiplies counts whose product may pass 32 bits.
pub fn product<const N: usize>(counts: [usize; N]) -> u64 {
    (counts.into_iter()).fold(1, |product, count| product.saturating_mul(count as u64))
}

impl Launch {
    /// For a kernel whose work is negligible.
    pub fn light(workgroups: usize) -> Self {
        Self {
            workgroups,
            ..Self::default()
        }
    }
}

//! The operations. The interpreter defines them exactly, and `infer` gives their types.
//!
//! Fusion adds no operation: it fills in a matrix product's `norm` and `branches`, and the
//! `epilogue` of whatever computes a value.

mod ngram;
mod sparse;
mod streams;

use std::ops::Range;

use crate::{Expr, Position, Value, Window};

pub use ngram::{NgramHash, NgramLookup};
pub use sparse::{Indexer, KeyList, KeySet, Pool, Scoring, SparseAttention};
pub use streams::{Mean, Mix, Sinkhorn};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Input(Input),
    FloatInput(FloatInput),
    Angles(Angles),
    Weight(Weight),
    Param(Param),
    Cache(Cache),
    Slot(Slot),

    Gather(Gather),
    Select(Select),
    Slice(Slice),
    Concat(Concat),
    Unfold(Unfold),
    Map(Map),
    Norm(Norm),
    Rope(Rope),
    Hadamard(Hadamard),
    Write(Write),
    MatMul(MatMul),
    Attention(Attention),
    Route(Route),
    Sum(Sum),
    Conv(Conv),
    SsmScan(SsmScan),
    DeltaRule(DeltaRule),
    NgramLookup(NgramLookup),
    Mix(Mix),
    Sinkhorn(Sinkhorn),
    Mean(Mean),
    Pool(Pool),
    Indexer(Indexer),
    SparseAttention(SparseAttention),
}

impl Op {
    /// Whether it only names something that the step or the model provides, and so has no kernel.
    pub fn is_leaf(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Input(_) | FloatInput(_) | Angles(_) | Weight(_) | Param(_) | Cache(_) | Slot(_)
        )
    }

    /// Whether the host fills it from each step.
    pub fn is_input(&self) -> bool {
        matches!(self, Self::Input(_) | Self::FloatInput(_) | Self::Angles(_))
    }

    /// The epilogue of the first result, if the operation can have one.
    pub(crate) fn epilogue_mut(&mut self) -> Option<&mut Epilogue> {
        match self {
            Self::MatMul(op) => op.branches.first_mut().map(|branch| &mut branch.epilogue),
            Self::Gather(Gather { epilogue, .. })
            | Self::Norm(Norm { epilogue, .. })
            | Self::Sum(Sum { epilogue, .. })
            | Self::Mix(Mix { epilogue, .. })
            | Self::Conv(Conv { epilogue, .. }) => Some(epilogue),
            _ => None,
        }
    }
}

/// One column that the [`Step`](crate::Step) provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Tokens,
    /// The first axis of each token's [`Position`](crate::Position).
    Positions,
    /// The positions as f32, for use in expressions.
    FloatPositions,
    /// The token type: 1 for a token in the second of a pair of texts, and 0 for any other.
    Segments,
    /// 0.0 for a token that the step gives a row of [`FloatInput::EMBEDDINGS`] for, and 1.0 for any
    /// other.
    IsToken,
    /// Two columns: the first index of the token's [span](crate::Step::spans) in its sequence, and
    /// the index after its last. A token in no span counts as a span of one.
    Spans,
    /// The index of each token whose outputs are wanted.
    Outputs,
}

/// A row of numbers for each token, such as the embeddings of a picture. The step gives them by
/// this name, and the rows that it leaves out are zero.
#[derive(Clone, Debug, PartialEq)]
pub struct FloatInput {
    pub name: String,
    pub width: usize,
}

impl FloatInput {
    /// The name of the rows that stand in for tokens. They enter a model where transformers'
    /// `inputs_embeds` do.
    pub const EMBEDDINGS: &str = "embeddings";
}

/// For each token, the cosines and then the sines of its position times each frequency, all times
/// `magnitude`. The host computes them: a GPU's `sin` is too coarse at long contexts.
#[derive(Clone, Debug, PartialEq)]
pub struct Angles {
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
    /// A vector that divides the frequencies.
    pub divisors: Option<Value>,
    pub long: Option<LongContext>,
    /// For M-RoPE, the axis of the position that each frequency multiplies. If it is empty, all
    /// use the first.
    pub axes: Vec<usize>,
    /// How far each position is moved back, to no less than 0. The last token of a block thus has
    /// the angles of its first.
    pub lag: usize,
}

/// Divisors that take over when the model is loaded with a context of more than `beyond`.
#[derive(Clone, Debug, PartialEq)]
pub struct LongContext {
    pub divisors: Value,
    pub beyond: usize,
}

impl Angles {
    pub fn divisors_for(&self, context: usize) -> Option<Value> {
        let long = self.long.as_ref().filter(|long| context > long.beyond);
        long.map(|long| long.divisors).or(self.divisors)
    }

    /// Computes one token's row of cosines and sines.
    pub fn row(&self, position: Position, divisors: Option<&[f32]>, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for (i, &frequency) in self.frequencies.iter().enumerate() {
            let frequency = frequency / divisors.map_or(1.0, |divisors| divisors[i]);
            let position = position[self.axes.get(i).copied().unwrap_or(0)];
            let position = position.saturating_sub(self.lag as u32);
            let (sin, cos) = (f64::from(position) * f64::from(frequency)).sin_cos();
            (cosines[i], sines[i]) = (cos as f32 * self.magnitude, sin as f32 * self.magnitude);
        }
    }
}

/// A stack of matrices from the model, still in its stored format.
#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    pub tensor: String,
    pub format: String,
    pub stack: usize,
    pub rows: usize,
    pub cols: usize,
    pub view: Option<RowView>,
}

/// Rows `start..start + len` of every `period` rows of a tensor: one part of a fused projection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowView {
    pub start: usize,
    pub len: usize,
    pub period: usize,
}

impl Weight {
    /// The tensor's row that is row `row` of matrix `matrix`.
    pub fn source_row(&self, matrix: usize, row: usize) -> usize {
        let row = matrix * self.rows + row;
        (self.view).map_or(row, |v| row / v.len * v.period + v.start + row % v.len)
    }
}

/// Elements `start..start + width` of a tensor, as f32.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub tensor: String,
    pub start: usize,
    pub width: usize,
}

/// A KV cache of keys or of values, as the last step left it. Its entries are rounded to f16.
#[derive(Clone, Debug, PartialEq)]
pub struct Cache {
    pub heads: usize,
    pub dim: usize,
    pub window: Window,
    /// It keeps only the last of every so many positions: a power of two, up to a page.
    pub stride: usize,
}

/// Recurrent state as the last step left it.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub width: usize,
}

/// The operations that are fused onto a result before it reaches memory, in this order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Epilogue {
    pub map: Option<Expr>,
    pub rope: Option<Rotation>,
    /// A cache to write to. The node's result is then the updated cache.
    pub store: Option<Value>,
}

/// RoPE: rotates the first `angles.width` numbers of each head of `head` numbers, in pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotation {
    pub angles: Value,
    pub head: usize,
    pub pairs: Pairs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairs {
    /// `(0, 1), (2, 3), ...`
    Adjacent,
    /// `(0, n), (1, n + 1), ...` with `n` pairs, as in GPT-NeoX.
    Halves,
}

impl Pairs {
    /// Returns the indices of the two elements of pair `index`, out of `count` pairs.
    pub fn places(self, index: usize, count: usize) -> (usize, usize) {
        match self {
            Self::Adjacent => (2 * index, 2 * index + 1),
            Self::Halves => (index, index + count),
        }
    }
}

/// Looks up rows of a weight. An index past the end means the last row.
#[derive(Clone, Debug, PartialEq)]
pub struct Gather {
    pub table: Value,
    pub rows: Value,
    pub epilogue: Epilogue,
}

/// The rows of `x` that are the step's outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Select {
    pub x: Value,
    pub rows: Value,
}

/// Columns `start..start + width`.
#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub x: Value,
    pub start: usize,
    pub width: usize,
}

/// Each head of `left`, followed by the same head of `right`.
#[derive(Clone, Debug, PartialEq)]
pub struct Concat {
    pub left: Value,
    pub right: Value,
    pub heads: usize,
}

/// Gathers activations by index, which covers im2col, pixel shuffle and the windows of pooling.
///
/// `x` is read as one list of vectors of `channels` numbers. Each run of `taps` numbers in `indices`
/// names the vectors that make one row of the result. A negative index, or one past the end, is
/// padding and gives zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Unfold {
    pub x: Value,
    pub indices: Value,
    pub channels: usize,
    pub taps: usize,
    /// Whether a row has all the taps of each channel in turn, as a convolution's kernel does,
    /// instead of one vector after another.
    pub interleaved: bool,
}

impl Unfold {
    /// Returns the tap and the channel of a column of the result.
    pub fn source(&self, column: usize) -> (usize, usize) {
        match self.interleaved {
            true => (column % self.taps, column / self.taps),
            false => (column / self.channels, column % self.channels),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub expr: Expr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub x: Value,
    pub by: Normalize,
    pub epilogue: Epilogue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalize {
    pub kind: NormKind,
    pub eps: f32,
    /// Each run of this many numbers is normalised alone; by default, the whole row.
    pub group: Option<usize>,
    /// `gain` and `bias` are as wide as the row or as a group.
    pub gain: Option<Value>,
    pub bias: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub x: Value,
    pub by: Rotation,
}

/// The Walsh-Hadamard transform of each run of `size` numbers, in Sylvester's order and divided by
/// `sqrt(size)`. It is orthogonal, and its own inverse.
#[derive(Clone, Debug, PartialEq)]
pub struct Hadamard {
    pub x: Value,
    /// A power of two in [`Self::SIZES`].
    pub size: usize,
}

impl Hadamard {
    pub const SIZES: std::ops::RangeInclusive<usize> = 16..=256;

    pub fn scale(&self) -> f32 {
        (self.size as f32).sqrt().recip()
    }
}

/// Stores each row at its token's position. The result is the updated cache. An encoder, whose
/// sequences come in one step, may write that again in its next layer, and so needs only one cache.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub x: Value,
    pub cache: Value,
}

/// Multiplies one input by several weights. Each branch gives one result.
#[derive(Clone, Debug, PartialEq)]
pub struct MatMul {
    pub x: Value,
    /// Applied to the whole rows of `x` first.
    pub norm: Option<Normalize>,
    pub stack: Stack,
    pub branches: Vec<Branch>,
}

impl MatMul {
    pub const MAX_BRANCHES: usize = 4;
}

/// Which matrix of a stack multiplies which part of the input.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stack {
    #[default]
    Single,
    /// Result row `r` uses matrix `experts[r]`. If there are `k` experts for each row of `x`, it
    /// reads row `r / k`.
    Experts(Value),
    /// Rows are cut into one head for each matrix, both in `x` and in the result.
    Heads,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    /// One weight, or two of one shape whose products `epilogue.map` combines (gate and up).
    pub weights: Vec<Value>,
    pub epilogue: Epilogue,
}

/// Scaled dot-product attention over a KV cache. With GQA, consecutive query heads share a KV head.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub q: Value,
    pub keys: Value,
    /// The cache of values. It may be the same cache as `keys`, as in MLA.
    pub values: Value,
    /// How much of each head of `values` is used.
    pub value_dim: usize,
    pub scale: f32,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// Attention sinks: a score for each query head that joins its softmax, and has a value of
    /// zero.
    pub sinks: Option<Value>,
    /// Whether queries see later positions too, in which case a sequence must come in one step.
    pub bidirectional: bool,
    /// [`Input::Spans`]. A causal query then also sees the rest of its span, as the tokens of a
    /// picture do in Gemma. A bidirectional one sees nothing outside its span.
    pub spans: Option<Value>,
    /// ALiBi's maximum bias (Press et al., 2022). After any cap, a score loses its head's
    /// [slope](Self::alibi_slope) times the distance from the query to the key.
    pub alibi: Option<f32>,
    /// T5's learned bias for relative positions (Raffel et al., 2020): a number for each
    /// [bucket](Self::bucket) and then each query head, which a score gains after any cap.
    pub relative_bias: Option<Value>,
}

impl Attention {
    pub const BUCKETS: usize = 32;

    /// The first half of the buckets is for keys up to the query, and the second for later ones.
    /// Distances under 8 have one each, and greater ones two for each doubling, up to 128.
    #[inline]
    pub fn bucket(query: usize, key: usize) -> usize {
        let distance = query.abs_diff(key).min(127);
        let within = match distance {
            ..8 => distance,
            _ => 2 + (distance * distance).ilog2() as usize,
        };
        within + usize::from(key > query) * (Self::BUCKETS / 2)
    }

    /// The slopes fall geometrically to `2^-alibi` over a power of two of heads, and those of any
    /// further heads lie between them.
    pub fn alibi_slope(&self, head: usize, heads: usize) -> Option<f32> {
        let power = 1 << heads.ilog2();
        let steps = match head.checked_sub(power) {
            None => head as f32 + 1.0,
            Some(further) => further as f32 + 0.5,
        };
        self.alibi.map(|most| (-most * steps / power as f32).exp2())
    }

    /// The positions that the query at `position` sees, in a sequence of `len`. `span` is its row of
    /// [`Self::spans`]. Both ends only grow with the position, which kernels rely on.
    pub fn visible(
        &self,
        window: Window,
        position: usize,
        len: usize,
        span: Option<Range<usize>>,
    ) -> Range<usize> {
        let (behind, around) = (window.behind(position), window.around(position, len));
        match (self.bidirectional, span) {
            (false, None) => behind,
            (false, Some(span)) => behind.start..span.end,
            (true, None) => around,
            (true, Some(span)) => around.start.max(span.start)..around.end.min(span.end),
        }
    }
}

/// The MoE router. It chooses `top` experts for each row, best first, with ties going to the lower
/// index. The results are the experts and their weights, each with `top` rows for every row of
/// `logits`.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub logits: Value,
    pub top: usize,
    pub gating: Gating,
    /// A bias that is added to the gated scores when choosing experts, but not to their weights.
    pub bias: Option<Value>,
    pub groups: Option<ExpertGroups>,
    /// Makes each row's weights sum to 1.
    pub normalize: bool,
    /// Each row's experts as floats, if something else has chosen them, such as a table of tokens.
    /// A number out of range means the nearest expert.
    pub given: Option<Value>,
}

impl Route {
    pub const MAX_EXPERTS: usize = 1024;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Softmax,
    Sigmoid,
    /// The square root of the softplus.
    SqrtSoftplus,
}

/// Cuts the experts into `count` groups, and chooses only from the `top` best. A group's score is
/// the sum of its `best` highest scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertGroups {
    pub count: usize,
    pub top: usize,
    pub best: usize,
}

/// Adds up each run of `rows` rows, which are the results of one token's experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Sum {
    pub x: Value,
    pub rows: usize,
    pub epilogue: Epilogue,
}

/// A causal convolution of each column over time. `taps` has each column's `n` taps in turn, oldest
/// first, and the slot holds the last `(n - 1) * dilation` rows of `x`. The results are the rows
/// and the slot.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    pub x: Value,
    pub taps: Value,
    /// The distance from one tap to the next.
    pub dilation: usize,
    pub slot: Value,
    pub epilogue: Epilogue,
}

impl Conv {
    pub const MAX_TAPS: usize = 16;
    /// The most rows that a slot holds.
    pub const MAX_HISTORY: usize = 32;
}

/// The shape of a linear recurrence: each of `heads` heads keeps a `key_dim` by `value_dim` matrix
/// `S`, and shares one of `key_heads` pairs of a key and a query. A backend orders a slot as it
/// likes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Head `h` uses key head `h % key_heads`, where by default neighbours share one.
    pub cyclic: bool,
}

impl Recurrence {
    pub fn key_head(&self, head: usize) -> usize {
        match self.cyclic {
            true => head % self.key_heads,
            false => head / (self.heads / self.key_heads),
        }
    }

    pub fn slot_width(&self) -> usize {
        (self.heads.saturating_mul(self.key_dim)).saturating_mul(self.value_dim)
    }
}

/// Mamba 2's selective scan. A row of `xbc` is the values `x`, the keys `B` and the queries `C`;
/// `dt`, `a` and `d` have a number for each head. For each token, `S = exp(dt a) S + dt B xᵀ` and
/// `y = Sᵀ C + d x`. The results are `y` and the slot.
///
/// In Mamba 1's, `a` has a number for each row of each `S`. Heads are then one value wide, and all
/// share one key head.
#[derive(Clone, Debug, PartialEq)]
pub struct SsmScan {
    pub xbc: Value,
    pub dt: Value,
    pub a: Value,
    pub d: Value,
    pub slot: Value,
    pub shape: Recurrence,
}

impl SsmScan {
    /// Whether each row of a head's state has a decay of its own, as in Mamba 1.
    pub fn decays_by_row(&self, graph: &crate::Graph) -> bool {
        graph[self.a].width() > self.shape.heads
    }
}

/// The gated delta rule. A row of `qkv` is the queries, the keys and the values; `decay` and `beta`
/// have a number for each head. Queries and keys are divided by `sqrt(|·|² + eps)`. For each token,
/// `S = exp(decay) S`, then `S += beta k (v - Sᵀ k)ᵀ`, and `y = Sᵀ q / sqrt(key_dim)`. The results
/// are `y` and the slot.
///
/// In Kimi's delta attention (KDA), `decay` has a number for each row of each `S`.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaRule {
    pub qkv: Value,
    pub decay: Value,
    pub beta: Value,
    pub slot: Value,
    pub shape: Recurrence,
    pub eps: f32,
}

impl DeltaRule {
    /// Whether each row of a head's state has a decay of its own, as in Kimi's delta attention.
    pub fn decays_by_row(&self, graph: &crate::Graph) -> bool {
        graph[self.decay].width() > self.shape.heads
    }
}

#[cfg(test)]
mod tests {
    use super::Attention;

    #[test]
    fn buckets_widen_where_those_of_t5_do() {
        let starts = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
        for distance in 1..300 {
            let expected = starts.partition_point(|&start| start <= distance) - 1;
            assert_eq!(Attention::bucket(300, 300 - distance), expected);
            assert_eq!(Attention::bucket(300, 300 + distance), 16 + expected);
        }
        assert_eq!(Attention::bucket(7, 7), 0);
    }
}

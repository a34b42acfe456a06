//! The blocks of a projector's tower: a transformer that reads all its tokens in one step, and the
//! ways to make one output of several tokens.

use kiln_base::Result;
use kiln_ir::{
    Angles, Attention, Cache, Dim, Epilogue, FloatInput, Input, NormKind, Pairs, Rotation, Stack,
    Sum, Unary, Unfold, Value, Weight, Window, Write,
};

use super::linear::Linear;
use crate::models::net::Net;

/// The input whose row `i` has the indices of the tokens that make output `i`.
pub const GROUPS: &str = "groups";

/// The options of a pre-norm layer. The file shows whether it has biases, a gate, clipping, and
/// Gemma's further norms.
#[derive(Clone, Copy)]
pub struct EncoderLayer {
    pub norm: NormKind,
    pub activation: Unary,
    pub rope: Option<AxialRope>,
    /// Whether a token attends only within its span.
    pub is_windowed: bool,
}

/// 2D RoPE: half of a head's pairs turn with the patch's row, and half with its column.
#[derive(Clone, Copy)]
pub struct AxialRope {
    pub base: f32,
    pub pairs: Pairs,
    pub columns_first: bool,
    /// Whether the axes take turns in one series of frequencies, instead of both having the same.
    pub alternates: bool,
}

impl EncoderLayer {
    /// The Vision Transformer's (Dosovitskiy et al., 2020).
    pub const VIT: Self = Self {
        norm: NormKind::Layer,
        activation: Unary::Gelu,
        rope: None,
        is_windowed: false,
    };

    pub const WHISPER: Self = Self {
        activation: Unary::GeluErf,
        ..Self::VIT
    };
}

impl AxialRope {
    pub const ROWS_FIRST: Self = Self {
        base: 10_000.0,
        pairs: Pairs::Halves,
        columns_first: false,
        alternates: false,
    };

    fn angles(self, head: usize) -> Angles {
        let per_axis = head / 4;
        let frequency = |pair: usize| {
            let half_step = usize::from(self.alternates) * (pair / per_axis);
            let step = (2 * (pair % per_axis) + half_step) as f64 / (2 * per_axis) as f64;
            f64::from(self.base).powf(-step) as f32
        };
        let axis = |pair: usize| 1 + usize::from((pair >= per_axis) != self.columns_first);
        Angles {
            frequencies: (0..2 * per_axis).map(frequency).collect(),
            magnitude: 1.0,
            divisors: None,
            long: None,
            axes: (0..2 * per_axis).map(axis).collect(),
            lag: 0,
        }
    }
}

impl Net<'_> {
    pub fn input(&mut self, name: &str, width: usize) -> Result<Value> {
        let name = name.into();
        Ok(self.graph.add(FloatInput { name, width })?)
    }

    /// A convolution of an input that has been unfolded, so that its kernel is a matrix.
    pub fn kernel(&mut self, x: Value, name: &str) -> Result<Value> {
        let (whole, cols) = (self.matrix(&format!("{name}.weight"))?, self.width(x));
        let len = whole.stack * whole.rows * whole.cols;
        if !len.is_multiple_of(cols) {
            return Err(self
                .source
                .bad_tensor(&format!("{name}.weight"), "has the wrong shape"));
        }
        let bias = self.optional_param(&format!("{name}.bias"))?;
        let weight = self.graph.add(Weight {
            stack: 1,
            rows: len / cols,
            cols,
            ..whole
        })?;
        let y = self.graph.matmul(x, weight, Stack::Single)?;
        bias.map_or(Ok(y), |bias| self.add(y, bias))
    }

    pub fn encoder_layer(&mut self, x: Value, layer: EncoderLayer) -> Result<Value> {
        let by = self.plain_norm(layer.norm)?;
        let post_norm = |net: &mut Self, h, name| match net.has(name) {
            true => net.norm(h, name, by),
            false => Ok(h),
        };
        let h = self.norm(x, "ln1", by)?;
        let h = self.encoder_self_attention(h, layer)?;
        let h = post_norm(self, h, "attn_post_norm")?;
        let x = self.add(x, h)?;

        let h = self.norm(x, "ln2", by)?;
        let h = match self.has("ffn_gate") {
            true => self.gated_feed_forward(h, layer.activation)?,
            false => self.feed_forward(h, layer.activation)?,
        };
        let h = post_norm(self, h, "ffn_post_norm")?;
        self.add(x, h)
    }

    fn encoder_self_attention(&mut self, x: Value, layer: EncoderLayer) -> Result<Value> {
        let heads = self.source.count("attention.head_count")?;
        let [q, k, v] = match self.has("attn_qkv") {
            true => self.split("attn_qkv", [self.width(x); 3], 1)?,
            false => ["attn_q", "attn_k", "attn_v"].map(Linear::from),
        };
        let (mut q, mut k, mut v) = (self.linear(x, q)?, self.linear(x, k)?, self.linear(x, v)?);
        let head = (self.width(q) / heads).max(1);
        let is_normed = self.has("attn_q_norm");
        if is_normed {
            q = self.group_norm(q, "attn_q_norm", head)?;
            k = self.group_norm(k, "attn_k_norm", head)?;
            v = self.rms_norm_heads(v, head)?;
        }
        if let Some(rope) = layer.rope {
            let (angles, pairs) = (self.graph.add(rope.angles(head))?, rope.pairs);
            let by = Some(Rotation {
                angles,
                head,
                pairs,
            });
            (q, k) = (self.apply_rope(q, by)?, self.apply_rope(k, by)?);
        }
        let mut attention = self.encoder_attention([q, k, v], self.width(k) / head, Window::All)?;
        if is_normed {
            attention.scale = 1.0;
        }
        if layer.is_windowed {
            attention.spans = Some(self.graph.add(Input::Spans)?);
        }
        let attended = self.graph.add(attention)?;
        self.linear(attended, "attn_out")
    }

    /// Writes the keys and the values, and describes attention to all of them. No later step reads
    /// them, so each layer overwrites the caches of the one before.
    pub fn encoder_attention(
        &mut self,
        [q, k, v]: [Value; 3],
        heads: usize,
        window: Window,
    ) -> Result<Attention> {
        let [key_dim, value_dim] = [k, v].map(|x| self.width(x).checked_div(heads).unwrap_or(0));
        let mut declare = |dim| {
            self.graph.add(Cache {
                heads,
                dim,
                window,
                stride: 1,
            })
        };
        let caches = match self.caches.get(&window) {
            Some(&earlier) => earlier,
            None => [declare(key_dim)?, declare(value_dim)?],
        };
        let mut write = |x, cache| self.graph.add(Write { x, cache });
        let [keys, values] = [write(k, caches[0])?, write(v, caches[1])?];
        self.caches.insert(window, [keys, values]);
        Ok(Attention {
            q,
            keys,
            values,
            value_dim,
            scale: (key_dim as f32).sqrt().recip(),
            soft_cap: None,
            sinks: None,
            bidirectional: true,
            spans: None,
            alibi: None,
            relative_bias: None,
        })
    }

    /// Unfolds the `size` tokens of each output, into rows of `taps` tokens.
    fn groups(&mut self, x: Value, size: usize, taps: usize, interleaved: bool) -> Result<Value> {
        let indices = self.input(GROUPS, size)?;
        let (indices, channels) = (self.graph.select_outputs(indices)?, self.width(x));
        Ok(self.graph.add(Unfold {
            x,
            indices,
            channels,
            taps,
            interleaved,
        })?)
    }

    /// Puts the `size` tokens of each output side by side, as pixel shuffle does.
    pub fn stack_groups(&mut self, x: Value, size: usize) -> Result<Value> {
        self.groups(x, size, size, false)
    }

    /// The same, channel by channel.
    pub fn interleave_groups(&mut self, x: Value, size: usize) -> Result<Value> {
        self.groups(x, size, size, true)
    }

    pub fn average_groups(&mut self, x: Value, size: usize) -> Result<Value> {
        let (x, epilogue) = (self.groups(x, size, 1, false)?, Epilogue::default());
        let sum = self.graph.add(Sum {
            x,
            rows: size,
            epilogue,
        })?;
        self.map(sum / size as f32)
    }

    /// An RMS norm without a gain.
    pub fn unweighted_norm(&mut self, x: Value) -> Result<Value> {
        let by = self.plain_norm(NormKind::Rms)?;
        Ok(self.graph.norm(x, by)?)
    }

    /// The MLP that leads from a tower to the text model.
    pub fn gelu_mlp(&mut self, x: Value, [first, second]: [&str; 2]) -> Result<Value> {
        let h = self.linear(x, first)?;
        let h = self.map(h.apply(Unary::GeluErf))?;
        self.linear(h, second)
    }

    /// Ends a tower with the rows that stand in for tokens in the text model.
    pub fn give_embeddings(&mut self, mut x: Value) -> Result<()> {
        if self.graph[x]
            .rows()
            .is_some_and(|rows| rows.count == Dim::TOKENS)
        {
            x = self.graph.select_outputs(x)?;
        }
        Ok(self.graph.declare_output(FloatInput::EMBEDDINGS, x)?)
    }
}

//! Lowers attention: a kernel for decode, one for prefill, and one that merges partial results.

use kiln_formats::quant::BLOCK;
use kiln_ir::{Attention, Dim, Op, PAGE, Type, Value, Window};

use super::Lowering;
use super::buffers::ScratchKind;
use super::cache::{CHUNK, CacheShard};
use super::kernel::{KernelBuilder, Operand, View, half_tile, sum_tile};
use super::rounding::RoundedOutput;
use crate::blueprint::{
    BufferId, Launch, MAX_UNSPLIT_PAGES, MOST_DECODE_TOKENS, SplitRows, StepExtent, product,
};
use crate::schedule::{
    AttentionSchedule, AttentionShape, MAX_GEMV_TOKENS, MatrixAttention, THREADS,
};
use crate::wgsl::WgslSource;

/// How one layer's attention is divided into parts. shaders/attention_parts.wgsl has the same rules.
#[derive(Clone, Copy)]
struct Parts {
    buffer: BufferId,
    value_dim: usize,
    shards: usize,
    /// A window has too few pages for more splits.
    max_splits: usize,
    /// Up to this many tokens the merge runs even for one part, since it also rounds the result.
    rounded_rows: usize,
}

/// One dispatch of attention, over one shard of the KV cache.
#[derive(Clone, Copy)]
struct AttentionPass<'a> {
    keys: &'a CacheShard,
    values: &'a CacheShard,
    shard: usize,
    is_decode: bool,
    parts: Parts,
}

impl Parts {
    fn splits(self, step: &StepExtent) -> usize {
        step.splits.min(self.max_splits)
    }

    fn is_merged(self, step: &StepExtent) -> bool {
        self.splits(step) * self.shards > 1 || step.bounds.tokens <= self.rounded_rows
    }

    fn declare(self, kernel: &mut KernelBuilder, out: View) {
        (kernel.source.int("VALUE_DIM", self.value_dim))
            .int("SHARDS", self.shards)
            .int("MAX_SPLITS", self.max_splits)
            .int("ROUNDED_ROWS", self.rounded_rows)
            .code(kernel.io.writer(out))
            .include(kiln_shaders::ATTENTION_PARTS);
    }
}

impl Lowering<'_> {
    /// Returns the shape of a layer's attention, and the words of one token's partial results.
    fn attention_shape(&self, op: &Attention) -> (AttentionShape, usize) {
        let Type::Cache {
            heads: kv_heads,
            dim,
            window,
        } = self.graph[op.keys]
        else {
            unreachable!("the typing rules ask for a cache")
        };
        let heads = self.graph[op.q].width() / dim;
        let shape = AttentionShape {
            heads,
            gqa_group: heads / kv_heads,
            key_dim: dim,
            value_dim: op.value_dim,
        };
        (
            shape,
            self.pools.shards(window) * heads * (4 + op.value_dim.next_multiple_of(4)),
        )
    }

    /// Finds how far a step's attention is split, for the layer that has the fewest workgroups.
    pub(super) fn plan_splits(&self) -> SplitRows {
        let (mut rows, mut room) = (SplitRows::default(), usize::MAX);
        let wanted = self.target.class.min_workgroups();
        for (_, node) in self.program.nodes() {
            let Op::Attention(op) = &node.op else {
                continue;
            };
            let (shape, row_words) = self.attention_shape(op);
            let decode = AttentionSchedule::decode(shape)
                .tile_queries()
                .min(shape.gqa_group);
            // Rounding the splits down may lose up to half, and decode's workgroups are small.
            rows.decode = rows.decode.max((4 * wanted * decode).div_ceil(shape.heads));
            let prefill = (2 * wanted * AttentionSchedule::PREFILL_QUERIES).div_ceil(shape.heads);
            rows.prefill = rows.prefill.max(prefill);
            room = room.min(self.target.binding_bytes / (4 * row_words));
        }
        let most = room.min(self.capacity.step.tokens * self.capacity.context.div_ceil(PAGE));
        SplitRows {
            decode: rows.decode.min(most),
            prefill: rows.prefill.min(most),
        }
    }

    pub(super) fn attention(&mut self, op: &Attention, result: Value) {
        let (keys, values) = (self.cache(op.keys), self.cache(op.values));
        let (shape, row_words) = self.attention_shape(op);
        let gemv_rows = MAX_GEMV_TOKENS.min(self.capacity.step.tokens);
        let can_round = op.value_dim.is_multiple_of(BLOCK / 2)
            && 4 * gemv_rows * row_words <= self.target.binding_bytes;
        let rounded = can_round
            .then(|| self.rounded_output(result, gemv_rows))
            .flatten();
        let rounded_rows = rounded.map_or(0, |_| gemv_rows);
        let rows = rounded_rows
            .max(self.split_rows.decode)
            .max(self.split_rows.prefill);
        let parts = Parts {
            buffer: self
                .buffers
                .at_least(ScratchKind::Partials, 4 * rows * row_words),
            value_dim: op.value_dim,
            shards: keys.len(),
            max_splits: match keys[0].window {
                Window::All => u32::MAX as usize,
                Window::Sliding(size) | Window::Chunked(size) => match size.div_ceil(PAGE) {
                    ..=MAX_UNSPLIT_PAGES => 1,
                    pages => pages + 1,
                },
            },
            rounded_rows,
        };
        if parts.shards > 1 {
            self.buffers
                .rows(ScratchKind::Partials, Dim::TOKENS, row_words);
        }

        // The prefill kernel is left out if no step can have enough tokens to need it.
        let has_prefill = self.capacity.step.tokens > MOST_DECODE_TOKENS;
        for is_decode in [true, false].into_iter().take(1 + usize::from(has_prefill)) {
            for (shard, (keys, values)) in keys.iter().zip(&values).enumerate() {
                let pass = AttentionPass {
                    keys,
                    values,
                    shard,
                    is_decode,
                    parts,
                };
                let (phase, candidates) = match is_decode {
                    true => ("decode", AttentionSchedule::for_decode(self.target, shape)),
                    false => ("prefill", AttentionSchedule::prefill(self.target, shape)),
                };
                let name = format!("attention-{phase}-{}", keys.dim);
                // A schedule that was tuned with no matrices to choose from must not shut them out.
                let key = match candidates[0] {
                    AttentionSchedule::CoopMatrices { .. } => format!("{name}-matrices"),
                    AttentionSchedule::Floats { .. } => name.clone(),
                };
                self.scheduled(&key, candidates, |this, schedule| {
                    this.attend(&name, op, result, pass, schedule);
                });
            }
        }
        self.merge(parts, result, rounded);
    }

    fn merge(&mut self, parts: Parts, result: Value, rounded: Option<RoundedOutput>) {
        /// The quads of a query's output that a workgroup takes, which are one line of a cache.
        const SEGMENT: usize = 8;
        let out = self.view(result);
        let heads = out.width / parts.value_dim;
        let mut kernel = KernelBuilder::with_reductions("attention-merge", THREADS, THREADS);
        parts.declare(&mut kernel, out);
        RoundedOutput::declare(rounded, &mut kernel);
        (kernel.source.int("HEADS", heads))
            .int("SEGMENT", SEGMENT)
            .code(kernel.io.loader("load_partial", parts.buffer, "vec4f"))
            .include(kiln_shaders::ATTENTION_MERGE);
        let groups = heads * parts.value_dim.div_ceil(4 * SEGMENT);
        self.dispatch(kernel, move |step| {
            Launch::light(usize::from(parts.is_merged(step)) * step.bounds.tokens * groups)
        });
    }

    fn attend(
        &mut self,
        name: &str,
        op: &Attention,
        result: Value,
        pass: AttentionPass,
        schedule: AttentionSchedule,
    ) {
        let AttentionPass {
            keys,
            values,
            is_decode,
            parts,
            ..
        } = pass;
        let (q, out, (shape, _)) = (self.view(op.q), self.view(result), self.attention_shape(op));
        let (kv_heads, gqa_group, tile) = (keys.heads, shape.gqa_group, schedule.tile_queries());

        let spans = op.spans.and_then(|spans| self.records.start(spans));

        let mut kernel =
            KernelBuilder::with_reductions(name, schedule.threads(), schedule.reduce_width());
        parts.declare(&mut kernel, out);
        match schedule {
            AttentionSchedule::Floats {
                reduce_width,
                query_groups,
            } => {
                declare_floats(&mut kernel.source, shape, reduce_width, query_groups);
            }
            AttentionSchedule::CoopMatrices(schedule) => {
                declare_coop_matrices(&mut kernel, shape, schedule);
            }
        }
        let (source, io) = (&mut kernel.source, &mut kernel.io);
        keys.declare_pages(source);
        declare_window(keys.window, op.bidirectional, source);
        io.sequences(self.records.stride, source);
        if let Some(start) = spans {
            (source.int("FIRST_SPAN", start)).flag("BIDIRECTIONAL", op.bidirectional);
        }
        if let Some(cap) = op.soft_cap {
            source.float("SOFT_CAP", cap);
        }
        if let Some(bias) = op.alibi {
            (source.float("MAX_BIAS", bias))
                .float("ALIBI_HEADS", (1 << shape.heads.ilog2()) as f32);
        }
        if let Some(bias) = op.relative_bias {
            (source.int("BUCKETS", Attention::BUCKETS)).code(io.vector_reader(
                "relative_bias",
                Some(self.vector(bias)),
                0.0,
            ));
        }
        if let Some(sinks) = op.sinks {
            source.code(io.vector_reader("sink", Some(self.vector(sinks)), 0.0));
        }
        source
            .flag("HAS_SOFT_CAP", op.soft_cap.is_some())
            .flag("BIASED", op.alibi.is_some() || op.relative_bias.is_some())
            .flag("ALIBI", op.alibi.is_some())
            .flag("SPANS", spans.is_some())
            .flag("SINKS", op.sinks.is_some())
            .float("SCALE", op.scale)
            .int("TILE", tile)
            .int("KV_HEADS", kv_heads)
            .int("GQA_GROUP", gqa_group)
            .int("KEY_CHUNKS", keys.chunks())
            .int("VALUE_CHUNKS", op.value_dim.div_ceil(CHUNK))
            .int("CACHE_GROUP", keys.group)
            .int("SHARD", pass.shard)
            .code(io.storer("store_partial", parts.buffer, "vec4f"))
            .nest("queries", io.quads(q, keys.dim, CHUNK))
            .nest("keys", keys.reader(io))
            .nest("values", values.reader(io))
            .include(kiln_shaders::ATTENTION_TILE);

        let (window, op) = (keys.window, op.clone());
        let position_work = shape.heads * (keys.dim + op.value_dim);
        let position_bytes = match keys.buffer == values.buffer {
            true => keys.position_bytes(),
            false => keys.position_bytes() + values.position_bytes(),
        };
        self.dispatch(kernel, move |step| {
            if step.is_decode != is_decode {
                return Launch::default();
            }
            let mut launch = Launch::default();
            for sequence in step.sequences {
                let visible = |at| op.visible(window, at, sequence.end(), None).len();
                let visible = |at| visible(at).div_ceil(parts.shards);
                let rows = sequence.rows.len();
                launch.workgroups +=
                    (rows * gqa_group).div_ceil(tile) * kv_heads * parts.splits(step);
                launch.work +=
                    product([rows, visible(sequence.position + rows / 2), position_work]);
                launch.bytes += product([visible(sequence.end() - 1), position_bytes]);
            }
            launch
        });
    }
}

fn declare_floats(
    source: &mut WgslSource,
    shape: AttentionShape,
    reduce_width: usize,
    query_groups: usize,
) {
    /// The chunks that a thread has in flight.
    const LOADS: usize = 4;
    let value_chunks = shape.value_dim.div_ceil(CHUNK);
    let value_threads = value_chunks.next_power_of_two().min(reduce_width);
    let (thread_keys, thread_chunks) = (PAGE / reduce_width, value_chunks.div_ceil(value_threads));
    // The loop over a key's chunks has no remainder.
    let key_unroll =
        (LOADS / thread_keys).clamp(1, 1 << shape.key_dim.div_ceil(CHUNK).trailing_zeros());
    let value_unroll =
        (LOADS / thread_chunks.next_power_of_two()).clamp(1, thread_keys * value_threads);
    (source.flag("HALF", false))
        .int("REDUCE_WIDTH", reduce_width)
        .int("QUERY_GROUPS", query_groups)
        .int("THREAD_KEYS", thread_keys)
        .int("VALUE_THREADS", value_threads)
        .int("THREAD_CHUNKS", thread_chunks)
        .int("KEY_UNROLL", key_unroll)
        .int("VALUE_UNROLL", value_unroll)
        .include(kiln_shaders::ATTENTION);
}

fn declare_coop_matrices(
    kernel: &mut KernelBuilder,
    shape: AttentionShape,
    schedule: MatrixAttention,
) {
    const PANEL: usize = MatrixAttention::PANEL;
    let MatrixAttention {
        matrices,
        queries,
        slab,
        ..
    } = schedule;
    let (threads, size) = (kernel.threads, matrices.size);
    let [patch_rows, patch_columns] = schedule.patch.map(|side| side / size);
    kernel.enable("f16");
    kernel.use_matrices(matrices);
    if !schedule.holds_queries {
        let tile = half_tile(matrices, Operand::Left, queries, shape.padded_key_dim());
        kernel.source.nest("q", tile);
    }
    (kernel.source.flag("HALF", true))
        .flag("HOLDS_QUERIES", schedule.holds_queries)
        .int("COLUMN_SUBGROUPS", PANEL / schedule.patch[1])
        .int("PATCH_ROWS", patch_rows)
        .int("PATCH_COLUMNS", patch_columns)
        .int("PATCH_FRAGMENTS", patch_rows * patch_columns)
        .int("THREAD_QUADS", queries * PANEL / 4 / threads)
        .int("SLAB", slab)
        .int("SLAB_PANELS", slab / PANEL)
        .int("SLAB_FRAGMENTS", slab / size)
        .int("PAGE_FRAGMENTS", PAGE / size)
        .int("KEY_FRAGMENTS", shape.key_dim.div_ceil(size))
        .int("KEY_SLABS", shape.key_dim.div_ceil(slab))
        .int("VALUE_SLABS", shape.value_dim.div_ceil(slab))
        .int("VALUE_PANELS", shape.value_dim.div_ceil(PANEL))
        .int("COPIES", PAGE * slab / CHUNK / threads)
        .nest("p", half_tile(matrices, Operand::Left, queries, PANEL))
        .nest("kv", half_tile(matrices, Operand::Right, PAGE, slab))
        .nest("sums", sum_tile(queries, PANEL))
        .include(kiln_shaders::ATTENTION_COOP_MATRICES);
}

/// Declares [`Window::behind`] or [`Window::around`] as distances to the left and right of the
/// query.
fn declare_window(window: Window, is_bidirectional: bool, source: &mut WgslSource) {
    /// A distance that is larger than any position, and that cannot overflow when added to one.
    const FAR: usize = 1 << 30;
    let (behind, ahead) = match (window, is_bidirectional) {
        (Window::Sliding(size), false) => (size - 1, 0),
        (Window::Sliding(size), true) => (size / 2, size / 2),
        (Window::All | Window::Chunked(_), false) => (FAR, 0),
        (Window::All | Window::Chunked(_), true) => (FAR, FAR),
    };
    match window {
        Window::Chunked(size) => source.flag("CHUNKED", true).int("WINDOW", size),
        Window::All | Window::Sliding(_) => {
            source.flag("CHUNKED", false).int("WINDOW_LEFT", behind)
        }
    };
    source.int("WINDOW_RIGHT", ahead);
}

//! Lowers attention: one template under a decode and a prefill schedule, and the kernel that merges
//! partial results.

use kiln_ir::{Attention, Dim, PAGE, Value, Window};

use super::Lowering;
use super::buffers::ScratchKind;
use super::cache::{CHUNK, CacheShard};
use super::kernel::KernelBuilder;
use crate::blueprint::{BufferId, Launch, MOST_DECODE_TOKENS};
use crate::schedule::{AttentionSchedule, SPLIT_ROWS, THREADS};
use crate::wgsl::WgslSource;

/// One dispatch of attention, over one shard of the KV cache.
#[derive(Clone, Copy)]
struct AttentionPass<'a> {
    keys: &'a CacheShard,
    values: &'a CacheShard,
    shard: usize,
    shards: usize,
    is_decode: bool,
    /// The buffer for its partial results, if it may have to write any.
    partials: Option<BufferId>,
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention, result: Value) {
        let (keys, values) = (self.cache(op.keys), self.cache(op.values));
        let (shards, heads) = (keys.len(), self.graph[op.q].width() / keys[0].dim);

        let row_words = shards * heads * (op.value_dim + 2);
        let split_rows = (self.target.binding_bytes / (4 * row_words)).min(SPLIT_ROWS);
        self.split_rows = self.split_rows.min(split_rows);
        let partials = self
            .buffers
            .at_least(ScratchKind::Partials, 4 * split_rows * row_words);
        if shards > 1 {
            self.buffers
                .rows(ScratchKind::Partials, Dim::TOKENS, row_words);
        }

        // The prefill kernel is left out if no step can have enough tokens to need it.
        let has_prefill = self.capacity.step.tokens > MOST_DECODE_TOKENS;
        for is_decode in [true, false].into_iter().take(1 + usize::from(has_prefill)) {
            for (shard, (keys, values)) in keys.iter().zip(&values).enumerate() {
                let partials = (is_decode || shards > 1).then_some(partials);
                let pass = AttentionPass {
                    keys,
                    values,
                    shard,
                    shards,
                    is_decode,
                    partials,
                };
                let (phase, candidates) = match is_decode {
                    true => (
                        "decode",
                        vec![AttentionSchedule::decode(heads / keys.heads)],
                    ),
                    false => (
                        "prefill",
                        AttentionSchedule::prefill(op.value_dim.div_ceil(CHUNK)),
                    ),
                };
                let name = format!("attention-{phase}-{}", keys.dim);
                self.scheduled(&name, candidates, |this, schedule| {
                    let kernel = KernelBuilder::with_reductions(
                        &name,
                        schedule.reduce_width * schedule.query_groups,
                    );
                    this.attend(kernel, op, result, pass, schedule);
                });
            }
        }

        let out = self.view(result);
        let mut kernel = KernelBuilder::new("attention-merge", THREADS);
        (kernel.source.int("HEADS", heads))
            .int("VALUE_DIM", op.value_dim)
            .int("SHARDS", shards)
            .code(kernel.io.loader("load_partial", partials, "f32"))
            .code(kernel.io.writer(out))
            .include(kiln_shaders::ATTENTION_MERGE);
        self.dispatch(kernel, move |step| match step.splits * shards {
            1 => Launch::default(),
            _ => Launch::light((step.bounds.tokens * out.width).div_ceil(THREADS)),
        });
    }

    fn attend(
        &mut self,
        mut kernel: KernelBuilder,
        op: &Attention,
        result: Value,
        pass: AttentionPass,
        schedule: AttentionSchedule,
    ) {
        let AttentionPass {
            keys,
            values,
            is_decode,
            ..
        } = pass;
        let (q, out) = (self.view(op.q), self.view(result));
        let (kv_heads, gqa_group) = (keys.heads, q.width / keys.dim / keys.heads);
        let value_chunks = op.value_dim.div_ceil(CHUNK);
        let value_threads = value_chunks.next_power_of_two().min(schedule.reduce_width);

        let (source, io) = (&mut kernel.source, &mut kernel.io);
        keys.declare_pages(source);
        declare_window(keys.window, op.bidirectional, source);
        io.sequences(self.records.stride, source);
        if let Some(cap) = op.soft_cap {
            source.float("SOFT_CAP", cap);
        }
        if let Some(sinks) = op.sinks {
            source.code(io.vector_reader("sink", Some(self.vector(sinks)), 0.0));
        }
        if let Some(partials) = pass.partials {
            source.code(io.storer("store_partial", partials, "f32"));
        }
        source
            .flag("HAS_SOFT_CAP", op.soft_cap.is_some())
            .flag("SINKS", op.sinks.is_some())
            .flag("HAS_PARTIALS", pass.partials.is_some())
            .float("SCALE", op.scale)
            .int("KV_HEADS", kv_heads)
            .int("GQA_GROUP", gqa_group)
            .int("KEY_CHUNKS", keys.chunks())
            .int("VALUE_DIM", op.value_dim)
            .int("VALUE_CHUNKS", value_chunks)
            .int("CACHE_GROUP", keys.group)
            .int("SHARD", pass.shard)
            .int("SHARDS", pass.shards)
            .int("REDUCE_WIDTH", schedule.reduce_width)
            .int("QUERY_GROUPS", schedule.query_groups)
            .int("THREAD_KEYS", PAGE / schedule.reduce_width)
            .int("VALUE_THREADS", value_threads)
            .int("THREAD_CHUNKS", value_chunks.div_ceil(value_threads))
            .code(io.writer(out))
            .nest("q", io.quads(q, keys.dim, CHUNK))
            .nest("keys", keys.reader(io))
            .nest("values", values.reader(io))
            .include(kiln_shaders::ATTENTION);

        let tile = schedule.tile_queries();
        let (window, shards) = (keys.window, pass.shards);
        let position_work = kv_heads * gqa_group * (keys.dim + op.value_dim);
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
                let (rows, visible) = (sequence.rows.len(), |at| {
                    window.behind(at).len().div_ceil(shards)
                });
                launch.workgroups += (rows * gqa_group).div_ceil(tile) * kv_heads * step.splits;
                launch.work += rows * visible(sequence.position + rows / 2) * position_work;
                launch.bytes += visible(sequence.end() - 1) * position_bytes;
            }
            launch
        });
    }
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

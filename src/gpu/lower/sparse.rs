//! Lowers the indexer, as a kernel that scores and one that picks, and sparse attention, as a
//! kernel for each shard of each set of keys and one that merges.

use kiln_ir::{Dim, Indexer, KeySet, Op, Scoring, SparseAttention, Value, Window};

use super::Lowering;
use super::buffers::ScratchKind;
use super::cache::{CHUNK, CacheShard};
use super::kernel::KernelBuilder;
use crate::blueprint::{BufferId, Launch, StepExtent, product};
use crate::schedule::{MAX_THREADS, THREADS};

/// A step of fewer tokens divides their lists of keys until it has this many parts. A list of
/// 2,048 keys is then one round for each.
const SPLIT_ROWS: usize = 32;

/// The partial results of sparse attention. shaders/sparse_parts.wgsl has the same rules.
#[derive(Clone, Copy)]
struct Parts {
    buffer: BufferId,
    heads: usize,
    value_chunks: usize,
}

impl Parts {
    fn rows(step: &StepExtent) -> usize {
        step.bounds.tokens * (SPLIT_ROWS / step.bounds.tokens).max(1)
    }

    fn declare(self, kernel: &mut KernelBuilder) {
        (kernel.source.int("SPLIT_ROWS", SPLIT_ROWS))
            .int("HEADS", self.heads)
            .int("VALUE_QUADS", 2 * self.value_chunks)
            .code(kernel.io.loader("load_partial", self.buffer, "vec4f"))
            .include(kiln_shaders::SPARSE_PARTS);
    }
}

impl Lowering<'_> {
    pub(super) fn indexer(&mut self, op: &Indexer, result: Value) {
        let (q, shards, stride) = (self.view(op.q), self.cache(op.keys), self.records.stride);
        let (heads, is_lightning) = (q.width / shards[0].dim, op.scoring == Scoring::Lightning);
        let (lists, max_blocks) = (op.lists(heads), self.capacity.context.div_ceil(op.block));
        let scores = (self.buffers).rows(ScratchKind::Candidates, Dim::TOKENS, lists * max_blocks);
        let start = |name: &str, threads| {
            let mut kernel = KernelBuilder::new(name, threads);
            kernel.io.sequences(stride, &mut kernel.source);
            (kernel.source.flag("LIGHTNING", is_lightning))
                .int("BLOCK", op.block)
                .int("TOP", op.top)
                .int("LISTS", lists)
                .int("MAX_BLOCKS", max_blocks)
                .include(kiln_shaders::SEQUENCE_OF)
                .include(kiln_shaders::INDEXER);
            kernel
        };

        let weights = op.weights.map(|weights| self.view(weights));
        let thread_blocks = if is_lightning { 4 } else { 1 };
        for (index, keys) in shards.iter().enumerate() {
            let mut kernel = start("indexer-score", THREADS);
            (kernel.source.flag("FIRST_SHARD", index == 0))
                .int("HEADS", heads)
                .int("KEY_CHUNKS", keys.chunks())
                .int("THREAD_BLOCKS", thread_blocks)
                .code(kernel.io.storer("store_score", scores, "u32"))
                .code(kernel.io.loader("load_score", scores, "u32"))
                .code(kernel.io.reader_or("weight", weights, 1.0))
                .nest("queries", kernel.io.quads(q, keys.dim, CHUNK))
                .nest("keys", keys.position_reader(&mut kernel.io))
                .include(kiln_shaders::INDEXER_SCORE);
            let (op, block_keys) = (op.clone(), if is_lightning { 1 } else { op.block });
            let block_bytes = block_keys * keys.position_bytes();
            self.dispatch(kernel, move |step| {
                let counts = step.sequences.iter().map(|it| op.candidates(it.end() - 1));
                let most = counts.filter(|&count| count > op.top).fold(0, usize::max);
                Launch {
                    workgroups: step.bounds.tokens * most.div_ceil(THREADS * thread_blocks),
                    work: product([step.bounds.tokens, most, block_keys, q.width]),
                    bytes: product([step.sequences.len(), most, block_bytes]),
                }
            });
        }

        let mut kernel = start("indexer-pick", MAX_THREADS);
        (kernel.source.int("LOCAL", op.local))
            .code(kernel.io.loader("load_score", scores, "u32"))
            .code(
                kernel
                    .io
                    .storer("store_pick", self.view(result).buffer, "u32"),
            )
            .include(kiln_shaders::INDEXER_PICK);
        self.dispatch(kernel, move |step| {
            Launch::light(step.bounds.tokens * lists)
        });
    }

    pub(super) fn sparse_attention(&mut self, op: &SparseAttention, result: Value) {
        let out = self.view(result);
        let (heads, value_chunks) = (out.width / op.value_dim, op.value_dim.div_ceil(CHUNK));
        let row_words = heads * (4 + CHUNK * value_chunks);
        self.buffers
            .rows(ScratchKind::Partials, Dim::TOKENS, row_words);
        let parts = Parts {
            buffer: (self.buffers).at_least(ScratchKind::Partials, 4 * SPLIT_ROWS * row_words),
            heads,
            value_chunks,
        };
        let mut continues = false;
        for set in &op.sets {
            for (keys, values) in self.cache(set.keys).iter().zip(&self.cache(set.values)) {
                self.attend_to_set(op, set, [keys, values], parts, continues);
                continues = true;
            }
        }

        let mut kernel = KernelBuilder::new("sparse-merge", THREADS);
        parts.declare(&mut kernel);
        let sinks = op.sinks.map(|sinks| self.vector(sinks));
        (kernel.source.int("VALUE_DIM", op.value_dim))
            .code(kernel.io.vector_reader("sink", sinks, -1e30))
            .code(kernel.io.writer(out))
            .include(kiln_shaders::SPARSE_MERGE);
        self.dispatch(kernel, move |step| {
            Launch::light((step.bounds.tokens * heads * 2 * value_chunks).div_ceil(THREADS))
        });
    }

    fn attend_to_set(
        &mut self,
        op: &SparseAttention,
        set: &KeySet,
        [keys, values]: [&CacheShard; 2],
        parts: Parts,
        continues: bool,
    ) {
        let (q, gqa_group) = (self.view(op.q), parts.heads / keys.heads);
        let value_threads = parts.value_chunks.next_power_of_two().min(THREADS);
        let name = format!("sparse-attention-{}", keys.dim);
        let mut kernel = KernelBuilder::with_reductions(name, THREADS, THREADS);
        // The store comes first, so that the one binding is writable.
        (kernel.source).code(kernel.io.storer("store_partial", parts.buffer, "vec4f"));
        parts.declare(&mut kernel);
        let (source, io) = (&mut kernel.source, &mut kernel.io);
        io.sequences(self.records.stride, source);

        let window = match keys.window {
            Window::All => self.capacity.context,
            Window::Sliding(size) | Window::Chunked(size) => size,
        };
        let mut most_keys = window.div_ceil(set.block);
        if let Some(picks) = set.picks
            && let Op::Indexer(indexer) = self.graph.op_of(picks)
        {
            let picks = self.view(picks);
            (source.int("TOP", indexer.top).int("TAIL", set.tail.into()))
                .int("LISTS", picks.width / indexer.top)
                .code(io.loader("load_pick", picks.buffer, "u32"));
            most_keys = indexer.top * set.block_keys();
        }
        (source.flag("PICKS", set.picks.is_some()))
            .flag("CHUNKED", matches!(keys.window, Window::Chunked(_)))
            .flag("CONTINUES", continues)
            .float("SCALE", op.scale)
            .int("WINDOW", window)
            .int("BLOCK", set.block)
            .int("BLOCK_KEYS", set.block_keys())
            .int("KV_HEADS", keys.heads)
            .int("GQA_GROUP", gqa_group)
            .int("KEY_CHUNKS", keys.chunks())
            .int("VALUE_THREADS", value_threads)
            .int("THREAD_CHUNKS", parts.value_chunks.div_ceil(value_threads))
            .nest("queries", io.quads(q, keys.dim, CHUNK))
            .nest("keys", keys.position_reader(io))
            .nest("values", values.position_reader(io))
            .include(kiln_shaders::SEQUENCE_OF)
            .include(kiln_shaders::SPARSE_ATTENTION);

        let (row_groups, spacing) = (
            keys.heads * gqa_group.div_ceil(4),
            set.block / set.block_keys(),
        );
        let (key_work, key_bytes) = (q.width + parts.heads * op.value_dim, keys.position_bytes());
        self.dispatch(kernel, move |step| {
            let sequences = step.sequences.iter();
            let keys: usize = sequences
                .map(|it| it.rows.len() * most_keys.min(it.end() / spacing))
                .sum();
            Launch {
                workgroups: Parts::rows(step) * row_groups,
                work: product([keys, key_work]),
                bytes: product([keys, key_bytes]),
            }
        });
    }
}

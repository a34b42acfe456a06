//! The sizes that are fixed at load: what the caller asks for, what the graph allows, and what
//! fits.

use std::collections::BTreeSet;

use kiln_backend::{CacheTypes, Capacity};
use kiln_base::{Cause, Result};
use kiln_formats::gguf::Metadata;
use kiln_ir::{Bounds, Graph, Input, Op, PAGE, Type, Window};

use crate::compile::{Compiled, Footprint, host_table};
use crate::models;

pub const DEFAULT_BATCH: usize = 512;
const MAX_DEFAULT_CONTEXT: usize = 32_768;
/// A default context does not shrink below this.
const MIN_DEFAULT_CONTEXT: usize = 2048;
/// Positions up to here are exact as f32.
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// The context length. By default it is the trained length, up to a limit and as far as memory
    /// allows. 0 means the whole trained length.
    pub context: Option<usize>,
    /// Whether a context that the model cannot have is cut down, with a notice, and not refused.
    pub caps_context: bool,
    /// No sequence will grow longer than this, so the KV cache needs no more room for one.
    pub longest: Option<usize>,
    pub step: Bounds,
    pub sequences: usize,
    /// The sequences and their snapshots share pages for this many positions, or for the longest
    /// sequence if that is more. With `None`, there is room for each to be the longest.
    pub pool: Option<usize>,
    pub cache_types: CacheTypes,
}

/// The default is one sequence, of which the last token of a step is sampled.
impl Default for Sizes {
    fn default() -> Self {
        Self {
            context: None,
            caps_context: false,
            longest: None,
            step: Bounds {
                tokens: DEFAULT_BATCH,
                outputs: 1,
            },
            sequences: 1,
            pool: None,
            cache_types: CacheTypes::default(),
        }
    }
}

/// What a graph itself says about its input and its result.
pub struct GraphLimits {
    pub vocabulary: usize,
    /// The numbers in a row of the graph's first output.
    pub width: usize,
    /// Whether tokens attend to those after them, so that a sequence cannot be continued.
    pub is_bidirectional: bool,
    pub is_recurrent: bool,
    /// The longest possible context, which a table of learned position embeddings may limit.
    pub positions: usize,
}

impl GraphLimits {
    pub fn of(graph: &Graph) -> Self {
        let rows_for = |input: Input| {
            let tables = graph.nodes().iter().filter_map(|node| match &node.op {
                Op::Gather(op) if *graph.op_of(op.rows) == Op::Input(input) => {
                    Some(graph[op.table])
                }
                _ => None,
            });
            let rows = tables.map(|table| {
                if let Type::Matrix { rows, .. } = table {
                    rows
                } else {
                    0
                }
            });
            rows.fold(MAX_CONTEXT, usize::min)
        };
        Self {
            vocabulary: rows_for(Input::Tokens),
            width: graph[graph.outputs()[0].value].width(),
            is_bidirectional: (graph.nodes().iter())
                .any(|node| matches!(&node.op, Op::Attention(op) if op.bidirectional)),
            is_recurrent: (graph.nodes().iter()).any(|node| matches!(node.op, Op::Slot(_))),
            positions: rows_for(Input::Positions),
        }
    }
}

/// The context of a model that is run without a given context length, if there is enough memory.
pub fn default_context(model: &Compiled) -> Result<usize> {
    Sizes::default().asked_context(&model.metadata)
}

impl Sizes {
    /// The context that these sizes ask for, if there is enough memory.
    pub fn wanted_context(&self, model: &Compiled) -> usize {
        let asked = self
            .asked_context(&model.metadata)
            .unwrap_or(MAX_DEFAULT_CONTEXT);
        (asked.min(GraphLimits::of(&model.program.graph).positions)).max(1)
    }

    /// The same, before the model's graph is known to have positions for all of it.
    pub fn asked_context(&self, metadata: &Metadata) -> Result<usize> {
        match self.context {
            None => Ok(models::trained_context(metadata)?.min(MAX_DEFAULT_CONTEXT)),
            Some(0) => models::trained_context(metadata),
            Some(context) => Ok(context),
        }
    }

    /// Estimates the memory that a runtime takes when its KV cache is full. Lookup tables that stay
    /// mapped on the host do not count, since they need not be resident.
    pub fn memory(&self, model: &Compiled) -> Footprint {
        self.memory_at(model, self.wanted_context(model))
    }

    fn memory_at(&self, model: &Compiled, context: usize) -> Footprint {
        let (program, capacity) = (&model.program, self.capacity(model, context));
        let (graph, mut footprint) = (&program.graph, Footprint::at(program, &capacity));
        let tables = (graph.nodes().iter()).filter_map(|node| host_table(graph, node));
        for table in BTreeSet::from_iter(tables) {
            let leaf = &graph.nodes()[graph.producer(table)];
            let mapped = Footprint::of_leaf(program, leaf, &capacity).weights;
            footprint.weights = footprint.weights.saturating_sub(mapped);
        }
        footprint
    }

    /// The context to try first, given the `free` bytes of host memory.
    pub(super) fn context(
        &self,
        model: &Compiled,
        limits: &GraphLimits,
        free: Option<usize>,
    ) -> Result<usize> {
        let most = limits.positions;
        if let Some(asked) = self.context.filter(|&it| it > most && !self.caps_context) {
            return Err(Cause::ContextTooLong { asked, most }.into());
        }
        let mut context = self.asked_context(&model.metadata)?.min(most);
        while self.can_shrink(context)
            && free.is_some_and(|free| self.memory_at(model, context).total() > free)
        {
            context /= 2;
        }
        Ok(context)
    }

    pub(super) fn can_shrink(&self, context: usize) -> bool {
        self.context.is_none() && context / 2 >= MIN_DEFAULT_CONTEXT.max(self.longest.unwrap_or(0))
    }

    pub(super) fn capacity(&self, model: &Compiled, context: usize) -> Capacity {
        let longest = self.longest.unwrap_or(context).clamp(1, context);
        let tokens = self.step.tokens.min(longest * self.sequences);
        let outputs = self.step.outputs.min(tokens);
        let step = Bounds { tokens, outputs };
        let pages = |window| {
            let alone = kiln_backend::Capacity::pages_for_one(window, step, longest);
            let Some(pool) = self.pool else {
                return self.sequences * alone;
            };
            // Each sequence leaves a page partly empty.
            let shared = pool.max(longest).div_ceil(PAGE) + self.sequences;
            if window == Window::All {
                return shared;
            }
            // This allows for one sequence in prefill, the others in decode, and two more windows
            // for snapshots.
            let decoding = kiln_backend::Capacity::pages_for_one(
                window,
                Bounds { tokens: 1, outputs },
                longest,
            );
            shared.min(alone + (self.sequences + 1) * decoding)
        };
        Capacity {
            step,
            sequences: self.sequences,
            cache_types: self.cache_types,
            context,
            pages: model
                .program
                .graph
                .cache_groups()
                .into_iter()
                .map(pages)
                .collect(),
        }
    }
}

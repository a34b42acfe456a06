//! The sizes that bind at load: what the caller asks for, what the graph allows, and what fits.

use kiln_ir::{Bounds, Graph, Input, Op, PAGE, Type, Window};

use crate::backend::cpu::free_memory;
use crate::backend::{CacheTypes, Capacity, Program};
use crate::compile::{Compiled, Footprint};
use crate::error::{Error, Result};
use crate::models;

pub const DEFAULT_BATCH: usize = 512;
const MAX_DEFAULT_CONTEXT: usize = 32_768;
/// A default context does not shrink below this.
const MIN_DEFAULT_CONTEXT: usize = 2048;
/// Positions up to here are exact as f32.
const MAX_CONTEXT: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// By default the trained length, up to a limit and as far as memory allows; 0 is all of it.
    pub context: Option<usize>,
    /// No sequence will grow longer than this, so no more of the cache is needed.
    pub longest: Option<usize>,
    pub step: Bounds,
    pub sequences: usize,
    /// The sequences and their snapshots share pages for this many positions, or for the longest
    /// sequence if that is more. With `None`, there is room for each to be the longest.
    pub pool: Option<usize>,
    pub cache_types: CacheTypes,
}

/// What a graph itself says about its input and its result.
pub struct Limits {
    pub vocabulary: usize,
    pub width: usize,
    /// Tokens see those after them, so a sequence cannot be continued.
    pub is_bidirectional: bool,
    pub is_recurrent: bool,
    /// A table of learned positions ends here.
    pub positions: usize,
}

impl Limits {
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
            width: graph[graph.result()].width(),
            is_bidirectional: (graph.nodes().iter())
                .any(|node| matches!(&node.op, Op::Attention(op) if op.bidirectional)),
            is_recurrent: (graph.nodes().iter()).any(|node| matches!(node.op, Op::Slot(_))),
            positions: rows_for(Input::Positions),
        }
    }
}

/// The context of a model that is run without `-c`, given enough memory.
pub fn default_context(model: &Compiled) -> Result<usize> {
    Ok(models::trained_context(&model.metadata)?.min(MAX_DEFAULT_CONTEXT))
}

/// The bytes of one page in each cache group.
pub(super) fn page_bytes(program: &Program, types: CacheTypes) -> Vec<usize> {
    let of_group = |window| {
        let caches = program.graph.nodes().iter().map(|node| match &node.op {
            Op::Cache(op) if op.window == window => {
                op.heads * types.of(program.is_keys(node.results[0])).bytes(op.dim)
            }
            _ => 0,
        });
        PAGE * caches.sum::<usize>()
    };
    program
        .graph
        .cache_groups()
        .into_iter()
        .map(of_group)
        .collect()
}

impl Sizes {
    /// The context, given enough memory.
    pub fn wanted_context(&self, model: &Compiled) -> usize {
        let trained = models::trained_context(&model.metadata).unwrap_or(MAX_DEFAULT_CONTEXT);
        let context = match self.context {
            None => trained.min(MAX_DEFAULT_CONTEXT),
            Some(0) => trained,
            Some(context) => context,
        };
        (context.min(Limits::of(&model.program.graph).positions)).max(1)
    }

    /// About the bytes that a runtime takes when its cache is full.
    pub fn memory(&self, model: &Compiled) -> usize {
        let capacity = self.capacity(model, self.wanted_context(model));
        // With no context, the only cache that it counts is one slot.
        let fixed = Footprint::new(&model.program, capacity.step, 0);
        let pages = page_bytes(&model.program, self.cache_types).into_iter();
        (pages.zip(capacity.pages))
            .chain([(fixed.cache, self.sequences), (fixed.activations, 1)])
            .map(|(bytes, count)| bytes.saturating_mul(count))
            .fold(fixed.weights, usize::saturating_add)
    }

    pub(super) fn context(&self, model: &Compiled, limits: &Limits) -> Result<usize> {
        let most = limits.positions;
        match self.context {
            Some(0) => Ok(models::trained_context(&model.metadata)?.min(most)),
            Some(context) if context <= most => Ok(context),
            Some(context) => Err(Error::Input(format!(
                "this model cannot have a context of {context}; use -c {most} or less"
            ))),
            None => {
                let (mut context, free) = (default_context(model)?.min(most), free_memory());
                let needed = |context| Footprint::new(&model.program, self.step, context).total();
                while self.can_shrink(context) && free.is_some_and(|free| needed(context) > free) {
                    context /= 2;
                }
                Ok(context)
            }
        }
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
            let alone = Footprint::pages(window, step, longest);
            let Some(pool) = self.pool else {
                return self.sequences * alone;
            };
            // Each sequence leaves a page partly empty.
            let shared = pool.max(longest).div_ceil(PAGE) + self.sequences;
            if window == Window::All {
                return shared;
            }
            // One sequence reads a prompt, the others decode, and two windows are left to snapshots.
            let decoding = Footprint::pages(window, Bounds { tokens: 1, outputs }, longest);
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

//! The pages of the KV caches, and their shards. shaders/cache.wgsl has the layout of a page.

use std::collections::HashSet;
use std::ops::Range;

use kiln_ir::{Graph, Op, PAGE, Type, Value, Window};

use super::Lowering;
use super::kernel::{Bindings, View};
use crate::backend::Capacity;
use crate::backend::gpu::blueprint::BufferId;
use crate::backend::gpu::records::RecordLayout;
use crate::backend::gpu::target::Target;
use crate::backend::gpu::wgsl::{Source, template};
use crate::error::{Error, Result};

/// The f16 numbers in a vector.
pub const CHUNK: usize = 8;

pub struct Pools {
    /// For each cache group: its window, and the pages of each shard. All its caches are cut alike,
    /// so that a page's keys and values are in one dispatch.
    groups: Vec<(Window, Vec<Range<usize>>)>,
    /// The declarations of the caches that are read as keys.
    keys: HashSet<Value>,
}

fn page_bytes(heads: usize, dim: usize) -> usize {
    PAGE * heads * dim.next_multiple_of(CHUNK) * size_of::<half::f16>()
}

impl Pools {
    pub fn new(graph: &Graph, capacity: &Capacity, target: &Target) -> Result<Self> {
        let windows = graph.cache_groups();
        if windows.len() != capacity.pages.len() {
            return Err(Error::Input(
                "give a number of pages for each cache group".into(),
            ));
        }
        let ops = || graph.nodes().iter().map(|node| &node.op);
        let group = |(window, &pages): (Window, &usize)| {
            let largest = ops().fold(1, |largest, op| match op {
                Op::Cache(c) if c.window == window => page_bytes(c.heads, c.dim).max(largest),
                _ => largest,
            });
            let (pages, size) = (pages.max(1), (target.binding_bytes / largest).max(1));
            let shards = (0..pages).step_by(size).map(|at| at..pages.min(at + size));
            (window, shards.collect())
        };
        let keys = ops().filter_map(|op| match op {
            Op::Attention(op) => Some(graph.state_origin(op.keys)),
            _ => None,
        });
        Ok(Self {
            groups: windows
                .into_iter()
                .zip(&capacity.pages)
                .map(group)
                .collect(),
            keys: keys.collect(),
        })
    }
}

#[derive(Clone)]
pub struct CacheShard {
    pub buffer: BufferId,
    pub heads: usize,
    pub dim: usize,
    pub window: Window,
    pub group: usize,
    pub pages: Range<usize>,
    is_keys: bool,
    /// Each token's page and position, as one number.
    places: View,
}

impl Lowering<'_> {
    pub(super) fn cache(&mut self, cache: Value) -> Vec<CacheShard> {
        let Type::Cache { heads, dim, window } = self.graph[cache] else {
            unreachable!("the typing rules ask for a cache")
        };
        let origin = self.graph.state_origin(cache);
        let group = self.pools.groups.iter().position(|group| group.0 == window);
        let group = group.expect("every window has a group");
        let places = self.input(RecordLayout::place(group), 1);
        let shard = |(index, pages): (usize, &Range<usize>)| CacheShard {
            buffer: (self.buffers).state(origin, index, pages.len() * page_bytes(heads, dim)),
            heads,
            dim,
            window,
            group,
            pages: pages.clone(),
            is_keys: self.pools.keys.contains(&origin),
            places,
        };
        self.pools.groups[group]
            .1
            .iter()
            .enumerate()
            .map(shard)
            .collect()
    }
}

impl CacheShard {
    pub fn chunks(&self) -> usize {
        self.dim.div_ceil(CHUNK)
    }

    pub fn declare_pages(&self, source: &mut Source) {
        (source.int("PAGE", PAGE).int("FIRST_PAGE", self.pages.start))
            .int("PAGES", self.pages.len());
    }

    /// Declares `read`, in a kernel that has declared the pages.
    pub fn reader(&self, io: &mut Bindings) -> Source {
        let mut source = Source::default();
        source
            .flag("WRITES", false)
            .code(io.loader("load", self.buffer, "vec4u"));
        self.with_layout(source)
    }

    /// Declares `write`.
    pub fn writer(&self, io: &mut Bindings) -> Source {
        let mut source = Source::default();
        self.declare_pages(&mut source);
        (source.flag("WRITES", true).int("DIM", self.dim))
            .code(io.index_reader("place", self.places))
            .code(io.storer("store", self.buffer, "u32"));
        self.with_layout(source)
    }

    fn with_layout(&self, mut source: Source) -> Source {
        let (position, chunk) = if self.is_keys {
            (1, PAGE)
        } else {
            (self.chunks(), 1)
        };
        (source.int("HEADS", self.heads).int("CHUNKS", self.chunks()))
            .int("POSITION_STRIDE", position)
            .int("CHUNK_STRIDE", chunk)
            .include(template!("cache"));
        source
    }
}

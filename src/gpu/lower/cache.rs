//! The pages of the KV caches, and their shards. shaders/kv_cache.wgsl and kv_cache_quantized.wgsl
//! describe the layout of a page.

use std::ops::Range;

use kiln_backend::{CacheType, Capacity};
use kiln_base::{Error, Result};
use kiln_formats::quant::BLOCK;
use kiln_ir::{CacheRole, Graph, Op, PAGE, Type, Value, Window};

use super::Lowering;
use super::kernel::{Bindings, View};
use crate::blueprint::{BufferId, StateBuffer};
use crate::records::RecordLayout;
use crate::target::GpuTarget;
use crate::wgsl::WgslSource;

/// The number of values that a thread reads at once, which is one 16-byte vector of f16.
pub const CHUNK: usize = 8;

pub struct PagePools {
    /// For each cache group, its window and the pages of each shard. All the caches of a group are
    /// sharded alike, so that one dispatch has both the keys and the values of a page.
    groups: Vec<(Window, Vec<Range<usize>>)>,
}

/// Returns the words of scales for one head at one position. A word holds the scales of two blocks.
fn scale_words(dim: usize) -> usize {
    dim.div_ceil(2 * BLOCK)
}

fn page_bytes(heads: usize, dim: usize, ty: CacheType) -> usize {
    let padded = dim.next_multiple_of(CHUNK);
    let head_bytes = match ty {
        CacheType::F16 => 2 * padded,
        CacheType::Q8_0 => padded + 4 * scale_words(dim),
        CacheType::Q4_0 => padded / 2 + 4 * scale_words(dim),
    };
    PAGE * heads * head_bytes
}

impl PagePools {
    /// The number of shards of each cache that has this window.
    pub fn shards(&self, window: Window) -> usize {
        let group = self.groups.iter().find(|group| group.0 == window);
        group.expect("every window has a group").1.len()
    }

    pub fn new(graph: &Graph, capacity: &Capacity, target: &GpuTarget) -> Result<Self> {
        let windows = graph.cache_groups();
        if windows.len() != capacity.pages.len() {
            return Err(Error::Input(
                "give a number of pages for each cache group".into(),
            ));
        }
        let group = |(window, &pages): (Window, &usize)| {
            let largest = (graph.nodes().iter()).fold(1, |largest, node| match &node.op {
                Op::Cache(c) if c.window == window => {
                    let roles = match graph.cache_role(node.results[0]) {
                        CacheRole::Index => [CacheRole::Index; 2],
                        _ => [CacheRole::Keys, CacheRole::Values],
                    };
                    let types = roles.map(|role| capacity.cache_types.of(role));
                    let [keys, values] = types.map(|ty| page_bytes(c.heads, c.dim, ty) / c.stride);
                    keys.max(values).max(largest)
                }
                _ => largest,
            });
            let (pages, size) = (pages.max(1), (target.binding_bytes / largest).max(1));
            let shards = (0..pages).step_by(size).map(|at| at..pages.min(at + size));
            (window, shards.collect())
        };
        Ok(Self {
            groups: windows
                .into_iter()
                .zip(&capacity.pages)
                .map(group)
                .collect(),
        })
    }
}

#[derive(Clone)]
pub struct CacheShard {
    pub buffer: BufferId,
    pub heads: usize,
    pub dim: usize,
    pub ty: CacheType,
    pub window: Window,
    pub group: usize,
    pub pages: Range<usize>,
    stride: usize,
    is_keys: bool,
    /// Each token's slot in the cache, which is `page * PAGE + position`.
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
        let (is_keys, stride) = (self.graph.is_keys(origin), self.graph.cache_stride(origin));
        let ty = self.capacity.cache_types.of(self.graph.cache_role(origin));
        let shard = |pages: &Range<usize>| {
            let state = StateBuffer {
                group: Some(group),
                is_draft: self.graph.is_draft(origin),
                places: pages.clone(),
                bytes: page_bytes(heads, dim, ty) / stride,
            };
            CacheShard {
                buffer: self.buffers.state(origin, state),
                heads,
                dim,
                ty,
                window,
                group,
                pages: pages.clone(),
                stride,
                is_keys,
                places,
            }
        };
        self.pools.groups[group].1.iter().map(shard).collect()
    }
}

impl CacheShard {
    pub fn chunks(&self) -> usize {
        self.dim.div_ceil(CHUNK)
    }

    pub fn scale_words(&self) -> usize {
        scale_words(self.dim)
    }

    pub fn is_quantized(&self) -> bool {
        self.ty != CacheType::F16
    }

    pub fn position_bytes(&self) -> usize {
        page_bytes(self.heads, self.dim, self.ty) / PAGE
    }

    /// Declares the shard's pages. `PAGE` is the number of positions that one of them keeps.
    pub fn declare_pages(&self, source: &mut WgslSource) {
        (source
            .int("PAGE", PAGE / self.stride)
            .int("FIRST_PAGE", self.pages.start))
        .int("PAGES", self.pages.len());
    }

    /// Declares `read`, in a kernel that has declared the pages.
    pub fn reader(&self, io: &mut Bindings) -> WgslSource {
        let mut source = WgslSource::default();
        let element = if self.is_quantized() { "u32" } else { "vec4u" };
        (source.flag("WRITES", false)).code(io.loader("load", self.buffer, element));
        self.with_layout(source)
    }

    /// Declares the functions of shaders/positions.wgsl, in a kernel that has the sequences.
    pub fn position_reader(&self, io: &mut Bindings) -> WgslSource {
        let mut source = self.reader(io);
        self.declare_pages(&mut source);
        (source
            .flag("HALF", false)
            .int("STRIDE", self.stride)
            .int("CACHE_GROUP", self.group))
        .include(kiln_shaders::POSITIONS);
        source
    }

    /// Declares `write`.
    pub fn writer(&self, io: &mut Bindings) -> WgslSource {
        let mut source = WgslSource::default();
        self.declare_pages(&mut source);
        source.flag("WRITES", true).int("DIM", self.dim);
        match self.stride {
            1 => source.code(io.index_reader("cache_slot", self.places)),
            // A position that is not kept gets a slot outside every shard.
            stride => source
                .code(io.index_reader("place", self.places))
                .code(format!(
                    "fn cache_slot(row: u32) -> u32 {{\n    \
                 let is_kept = (place(row) + 1u) % {stride}u == 0u;\n    \
                 return select(0xffffffffu, place(row) / {stride}u, is_kept);\n}}"
                )),
        };
        source.code(io.storer("store", self.buffer, "u32"));
        self.with_layout(source)
    }

    fn with_layout(&self, mut source: WgslSource) -> WgslSource {
        let (position, chunk) = if self.is_keys {
            (1, PAGE / self.stride)
        } else {
            (self.chunks(), 1)
        };
        (source.int("HEADS", self.heads).int("CHUNKS", self.chunks()))
            .int("POSITION_STRIDE", position)
            .int("CHUNK_STRIDE", chunk);
        if self.is_quantized() {
            let is_nibbles = self.ty == CacheType::Q4_0;
            (source.flag("NIBBLES", is_nibbles))
                .int("BITS", if is_nibbles { 4 } else { 8 })
                .int("SCALE_WORDS", self.scale_words())
                .include(kiln_shaders::KV_CACHE_QUANTIZED);
        } else {
            source.include(kiln_shaders::KV_CACHE);
        }
        source
    }
}

//! The paged f16 caches. Pages get their memory when a step first uses them.
//!
//! A page of keys is `[head][dim][PAGE]` and a page of values is `[head][PAGE][padded dim]`. Both
//! products of attention then run along vectors, with no sums across lanes.

use kiln_ir::{Graph, Op, PAGE, Step, Type, Value};

use super::memory::{Region, Shared};
use super::simd::MAX_LANES;
use crate::error::Result;

/// Pages are allocated this many bytes at a time or more, to get huge pages.
const SLAB_BYTES: usize = 8 << 20;

/// Where one cache lies in each page of its group.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    pub group: usize,
    pub heads: usize,
    pub dim: usize,
    /// Whether it is laid out for keys. A cache that serves as both is.
    pub is_keys: bool,
    offset: usize,
}

impl CacheLayout {
    /// The numbers from one position of a head of values to the next.
    pub fn padded_dim(&self) -> usize {
        self.dim.next_multiple_of(MAX_LANES)
    }

    fn head_len(&self) -> usize {
        PAGE * if self.is_keys {
            self.dim
        } else {
            self.padded_dim()
        }
    }
}

pub struct Caches {
    /// For each value that declares a cache.
    layouts: Vec<Option<CacheLayout>>,
    groups: Vec<Group>,
}

#[derive(Default)]
struct Group {
    /// The numbers in a page of all its caches.
    page_len: usize,
    slabs: Vec<Region>,
}

impl Group {
    /// The slab of a page, and its start there.
    fn locate(&self, page: u32) -> (usize, usize) {
        let (page, pages) = (page as usize, self.pages_per_slab());
        (page / pages, page % pages * self.page_len)
    }

    fn pages_per_slab(&self) -> usize {
        SLAB_BYTES.div_ceil(2 * self.page_len)
    }
}

impl Caches {
    pub fn new(graph: &Graph) -> Self {
        let windows = graph.cache_groups();
        let mut groups: Vec<_> = windows.iter().map(|_| Group::default()).collect();
        let mut is_keys = vec![false; graph.value_count()];
        for node in graph.nodes() {
            if let Op::Attention(op) = &node.op {
                is_keys[graph.state_origin(op.keys).index()] = true;
            }
        }
        let mut layouts = vec![None; graph.value_count()];
        for node in graph.nodes().iter().filter(|node| node.op.is_leaf()) {
            let value = node.results[0];
            if let Type::Cache { heads, dim, window } = graph[value] {
                let group = windows.iter().take_while(|&&other| other != window).count();
                let layout = CacheLayout {
                    group,
                    heads,
                    dim,
                    is_keys: is_keys[value.index()],
                    offset: groups[group].page_len,
                };
                groups[group].page_len += heads * layout.head_len();
                layouts[value.index()] = Some(layout);
            }
        }
        Self { layouts, groups }
    }

    pub fn layout(&self, graph: &Graph, cache: Value) -> CacheLayout {
        self.layouts[graph.state_origin(cache).index()].expect("a cache")
    }

    /// Gives memory to the pages that `step` writes.
    pub fn reserve(&mut self, step: &Step) -> Result<()> {
        for (index, group) in self.groups.iter_mut().enumerate() {
            for sequence in &step.sequences {
                for &page in &step.page_table(sequence, index)[sequence.position / PAGE..] {
                    while group.slabs.len() <= group.locate(page).0 {
                        let bytes = 2 * group.page_len * group.pages_per_slab();
                        group.slabs.push(Region::new(bytes, "cache")?);
                    }
                }
            }
        }
        Ok(())
    }

    /// One head's part of a page, as the bytes of its f16 numbers.
    pub fn head(&self, cache: &CacheLayout, page: u32, head: usize) -> &[u8] {
        let group = &self.groups[cache.group];
        let (slab, start) = group.locate(page);
        let start = start + cache.offset + head * cache.head_len();
        &group.slabs[slab].get()[2 * start..][..2 * cache.head_len()]
    }

    /// Stores `halves` as the columns from `first_col` on, at `place` in `page`.
    ///
    /// # Safety
    /// Nothing else may read or write these entries at the same time.
    #[inline(always)]
    pub unsafe fn store(
        &self,
        cache: &CacheLayout,
        (page, place): (u32, usize),
        first_col: usize,
        mut halves: &[u16],
    ) {
        let group = &self.groups[cache.group];
        let (slab, start) = group.locate(page);
        let slab: Shared<u16> = group.slabs[slab].shared();
        let (mut head, mut at) = (first_col / cache.dim, first_col % cache.dim);
        while let Some(run) = halves
            .split_off(..halves.len().min(cache.dim - at))
            .filter(|r| !r.is_empty())
        {
            let start = start + cache.offset + head * cache.head_len();
            // SAFETY: these are the entries that the caller has to itself.
            unsafe {
                if cache.is_keys {
                    for (at, &half) in (at..).zip(run) {
                        slab.part(start + at * PAGE + place, 1)[0] = half;
                    }
                } else {
                    slab.part(start + place * cache.padded_dim() + at, run.len())
                        .copy_from_slice(run);
                }
            }
            (head, at) = (head + 1, 0);
        }
    }
}

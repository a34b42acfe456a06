//! The state that lasts from step to step: the pages of each KV cache group, and the recurrent
//! slots.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use kiln_backend::{Capacity, Place, Program};
use kiln_base::Result;
use kiln_ir::{Graph, Op, PAGE, Step, Type, Value};

use super::cache::CacheLayout;
use super::int16_cache::{self, Int16Head, SCALE_BYTES};
use super::memory::{SMALL_PAGE, SharedSlice};
use super::pages::PageArena;

pub struct StateMemory {
    /// The layout of each KV cache, by the value that declares it.
    layouts: HashMap<Value, CacheLayout>,
    /// An arena for each cache group. One of its pages holds a page of every cache in the group.
    pub groups: Vec<PageArena>,
    /// For each group, the model's section of a page and then the draft head's.
    sections: Vec<[Section; 2]>,
    /// One page of this arena holds a slot of every recurrent layer.
    pub slots: PageArena,
    /// A checksum of which of the model's states are here, and how each is stored.
    signature: u32,
    /// The window of each cache group.
    windows: Vec<kiln_ir::Window>,
}

/// The bytes of a page that are saved or copied together.
#[derive(Clone, Default)]
struct Section {
    /// The caches, which are as long here as in a saved state.
    caches: Range<usize>,
    /// The end of the scales of those that are int16, which follow.
    end: usize,
    int16: Vec<CacheLayout>,
}

impl Section {
    /// Yields each head that is int16, with its place in a saved section.
    fn int16_heads<'a>(
        &'a self,
        page: &'a SharedSlice<i16>,
    ) -> impl Iterator<Item = (Int16Head<'a>, Range<usize>)> {
        self.int16.iter().flat_map(move |cache| {
            (0..cache.heads).map(move |head| {
                let start = cache.offset - self.caches.start + head * cache.head_bytes();
                let saved = start..start + cache.head_bytes();
                (Int16Head::new(cache, page, head), saved)
            })
        })
    }
}

impl StateMemory {
    pub fn new(program: &Program, capacity: &Capacity, has_int16_dot: bool) -> Self {
        let (graph, windows) = (&program.graph, program.graph.cache_groups());
        let mut groups: Vec<_> = windows.iter().map(|_| PageArena::default()).collect();
        let (mut layouts, mut signature) = (HashMap::new(), crc32fast::Hasher::new());
        let is_state = |op: &Op| matches!(op, Op::Cache(_) | Op::Slot(_));
        let states =
            Vec::from_iter((0..graph.nodes().len()).filter(|&at| is_state(&graph.nodes()[at].op)));
        let mut int16 = int16_cache::candidates(graph, capacity.cache_types);
        int16.retain(|_| has_int16_dot);
        let mut sections = vec![<[Section; 2]>::default(); groups.len()];
        for is_draft in [false, true] {
            let starts = Vec::from_iter(groups.iter().map(PageArena::bytes));
            let mut values = Vec::new();
            let nodes = program.nodes().filter(|(_, node)| is_state(&node.op));
            for (index, node) in nodes.filter(|(_, node)| node.is_draft() == is_draft) {
                let earlier = states.partition_point(|&state| state < index);
                let mut description = (earlier as u64).to_le_bytes().to_vec();
                let value = node.results[0];
                if let Type::Cache { heads, dim, window } = graph[value] {
                    let is_keys = graph.is_keys(value);
                    let mut layout = CacheLayout {
                        group: windows.iter().take_while(|&&other| other != window).count(),
                        offset: 0,
                        heads,
                        dim,
                        stride: graph.cache_stride(value),
                        ty: capacity.cache_types.of(graph.cache_role(value)),
                        is_keys,
                        int16_scales: None,
                    };
                    layout.offset = groups[layout.group].widen(heads * layout.head_bytes());
                    let name = layout.ty.name();
                    description.extend(format!("{heads} {dim} {name} {is_keys}").bytes());
                    description.extend((layout.stride > 1).then_some(layout.stride as u8));
                    layouts.insert(value, layout);
                    values.push(value);
                }
                if !is_draft {
                    signature.update(&description);
                }
            }
            for (group, arena) in groups.iter_mut().enumerate() {
                let section = &mut sections[group][usize::from(is_draft)];
                section.caches = starts[group]..arena.bytes();
                for value in values.iter().filter(|value| int16.contains(value)) {
                    if let Some(layout) = layouts.get_mut(value).filter(|it| it.group == group) {
                        layout.int16_scales = Some(arena.widen(layout.heads * SCALE_BYTES));
                        section.int16.push(*layout);
                    }
                }
                section.end = arena.bytes();
                // Heads stay aligned, so that each is on as few of the system's pages as it can be.
                if !section.int16.is_empty() {
                    arena.widen(section.end.next_multiple_of(SMALL_PAGE) - section.end);
                }
            }
        }
        Self {
            layouts,
            groups,
            sections,
            slots: PageArena::default(),
            signature: signature.finalize(),
            windows,
        }
    }

    pub fn layout(&self, graph: &Graph, cache: Value) -> CacheLayout {
        self.layouts[&graph.state_origin(cache)]
    }

    /// Commits memory for the pages and slots that `step` reads or writes.
    pub fn reserve(&mut self, step: &Step) -> Result<()> {
        step.slots().try_for_each(|slot| self.slots.reserve(slot))?;
        for sequence in &step.sequences {
            for (index, (group, window)) in self.groups.iter_mut().zip(&self.windows).enumerate() {
                let first = window.behind(sequence.position).start / PAGE;
                for &page in &step.page_table(sequence, index)[first..] {
                    group.reserve(page as usize)?;
                }
            }
        }
        Ok(())
    }

    /// The arena of a place, its page there, and its section of that page.
    fn find(&mut self, place: Place) -> (&mut PageArena, usize, Cow<'_, Section>) {
        match place {
            Place::Page { group, page } | Place::DraftPage { group, page } => {
                let is_draft = matches!(place, Place::DraftPage { .. });
                let section = Cow::Borrowed(&self.sections[group][usize::from(is_draft)]);
                (&mut self.groups[group], page as usize, section)
            }
            Place::Slot(slot) => {
                let (end, int16) = (self.slots.bytes(), Vec::new());
                let caches = 0..end;
                (
                    &mut self.slots,
                    slot,
                    Cow::Owned(Section { caches, end, int16 }),
                )
            }
        }
    }

    pub fn save(&mut self, place: Place, out: &mut Vec<u8>) -> Result<()> {
        let ((arena, index, section), start) = (self.find(place), out.len());
        arena.save(index, section.caches.clone(), out)?;
        for (head, saved) in section.int16_heads(&arena.shared(index, 0)) {
            // SAFETY: `self` is borrowed exclusively.
            unsafe { head.save(&mut out[start..][saved]) };
        }
        Ok(())
    }

    pub fn restore(&mut self, place: Place, bytes: &mut &[u8]) -> Result<()> {
        let ((arena, index, section), own) = (self.find(place), *bytes);
        arena.restore(index, section.caches.clone(), bytes)?;
        for (head, saved) in section.int16_heads(&arena.shared(index, 0)) {
            // SAFETY: `self` is borrowed exclusively.
            unsafe { head.restore(&own[saved]) };
        }
        Ok(())
    }

    pub fn copy(&mut self, from: Place, to: Place) -> Result<()> {
        let (_, to, _) = self.find(to);
        let (arena, from, section) = self.find(from);
        arena.copy(from, to, section.caches.start..section.end)
    }

    /// Names the layout of saved state. A change to how pages or slots are laid out has to raise
    /// the version here.
    pub fn layout_name(&self, lanes: usize) -> String {
        let pages = format!("cpu 1, states {:08x}", self.signature);
        match self.slots.bytes() {
            0 => pages,
            bytes => format!("{pages}, slots of {bytes} bytes in {lanes} lanes"),
        }
    }
}

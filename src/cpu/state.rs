//! The state that lasts from step to step: the pages of each KV cache group, and the recurrent
//! slots.

use std::collections::HashMap;
use std::ops::Range;

use kiln_backend::{Capacity, Place, Program};
use kiln_base::Result;
use kiln_ir::{Graph, Op, PAGE, Step, Type, Value};

use super::cache::CacheLayout;
use super::pages::PageArena;

pub struct StateMemory {
    /// The layout of each KV cache, by the value that declares it.
    layouts: HashMap<Value, CacheLayout>,
    /// An arena for each cache group. One of its pages holds a page of every cache in the group.
    pub groups: Vec<PageArena>,
    /// For each group, the bytes of a page that come before the draft head's caches.
    model_bytes: Vec<usize>,
    /// One page of this arena holds a slot of every recurrent layer.
    pub slots: PageArena,
    /// A checksum of which of the model's states are here, and how each is stored.
    signature: u32,
    /// The window of each cache group.
    windows: Vec<kiln_ir::Window>,
}

impl StateMemory {
    pub fn new(program: &Program, capacity: &Capacity) -> Self {
        let (graph, windows) = (&program.graph, program.graph.cache_groups());
        let mut groups: Vec<_> = windows.iter().map(|_| PageArena::default()).collect();
        let (mut layouts, mut signature) = (HashMap::new(), crc32fast::Hasher::new());
        let is_state = |op: &Op| matches!(op, Op::Cache(_) | Op::Slot(_));
        let states =
            Vec::from_iter((0..graph.nodes().len()).filter(|&at| is_state(&graph.nodes()[at].op)));
        let mut own = Vec::from_iter(program.nodes().filter(|(_, node)| is_state(&node.op)));
        own.sort_by_key(|(_, node)| node.is_draft());
        let mut model_bytes = vec![0; groups.len()];
        for (index, node) in own {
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
                };
                layout.offset = groups[layout.group].widen(heads * layout.head_bytes());
                description.extend(format!("{heads} {dim} {} {is_keys}", layout.ty.name()).bytes());
                description.extend((layout.stride > 1).then_some(layout.stride as u8));
                if !node.is_draft() {
                    model_bytes[layout.group] = groups[layout.group].bytes();
                }
                layouts.insert(value, layout);
            }
            if !node.is_draft() {
                signature.update(&description);
            }
        }
        Self {
            layouts,
            groups,
            model_bytes,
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

    /// The arena of a place, its page there, and its bytes of that page.
    pub fn find(&mut self, place: Place) -> (&mut PageArena, usize, Range<usize>) {
        let (arena, index) = match place {
            Place::Page { group, page } | Place::DraftPage { group, page } => {
                (&mut self.groups[group], page as usize)
            }
            Place::Slot(slot) => (&mut self.slots, slot),
        };
        let part = match place {
            Place::Page { group, .. } => 0..self.model_bytes[group],
            Place::DraftPage { group, .. } => self.model_bytes[group]..arena.bytes(),
            Place::Slot(_) => 0..arena.bytes(),
        };
        (arena, index, part)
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

//! Hands out the pages of one cache group.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use kiln_ir::{PAGE, Window};

use crate::error::{Error, Result};

pub struct PagePool {
    window: Window,
    /// The lowest comes out first, since the CPU gives memory only to pages that have been used.
    free: BinaryHeap<Reverse<u32>>,
}

/// A sequence's page for each [`PAGE`] positions.
#[derive(Default)]
pub struct PageTable {
    pages: Vec<u32>,
    /// This many at the start have left the window, and are no longer the sequence's.
    dropped: usize,
}

impl PagePool {
    pub fn new(window: Window, pages: usize) -> Self {
        let free = (0..pages as u32).map(Reverse).collect();
        Self { window, free }
    }

    /// The table for a step that adds `positions`. Pages that no later token sees are taken back.
    pub fn prepare<'a>(
        &mut self,
        table: &'a mut PageTable,
        positions: Range<usize>,
    ) -> Result<&'a [u32]> {
        let first_seen = self.window.behind(positions.start).start / PAGE;
        let unseen = &table.pages[table.dropped..first_seen];
        self.free.extend(unseen.iter().copied().map(Reverse));
        table.dropped = first_seen;

        let full = || Error::Input("the cache is full; raise -c, or run fewer sequences".into());
        let needed = positions.end.div_ceil(PAGE);
        while table.pages.len() < needed {
            table.pages.push(self.free.pop().ok_or_else(full)?.0);
        }
        Ok(&table.pages[..needed])
    }

    pub fn release(&mut self, table: PageTable) {
        self.free
            .extend(table.pages[table.dropped..].iter().copied().map(Reverse));
    }
}

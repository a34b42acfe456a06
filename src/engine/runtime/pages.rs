//! Allocates the pages of one KV cache group, with reference counts and copy-on-write.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use kiln_base::Result;
use kiln_ir::{PAGE, Window};

use super::head::UnreadStates;
use super::host::HostCopy;

pub struct PagePool {
    window: Window,
    pages: Vec<PageHolders>,
    /// The lowest page is allocated first, since the CPU commits memory only for pages that have
    /// been used.
    free: BinaryHeap<Reverse<u32>>,
    /// The number of pages that some sequence holds. The others that are not free are held only by
    /// snapshots.
    in_use: usize,
}

#[derive(Clone, Default)]
struct PageHolders {
    sequences: u32,
    snapshots: u32,
    /// The same content in host memory, if a snapshot has moved there.
    copy: Weak<HostCopy>,
}

/// A sequence's page for each [`PAGE`] positions.
#[derive(Default)]
pub struct PageTable {
    pub pages: Vec<u32>,
    /// This many pages at the start have left the attention window, and no longer belong to the
    /// sequence.
    pub dropped: usize,
}

/// Counts of pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    pub total: usize,
    /// The pages that sequences hold.
    pub in_use: usize,
    /// The pages that only snapshots hold.
    pub kept: usize,
}

impl PagePool {
    pub fn new(window: Window, pages: usize) -> Self {
        Self {
            window,
            pages: vec![PageHolders::default(); pages],
            free: (0..pages as u32).map(Reverse).collect(),
            in_use: 0,
        }
    }

    pub fn occupancy(&self) -> Occupancy {
        Occupancy {
            total: self.pages.len(),
            in_use: self.in_use,
            kept: self.pages.len() - self.in_use - self.free.len(),
        }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn forgets(&self) -> bool {
        self.window != Window::All
    }

    /// The entries of a table that a sequence of `len` needs in order to go on.
    pub fn needed(&self, len: usize) -> Range<usize> {
        self.window.behind(len).start / PAGE..len.div_ceil(PAGE)
    }

    /// The shortest length that needs none of the first `dropped` entries.
    pub fn shortest(&self, dropped: usize) -> usize {
        match (dropped * PAGE, self.window) {
            (0, _) => 0,
            (_, Window::All) => usize::MAX,
            (first, Window::Sliding(size)) => first + size - 1,
            (first, Window::Chunked(size)) => first.next_multiple_of(size),
        }
    }

    /// Releases the pages that no token from `position` on attends to.
    pub fn slide(&mut self, table: &mut PageTable, position: usize) {
        while table.dropped < self.needed(position).start {
            self.leave(table.pages[table.dropped]);
            table.dropped += 1;
        }
    }

    /// Gives `table` exclusive pages for `positions`, or returns false if too few are free. A
    /// shared page is replaced by a fresh one, which `copy` fills.
    pub fn reserve(
        &mut self,
        table: &mut PageTable,
        positions: Range<usize>,
        mut copy: impl FnMut(u32, u32) -> Result<()>,
    ) -> Result<bool> {
        for index in positions.start / PAGE..positions.end.div_ceil(PAGE) {
            let held = table.pages.get(index).copied();
            if let Some(page) = held.map(|page| &mut self.pages[page as usize])
                && page.sequences + page.snapshots == 1
            {
                page.copy = Weak::new();
                continue;
            }
            let Some(fresh) = self.take() else {
                return Ok(false);
            };
            match held {
                None => table.pages.push(fresh),
                Some(shared) => {
                    table.pages[index] = fresh;
                    self.leave(shared);
                    copy(shared, fresh)?;
                }
            }
        }
        Ok(true)
    }

    /// Cuts a table to a sequence of `len`, which is 0 or at least [`Self::shortest`].
    pub fn truncate(&mut self, table: &mut PageTable, len: usize) {
        let count = len.div_ceil(PAGE);
        for &page in table.pages.iter().skip(count.max(table.dropped)) {
            self.leave(page);
        }
        table.pages.truncate(count);
        table.dropped = table.dropped.min(count);
    }

    /// Allocates a free page to a sequence.
    pub fn take(&mut self) -> Option<u32> {
        let Reverse(page) = self.free.pop()?;
        self.join(page);
        Some(page)
    }

    /// Adds a sequence's reference to `page`.
    pub fn join(&mut self, page: u32) {
        self.in_use += usize::from(!self.is_in_use(page));
        self.pages[page as usize].sequences += 1;
    }

    fn leave(&mut self, page: u32) {
        self.pages[page as usize].sequences -= 1;
        self.in_use -= usize::from(!self.is_in_use(page));
        self.free_if_unheld(page);
    }

    pub fn is_in_use(&self, page: u32) -> bool {
        self.pages[page as usize].sequences > 0
    }

    /// Adds a snapshot's reference to `page`.
    pub fn keep(&mut self, page: u32) {
        self.pages[page as usize].snapshots += 1;
    }

    pub fn let_go(&mut self, page: u32) {
        self.pages[page as usize].snapshots -= 1;
        self.free_if_unheld(page);
    }

    fn free_if_unheld(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        if state.sequences + state.snapshots == 0 {
            state.copy = Weak::new();
            self.free.push(Reverse(page));
        }
    }

    pub fn copy_of(&self, page: u32) -> Option<Arc<HostCopy>> {
        self.pages[page as usize].copy.upgrade()
    }

    /// Notes that `page` and `copy` have the same content, until the page is written or freed.
    pub fn pair(&mut self, page: u32, copy: &Arc<HostCopy>) {
        self.pages[page as usize].copy = Arc::downgrade(copy);
        copy.set_last_page(page);
    }

    /// The page that still has the content of `copy`.
    pub fn original_of(&self, copy: &Arc<HostCopy>) -> Option<u32> {
        let page = copy.last_page();
        (self.pages.get(page as usize)?.copy.as_ptr() == Arc::as_ptr(copy)).then_some(page)
    }
}

/// The state of one sequence. It holds its pages and its slot until it is given to
/// [`Runtime::end`](super::Runtime::end).
pub struct SequenceState {
    pub(super) len: usize,
    pub(super) slot: usize,
    pub(super) tables: Vec<PageTable>,
    /// In order of length.
    pub(super) marks: Vec<Mark>,
    /// What the draft head has yet to read, if there is one.
    pub(super) unread: Option<UnreadStates>,
    /// In a pair of texts, the position where the second starts.
    pub second_text: Option<usize>,
}

/// A length that a sequence can go back to.
pub struct Mark {
    pub len: usize,
    /// The slot that holds the recurrent state at that length.
    pub slot: Option<usize>,
}

impl SequenceState {
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The first position at which a step may yet start.
    pub(super) fn earliest(&self) -> usize {
        let marked = self.marks.first().map(|mark| mark.len);
        // A head without a cache of its own attends as the model's last token did.
        let unread = self.unread.as_ref().map(|it| it.start.saturating_sub(1));
        marked.into_iter().chain(unread).fold(self.len, usize::min)
    }
}

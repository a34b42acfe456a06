//! A sequence's life: it begins, takes pages as it grows, may go back, and ends.

use std::ops::{Range, RangeInclusive};

use kiln_backend::Place;
use kiln_base::{Error, Result};

use super::head::UnreadStates;
use super::pages::{Occupancy, PageTable, SequenceState};
use super::steps::Runtime;

impl Runtime {
    pub fn begin(&mut self) -> Result<SequenceState> {
        Ok(SequenceState {
            len: 0,
            slot: self.take_slot()?,
            tables: self.pools.iter().map(|_| PageTable::default()).collect(),
            marks: Vec::new(),
            unread: self.head.map(UnreadStates::new),
            second_text: None,
        })
    }

    pub(super) fn take_slot(&mut self) -> Result<usize> {
        let busy = || Error::Input("too many sequences at once; end one first".into());
        self.free_slots.pop().ok_or_else(busy)
    }

    pub fn end(&mut self, mut sequence: SequenceState) {
        self.rewind(&mut sequence, 0);
        self.free_slots.push(sequence.slot);
    }

    /// Takes the pages for `count` more tokens, or returns false if too few are free.
    pub fn reserve(&mut self, sequence: &mut SequenceState, count: usize) -> Result<bool> {
        self.reserve_at(sequence, sequence.len..sequence.len + count)
    }

    /// The same for any positions that a step may write.
    pub fn reserve_at(
        &mut self,
        sequence: &mut SequenceState,
        positions: Range<usize>,
    ) -> Result<bool> {
        let (earliest, has_head) = (
            sequence.earliest(),
            self.head.is_some_and(|it| it.has_cache),
        );
        for (group, (pool, table)) in self.pools.iter_mut().zip(&mut sequence.tables).enumerate() {
            let model = |page| Place::Page { group, page };
            let head = |page| Place::DraftPage { group, page };
            let copy = |from, to| {
                if has_head {
                    self.backend.copy(head(from), head(to))?;
                }
                self.backend.copy(model(from), model(to))
            };
            pool.slide(table, earliest);
            if !pool.reserve(table, positions.clone(), copy)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a sliding window or recurrent state keeps a sequence from rewinding to an arbitrary
    /// length.
    pub fn forgets(&self) -> bool {
        self.limits.is_recurrent || self.pools.iter().any(|pool| pool.forgets())
    }

    pub fn is_recurrent(&self) -> bool {
        self.limits.is_recurrent
    }

    /// The lengths from which the state of `sequence` can be continued.
    pub fn reach(&self, sequence: &SequenceState) -> RangeInclusive<usize> {
        let dropped = sequence.tables.iter().map(|table| table.dropped);
        self.reach_without(dropped, sequence.len)
    }

    /// Like [`Self::reach`], for a state of `len` that lacks the first `dropped` pages of each
    /// group.
    pub(super) fn reach_without(
        &self,
        dropped: impl Iterator<Item = usize>,
        len: usize,
    ) -> RangeInclusive<usize> {
        let least = if self.limits.is_recurrent { len } else { 0 };
        let shortest = (self.pools.iter().zip(dropped)).map(|(pool, count)| pool.shortest(count));
        shortest.fold(least, usize::max)..=len
    }

    /// How many more [marks](super::Feed::marks) the sequences can have. With recurrent state, each
    /// takes a slot.
    pub fn spare_marks(&self) -> usize {
        match self.is_recurrent() {
            true => self.free_slots.len(),
            false => usize::MAX,
        }
    }

    /// Shortens `sequence` to `len`, and drops its marks. If its state does not reach there, it goes
    /// back further: to the last mark before, or to the start.
    pub fn rewind(&mut self, sequence: &mut SequenceState, len: usize) {
        let mut len = len.min(sequence.len);
        if !self.reach(sequence).contains(&len) {
            let mark = sequence.marks.iter_mut().rfind(|mark| mark.len <= len);
            len = match mark.and_then(|mark| Some((mark.len, mark.slot.as_mut()?))) {
                Some((marked, slot)) => {
                    std::mem::swap(slot, &mut sequence.slot);
                    marked
                }
                None => 0,
            };
        }
        (self.free_slots).extend(sequence.marks.drain(..).filter_map(|mark| mark.slot));
        sequence.unread.iter_mut().for_each(|it| it.truncate(len));
        sequence.len = len;
        for (pool, table) in self.pools.iter_mut().zip(&mut sequence.tables) {
            pool.truncate(table, len);
        }
    }

    /// The page counts of all cache groups together.
    pub fn occupancy(&self) -> Occupancy {
        let groups = self.pools.iter().map(|pool| pool.occupancy());
        groups.fold(Occupancy::default(), |sum, group| Occupancy {
            total: sum.total + group.total,
            in_use: sum.in_use + group.in_use,
            kept: sum.kept + group.kept,
        })
    }
}

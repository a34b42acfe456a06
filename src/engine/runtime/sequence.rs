//! A sequence's life: it begins, takes pages as it grows, may go back, and ends.

use std::ops::RangeInclusive;

use kiln_backend::Place;
use kiln_base::{Error, Result};

use super::pages::{Mark, Occupancy, PageTable, SequenceState};
use super::steps::Runtime;

impl Runtime {
    pub fn begin(&mut self) -> Result<SequenceState> {
        Ok(SequenceState {
            len: 0,
            slot: self.take_slot()?,
            tables: self.pools.iter().map(|_| PageTable::default()).collect(),
            mark: None,
            second_text: None,
        })
    }

    fn take_slot(&mut self) -> Result<usize> {
        let busy = || Error::Input("too many sequences at once; end one first".into());
        self.free_slots.pop().ok_or_else(busy)
    }

    pub fn end(&mut self, mut sequence: SequenceState) {
        self.rewind(&mut sequence, 0);
        self.free_slots.push(sequence.slot);
    }

    /// Takes the pages for `count` more tokens, or returns false if too few are free.
    pub fn reserve(&mut self, sequence: &mut SequenceState, count: usize) -> Result<bool> {
        let len = sequence.len;
        let earliest = sequence.mark.as_ref().map_or(len, |mark| mark.len);
        for (group, (pool, table)) in self.pools.iter_mut().zip(&mut sequence.tables).enumerate() {
            let place = |page| Place::Page { group, page };
            let copy = |from, to| self.backend.copy(place(from), place(to));
            pool.slide(table, earliest);
            if !pool.reserve(table, len..len + count, copy)? {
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

    /// Marks the current length, so that the next [`Self::rewind`] can go back to it. Recurrent
    /// state takes a second slot for that.
    pub fn mark(&mut self, sequence: &mut SequenceState) -> Result<()> {
        self.rewind(sequence, sequence.len);
        let slot = self.is_recurrent().then(|| self.take_slot()).transpose()?;
        let len = sequence.len;
        sequence.mark = Some(Mark { len, slot });
        slot.map_or(Ok(()), |spare| {
            (self.backend).copy(Place::Slot(sequence.slot), Place::Slot(spare))
        })
    }

    /// Shortens `sequence` to `len`. If its state does not reach there, it goes back further: to
    /// its mark, or to the start.
    pub fn rewind(&mut self, sequence: &mut SequenceState, len: usize) {
        let mut len = len.min(sequence.len);
        let mut mark = sequence.mark.take();
        if !self.reach(sequence).contains(&len) {
            len = match &mut mark {
                Some(Mark {
                    len: marked,
                    slot: Some(slot),
                }) if *marked <= len => {
                    std::mem::swap(slot, &mut sequence.slot);
                    *marked
                }
                _ => 0,
            };
        }
        self.free_slots.extend(mark.and_then(|mark| mark.slot));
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

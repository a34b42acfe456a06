//! Plays the jobs of many threads on one, to tell how long they would take on that many cores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use kiln_base::time::{Duration, Instant};

/// What the jobs since the start would have gained from the other threads.
#[derive(Clone, Copy, Default)]
pub struct Rehearsal {
    pub saved: Duration,
    pub barriers: u32,
}

impl Rehearsal {
    /// Does each item, and books its time to the thread that would be free first.
    pub fn play(&mut self, threads: usize, items: usize, mut work: impl FnMut(usize)) {
        let started = Instant::now();
        let mut free_at = BinaryHeap::from(vec![Reverse(Duration::ZERO); threads]);
        for item in 0..items {
            let item_started = Instant::now();
            work(item);
            let took = item_started.elapsed();
            free_at.peek_mut().expect("a thread").0 += took;
        }
        let last = free_at.into_iter().map(|it| it.0).max();
        self.saved += started.elapsed() - last.unwrap_or_default();
        self.barriers += 1;
    }
}

//! Runs bulk work on rayon, and returns the results in order.
//!
//! Each call builds a thread pool of its own. rayon's global pool belongs to the application that
//! embeds Kiln, ignores the user's thread count, and panics if the system refuses a thread.

use std::collections::VecDeque;
use std::iter;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;

use rayon::iter::{ParallelBridge, ParallelIterator};
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

use crate::system::logical_cores;
use crate::{Cause, Result};

/// How many items each thread of [`map`] may run ahead of the consumer.
const LOOK_AHEAD: usize = 2;

/// Applies `work` to `items` on `threads` threads, while `consume` reads the results in order on
/// the calling thread.
///
/// The workers stay only a few items ahead of `consume`, which bounds the memory in use. Items that
/// have not started when `consume` returns are skipped.
pub fn map<I: Send, R: Send, T>(
    threads: usize,
    items: impl Iterator<Item = I>,
    work: impl Fn(I) -> R + Sync,
    consume: impl FnOnce(&mut dyn Iterator<Item = R>) -> Result<T>,
) -> Result<T> {
    let (work, is_cancelled) = (&work, &AtomicBool::new(false));
    with_pool(threads, |pool| {
        pool.in_place_scope_fifo(|scope| {
            let mut spawned = items.fuse().map(|item| {
                let (sender, receiver) = sync_channel(1);
                scope.spawn_fifo(move |_| {
                    if !is_cancelled.load(Ordering::Relaxed) {
                        let _ = sender.send(work(item));
                    }
                });
                receiver
            });
            let window = LOOK_AHEAD * pool.current_num_threads();
            let mut pending = VecDeque::from_iter(spawned.by_ref().take(window));
            // A worker that panics sends nothing. That ends the results, and the scope then
            // resumes the panic.
            let results = iter::from_fn(|| {
                pending.extend(spawned.next());
                pending.pop_front()?.recv().ok()
            });
            let outcome = consume(&mut results.fuse());
            is_cancelled.store(true, Ordering::Relaxed);
            outcome
        })
    })?
}

/// Computes `items.map(function).collect()` on all cores. Each free thread takes the next item.
///
/// The calling thread does all the work if the system refuses the threads, or if it is itself a
/// rayon worker. In that case the outer call already occupies the cores, and a worker that waited
/// would run other outer items on top of its own, whose locks it may still hold.
pub fn collect<T: Send, U: Send>(
    mut items: impl ExactSizeIterator<Item = T> + Send,
    function: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    let threads = logical_cores().min(items.len());
    if threads > 1 && rayon::current_thread_index().is_none() {
        let indexed = items.by_ref().enumerate().par_bridge();
        let indexed = indexed.map(|(index, item)| (index, function(item)));
        if let Ok(mut results) =
            with_pool(threads, |pool| pool.install(|| indexed.collect::<Vec<_>>()))
        {
            results.sort_unstable_by_key(|(index, _)| *index);
            return results.into_iter().map(|(_, result)| result).collect();
        }
    }
    items.map(function).collect()
}

/// Calls `work` with a new pool, whose threads have all ended by the time that this returns.
fn with_pool<T>(threads: usize, work: impl FnOnce(&ThreadPool) -> T) -> Result<T> {
    // To rayon, a count of 0 means one thread for each core.
    let builder = ThreadPoolBuilder::new().num_threads(threads.max(1));
    builder
        .build_scoped(ThreadBuilder::run, work)
        .map_err(|error| {
            let reason = error.to_string();
            Cause::NoThread { reason }.into()
        })
}

pub use crate::deep_stack::on_deep_stack;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::AtomicUsize;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_workers_are_as_many_as_asked_and_stay_near_a_slow_consumer() {
        let started = AtomicUsize::new(0);
        let work = |_| {
            started.fetch_add(1, Ordering::Relaxed);
            thread::current().id()
        };
        let workers = map(3, 0..100, work, |results| {
            let mut workers = HashSet::new();
            for (consumed, worker) in (1..=20).zip(results) {
                thread::sleep(Duration::from_millis(1));
                assert!(started.load(Ordering::Relaxed) <= consumed + 6);
                workers.insert(worker);
            }
            Ok(workers)
        });
        assert!((1..=3).contains(&workers.unwrap().len()));
        assert!(started.into_inner() <= 26);
    }

    #[test]
    #[should_panic(expected = "in a worker")]
    fn a_panic_in_a_worker_reaches_the_caller() {
        let work = |n| assert!(n != 5, "in a worker");
        let _ = map(2, 0..10, work, |results| Ok(results.count()));
    }

    #[test]
    fn nested_calls_keep_their_order() {
        let table = collect(0..9, |row| collect(0..9, |column| 9 * row + column));
        assert!(table.concat().into_iter().eq(0..81));
        let sums = collect(1..5, |n| {
            map(2, 0..n, |x| x, |all| Ok(all.sum::<u32>())).unwrap()
        });
        assert_eq!(sums, [0, 1, 3, 6]);
        assert!(collect(0..0, |n| n).is_empty());
    }

    #[test]
    fn results_keep_their_order_and_endless_work_stops_with_its_consumer() {
        let squares = map(
            5,
            0u64..,
            |n| n * n,
            |all| Ok(all.take(1000).collect::<Vec<_>>()),
        );
        assert!(squares.unwrap().into_iter().eq((0..1000).map(|n| n * n)));
    }
}

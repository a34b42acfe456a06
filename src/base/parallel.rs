//! Spreads independent pieces of work over threads, and hands the results back in order.

use std::sync::Mutex;
use std::sync::mpsc::sync_channel;
use std::thread;

use crate::{Cause, Error, Result};

/// `consume` runs on the calling thread, beside the work. The workers stay only a few items ahead
/// of it, which bounds the memory in use, and they stop when it returns.
pub fn map<I, R: Send, T>(
    threads: usize,
    items: impl Iterator<Item = I> + Send,
    work: impl Fn(I) -> R + Sync,
    consume: impl FnOnce(&mut dyn Iterator<Item = R>) -> Result<T>,
) -> Result<T> {
    let (items, work) = (&Mutex::new(items), &work);
    thread::scope(|scope| {
        let (queue, promised) = sync_channel(2 * threads);
        for queue in vec![queue; threads] {
            // A place in the queue is taken under the same lock as the item, which keeps the order.
            let take = move || {
                let (mut items, (result, promise)) = (items.lock().ok()?, sync_channel(1));
                let item = items.next()?;
                queue.send(promise).ok()?;
                Some((item, result))
            };
            let worker = move || {
                while let Some((item, result)) = take() {
                    let _ = result.send(work(item));
                }
            };
            let refused = |error: std::io::Error| Cause::NoThread {
                reason: error.to_string(),
            };
            thread::Builder::new()
                .spawn_scoped(scope, worker)
                .map_err(refused)?;
        }
        consume(
            &mut promised
                .into_iter()
                .map_while(|promise| promise.recv().ok()),
        )
    })
}

/// `items.map(function).collect()` on all cores, with each free thread taking the next item.
pub fn collect<T, U: Send>(
    items: impl ExactSizeIterator<Item = T> + Send,
    function: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    let threads = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(items.len());
    let (items, results) = (Mutex::new(items.enumerate()), Mutex::new(Vec::new()));
    let next = || items.lock().ok()?.next();
    let work = || {
        while let Some((index, item)) = next() {
            let result = function(item);
            results
                .lock()
                .expect("a push does not panic")
                .push((index, result));
        }
    };
    thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        (1..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    let mut results = results.into_inner().expect("a push does not panic");
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// For libraries that recurse as deeply as their input is nested: a stack overflow cannot be caught.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    /// Enough for the deepest list that a template's fuel can build. It is address space: only what
    /// is touched becomes memory.
    const STACK_BYTES: usize = 512 << 20;
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        let worker = builder.spawn_scoped(scope, work).map_err(|error| {
            Error::Device(format!(
                "a thread did not start ({error}); free some memory"
            ))
        })?;
        Ok(worker
            .join()
            .unwrap_or_else(|fault| std::panic::resume_unwind(fault)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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

//! Spreads the work of loading over the host's cores.

use std::sync::Mutex;
use std::thread;

/// `items.map(function)`, with each free thread taking the next item.
pub fn map<T, U: Send>(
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

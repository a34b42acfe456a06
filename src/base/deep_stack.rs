//! Threads with very large stacks. Some libraries recurse as deeply as their input is nested, and a
//! stack overflow cannot be caught.

use std::cell::Cell;
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};
use std::thread;

use crate::{Error, Result, system};

/// Enough for the deepest list that a template's fuel can build. It is address space: only what is
/// touched becomes memory.
const STACK_BYTES: usize = 512 << 20;

/// How many more such threads may run. `ulimit -d` counts a stack whole, so they get a quarter of that.
static AVAILABLE: LazyLock<Mutex<usize>> = LazyLock::new(|| {
    let limit = system::data_limit().unwrap_or(usize::MAX);
    Mutex::new((limit / 4 / STACK_BYTES).max(1))
});
static RETURNED: Condvar = Condvar::new();

thread_local! {
    static IS_DEEP: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` on such a thread, after waiting for its turn if memory is limited. A browser has
/// none, but can catch an overflow.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    if IS_DEEP.get() || !system::HAS_THREADS {
        return Ok(work());
    }
    let lock = || AVAILABLE.lock().unwrap_or_else(PoisonError::into_inner);
    let turn = RETURNED.wait_while(lock(), |available| *available == 0);
    *turn.unwrap_or_else(PoisonError::into_inner) -= 1;
    let outcome = thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        let worker = builder.spawn_scoped(scope, || {
            IS_DEEP.set(true);
            work()
        });
        worker.map(|worker| worker.join())
    });
    *lock() += 1;
    RETURNED.notify_one();
    let outcome = outcome.map_err(|error| {
        Error::Device(format!(
            "a thread did not start ({error}); free some memory"
        ))
    })?;
    Ok(outcome.unwrap_or_else(|fault| std::panic::resume_unwind(fault)))
}

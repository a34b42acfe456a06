//! Locks a mutex, whatever has happened to its last holder.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning. A panic fails its own request or step, and is reported from there, often by
/// way of the very data that was locked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

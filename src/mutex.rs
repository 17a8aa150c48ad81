//! Locks a standard mutex without regard to poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic elsewhere ends the job, so poison carries no news.
#[inline(always)]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

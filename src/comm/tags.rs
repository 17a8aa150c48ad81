//! The tags that keep apart the collectives of one communicator. All members draw them in the same order.
//!
//! Blocking collectives have tag 0, nonblocking ones take the positive tags in turn, and each persistent one
//! keeps a negative tag that no other ever gets.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32};

use crate::error::{Result, error};

#[derive(Default)]
pub(super) struct Tags {
    started: AtomicU32,
    last_kept: AtomicI32,
}

impl Tags {
    pub fn nonblocking(&self) -> i32 {
        (self.started.fetch_add(1, Relaxed) % i32::MAX as u32) as i32 + 1
    }

    pub fn persistent(&self) -> Result<i32> {
        let last = self.last_kept.fetch_update(Relaxed, Relaxed, |last| last.checked_sub(1));
        last.map(|last| last - 1).map_err(|_| {
            error!(
                Communicator,
                "a communicator serves 2^31 persistent collectives; use a duplicate"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tag_comes_round_to_that_of_a_persistent_collective() {
        let tags = Tags { started: (i32::MAX as u32 - 1).into(), last_kept: (i32::MIN + 1).into() };
        assert_eq!([tags.nonblocking(), tags.nonblocking()], [i32::MAX, 1]);
        assert_eq!(tags.persistent(), Ok(i32::MIN));
        assert!(tags.persistent().is_err());
    }
}

//! The desks of a board.

use std::sync::Arc;

use loom::thread;

use crate::desk::{Desk, SLOTS};
use crate::{Guarded, model};

#[derive(Default)]
struct Pair {
    desks: [Desk; 2],
    /// Stand in for the slots of the first.
    slots: [Guarded; SLOTS],
}

// SAFETY: the posts' own bytes are never touched.
unsafe impl Sync for Pair {}

#[test]
fn a_slot_is_filled_again_only_once_its_reader_has_gone_on() {
    const LAST: u64 = SLOTS as u64 + 2;
    model(2, || {
        let pair = Arc::new(Pair::default());
        let theirs = Arc::clone(&pair);
        let writer = thread::spawn(move || {
            for step in 1..=LAST {
                while theirs.desks[1].reached().max(1) < Desk::clearance(step) {
                    thread::yield_now();
                }
                theirs.slots[step as usize % SLOTS].write(step as u32);
                theirs.desks[0].post(step, 10 * step);
            }
        });
        for step in 1..=LAST {
            while pair.desks[0]
                .posted(step)
                .inspect(|&label| assert_eq!(label, 10 * step))
                .is_none()
            {
                thread::yield_now();
            }
            assert_eq!(pair.slots[step as usize % SLOTS].read(), step as u32);
            pair.desks[1].reach(step + 1);
        }
        writer.join().unwrap();
    });
}

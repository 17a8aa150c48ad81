//! The ring between neighbours.

use std::sync::Arc;

use loom::thread;

use crate::ring::{Cell, Ends, Ring};
use crate::{Guarded, model};

const CAPACITY: usize = 256;
const LONG: usize = 128;

/// A ring of two cells. Each place that a letter can have has a shadow, which loom watches.
#[derive(Default)]
struct Tiny {
    ends: Ends,
    cells: [Cell; 2],
    shadows: [Guarded; 4],
}

// SAFETY: the letters' own bytes are never touched.
unsafe impl Sync for Tiny {}

impl Tiny {
    fn ring(&self) -> Ring<'_> {
        // SAFETY: as above, so the data area needs no memory.
        unsafe { Ring::new(&self.ends, &self.cells, std::ptr::null_mut(), CAPACITY as u32) }
    }

    fn shadow(&self, bytes: *const u8) -> &Guarded {
        match bytes.addr().checked_sub(self.cells.as_ptr().addr()) {
            Some(offset) => &self.shadows[offset / size_of::<Cell>()],
            None => &self.shadows[2 + bytes.addr() / LONG],
        }
    }

    fn try_send(&self, sender: u32, len: usize, value: u32) -> bool {
        let Some(claim) = self.ring().claim(len) else { return false };
        self.shadow(claim.data()).write(value);
        self.ring().publish(claim, sender);
        true
    }

    fn receive(&self) -> (u32, usize, u32) {
        loop {
            if let Some(letter) = self.ring().peek() {
                let value = self.shadow(letter.data).read();
                self.ring().pop();
                return (letter.sender, letter.len, value);
            }
            thread::yield_now();
        }
    }
}

#[test]
fn letters_of_two_writers_all_arrive_whole() {
    model(2, || {
        let tiny = Arc::new(Tiny::default());
        let writers = [(1, 8), (2, LONG)].map(|(sender, len)| {
            let tiny = Arc::clone(&tiny);
            thread::spawn(move || assert!(tiny.try_send(sender, len, 10 * sender)))
        });
        let mut letters = [tiny.receive(), tiny.receive()];
        letters.sort_unstable();
        assert_eq!(letters, [(1, 8, 10), (2, LONG, 20)]);
        writers.into_iter().for_each(|writer| writer.join().unwrap());
    });
}

#[test]
fn a_place_is_reused_only_after_it_has_been_read() {
    for len in [8, LONG] {
        model(2, move || {
            let tiny = Arc::new(Tiny::default());
            let theirs = Arc::clone(&tiny);
            let writer = thread::spawn(move || {
                (1..=4).take_while(|&value| theirs.try_send(7, len, value)).count() as u32
            });
            assert_eq!([tiny.receive(), tiny.receive()], [(7, len, 1), (7, len, 2)]);
            for value in 3..=writer.join().unwrap() {
                assert_eq!(tiny.receive(), (7, len, value));
            }
        });
    }
}

#[test]
fn a_letter_that_held_up_a_later_one_knows_it() {
    model(3, || {
        let tiny = Arc::new(Tiny::default());
        let (first, theirs) = (tiny.ring().claim(8).unwrap(), Arc::clone(&tiny));
        // This writer rings, and whoever it wakes looks at the ring.
        let second =
            thread::spawn(move || theirs.try_send(2, 8, 0) && theirs.ring().peek().is_some());
        let held_up = tiny.ring().publish(first, 1);
        assert!(second.join().unwrap() || held_up);
    });
}

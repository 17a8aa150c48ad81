//! The locks of passive epochs, the gate between them and `lock_all`, and the stripes of accumulates.

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use crate::claim::{Claim, Recaller};
use crate::gate::{Demand, Gate, Mode, Ticket};
use crate::lock::Lock;
use crate::lock::LockKind::{self, Exclusive, Shared};
use crate::stripes::Stripes;
use crate::{Guarded, model};

/// A window of one part, which is used in the ways that `window/locks.rs` uses it.
#[derive(Default)]
struct Window {
    lock: Lock,
    gate: Gate,
    data: Guarded,
}

/// A clock on which a waiter insists at its first look, and then for ever or never again.
fn clock(lenient: bool) -> impl FnMut() -> Duration {
    let mut looked = false;
    let later = Duration::from_micros(if lenient { 3 << 19 } else { 0 });
    move || if std::mem::replace(&mut looked, true) { later } else { Duration::ZERO }
}

impl Window {
    fn with_permit(mode: Mode) -> Arc<Self> {
        let window = Self::default();
        assert!(window.gate.change_permit(Some((mode, Demand::Plain)), || false));
        Arc::new(window)
    }

    fn recall(&self, recaller: &mut Recaller, ticket: Ticket, now: impl FnOnce() -> Duration) {
        recaller.drive(&self.gate, ticket, now, || self.lock.has_writer());
    }

    fn touch(&self, kind: LockKind) {
        let value = self.data.read();
        if kind == Exclusive {
            self.data.write(value + 1);
        }
    }

    fn visit(&self, kind: LockKind, lenient: bool) {
        if self.lock.try_take(kind) {
            let held = kind == Shared || self.gate.is_open_to_writers();
            if held {
                self.touch(kind);
            }
            self.lock.release(kind);
            if held {
                return;
            }
        }
        let (mut claim, mut now) = (Claim::new(kind, Demand::Plain), clock(lenient));
        let mut recaller = Recaller::default();
        while !claim.poll(&self.lock, &self.gate, &mut now).held {
            claim.gate_ticket().inspect(|&ticket| self.recall(&mut recaller, ticket, &mut now));
            thread::yield_now();
        }
        self.touch(kind);
        self.lock.release(kind);
        if kind == Exclusive {
            self.gate.leave();
        }
    }

    fn visit_all(&self, lenient: bool) {
        if let Some(ticket) = self.gate.request(Mode::All, Demand::Plain) {
            let (mut recaller, mut now) = (Recaller::default(), clock(lenient));
            while !self.gate.retry(ticket) {
                self.recall(&mut recaller, ticket, &mut now);
                thread::yield_now();
            }
        }
        self.touch(Shared);
        self.gate.leave();
    }
}

#[test]
fn a_writer_excludes_everyone_and_all_get_their_turn() {
    for (other, lenient) in [(Exclusive, true), (Shared, false), (Shared, true)] {
        model(3, move || {
            let window = Window::with_permit(Mode::Exclusive);
            let theirs = Arc::clone(&window);
            let thread = thread::spawn(move || theirs.visit(other, lenient));
            window.visit(Exclusive, lenient);
            window.visit(Shared, lenient);
            thread.join().unwrap();
            assert_eq!(window.data.read(), 1 + u32::from(other == Exclusive));
            assert_eq!(window.lock.request(Exclusive), None, "the lock is free again");
        });
    }
}

#[test]
fn lock_all_excludes_a_writer_whether_or_not_the_gate_counts_it() {
    for (permit, lenient) in Mode::BOTH.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        model(2, move || {
            let window = Window::with_permit(permit);
            let theirs = Arc::clone(&window);
            let thread = thread::spawn(move || theirs.visit_all(lenient));
            window.visit(Exclusive, lenient);
            window.visit(Exclusive, lenient);
            thread.join().unwrap();
            assert_eq!(window.data.read(), 2);
            assert!(!window.gate.is_recalled());
        });
    }
}

#[test]
fn a_reader_queues_behind_a_writer_unless_that_is_lenient() {
    model(1, || {
        let lock = Lock::default();
        assert_eq!(lock.request(Shared), None);
        let writer = lock.request(Exclusive).unwrap();
        let reader = lock.request(Shared).unwrap();
        assert!(!lock.retry(reader) && lock.is_next(writer));
        lock.set_lenient(true);
        assert!(lock.retry(reader));

        lock.set_lenient(false);
        let next = lock.request(Shared).unwrap();
        assert!(lock.release(Shared) && !lock.retry(writer));
        lock.set_lenient(true);
        assert!(lock.release(Shared) && lock.retry(writer));
        assert!(!lock.retry(next), "nobody passes a writer that holds the lock");

        let later_writer = lock.request(Exclusive).unwrap();
        assert!(lock.release(Exclusive));
        assert!(!lock.retry(later_writer) && lock.retry(next));
    });
}

#[test]
fn updates_that_share_a_byte_exclude_each_other() {
    const EDGE: usize = 512 << 10;
    // The first range takes the last stripe and the first; the second ranges take one or both.
    for range in [EDGE..EDGE + 1, EDGE - 1..EDGE, EDGE - 8..EDGE + 8] {
        model(2, move || {
            let shared = Arc::new((Stripes::default(), Guarded::default()));
            let update = |shared: &(Stripes, Guarded), range| {
                let _held = shared.0.hold(range);
                shared.1.write(shared.1.read() + 1);
            };
            let (theirs, range) = (Arc::clone(&shared), range.clone());
            let thread = thread::spawn(move || update(&theirs, range));
            update(&shared, EDGE - 4..EDGE + 4);
            thread.join().unwrap();
            assert_eq!(shared.1.read(), 2);
        });
    }
}

//! The lock of passive epochs, and the stripes of accumulates.

use std::sync::Arc;
use std::time::Duration;

use loom::thread;

use crate::lock::Lock;
use crate::lock::LockKind::{self, Exclusive, Shared};
use crate::stripes::Stripes;
use crate::{Guarded, model};

const LONG: Duration = Duration::from_secs(1);

fn visit(lock: &Lock, data: &Guarded, kind: LockKind, waited: Duration) {
    if let Some(ticket) = lock.request(kind) {
        while !lock.retry(ticket, waited) {
            thread::yield_now();
        }
    }
    let value = data.read();
    if kind == Exclusive {
        data.write(value + 1);
    }
    lock.release(kind);
}

#[test]
fn a_writer_excludes_everyone_and_all_get_their_turn() {
    for (other, waited) in [(Exclusive, LONG), (Shared, Duration::ZERO), (Shared, LONG)] {
        model(3, move || {
            let shared = Arc::new((Lock::default(), Guarded::default()));
            let theirs = Arc::clone(&shared);
            let thread = thread::spawn(move || visit(&theirs.0, &theirs.1, other, waited));
            visit(&shared.0, &shared.1, Exclusive, waited);
            visit(&shared.0, &shared.1, Shared, waited);
            thread.join().unwrap();
            assert_eq!(shared.1.read(), 1 + u32::from(other == Exclusive));
            assert_eq!(shared.0.request(Exclusive), None, "the lock is free again");
        });
    }
}

#[test]
fn a_reader_queues_behind_a_writer_until_its_patience_ends() {
    model(1, || {
        let lock = Lock::default();
        assert_eq!(lock.request(Shared), None);
        let writer = lock.request(Exclusive).unwrap();
        let reader = lock.request(Shared).unwrap();
        assert!(!lock.retry(reader, Duration::ZERO));
        assert!(lock.retry(reader, Duration::from_millis(1)));

        let next = lock.request(Shared).unwrap();
        assert!(!lock.retry(next, Duration::from_millis(1)), "the patience has doubled");
        assert!(lock.release(Shared) && !lock.retry(writer, LONG));
        assert!(lock.release(Shared) && lock.retry(writer, Duration::ZERO));
        assert!(!lock.retry(next, LONG), "nobody passes a writer that holds the lock");

        let later_writer = lock.request(Exclusive).unwrap();
        assert!(lock.release(Exclusive));
        assert!(!lock.retry(later_writer, LONG) && lock.retry(next, Duration::ZERO));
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

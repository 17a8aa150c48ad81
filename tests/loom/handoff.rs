//! Who reads a letter: a thread that polls, one that sleeps, or the progress thread.
//!
//! These test the bell alone: the letter is seen by a thread that looks for it, or else somebody is
//! woken for it.

use std::sync::Arc;

use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::thread;

use crate::bell::{Bell, Wake};
use crate::model;

#[derive(Default)]
struct Mailbox {
    bell: Bell,
    letter: AtomicBool,
}

impl Mailbox {
    fn send(self: &Arc<Self>) -> thread::JoinHandle<Wake> {
        let mailbox = Arc::clone(self);
        thread::spawn(move || {
            mailbox.letter.store(true, Release);
            mailbox.bell.ring()
        })
    }

    fn has_letter(&self) -> bool {
        self.letter.load(Acquire)
    }
}

#[test]
fn a_letter_is_not_stranded_when_the_application_leaves_a_wait() {
    model(3, || {
        let mailbox = Arc::new(Mailbox::default());
        mailbox.bell.arm();
        let sender = mailbox.send();
        mailbox.bell.start_polling();
        mailbox.bell.stop_polling();
        let seen = mailbox.has_letter();
        assert!(sender.join().unwrap() == Wake::ProgressThread || seen);
    });
}

#[test]
fn a_letter_is_not_stranded_when_the_progress_thread_goes_to_sleep() {
    model(3, || {
        let mailbox = Arc::new(Mailbox::default());
        let sender = mailbox.send();
        mailbox.bell.arm();
        let seen = mailbox.has_letter();
        assert!(sender.join().unwrap() == Wake::ProgressThread || seen);
    });
}

#[test]
fn a_thread_does_not_sleep_through_a_letter() {
    model(3, || {
        let mailbox = Arc::new(Mailbox::default());
        mailbox.bell.arm();
        mailbox.bell.start_polling();
        let sender = mailbox.send();
        let announced = mailbox.bell.announce_sleep();
        mailbox.bell.stop_polling();
        let seen = mailbox.has_letter();
        let woken = sender.join().unwrap() == Wake::Sleepers;
        // A futex does not put a thread to sleep on a value that has changed.
        assert!(seen || (woken && mailbox.bell.futex.load(Relaxed) != announced));
    });
}

#[test]
fn a_letter_is_not_stranded_when_a_sleeper_wakes_by_the_clock_and_leaves() {
    model(3, || {
        let mailbox = Arc::new(Mailbox::default());
        mailbox.bell.arm();
        mailbox.bell.announce_sleep();
        let sender = mailbox.send();
        mailbox.bell.start_polling();
        mailbox.bell.end_sleep();
        mailbox.bell.stop_polling();
        let seen = mailbox.has_letter();
        assert!(sender.join().unwrap() == Wake::ProgressThread || seen);
    });
}

#[test]
fn the_progress_thread_is_not_woken_while_the_application_polls() {
    model(3, || {
        let mailbox = Arc::new(Mailbox::default());
        mailbox.bell.arm();
        mailbox.bell.start_polling();
        assert_eq!(mailbox.send().join().unwrap(), Wake::Nobody);
    });
}

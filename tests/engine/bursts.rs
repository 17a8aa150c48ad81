//! What shares a frame, and what a neighbour helps to copy.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use farside::Layout;
use farside::raw::{Assert, Buffer, Comm, Hints, SendMode, Target, Window, sim};

use crate::on_one_host_and_two;
use crate::support::Job;

fn bytes_of<T>(values: &mut [T]) -> Buffer<'_> {
    Buffer::bytes(values.as_mut_ptr().cast(), size_of_val(values))
}

/// Rank 0 starts to send rank 1 the numbers below 64, and then does what `next` says.
fn send_burst(world: &Comm, next: impl FnOnce()) {
    let mut words = Vec::from_iter(0..64_u64);
    world.barrier().unwrap();
    for (tag, word) in (0..).zip(words.chunks_mut(1)) {
        if world.rank() == 0 {
            // SAFETY: each word outlives its request.
            let request = unsafe { world.send(bytes_of(word), 1, tag, SendMode::Nonblocking) };
            assert!(request.unwrap().is_complete());
        } else {
            word[0] = u64::MAX;
            // SAFETY: as above.
            let request = unsafe { world.recv(bytes_of(word), Some(0), None) }.unwrap();
            assert_eq!(
                (world.runtime().wait(&"a word", &request).unwrap().tag, word[0]),
                (tag, tag as u64)
            );
        }
    }
    next();
}

fn nonblocking_sends_share_frames(world: &Comm) {
    // A tick may end a burst, so one of several must do.
    let frames = (0..20).map(|_| {
        let before = world.runtime().stats().messages_out;
        send_burst(world, || world.barrier().unwrap());
        world.runtime().stats().messages_out - before
    });
    assert!(frames.min().unwrap() <= 10);
}

#[test]
fn messages_between_hosts_take_the_credit_for_the_other_direction_along() {
    Job::simulated(&[1, 1], sim::Config::default()).run(|world| {
        let (mut data, frames) = ([0_u8; 4000], || world.runtime().stats().messages_out);
        world.barrier().unwrap();
        let before = frames();
        (0..1000).for_each(|turn| world.broadcast_pod(&mut data, turn % 2).unwrap());
        assert_eq!(frames() - before, 500);
    });
}

#[test]
fn a_burst_of_sends_arrives_although_its_sender_makes_no_further_call() {
    for hosts in [&[2][..], &[1, 1]] {
        static HAS_ARRIVED: AtomicBool = AtomicBool::new(false);
        HAS_ARRIVED.store(false, SeqCst);
        Job::simulated(hosts, sim::Config::default()).run(|world| {
            send_burst(world, || _ = HAS_ARRIVED.fetch_or(world.rank() == 1, SeqCst));
            while !HAS_ARRIVED.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

/// Runs `work` on rank 0, in an epoch on a window whose part on rank 1 has `len` words that count up.
fn on_counted_words(world: &Comm, len: usize, is_allocated: bool, work: impl FnOnce(&Window)) {
    let (mut own, hints) = (vec![0_u64; len], Hints::default());
    // SAFETY: the words outlive the window, and nobody reaches them before the barrier.
    let window = unsafe {
        let window = match is_allocated {
            true => Window::allocate(world, 8 * len, 8, &hints),
            false => Window::create(world, own.as_mut_ptr().cast(), 8 * len, 8, &hints),
        };
        let window = window.unwrap();
        (0..len).for_each(|index| window.base().cast::<u64>().add(index).write(index as u64));
        window
    };
    world.barrier().unwrap();
    if world.rank() == 0 {
        window.lock_all(Assert::default()).unwrap();
        work(&window);
        window.unlock_all().unwrap();
    }
    world.barrier().unwrap();
    window.free().unwrap();
}

fn words_at(displacement: usize, words: usize) -> Target<'static> {
    Target {
        rank: 1,
        displacement: displacement as isize,
        count: 8 * words,
        layout: Layout::bytes(),
    }
}

fn each_get_with_a_request_is_complete_when_that_is(world: &Comm) {
    on_counted_words(world, 1000, false, |window| {
        let mut got = vec![u64::MAX; 1000];
        // SAFETY: the words outlive the requests.
        let start =
            |(index, word)| unsafe { window.rget(bytes_of(word), words_at(index, 1)) }.unwrap();
        let requests = Vec::from_iter(got.chunks_mut(1).enumerate().map(start));
        for (index, request) in requests.iter().enumerate() {
            world.runtime().wait(&"a get", request).unwrap();
            // SAFETY: that word is no longer being written.
            assert_eq!(unsafe { got.as_ptr().add(index).read_volatile() }, index as u64);
        }
    });
}

on_one_host_and_two! {
    nonblocking_sends_share_frames: [1, 1];
    each_get_with_a_request_is_complete_when_that_is: [1, 1];
}

#[test]
fn a_waiting_neighbour_takes_a_share_of_long_mapped_copies() {
    const WORDS: usize = (1 << 20) + 3;
    if !crate::support::require(
        std::thread::available_parallelism().unwrap().get() > 1,
        "two cores",
    ) {
        return;
    }
    Job::on_hosts(&[2]).run(|world| {
        on_counted_words(world, WORDS + 1, true, |window| {
            let (mut words, sent) = (vec![0_u64; WORDS], || world.runtime().stats().messages_out);
            let before = sent();
            for round in 0..8 {
                // SAFETY: both are complete on their return.
                unsafe { window.get(bytes_of(&mut words), words_at(1, WORDS)) }.unwrap();
                assert!(words.iter().copied().eq((1..).take(WORDS).map(|word| word + round)));
                words.iter_mut().for_each(|word| *word += 1);
                // This ends the neighbour's sleep, which would otherwise keep it from being asked.
                let mut pokes = [0];
                // SAFETY: as above.
                unsafe { window.put_notify(bytes_of(&mut pokes), words_at(0, 1), 0) }.unwrap();
                std::thread::sleep(Duration::from_micros(300));
                // SAFETY: as above.
                unsafe { window.put(bytes_of(&mut words), words_at(1, WORDS)) }.unwrap();
            }
            assert!(sent() > before);
        });
    });
}

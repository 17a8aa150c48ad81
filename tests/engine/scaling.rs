//! How the cost of a window, a fence and `lock_all` grows with the job, on `sim` with one rank on each host.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use std::time::Duration;

use farside::Op;
use farside::raw::sim;
use farside::raw::{Assert, Comm, LockKind};

use crate::support::{Job, Words};

/// The bytes that this process has allocated and not freed.
static LIVE: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        LIVE.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, base: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(base, layout) }
    }
}

const NEIGHBOURS: u32 = 4;

/// One epoch of a stencil, in a fence that is already open.
fn exchange(window: &Words) {
    let (rank, ranks) = (window.comm().rank(), window.comm().size());
    for step in [1, 3, ranks - 3, ranks - 1] {
        window.add(&1, (rank + step) % ranks, 0);
    }
    window.fence(Assert::default()).unwrap();
}

fn used_window(world: &Comm) -> Words {
    // Sizes that differ by rank tempt a runtime to keep a table of them.
    let window = Words::allocate(world, 1 + world.rank() as usize % 3);
    window.fence(Assert::default()).unwrap();
    exchange(&window);
    window
}

/// The most messages that any rank sends from the start of `work` until all have finished it, less
/// those of finding that out.
fn most_messages(world: &Comm, work: impl FnOnce()) -> u64 {
    let sent = || world.runtime().stats().messages_out;
    world.barrier().unwrap();
    let before = sent();
    work();
    world.barrier().unwrap();
    let mut messages = [(sent() - before).saturating_sub(world.size().ilog2().into())];
    world.allreduce_pod(&mut messages, Op::Max).unwrap();
    messages[0]
}

/// The messages of an epoch on every rank: the first, a later one, and one after an exclusive lock.
fn messages_of_lock_all(window: &Words) -> [u64; 3] {
    let (world, plain) = (window.comm(), Assert::default());
    let epoch = || window.lock_all(plain).and_then(|()| window.unlock_all()).unwrap();
    let (first, later) = (most_messages(world, epoch), most_messages(world, epoch));
    let last = world.size() - 1;
    if world.rank() == last {
        window.lock(LockKind::Exclusive, last, plain).and_then(|()| window.unlock(last)).unwrap();
    }
    [first, later, most_messages(world, epoch)]
}

/// The same limits hold at every size: flat for memory, and logarithmic for messages.
fn costs_stay_small(ranks: u32) {
    const WINDOWS: usize = 2;
    // A table of even two bytes for each rank would break this at 4,096 ranks.
    const BYTES_PER_WINDOW: usize = 8192;
    let config =
        sim::Config { max_msg_size: 4096, reorder: false, refuse: 0.0, ..Default::default() };
    Job::simulated(&vec![1; ranks as usize], config).lasting(Duration::from_secs(600)).run(
        |world| {
            let live_bytes = || {
                world.barrier().unwrap();
                let live = LIVE.load(Relaxed);
                world.barrier().unwrap();
                live
            };
            // The first window also pays for the connections.
            let first = used_window(world);
            let before = live_bytes();
            let _windows: [_; WINDOWS] = std::array::from_fn(|_| used_window(world));
            let bytes = live_bytes().saturating_sub(before) / WINDOWS / ranks as usize;

            let sent = || world.runtime().stats().messages_out;
            let before = sent();
            exchange(&first);
            let mut messages = [sent() - before];
            assert_eq!(first.load(0), 2 * u64::from(NEIGHBOURS));
            world.allreduce_pod(&mut messages, Op::Max).unwrap();
            first.fence(Assert { no_succeed: true, ..Assert::default() }).unwrap();
            let lock_all = messages_of_lock_all(&first);
            if world.rank() == 0 {
                let [messages] = messages;
                println!(
                    "{ranks} ranks: at most {messages} messages a fence, {lock_all:?} a lock_all, \
                     {bytes} bytes a window"
                );
                assert!(lock_all.iter().all(|&messages| messages <= 4 * u64::from(ranks.ilog2())));
                assert!(messages <= u64::from(ranks.ilog2() + 2 * NEIGHBOURS));
                assert!(bytes <= BYTES_PER_WINDOW);
            }
        },
    );
}

#[test]
fn costs_stay_small_at_16_ranks() {
    costs_stay_small(16);
}

#[test]
fn costs_stay_small_at_256_ranks() {
    costs_stay_small(256);
}

#[test]
fn costs_stay_small_at_4096_ranks() {
    costs_stay_small(4096);
}

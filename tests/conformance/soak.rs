//! Random programs on several threads at once, for as long as `TEST_SOAK_SECONDS` says.

use std::thread;
use std::time::{Duration, Instant};

use farside::Op;
use farside::raw::{Assert, Comm};
use fastrand::Rng;

use crate::cases::{bursts, contention, programs, threads};
use crate::conformance::Run;
use crate::memory::Kinds;
use crate::support::{Job, Words, open_descriptors, resident_bytes, tuning};
use crate::window::Flavor;

const CASES: [fn(&mut Run); 6] = [
    bursts::agree_with_plain_arrays,
    programs::mixed_modes,
    programs::long_transfers,
    programs::long_irregular_transfers,
    contention::no_update_is_lost,
    threads::share_an_epoch,
];

/// Each thread runs one case with each flavour, on a communicator of its own.
fn lap(comms: &[Comm], seed: u64) {
    thread::scope(|scope| {
        for (thread, comm) in (0..).zip(comms) {
            scope.spawn(move || {
                let mut rng = Rng::with_seed(2 * seed + thread);
                for (index, flavor) in (seed as usize + thread as usize..).zip(Flavor::ALL) {
                    let (comm, rng) = (flavor.members(comm), rng.fork());
                    CASES[index % CASES.len()](&mut Run { comm, flavor, kinds: Kinds::HOST, rng });
                }
            });
        }
    });
}

/// Connections are made on first use, and must not be taken for a leak.
fn meet_every_rank(world: &Comm) {
    let window = Words::allocate(world, 1);
    window.lock_all(Assert::default()).unwrap();
    (0..world.size()).for_each(|rank| window.add(&1, rank, 0));
    window.unlock_all().unwrap();
}

#[test]
fn data_stays_exact_and_nothing_leaks() {
    let length = Duration::from_secs(tuning("TEST_SOAK_SECONDS").unwrap_or(2));
    // With one arena and a fixed threshold, glibc gives freed memory back, and so shows true growth.
    let job = Job::on_hosts(&[4, 4])
        .setting("MALLOC_ARENA_MAX", 1)
        .setting("MALLOC_MMAP_THRESHOLD_", 1 << 16);
    job.rails(2).lasting(length).run(|world| {
        meet_every_rank(world);
        let comms = [world.dup().unwrap(), world.dup().unwrap()];
        let (start, first_seed) = (Instant::now(), tuning("TEST_SEED").unwrap_or(0));
        // What this rank holds after each lap. Pools and connections fill during the first half.
        let mut held = Vec::new();
        loop {
            let seed = first_seed + held.len() as u64;
            if world.rank() == 0 {
                println!("TEST_SEED={seed}, with (bytes, descriptors) at {:?}", held.last());
            }
            lap(&comms, seed);
            let mut more = [u32::from(held.is_empty() || start.elapsed() < length)];
            world.allreduce_pod(&mut more, Op::Max).unwrap();
            held.push((resident_bytes(), open_descriptors()));
            if more == [0] {
                break;
            }
        }
        let (early, late) = held.split_at(held.len() / 2);
        let (settled, last) = (early[early.len() - 1], late[late.len() - 1]);
        // A short run ends before the pools are full.
        let allowance = if early.len() < 10 { 48 << 20 } else { 8 << 20 };
        assert!(
            last.0 < settled.0 + allowance,
            "resident bytes went from {} to {}",
            settled.0,
            last.0
        );
        // A probe of a slow peer's host holds a socket for a moment. A leak raises the least count.
        let least = |laps: &[(_, usize)]| laps.iter().rev().take(3).map(|held| held.1).min();
        assert!(least(late) <= least(early), "open descriptors went from {early:?} to {late:?}");
    });
}

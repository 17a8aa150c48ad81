//! Operations complete without the target's help, and ranks with nothing to do cost nothing.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use farside::raw::{Assert, Buffer, Comm, Hints, LockKind, Window};
use farside::{Layout, Op, Primitive};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::support::{Job, Words, all_gather, cpu_time, word_at};

crate::on_one_host_and_two! {
    epochs_complete_while_the_target_sleeps: [1, 1];
    a_batch_leaves_without_a_flush: [1, 1];
    polling_one_window_serves_the_others: [1, 1];
    a_flush_means_that_the_data_is_there: [1, 1];
    an_idle_rank_uses_under_a_hundredth_of_a_core: [1, 1];
}

/// Waits for a word of this rank's window without calling Farside.
fn sleep_until(window: &Words, index: usize, value: u64) {
    let start = Instant::now();
    while window.load(index) != value {
        assert!(start.elapsed().as_secs() < 60, "word {index} never became {value}");
        sleep(Duration::from_millis(1));
    }
}

fn buffer_of(words: &mut [u64]) -> Buffer<'static> {
    Buffer::new(words.as_mut_ptr().cast(), words.len(), Layout::of(Primitive::U64))
}

fn epochs_complete_while_the_target_sleeps(world: &Comm) {
    const WORDS: usize = 200_000;
    for window in Words::each(world, 1 + WORDS) {
        if world.rank() == 1 {
            sleep_until(&window, 0, 1);
            continue;
        }
        let (mut data, target) = (vec![3; WORDS], word_at(1, 1, WORDS));
        window.lock(LockKind::Exclusive, 1, Assert::default()).unwrap();
        // SAFETY: `data` outlives the unlock, and is only read again after it.
        unsafe {
            window.put(buffer_of(&mut data), target).unwrap();
            window.flush(1).unwrap();
            window.accumulate(buffer_of(&mut data), target, Op::Prod).unwrap();
            window.flush(1).unwrap();
            window.get(buffer_of(&mut data), target).unwrap();
        }
        window.unlock(1).unwrap();
        assert!(data == vec![9; WORDS]);
        window.lock_all(Assert::default()).unwrap();
        assert_eq!(window.fetch(Op::Sum, 1, 1, 0), 0);
        window.unlock_all().unwrap();
    }
}

/// The ranks take turns to add to each other's word, and neither makes any other call.
fn a_batch_leaves_without_a_flush(world: &Comm) {
    let (rank, window) = (world.rank(), Words::create(world, 1));
    window.lock_all(Assert::default()).unwrap();
    for turn in 0..20 {
        sleep_until(&window, 0, turn + u64::from(rank));
        window.add(&1, 1 - rank, 0);
    }
    sleep_until(&window, 0, 20);
    window.unlock_all().unwrap();
}

fn polling_one_window_serves_the_others(world: &Comm) {
    let (polled, other) = (Words::allocate(world, 1), Words::create(world, 1));
    polled.lock_all(Assert::default()).unwrap();
    if world.rank() == 0 {
        while polled.fetch(Op::NoOp, 0, 0, 0) == 0 {}
        assert_eq!(other.load(0), 5);
    } else {
        sleep(Duration::from_millis(50));
        other.lock(LockKind::Exclusive, 0, Assert::default()).unwrap();
        other.add(&5, 0, 0);
        other.unlock(0).unwrap();
        polled.fetch(Op::Replace, 1, 0, 0);
    }
    polled.unlock_all().unwrap();
}

/// The target's window lies in a file that the origin maps too, as hosts made of namespaces can.
fn a_flush_means_that_the_data_is_there(world: &Comm) {
    const WORDS: usize = 1 << 18;
    let name = all_gather(world, fastrand::u64(..))[0];
    let path = format!("{}/flush-{name:x}", env!("CARGO_TARGET_TMPDIR"));
    let file =
        File::options().read(true).write(true).create(true).truncate(false).open(&path).unwrap();
    file.set_len(8 * WORDS as u64).unwrap();
    let (access, anywhere) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
    // SAFETY: the mapping is new, lasts as long as the process, and is only read through atomics.
    let (window, seen) = unsafe {
        let base = mmap(anywhere, 8 * WORDS, access, MapFlags::SHARED, &file, 0).unwrap();
        let window = Window::create(world, base.cast(), 8 * WORDS, 8, &Hints::new()).unwrap();
        (window, std::slice::from_raw_parts(base.cast::<AtomicU64>(), WORDS))
    };
    world.barrier().unwrap();
    if world.rank() == 0 {
        fs::remove_file(path).unwrap();
        window.lock(LockKind::Shared, 1, Assert::default()).unwrap();
        for step in 1..=600 {
            let mut data = vec![step; if step % 25 == 0 { WORDS } else { 1 }];
            let (origin, target) = (buffer_of(&mut data), word_at(1, 0, data.len()));
            // SAFETY: `data` outlives the flush.
            unsafe {
                match step % 2 {
                    0 => window.put(origin, target).unwrap(),
                    _ => window.accumulate(origin, target, Op::Max).unwrap(),
                }
            }
            window.flush(1).unwrap();
            let mut sample = seen[..data.len()].iter().rev().step_by(512);
            assert!(
                sample.all(|word| word.load(Ordering::SeqCst) == step),
                "step {step} is not there"
            );
        }
        window.unlock(1).unwrap();
    }
    window.free().unwrap();
}

/// Rank 0 sleeps outside Farside, and rank 1 waits for it inside.
fn an_idle_rank_uses_under_a_hundredth_of_a_core(world: &Comm) {
    const IDLE: Duration = Duration::from_secs(2);
    const SETTLING: Duration = Duration::from_millis(300);
    let window = Words::create(world, 1);
    window.lock_all(Assert::default()).unwrap();
    window.fetch(Op::Sum, 1, 1 - world.rank(), 0);
    world.barrier().unwrap();
    let stopwatch = std::thread::spawn(|| {
        sleep(SETTLING);
        let before = cpu_time();
        sleep(IDLE);
        cpu_time() - before
    });
    if world.rank() == 0 {
        sleep(SETTLING + IDLE + SETTLING);
    }
    world.barrier().unwrap();
    let used = stopwatch.join().unwrap();
    println!("rank {} used {used:?} of {IDLE:?}", world.rank());
    assert!(used < IDLE / 100);
    window.unlock_all().unwrap();
}

#[test]
fn an_idle_rank_uses_as_little_on_ofi_rxm() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", "ofi:tcp;ofi_rxm");
    job.run(an_idle_rank_uses_under_a_hundredth_of_a_core);
}

#[test]
fn an_idle_rank_uses_as_little_on_ucx() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", "ucx");
    job.run(an_idle_rank_uses_under_a_hundredth_of_a_core);
}

/// A rank that spun until the scheduler took its core would use milliseconds for each fence.
#[test]
fn sixteen_ranks_on_two_cores_give_way_to_each_other() {
    const FENCES: u32 = 200;
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut two = rustix::thread::CpuSet::new();
    let cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.take(2).for_each(|core| two.set(core));
    rustix::thread::sched_setaffinity(None, &two).unwrap();

    Job::on_hosts(&[16]).run(|world| {
        let (window, before) = (Words::allocate(world, 1), cpu_time());
        window.fence(Assert::default()).unwrap();
        for _ in 0..FENCES {
            window.add(&1, (world.rank() + 1) % world.size(), 0);
            window.fence(Assert::default()).unwrap();
        }
        let used = cpu_time() - before;
        assert_eq!(window.load(0), u64::from(FENCES));
        // 0.5 s on two cores is 1 s of processor time for all the ranks.
        let total = Duration::from_micros(all_gather(world, used.as_micros() as u64).iter().sum());
        assert!(total < Duration::from_secs(1), "{FENCES} fences used {total:?}");
    });
}

/// The flush's request for a receipt rides in a batch that holds nothing urgent itself.
#[test]
fn a_flush_behind_another_windows_fence_epoch_wakes_a_computing_neighbour() {
    Job::on_hosts(&[2]).run(|comm| {
        let (passive, active, done) =
            (Words::create(comm, 1), Words::create(comm, 1), Words::allocate(comm, 1));
        active.fence(Assert::default()).unwrap();
        if comm.rank() == 0 {
            passive.lock_all(Assert::default()).unwrap();
            passive.add(&1, 1, 0);
            std::thread::sleep(std::time::Duration::from_millis(100));
            active.add(&1, 1, 0);
            passive.unlock_all().unwrap();
            done.lock_all(Assert::default()).unwrap();
            done.add(&1, 1, 0);
            done.unlock_all().unwrap();
        }
        while comm.rank() == 1 && done.load(0) == 0 {
            std::thread::yield_now();
        }
        active.fence(Assert::default()).unwrap();
        assert_eq!([passive.load(0), active.load(0)], [u64::from(comm.rank()); 2]);
    });
}

//! Locks are held from their call, starve no one, and deadlock no legal program.
//!
//! The pauses only make the dangerous order likely. A correct lock passes in any order.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use farside::raw::LockKind::{self, Exclusive, Shared};
use farside::raw::{Assert, Buffer, Comm, Hints, Window, sim};
use farside::{Layout, Op, Primitive};

use crate::support::{Job, Words, word_at};

crate::on_one_host_and_two! {
    no_one_starves: [2, 2];
    slow_holders_starve_no_one: [2, 1];
    no_legal_program_deadlocks: [2, 2];
    a_lock_is_held_from_its_call: [1, 2];
}

const PAUSE: Duration = Duration::from_millis(50);

/// Takes a lock, and makes sure that it has been granted.
fn hold(window: &Words, kind: LockKind, rank: u32) {
    take(window, kind, rank);
    window.fetch(Op::NoOp, 0, rank, 0);
}

fn no_one_starves(world: &Comm) {
    for (crowd, loner) in [(Shared, Exclusive), (Exclusive, Shared), (Exclusive, Exclusive)] {
        for lone_rank in [1, 3] {
            Words::each(world, 2).for_each(|window| pass_a_crowd(&window, crowd, loner, lone_rank));
        }
    }
}

/// A crowd keeps rank 0's lock busy until one rank, which wants it once, has had it.
fn pass_a_crowd(window: &Words, crowd: LockKind, loner: LockKind, lone_rank: u32) {
    const SERVED: usize = 0;
    const ENTRIES: usize = 1;
    if window.comm().rank() == lone_rank {
        sleep(PAUSE / 2);
        hold(window, loner, 0);
        window.add(&1, 0, SERVED);
        return window.unlock(0).unwrap();
    }
    let (start, mut served) = (Instant::now(), false);
    while !served {
        assert!(
            start.elapsed().as_secs() < 60,
            "a crowd of {crowd:?} locks starves an {loner:?} one"
        );
        hold(window, crowd, 0);
        let (entry, entered) = (window.fetch(Op::Sum, 1, 0, ENTRIES) + 1, Instant::now());
        // A reader stays until the next has come in, so that the lock is never free by chance.
        while crowd == Shared
            && window.fetch(Op::NoOp, 0, 0, ENTRIES) == entry
            && entered.elapsed() < PAUSE
        {
            sleep(Duration::from_micros(100));
        }
        served = window.fetch(Op::NoOp, 0, 0, SERVED) == 1;
        window.unlock(0).unwrap();
    }
}

/// A lock on rank 0, or with `None` on all ranks.
fn within<T>(window: &Words, kind: Option<LockKind>, body: impl FnOnce() -> T) -> T {
    let plain = Assert::default();
    kind.map_or_else(|| window.lock_all(plain), |kind| window.lock(kind, 0, plain)).unwrap();
    let result = body();
    kind.map_or_else(|| window.unlock_all(), |_| window.unlock(0)).unwrap();
    result
}

/// Two readers overlap, each for far longer than a writer first insists.
fn slow_holders_starve_no_one(world: &Comm) {
    let window = Words::allocate(world, 3);
    let pairs = [Some(Shared), None].into_iter().flat_map(|kind| [(kind, 0), (kind, 2)]);
    for (round, (readers, writer)) in (1..).zip(pairs) {
        world.barrier().unwrap();
        if world.rank() == writer {
            sleep(3 * PAUSE);
            within(&window, Some(Exclusive), || window.add(&1, 0, 0));
            continue;
        }
        sleep(PAUSE * u32::from(world.rank() == 1));
        let mut reads = (0..200).map(|_| {
            within(&window, readers, || (window.fetch(Op::NoOp, 0, 0, 0), sleep(2 * PAUSE)).0)
        });
        assert!(reads.any(|writes| writes == round), "{readers:?} locks starve rank {writer}");
    }
}

fn a_lock_is_held_from_its_call(world: &Comm) {
    let programs = [
        two_phase_locking_keeps_a_total,
        lock_all_excludes_a_lock_on_a_part_that_it_has_not_touched,
        an_empty_epoch_waits_for_the_holder,
        another_thread_may_tell_of_a_lock,
    ];
    for program in programs {
        Words::each(world, 1).for_each(|window| program(&window, world.rank()));
    }
}

fn take(window: &Words, kind: LockKind, rank: u32) {
    window.lock(kind, rank, Assert::default()).unwrap();
}

/// Rank 1 releases its second lock first, while rank 2 is in the way of its first.
fn two_phase_locking_keeps_a_total(window: &Words, rank: u32) {
    if rank == 2 {
        hold(window, Shared, 0);
    }
    window.comm().barrier().unwrap();
    if rank == 1 {
        [0, 2].into_iter().for_each(|target| take(window, Exclusive, target));
        [0, 2].into_iter().for_each(|target| window.add(&1, target, 0));
        [2, 0].into_iter().for_each(|target| window.unlock(target).unwrap());
    } else if rank == 2 {
        sleep(PAUSE);
        take(window, Shared, 2);
        assert_eq!([0, 2].map(|target| window.fetch(Op::NoOp, 0, target, 0)), [0, 0]);
        [0, 2].into_iter().for_each(|target| window.unlock(target).unwrap());
    }
}

fn lock_all_excludes_a_lock_on_a_part_that_it_has_not_touched(window: &Words, rank: u32) {
    if rank == 0 {
        window.lock_all(Assert::default()).unwrap();
    }
    window.comm().barrier().unwrap();
    if rank == 0 {
        sleep(PAUSE);
        assert_eq!([1, 2].map(|target| window.fetch(Op::NoOp, 0, target, 0)), [0, 0]);
        window.unlock_all().unwrap();
    } else {
        write_once(window, rank);
    }
    expect_count(window, 2, 1);
}

/// Programs use such an epoch to wait until another rank has left its own.
fn an_empty_epoch_waits_for_the_holder(window: &Words, rank: u32) {
    if rank == 0 {
        take(window, Exclusive, 0);
    }
    window.comm().barrier().unwrap();
    if rank == 0 {
        sleep(PAUSE);
        take(window, Shared, 1);
        window.add(&1, 1, 0);
        [1, 0].into_iter().for_each(|target| window.unlock(target).unwrap());
    } else if rank == 1 {
        within(window, Some(Shared), || ());
        assert_eq!(window.load(0), 1);
    }
}

fn another_thread_may_tell_of_a_lock(window: &Words, rank: u32) {
    let barrier = || window.comm().barrier().unwrap();
    if rank == 2 {
        take(window, Exclusive, 0);
        std::thread::scope(|scope| scope.spawn(barrier).join().unwrap());
        sleep(PAUSE);
        window.add(&1, 0, 0);
        window.unlock(0).unwrap();
    } else {
        barrier();
        assert_eq!(within(window, Some(Shared), || window.fetch(Op::NoOp, 0, 0, 0)), 1);
    }
}

/// The holder waits for a message from a thread that has called before, beside one that wants the lock.
#[test]
fn a_thread_is_not_held_up_by_anothers_lock() {
    Job::on_hosts(&[1, 1]).run(|world| {
        let window = Words::allocate(world, 1);
        if world.rank() == 0 {
            return within(&window, Some(Exclusive), || {
                (0..2).for_each(|_| world.barrier().unwrap());
                window.store(0, 1);
            });
        }
        world.barrier().unwrap();
        let has_lock = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| within(&window, Some(Shared), || has_lock.store(1, Relaxed)));
            sleep(PAUSE);
            assert_eq!(has_lock.load(Relaxed), 0, "the lock was deferred");
            world.barrier().unwrap();
        });
    });
}

#[test]
fn a_detach_under_a_lock_follows_the_holders_accesses() {
    Job::on_hosts(&[1, 1]).run(|world| {
        let (window, mut word) = (Window::create_dynamic(world, &Hints::new()).unwrap(), 0_u64);
        let (base, plain) = ((&raw mut word).cast::<u8>(), Assert::default());
        // SAFETY: the word outlives the window, and the get's epoch.
        unsafe {
            window.attach(base, 8).unwrap();
            let address = crate::support::all_gather(world, base.addr() as u64)[0];
            (world.rank() == 1).then(|| window.lock(Exclusive, 1, plain).unwrap());
            world.barrier().unwrap();
            if world.rank() == 0 {
                window.lock(Exclusive, 1, plain).unwrap();
                window.detach(base).unwrap();
            } else {
                sleep(PAUSE);
                window.lock(Shared, 0, plain).unwrap();
                window.get(Buffer::bytes(base, 8), word_at(0, address as usize, 1)).unwrap();
                window.unlock(0).unwrap();
            }
        }
        window.unlock(1).unwrap();
        window.free().unwrap();
    });
}

#[test]
fn a_lock_an_operation_and_the_unlock_travel_together() {
    const EPOCHS: u64 = 200;
    let config = sim::Config { reorder: false, refuse: 0.0, ..Default::default() };
    Job::simulated(&[1, 1], config).run(|world| {
        let window = Words::allocate(world, 1);
        for kind in [Exclusive, Shared].into_iter().filter(|_| world.rank() == 1) {
            within(&window, Some(kind), || ());
            let before = world.runtime().stats().messages_out;
            (0..EPOCHS).for_each(|_| within(&window, Some(kind), || window.add(&1, 0, 0)));
            // A tick may cut a batch short. A wait for the grant would make it two for each.
            let messages = world.runtime().stats().messages_out - before;
            assert!(messages < EPOCHS * 3 / 2, "{messages} messages under {kind:?} locks");
        }
        expect_count(&window, 0, 2 * EPOCHS);
    });
}

#[test]
fn start_covers_stores_to_a_shared_window() {
    Job::on_hosts(&[2]).run(|world| {
        let window = Window::allocate_shared(world, 1, 1, &Hints::new()).unwrap();
        let (byte, ..) = window.shared_query(Some(1)).unwrap();
        let other = world.group().include(&[1 - world.rank()]).unwrap();
        // SAFETY: the byte is the window's, and the epochs order its uses.
        unsafe {
            if world.rank() == 0 {
                window.start(&other, Assert::default()).unwrap();
                byte.write_volatile(2);
                window.complete().unwrap();
            } else {
                sleep(PAUSE);
                byte.write_volatile(1);
                window.post(&other, Assert::default()).unwrap();
                window.wait().unwrap();
                assert_eq!(byte.read_volatile(), 2);
            }
        }
        window.free().unwrap();
    });
}

fn no_legal_program_deadlocks(world: &Comm) {
    let programs = [
        a_reader_waits_for_a_reader_behind_a_writer,
        readers_cross_behind_writers,
        targets_are_locked_in_one_order_and_used_in_another,
        a_waiting_origin_floods_the_target,
        a_lock_on_oneself_is_held_on_return,
        lock_all_meets_locks_that_are_taken_in_order,
        an_epoch_of_lock_all_waits_for_another_behind_a_writer,
    ];
    for program in programs {
        Words::each(world, 1).for_each(|window| program(&window, world.rank()));
    }
    windows_are_locked_in_one_order_and_used_in_another(world);
}

fn expect_count(window: &Words, rank: u32, count: u64) {
    window.comm().barrier().unwrap();
    hold(window, Shared, rank);
    assert_eq!(window.fetch(Op::NoOp, 0, rank, 0), count);
    window.unlock(rank).unwrap();
}

fn write_once(window: &Words, rank: u32) {
    write_and_keep(window, rank);
    window.unlock(rank).unwrap();
}

fn a_reader_waits_for_a_reader_behind_a_writer(window: &Words, rank: u32) {
    if rank == 1 {
        hold(window, Shared, 0);
    }
    window.comm().barrier().unwrap();
    match rank {
        0 => write_once(window, 0),
        1 => {
            while window.fetch(Op::NoOp, 0, 0, 0) < 2 {
                sleep(PAUSE / 10);
            }
            window.unlock(0).unwrap();
        }
        _ => {
            sleep(PAUSE);
            hold(window, Shared, 0);
            window.add(&1, 0, 0);
            window.unlock(0).unwrap();
        }
    }
    expect_count(window, 0, 3);
}

fn readers_cross_behind_writers(window: &Words, rank: u32) {
    let (first, second) = if rank < 2 { (3, 0) } else { (0, 3) };
    let is_reader = rank.is_multiple_of(2);
    if is_reader {
        hold(window, Shared, first);
    }
    window.comm().barrier().unwrap();
    if is_reader {
        sleep(PAUSE);
        hold(window, Shared, second);
        window.unlock(second).unwrap();
        window.unlock(first).unwrap();
    } else {
        write_once(window, first);
    }
    expect_count(window, first, 1);
}

/// Every rank asks for the locks in the same order, so eager locks would be safe.
fn lock_in_order_and_use_in_any(locks: [(&Words, u32); 2], rank: u32) {
    const TURNS: u64 = 25;
    for _ in 0..TURNS {
        for (window, target) in locks {
            window.lock(Exclusive, target, Assert::default()).unwrap();
        }
        for step in 0..2 {
            let (window, target) = locks[(rank as usize + step) % 2];
            window.fetch(Op::Sum, 1, target, 0);
        }
        for (window, target) in locks {
            window.unlock(target).unwrap();
        }
    }
    for (window, target) in locks {
        expect_count(window, target, 4 * TURNS);
    }
}

fn targets_are_locked_in_one_order_and_used_in_another(window: &Words, rank: u32) {
    lock_in_order_and_use_in_any([(window, 3), (window, 0)], rank);
}

fn windows_are_locked_in_one_order_and_used_in_another(world: &Comm) {
    let windows = [Words::create(world, 1), Words::allocate(world, 1)];
    lock_in_order_and_use_in_any([(&windows[0], 3), (&windows[1], 0)], world.rank());
}

/// The operations that wait for a lock must leave room for those of its holder.
fn a_waiting_origin_floods_the_target(window: &Words, rank: u32) {
    const FLOOD: u64 = 100_000;
    if rank == 3 {
        hold(window, Exclusive, 0);
    }
    window.comm().barrier().unwrap();
    if rank == 3 {
        for turn in 0..4 {
            sleep(PAUSE);
            assert_eq!(window.fetch(Op::Sum, 1, 0, 0), turn, "an operation passed the lock");
        }
        window.unlock(0).unwrap();
    } else if rank > 0 {
        window.lock(Exclusive, 0, Assert::default()).unwrap();
        (0..FLOOD).for_each(|_| window.add(&1, 0, 0));
        window.unlock(0).unwrap();
    }
    expect_count(window, 0, 4 + 2 * FLOOD);
}

fn a_lock_on_oneself_is_held_on_return(window: &Words, rank: u32) {
    if rank == 0 {
        window.lock(Exclusive, 0, Assert::default()).unwrap();
    }
    window.comm().barrier().unwrap();
    if rank == 0 {
        sleep(PAUSE);
        window.store(0, 7);
        window.unlock(0).unwrap();
    } else {
        window.lock_all(Assert::default()).unwrap();
        assert_eq!(window.fetch(Op::NoOp, 0, 0, 0), 7);
        window.unlock_all().unwrap();
    }
}

fn lock_all_meets_locks_that_are_taken_in_order(window: &Words, rank: u32) {
    const TURNS: u64 = 25;
    for _ in 0..TURNS {
        if rank.is_multiple_of(2) {
            let read = || [3, 0].map(|target| window.fetch(Op::NoOp, 0, target, 0));
            let [last, first] = within(window, None, read);
            assert_eq!(first, last);
        } else {
            [0, 3].into_iter().for_each(|target| write_and_keep(window, target));
            [0, 3].into_iter().for_each(|target| window.unlock(target).unwrap());
        }
    }
    expect_count(window, 3, 2 * TURNS);
}

fn write_and_keep(window: &Words, rank: u32) {
    take(window, Exclusive, rank);
    window.fetch(Op::Sum, 1, rank, 0);
}

fn an_epoch_of_lock_all_waits_for_another_behind_a_writer(window: &Words, rank: u32) {
    if rank == 1 {
        window.lock_all(Assert::default()).unwrap();
    }
    window.comm().barrier().unwrap();
    match rank {
        0 => write_once(window, 3),
        1 => {
            while window.fetch(Op::NoOp, 0, 3, 0) < 2 {
                sleep(PAUSE / 10);
            }
            window.unlock_all().unwrap();
        }
        _ => {
            sleep(PAUSE);
            within(window, None, || window.add(&1, 3, 0));
        }
    }
    expect_count(window, 3, 3);
}

/// One thread's gets wait behind a deferred lock, whose holder waits for a new thread's get.
#[test]
fn gets_that_wait_for_a_lock_leave_room_for_other_replies() {
    const WORDS: usize = 1024;
    Job::on_hosts(&[1, 1]).run(|world| {
        let windows @ [free, locked] = &[(); 2].map(|()| Words::allocate(world, WORDS));
        windows.iter().for_each(|window| window.store(WORDS - 1, 7));
        if world.rank() == 0 {
            hold(locked, Exclusive, 0);
            (0..2).for_each(|_| world.barrier().unwrap());
            return locked.unlock(0).unwrap();
        }
        let read = |window: &Words, gets: usize, started: &AtomicUsize| {
            let mut sinks = vec![[0_u64; WORDS]; gets];
            within(window, Some(Shared), || {
                for sink in &mut sinks {
                    let sink =
                        Buffer::new(sink.as_mut_ptr().cast(), WORDS, Layout::of(Primitive::U64));
                    // SAFETY: the sinks are left alone until the epoch has ended.
                    unsafe { window.get(sink, word_at(0, 0, WORDS)) }.unwrap();
                    started.fetch_add(1, Relaxed);
                }
            });
            assert!(sinks.iter().all(|sink| sink[WORDS - 1] == 7));
        };
        world.barrier().unwrap();
        let started = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut seen = 0;
                while seen == 0 || seen != started.load(Relaxed) {
                    seen = started.load(Relaxed);
                    sleep(PAUSE);
                }
                read(free, 1, &AtomicUsize::new(0));
                world.barrier().unwrap();
            });
            read(locked, 300, &started);
        });
    });
}

/// They carry no data, but the target must keep each until it grants the lock.
#[test]
fn no_notification_is_lost_behind_a_deferred_lock() {
    const NOTIFICATIONS: u64 = 20_000;
    Job::on_hosts(&[1, 1]).run(|world| {
        let window = Words::allocate(world, 1);
        if world.rank() == 0 {
            hold(&window, Exclusive, 0);
            world.barrier().unwrap();
            sleep(4 * PAUSE);
            window.unlock(0).unwrap();
            world.barrier().unwrap();
            return assert_eq!(window.notify_test(0).unwrap(), NOTIFICATIONS);
        }
        world.barrier().unwrap();
        let nothing = Buffer::new(std::ptr::dangling_mut(), 0, Layout::of(Primitive::U64));
        within(&window, Some(Shared), || {
            for _ in 0..NOTIFICATIONS {
                // SAFETY: no byte is read.
                unsafe { window.put_notify(nothing, word_at(0, 0, 0), 0) }.unwrap();
            }
        });
        world.barrier().unwrap();
    });
}

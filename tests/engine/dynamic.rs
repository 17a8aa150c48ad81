//! Dynamic windows on one host: the path to each sort of region, and that a detach ends them all.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use farside::Path::{ActiveMessage, CrossMemory, Mapped};
use farside::raw::{Assert, Buffer, Comm, Hints, Target, Window};
use farside::{Datatype, ErrorClass, Layout, Op, Path, Primitive};

use crate::support::{Job, all_gather, word_at};

/// The words of a transfer with which a waiting neighbour helps.
const LONG: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sort {
    AllocMem,
    Own,
}

/// Zeros that last as long as the process.
fn memory(world: &Comm, sort: Sort, len: usize) -> &'static [AtomicU64] {
    if sort == Sort::Own {
        return Vec::from_iter((0..len).map(|_| AtomicU64::new(0))).leak();
    }
    let base = world.runtime().alloc_mem(8 * len).unwrap();
    // SAFETY: it is aligned, and is never freed.
    unsafe {
        base.write_bytes(0, 8 * len);
        std::slice::from_raw_parts(base.cast(), len)
    }
}

fn base(words: &[AtomicU64]) -> *mut u8 {
    words.as_ptr().cast_mut().cast()
}

fn attach(window: &Window, words: &'static [AtomicU64]) {
    // SAFETY: the words last for ever, and allow shared writes.
    unsafe { window.attach(base(words), 8 * words.len()) }.unwrap();
}

/// Where rank 1 has its `words`. Collective.
fn address(world: &Comm, words: &[AtomicU64]) -> usize {
    all_gather(world, base(words).addr() as u64)[1] as usize
}

fn buffer(words: &mut [u64]) -> Buffer<'static> {
    Buffer::new(words.as_mut_ptr().cast(), words.len(), Layout::of(Primitive::U64))
}

fn barrier(world: &Comm) {
    all_gather(world, 0);
}

/// Completes the operation that `issue` starts on rank 1. Returns its path, or the class of its error.
fn path_of(
    window: &Window,
    issue: impl FnOnce() -> farside::Result<()>,
) -> Result<Path, ErrorClass> {
    let before = window.stats();
    issue().and_then(|()| window.flush(1)).map_err(|error| error.class())?;
    let after = window.stats();
    let gained = |&&path: &&Path| after.path(path).operations > before.path(path).operations;
    let [&path] = Vec::from_iter(Path::ALL.iter().filter(gained))[..] else { panic!("{after:?}") };
    Ok(path)
}

fn put(window: &Window, words: &mut [u64], target: Target<'_>) -> Result<Path, ErrorClass> {
    // SAFETY: the words outlive the flush.
    path_of(window, || unsafe { window.put(buffer(words), target) })
}

fn get(window: &Window, words: &mut [u64], target: Target<'_>) -> Result<Path, ErrorClass> {
    // SAFETY: the words outlive the flush.
    path_of(window, || unsafe { window.get(buffer(words), target) })
}

fn add(window: &Window, words: &mut [u64], target: Target<'_>) -> Result<Path, ErrorClass> {
    // SAFETY: the words outlive the flush.
    path_of(window, || unsafe { window.accumulate(buffer(words), target, Op::Sum) })
}

/// The words at `addresses` of rank 1.
fn scattered(addresses: &[usize]) -> Layout {
    let places = Vec::from_iter(addresses.iter().map(|&address| address as isize));
    Datatype::hindexed_block(1, &places, &Datatype::of(Primitive::U64)).unwrap().commit()
}

fn once(layout: &Layout) -> Target<'_> {
    Target { rank: 1, displacement: 0, count: 1, layout }
}

/// Runs `test` on every rank, in an epoch on a dynamic window on which no path is chosen by timing.
fn in_epoch(job: Job, test: impl Fn(&Comm, &Window) + Sync) {
    let hints = Hints::from([("farside_density_threshold".into(), "2048".into())]);
    in_epoch_with(job, &hints, test);
}

fn in_epoch_with(job: Job, hints: &Hints, test: impl Fn(&Comm, &Window) + Sync) {
    job.run(|world| {
        let window = Window::create_dynamic(world, hints).unwrap();
        window.lock_all(Assert::default()).unwrap();
        test(world, &window);
        window.unlock_all().and_then(|()| window.free()).unwrap();
    });
}

#[test]
fn each_sort_of_memory_takes_its_path_also_through_regions_that_touch() {
    in_epoch(Job::on_hosts(&[2]), |world, window| {
        let rows = [(Sort::AllocMem, 0), (Sort::Own, 0), (Sort::AllocMem, 1), (Sort::Own, 1)];
        for (sort, origin) in rows {
            let words = memory(world, sort, LONG + 1);
            words[..LONG].chunks(LONG / 4).for_each(|chunk| attach(window, chunk));
            let at = address(world, words);
            let [copied, applied] = match (sort, origin) {
                (Sort::Own, 0) => [CrossMemory, ActiveMessage],
                _ => [Mapped; 2],
            };
            for len in [1, 5, LONG].into_iter().filter(|_| world.rank() == origin) {
                let (target, mut data) = (word_at(1, at, len), Vec::from_iter(0..len as u64));
                assert_eq!(put(window, &mut data, target), Ok(copied));
                assert_eq!(add(window, &mut data, target), Ok(applied));
                assert_eq!(get(window, &mut data, target), Ok(copied));
                assert!(data.iter().copied().eq((0..len as u64).map(|word| 2 * word)));

                let beyond = word_at(1, at + 8 * (LONG + 1 - len), len);
                for access in [put, add, get] {
                    assert_eq!(access(window, &mut data, beyond), Err(ErrorClass::RmaRange));
                }
            }
            if world.rank() == origin {
                let apart = scattered(&[at + 8 * (LONG - 1), at + 8]);
                assert_eq!(add(window, &mut [0, 0], once(&apart)), Ok(applied));
            }
            barrier(world);
            let expected = (0..LONG as u64).map(|word| 2 * word).chain([0]);
            assert!(world.rank() == 0 || words.iter().map(|it| it.load(SeqCst)).eq(expected));
        }
    });
}

#[test]
fn own_memory_is_reached_by_messages_if_the_kernel_refuses() {
    in_epoch(Job::on_hosts(&[2]).without_cross_memory(), |world, window| {
        let words = memory(world, Sort::Own, LONG);
        attach(window, words);
        let target = word_at(1, address(world, words), LONG);
        assert!(world.rank() == 1 || put(window, &mut vec![7; LONG], target) == Ok(ActiveMessage));
        barrier(world);
        assert!(world.rank() == 0 || words.iter().all(|word| word.load(SeqCst) == 7));
    });
}

#[test]
fn a_neighbour_that_computes_is_not_woken_for_a_word() {
    in_epoch_with(Job::on_hosts(&[2]), &Hints::new(), |world, window| {
        let words = memory(world, Sort::Own, 2);
        attach(window, words);
        let at = address(world, words);
        if world.rank() == 1 {
            words[0].store(1, SeqCst);
            while words[1].load(SeqCst) == 0 {
                sleep(Duration::from_millis(1));
            }
            return;
        }
        let mut word = [0];
        while word == [0] {
            get(window, &mut word, word_at(1, at, 1)).unwrap();
        }
        let beyond = put(window, &mut word, word_at(1, at + 9, 1));
        assert_eq!(beyond, Err(ErrorClass::RmaRange));
        assert_eq!(put(window, &mut word, word_at(1, at + 8, 1)), Ok(CrossMemory));
    });
}

#[test]
fn thousands_of_regions_are_reached_without_a_message() {
    in_epoch(Job::on_hosts(&[2]), |world, window| {
        let mut head = memory(world, Sort::AllocMem, 1);
        attach(window, head);
        for index in 0..5000 {
            let element = memory(world, Sort::AllocMem, 1 + index % 70);
            element[0].store(base(head).addr() as u64, SeqCst);
            attach(window, element);
            head = element;
        }
        let (mut next, mut length) = ([address(world, head) as u64], 0);
        barrier(world);
        while next != [0] {
            let target = word_at(1, next[0] as usize, 1);
            assert_eq!(get(window, &mut next, target), Ok(Mapped));
            length += 1;
        }
        assert_eq!(length, 5001);
    });
}

#[test]
fn neighbours_whose_ranks_are_apart_are_mapped_too() {
    Job::on_hosts(&[2, 1]).run(|world| {
        let comm = world.split(Some(0), [2, 0, 1][world.rank() as usize]).unwrap().unwrap();
        let window = Window::create_dynamic(&comm, &Hints::new()).unwrap();
        let words = memory(world, Sort::AllocMem, 1);
        attach(&window, words);
        window.lock_all(Assert::default()).unwrap();
        for (rank, at) in (0..).zip(all_gather(&comm, base(words).addr() as u64)) {
            let (mut one, target) = ([1], word_at(rank, at as usize, 1));
            // SAFETY: the word outlives the flush.
            unsafe { window.accumulate(buffer(&mut one), target, Op::Sum) }.unwrap();
            window.flush(rank).unwrap();
        }
        barrier(world);
        assert_eq!(words[0].load(SeqCst), 3);
        assert_eq!(window.stats().path(Mapped).operations, [2, 1, 2][comm.rank() as usize]);
        window.unlock_all().and_then(|()| window.free()).unwrap();
    });
}

/// The origin breaks the rules, and keeps writing. Nothing may land once the detach has returned.
#[test]
fn a_detach_ends_every_access() {
    in_epoch(Job::on_hosts(&[2]), |world, window| {
        for sort in [Sort::AllocMem, Sort::Own] {
            let words = memory(world, sort, LONG);
            for len in [1, LONG].repeat(20) {
                attach(window, words);
                let (target, mut ones) = (word_at(1, address(world, words), len), vec![1; len]);
                if world.rank() == 0 {
                    let mut puts = std::iter::repeat_with(|| put(window, &mut ones, target));
                    assert_eq!(puts.find(Result::is_err), Some(Err(ErrorClass::RmaRange)));
                }
                while world.rank() == 1 && words[0].load(SeqCst) == 0 {
                    window.sync().unwrap();
                }
                window.detach(base(words)).unwrap();
                words[..len].iter().rev().for_each(|word| word.store(0, SeqCst));
                barrier(world);
                assert!(words[..len].iter().all(|word| word.load(SeqCst) == 0), "{sort:?}");
            }
        }
    });
}

#[test]
fn a_mapped_accumulate_does_not_overtake_one_that_went_by_message() {
    in_epoch(Job::on_hosts(&[2]), |world, window| {
        let [mapped, own] = [Sort::AllocMem, Sort::Own].map(|sort| {
            let words = memory(world, sort, 1);
            attach(window, words);
            address(world, words)
        });
        let both = scattered(&[mapped, own]);
        for round in (1..200).filter(|_| world.rank() == 0) {
            let (mut new, mut old) = ([round; 2], [0]);
            let (origin, result) = (buffer(&mut new), buffer(&mut old));
            // SAFETY: both outlive the flush.
            unsafe {
                window.accumulate(origin, once(&both), Op::Replace).unwrap();
                window.get_accumulate(origin, result, word_at(1, mapped, 1), Op::NoOp).unwrap();
            }
            window.flush(1).unwrap();
            assert_eq!(old, [round]);
        }
        let paths = [Mapped, ActiveMessage].map(|path| window.stats().path(path).operations);
        assert!(world.rank() == 1 || paths == [199; 2]);
    });
}

/// The first accumulate of each epoch begins while nothing is attached.
#[test]
fn accumulates_keep_their_order_on_memory_that_is_attached_just_before_the_post() {
    Job::on_hosts(&[2]).run(|world| {
        let window = Window::create_dynamic(world, &Hints::new()).unwrap();
        let other = world.group().include(&[1 - world.rank()]).unwrap();
        let words = memory(world, Sort::AllocMem, 1);
        let target = word_at(1, address(world, words), 1);
        for round in 0..5 {
            let mut values = [2 * round + 1, 2 * round + 2];
            if world.rank() == 0 {
                window.start(&other, Assert::default()).unwrap();
                for value in values.chunks_mut(1) {
                    // SAFETY: the values outlive the epoch.
                    unsafe { window.accumulate(buffer(value), target, Op::Replace) }.unwrap();
                }
                window.complete().unwrap();
            } else {
                sleep(Duration::from_millis(20));
                attach(&window, words);
                window.post(&other, Assert::default()).and_then(|()| window.wait()).unwrap();
                window.detach(base(words)).unwrap();
                assert_eq!(words[0].load(SeqCst), values[1]);
            }
            barrier(world);
        }
        window.free().unwrap();
    });
}

/// A rank may be polling its own part for what a neighbour sends by message.
#[test]
fn a_flush_of_oneself_is_more_than_a_fence_beside_a_neighbour() {
    in_epoch(Job::on_hosts(&[2, 1]), |world, window| {
        window.flush(world.rank()).unwrap();
        assert_eq!(window.try_flush(world.rank()), world.rank() == 2);
    });
}

/// There are more threads than can visit a neighbour at once, and the rank on the other host sends messages.
#[test]
fn no_update_is_lost_between_threads_neighbours_and_hosts() {
    const THREADS: u64 = 10;
    const ROUNDS: u64 = 100;
    in_epoch(Job::on_hosts(&[2, 1]), |world, window| {
        let (words, others) = (memory(world, Sort::AllocMem, 5000), memory(world, Sort::Own, 1));
        attach(window, words);
        let at = address(world, words);
        let update = || {
            let mut ones = vec![1; words.len()];
            for len in [1, words.len()].repeat(ROUNDS as usize) {
                let origin = buffer(&mut ones[..len]);
                // SAFETY: the ones outlive the flush.
                unsafe { window.accumulate(origin, word_at(1, at, len), Op::Sum) }.unwrap();
            }
            window.flush(1).unwrap();
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(update)));
            while !threads.iter().all(|thread| thread.is_finished()) {
                attach(window, others);
                window.detach(base(others)).unwrap();
                std::thread::yield_now();
            }
        });
        barrier(world);
        assert_eq!(window.stats().path(Mapped).operations > 0, world.rank() < 2);
        let expected = |index| 3 * THREADS * ROUNDS * if index == 0 { 2 } else { 1 };
        let is_right = |(index, word): (usize, &AtomicU64)| word.load(SeqCst) == expected(index);
        assert!(world.rank() != 1 || words.iter().enumerate().all(is_right));
    });
}

/// Every third word is not attached.
fn a_mistake_in_a_burst_spares_the_rest(world: &Comm, window: &Window) {
    const WORDS: usize = 300;
    let words = memory(world, Sort::Own, WORDS);
    words.chunks(3).for_each(|chunk| attach(window, &chunk[..2]));
    let (at, mut fetched) = (address(world, words), [9; WORDS]);
    let target = |index: usize| word_at(1, at + 8 * index, 1);
    let expected = |gap| (0..WORDS as u64).map(move |it| if it % 3 == 2 { gap } else { it });
    if world.rank() == 0 {
        let mut data = Vec::from_iter(0..WORDS as u64);
        for (index, word) in data.chunks_mut(1).enumerate() {
            // SAFETY: the data outlives the flush.
            unsafe { window.put(buffer(word), target(index)) }.unwrap();
        }
        assert_eq!(window.flush(1).unwrap_err().class(), ErrorClass::RmaRange);
        for (index, word) in fetched.chunks_mut(1).enumerate() {
            // SAFETY: the words outlive the flush.
            unsafe { window.get(buffer(word), target(index)) }.unwrap();
        }
        assert_eq!(window.flush(1).unwrap_err().class(), ErrorClass::RmaRange);
        assert!(fetched.into_iter().eq(expected(9)));
        assert_eq!(window.stats().peers[&1].operations, 2 * WORDS as u64);
        window.flush(1).unwrap();
    }
    barrier(world);
    assert!(world.rank() == 0 || words.iter().map(|word| word.load(SeqCst)).eq(expected(0)));
}

#[test]
fn a_mistake_in_a_burst_spares_the_rest_on_one_host() {
    in_epoch_with(Job::on_hosts(&[2]), &Hints::new(), a_mistake_in_a_burst_spares_the_rest);
}

#[test]
fn a_mistake_in_a_burst_spares_the_rest_on_two_hosts() {
    let job = Job::on_hosts(&[1, 1]);
    in_epoch_with(job, &Hints::new(), a_mistake_in_a_burst_spares_the_rest);
}

//! Many operations, windows and regions at once cost little memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use farside::Primitive::U64;
use farside::raw::{Assert, Buffer, Comm, Hints, Window, sim};
use farside::{ErrorClass, Layout, Op};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{Job, Words, all_gather, open_descriptors, peak_growth, word_at};

crate::on_one_host_and_two! {
    two_million_unflushed_accumulates_add_under_64_mib: [1, 1];
    ten_thousand_windows_take_under_128_mib: [1, 1];
    a_hundred_thousand_regions_attach: [1, 1];
}

#[track_caller]
fn grows_by_less_than(mib: usize, work: impl FnOnce()) {
    let growth = peak_growth(work);
    println!("grew by {} KiB", growth >> 10);
    assert!(growth < mib << 20);
}

fn two_million_unflushed_accumulates_add_under_64_mib(world: &Comm) {
    const WORDS: usize = 1000;
    const EACH: u64 = 2000;
    let window = Words::create(world, WORDS);
    grows_by_less_than(64, || {
        if world.rank() == 0 {
            window.lock_all(Assert::default()).unwrap();
            (0..WORDS * EACH as usize).for_each(|step| window.add(&1, 1, step % WORDS));
            window.unlock_all().unwrap();
        }
        world.barrier().unwrap();
    });
    assert!((0..WORDS).all(|index| window.load(index) == EACH * u64::from(world.rank())));
}

fn ten_thousand_windows_take_under_128_mib(world: &Comm) {
    let kinds = [Words::allocate, Words::create];
    let descriptors = open_descriptors();
    grows_by_less_than(128, || {
        let windows: Vec<_> = (0..10_000).map(|index| kinds[index % 2](world, 8)).collect();
        for (index, window) in (0..).zip(&windows) {
            window.lock_all(Assert::default()).unwrap();
            assert_eq!(window.fetch(Op::Sum, index, 1 - world.rank(), 7), 0);
            window.unlock_all().unwrap();
        }
        world.barrier().unwrap();
        assert!(windows.iter().map(|window| window.load(7)).eq(0..10_000));
        assert!(open_descriptors() < descriptors + 64);
    });
}

/// The mappings of heaps in this process.
fn heap_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:farside").count()
}

/// Has every rank add to the last word of every part.
fn check_last_words(world: &Comm, window: &Words) {
    let last = window.size() / 8 - 1;
    window.fence(Assert::default()).unwrap();
    (0..world.size()).for_each(|rank| window.add(&1, rank, last));
    window.fence(Assert::default()).unwrap();
    assert_eq!(window.load(last), u64::from(world.size()));
}

#[test]
fn a_window_costs_no_mapping_for_each_neighbour() {
    Job::on_hosts(&[4]).run(|world| {
        let (before, mut windows) = (heap_mappings(), Vec::new());
        for count in [30, 120, 480_usize] {
            let words = |index: usize| [300_000, 3 << 20, 64 << 20][index % 3] / 8;
            windows.extend((windows.len()..count).map(|at| Words::allocate(world, words(at))));
            let (added, for_each) = (heap_mappings() - before, 3 * count.ilog2() as usize);
            assert!(added <= count + 3 * for_each, "{added} mappings for {count} windows");
        }
        windows.iter().for_each(|window| check_last_words(world, window));
    });
}

#[test]
fn under_a_limit_on_addresses_a_window_takes_only_those_of_its_parts() {
    const PART: usize = 30 << 20;
    let addresses = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    };
    Job::on_hosts(&[2]).run(|world| {
        check_last_words(world, &Words::allocate(world, 1));
        let (before, needed) = (addresses(), 9 * 2 * PART);
        let current = Some((before + 2 * needed) as u64);
        setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();
        let windows: Vec<_> = (0..9).map(|_| Words::allocate(world, PART / 8)).collect();
        windows.iter().for_each(|window| check_last_words(world, window));
        assert!(addresses() - before < needed + 4 * PART);
    });
}

fn a_hundred_thousand_regions_attach(world: &Comm) {
    const REGIONS: usize = 100_000;
    let pool: Vec<_> = (0..2 * REGIONS).map(|_| AtomicU64::new(0)).collect();
    let mut values: Vec<_> = (1..=REGIONS as u64).collect();
    let mut regions: Vec<*mut u8> =
        pool.iter().step_by(2).map(|word| word.as_ptr().cast()).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut regions);

    let window = Window::create_dynamic(world, &Hints::new()).unwrap();
    for &region in &regions {
        // SAFETY: the word is atomic, and outlives the window.
        unsafe { window.attach(region, 8) }.unwrap();
    }
    let peer = 1 - world.rank();
    let their_pool = all_gather(world, pool.as_ptr() as u64)[peer as usize] as usize;
    window.fence(Assert::default()).unwrap();
    for (index, value) in values.iter_mut().enumerate() {
        let origin = Buffer::new(std::ptr::from_mut(value).cast(), 1, Layout::of(U64));
        // SAFETY: `values` outlives the fence.
        unsafe { window.put(origin, word_at(peer, their_pool + 16 * index, 1)) }.unwrap();
    }
    window.fence(Assert::default()).unwrap();
    let found = pool.iter().map(|word| word.load(Ordering::SeqCst));
    assert!(found.eq(values.iter().flat_map(|&value| [value, 0])));
    for region in regions {
        window.detach(region).unwrap();
    }
    window.free().unwrap();
}

#[test]
fn if_one_rank_cannot_register_its_part_every_rank_gets_the_error() {
    let config = sim::Config { max_region: 1 << 20, ..sim::Config::default() };
    Job::simulated(&[2, 2], config).rails(2).run(|world| {
        let size = if world.rank() == 2 { 2 << 20 } else { 8 };
        let error = Window::allocate(world, size, 1, &Hints::new()).err().unwrap();
        assert_eq!(error.class(), ErrorClass::NoMemory);
        let cause = "rank 2 cannot make its part of the window: cannot register 2097152 bytes";
        assert!(error.to_string().starts_with(cause), "{error}");
        drop(Words::allocate(world, 1));
    });
}

#[test]
fn the_first_part_of_a_window_is_empty_to_other_hosts() {
    Job::simulated(&[2, 1], sim::Config::default()).run(|world| {
        let window = Words::allocate(world, world.rank() as usize);
        let expected = if world.rank() < 2 { 8 } else { 0 };
        assert_eq!(window.shared_query(None).unwrap().1, expected);
    });
}

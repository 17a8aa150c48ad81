//! Transfers whose bytes or blocks overflow narrow counters and careless buffers.
#![allow(unsafe_code)]

use std::sync::Mutex;

use farside::raw::{Assert, Buffer, Comm, Hints, Target, Window};
use farside::{Datatype, Layout, Primitive};

use crate::support::{Job, Words, available_bytes, peak_growth, require};

crate::on_one_host_and_two! {
    ten_million_blocks_take_under_16_mib: [1, 1];
}

fn ten_million_blocks_take_under_16_mib(world: &Comm) {
    const BLOCKS: usize = 10_000_000;
    const WORDS: usize = BLOCKS / 4;
    const EVEN_BYTES: u64 = u64::from_ne_bytes([0xFF, 0, 0xFF, 0, 0xFF, 0, 0xFF, 0]);
    let pattern = |index: usize| (index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for window in Words::each(world, WORDS) {
        let (mut sent, mut fetched) =
            (Vec::from_iter((0..WORDS).map(pattern)), vec![u64::MAX; WORDS]);
        // A page counts against each process that maps it, from the first time that it is touched.
        for rank in 0..2 {
            let (base, size, _) =
                window.shared_query(Some(rank)).unwrap_or((std::ptr::null_mut(), 0, 0));
            // SAFETY: the bytes are mapped here.
            (0..size).step_by(4096).for_each(|at| _ = unsafe { base.add(at).read_volatile() });
        }
        (0..WORDS).step_by(512).for_each(|index| window.store(index, 0));
        let growth = peak_growth(|| {
            let layout =
                &Datatype::vector(BLOCKS, 1, 2, &Datatype::of(Primitive::Byte)).unwrap().commit();
            let target = Target { rank: 1, displacement: 0, count: 1, layout };
            let buffer = |words: &mut [u64]| Buffer::new(words.as_mut_ptr().cast(), 1, layout);
            window.fence(Assert::default()).unwrap();
            if world.rank() == 0 {
                // SAFETY: `sent` spans the layout, and outlives the fence.
                unsafe { window.put(buffer(&mut sent), target) }.unwrap();
            }
            window.fence(Assert::default()).unwrap();
            if world.rank() == 0 {
                // SAFETY: so does `fetched`.
                unsafe { window.get(buffer(&mut fetched), target) }.unwrap();
            }
            window.fence(Assert::default()).unwrap();
        });
        println!("grew by {} KiB", growth >> 10);
        assert!(growth < 16 << 20);
        assert!((0..WORDS).all(|index| match world.rank() {
            0 => fetched[index] == pattern(index) | !EVEN_BYTES,
            _ => window.load(index) == pattern(index) & EVEN_BYTES,
        }));
    }
}

const HUGE: usize = (4 << 30) + (3 << 20) + 5;

/// Rank 0's bytes are zero but for some marks, and so take no memory. They move to rank 1, by a put and
/// then by a get, where they must also wipe out marks in between.
fn more_than_4_gib(world: &Comm, mapped: bool) {
    const SPACING: usize = 1_000_003;
    let rank = world.rank();
    let mut memory = vec![0_u8; HUGE];
    let window = match mapped {
        true => Window::allocate(world, HUGE * rank as usize, 1, &Hints::new()),
        // SAFETY: `memory` outlives the window.
        false => unsafe { Window::create(world, memory.as_mut_ptr(), HUGE, 1, &Hints::new()) },
    };
    let window = window.unwrap();
    let base = if rank == 0 { memory.as_mut_ptr() } else { window.base() };
    let (origin, layout) = (Buffer::new(base, HUGE, Layout::bytes()), Layout::bytes());
    let target = Target { rank: 1 - rank, displacement: 0, count: HUGE, layout };
    // Only rank 1 has a part in the mapped window, so nothing can be got from rank 0.
    for mover in 0..if mapped { 1 } else { 2 } {
        let places = (SPACING / 2..HUGE).rev().step_by(SPACING);
        let marks = places.map(|at| (at, at - SPACING / 2, (at % 251) as u8 + 1 + mover as u8));
        // SAFETY: every place is within the `HUGE` bytes, and is touched only between epochs.
        unsafe {
            for (at, between, mark) in marks.clone() {
                base.add(if rank == 0 { at } else { between }).write(mark);
            }
            window.fence(Assert::default()).unwrap();
            match (mover, rank) {
                (0, 0) => window.put(origin, target).unwrap(),
                (1, 1) => window.get(origin, target).unwrap(),
                _ => {}
            }
            window.fence(Assert::default()).unwrap();
            for (at, between, mark) in marks {
                assert_eq!([base.add(at).read(), base.add(between).read()], [mark, 0], "byte {at}");
            }
        }
    }
    window.free().unwrap();
}

fn one_at_a_time(job: Job, mapped: bool) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    if Job::is_running() || require(available_bytes() > HUGE + (1 << 30), "5 GiB of free memory") {
        job.run(|world| more_than_4_gib(world, mapped));
    }
}

#[test]
fn more_than_4_gib_move_in_one_call_through_mapped_memory() {
    one_at_a_time(Job::on_hosts(&[2]), true);
}

#[test]
fn more_than_4_gib_move_in_one_call_through_the_kernel() {
    one_at_a_time(Job::on_hosts(&[2]), false);
}

#[test]
fn more_than_4_gib_move_in_one_call_between_hosts() {
    one_at_a_time(Job::on_hosts(&[1, 1]).rails(2), false);
}

//! Dynamic windows by RDMA: when a region is leased, and that a detach ends its lease.
#![allow(unsafe_code)]

use farside::Path::{ActiveMessage, Rdma};
use farside::raw::{Assert, Buffer, Comm, Hints, Target, Window, sim};
use farside::{ErrorClass, Layout, Path};

use crate::support::{Job, all_gather};

const LEN: usize = 256 << 10;

fn on_hardware() -> Job {
    Job::simulated(&[1, 1], sim::Config { emulated: false, ..Default::default() }).rails(2)
}

fn barrier(world: &Comm) {
    all_gather(world, 0);
}

/// Attaches `memory`, and returns its address on rank 1.
fn attach(window: &Window, memory: &mut [u8]) -> isize {
    // SAFETY: every test detaches it before it is freed.
    unsafe { window.attach(memory.as_mut_ptr(), memory.len()) }.unwrap();
    all_gather(window.comm(), memory.as_ptr() as u64)[1] as isize
}

/// Completes a put of `bytes` to rank 1, and returns its path, or the class of its error.
fn put(window: &Window, bytes: &[u8], displacement: isize) -> Result<Path, ErrorClass> {
    let by_rdma = || window.stats().path(Rdma).operations;
    let target = Target { rank: 1, displacement, count: bytes.len(), layout: Layout::bytes() };
    let (before, source) = (by_rdma(), Buffer::bytes(bytes.as_ptr().cast_mut(), bytes.len()));
    // SAFETY: the flush frees the bytes.
    unsafe { window.put(source, target) }.unwrap();
    window.flush(1).map_err(|error| error.class())?;
    Ok(if by_rdma() > before { Rdma } else { ActiveMessage })
}

/// Runs `test` on both ranks, in an epoch on a dynamic window.
fn in_epoch(job: Job, test: fn(&Comm, &Window) -> farside::Result<()>) {
    job.run(|world| {
        let window = Window::create_dynamic(world, &Hints::new()).unwrap();
        window.lock_all(Assert::default()).unwrap();
        test(world, &window).unwrap();
        window.unlock_all().and_then(|()| window.free()).unwrap();
    });
}

#[test]
fn short_accesses_lease_a_region_only_once_there_have_been_many() {
    in_epoch(on_hardware(), |world, window| {
        let mut memory = vec![0; 1000];
        let address = attach(window, &mut memory);
        if world.rank() == 0 {
            let is_by_rdma = |at| put(window, &[at as u8], address + at) == Ok(Rdma);
            let by_rdma = Vec::from_iter((0..1000).map(is_by_rdma));
            assert!(by_rdma.is_sorted() && !by_rdma[100] && by_rdma[500]);
        }
        barrier(world);
        window.detach(memory.as_mut_ptr())?;
        assert!(world.rank() == 0 || memory.into_iter().eq((0..1000).map(|at| at as u8)));
        Ok(())
    });
}

#[test]
fn an_access_across_two_regions_goes_by_message_and_one_beyond_them_is_an_error() {
    in_epoch(on_hardware(), |world, window| {
        let mut memory = vec![0; 3 * LEN];
        let [address, _] = [0, LEN].map(|at| attach(window, &mut memory[at..at + LEN]));
        if world.rank() == 0 {
            assert_eq!(put(window, &[1; LEN], address), Ok(Rdma));
            assert_eq!(put(window, &[2; LEN], address + LEN as isize), Ok(Rdma));
            assert_eq!(put(window, &[3; LEN], address + 1), Ok(ActiveMessage));
            let beyond = put(window, &[4; 2], address + 2 * LEN as isize - 1);
            assert_eq!(beyond, Err(ErrorClass::RmaRange));
        }
        barrier(world);
        let expected = [vec![1], vec![3; LEN], vec![2; LEN - 1], vec![0; LEN]].concat();
        assert!(world.rank() == 0 || memory == expected);
        [0, LEN].into_iter().try_for_each(|at| window.detach(&raw mut memory[at]))
    });
}

/// The origin breaks the rules, and keeps writing. Nothing may land once the detach has returned.
fn a_detach_ends_all_rdma(world: &Comm, window: &Window) -> farside::Result<()> {
    let mut memory = vec![0; LEN];
    for round in 1..20 {
        let address = attach(window, &mut memory);
        assert!(world.rank() == 1 || put(window, &[round; LEN], address) == Ok(Rdma));
        barrier(world);
        if world.rank() == 0 {
            let mut puts = std::iter::repeat_with(|| put(window, &[round; LEN], address));
            assert_eq!(puts.find(|outcome| *outcome != Ok(Rdma)), Some(Err(ErrorClass::RmaRange)));
        }
        window.detach(memory.as_mut_ptr())?;
        assert!(world.rank() == 0 || memory == [round; LEN]);
        memory.fill(0);
        barrier(world);
        assert!(memory == [0; LEN]);
    }
    Ok(())
}

#[test]
fn a_detach_ends_all_rdma_on_hardware() {
    in_epoch(on_hardware(), a_detach_ends_all_rdma);
}

#[test]
fn a_detach_ends_all_rdma_on_libfabric() {
    in_epoch(Job::on_hosts(&[1, 1]).rails(2), a_detach_ends_all_rdma);
}

#[test]
fn a_region_that_the_nics_refuse_is_reached_by_messages() {
    let config = sim::Config { emulated: false, max_region: 8 << 20, ..Default::default() };
    in_epoch(Job::simulated(&[1, 1], config), |world, window| {
        let mut memory = vec![0; 9 << 20];
        let address = attach(window, &mut memory);
        for _ in (0..2).filter(|_| world.rank() == 0) {
            assert_eq!(put(window, &[1; LEN], address), Ok(ActiveMessage));
        }
        barrier(world);
        assert!(world.rank() == 0 || memory[..LEN] == [1; LEN]);
        window.detach(memory.as_mut_ptr())
    });
}

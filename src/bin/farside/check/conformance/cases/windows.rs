//! What each flavour of window offers beside the operations.
#![allow(unsafe_code)]

use farside::raw::{self, Target};
use farside::{Datatype, ErrorClass, Layout, Primitive};

use super::super::Run;
use super::super::call::{Call, Verb};
use super::super::memory::Memory;
use super::super::origin::words;
use super::super::window::{Exposed, Flavor, PLAIN};
use super::mistakes::{attempt, refused};

pub fn attributes(run: &mut Run) {
    let (size, unit) = (17 + 7 * run.rank() as usize, 1 + run.rank() as usize);
    let window = Exposed::new(run, &vec![1; size], unit);
    let flavor = match run.flavor {
        Flavor::Allocate => raw::Flavor::Allocate,
        Flavor::Create | Flavor::CreateOverAllocMem => raw::Flavor::Create,
        Flavor::Shared => raw::Flavor::Shared,
        Flavor::Dynamic => raw::Flavor::Dynamic,
    };
    let expected = match flavor {
        raw::Flavor::Dynamic => (std::ptr::null_mut(), 0, 1),
        _ => (window.memory.address(0), size, unit),
    };
    assert_eq!(window.flavor(), flavor);
    assert_eq!((window.base(), window.size(), window.unit()), expected);
    if flavor == raw::Flavor::Allocate {
        assert_eq!(window.base() as usize % 64, 0, "the alignment of the base");
    }
    assert!(window.comm().group().iter().eq(run.comm.group().iter()));
    window.free();
}

/// The parts of a shared window follow each other, and any rank may load and store in any of them.
pub fn shared_memory(run: &mut Run) {
    if run.flavor != Flavor::Shared {
        return;
    }
    // Every other part is empty.
    let size_of = |rank: u32| 11 * (rank % 2 * rank) as usize;
    let (rank, ranks) = (run.rank(), run.ranks());
    let window = Exposed::new(run, &vec![rank as u8; size_of(rank)], 1 + rank as usize);
    let (first, first_size, _) = window.shared_query(None).unwrap();
    assert_eq!(first_size, if ranks > 1 { size_of(1) } else { 0 });
    let mut expected = Vec::new();
    for peer in 0..ranks {
        let (base, size, unit) = window.shared_query(Some(peer)).unwrap();
        assert_eq!((size, unit), (size_of(peer), 1 + peer as usize));
        assert!(size == 0 || base == first.wrapping_add(expected.len()), "the base of rank {peer}");
        expected.resize(expected.len() + size, peer as u8);
    }
    // SAFETY: the parts are contiguous, as was just checked, and last until `free`.
    let all = unsafe { Memory::borrowed(run.kinds.window, first, expected.len()) };
    all.expect(&expected, |_| "the parts together".into());
    window.fence(PLAIN).unwrap();
    if rank == 0 {
        all.write(0, &vec![0xCC; expected.len()]);
    }
    window.fence(PLAIN).unwrap();
    window.memory.expect(&vec![0xCC; size_of(rank)], |_| "a part that rank 0 stored to".into());
    window.free();

    let apart = [("alloc_shared_noncontig".into(), "true".into())].into();
    let window = raw::Window::allocate_shared(&run.comm, size_of(rank), 1, &apart).unwrap();
    for peer in 0..ranks {
        let (base, size, _) = window.shared_query(Some(peer)).unwrap();
        assert_eq!((base.is_null(), size), (size_of(peer) == 0, size_of(peer)), "rank {peer}");
    }
    window.free().unwrap();
}

/// One operation may span several regions, but not the space between them or a region that has gone.
pub fn attached_regions(run: &mut Run) {
    let (rank, ranks) = (run.rank(), run.ranks());
    let window = Exposed::new(run, &[], 1);
    let pool = Memory::holding_words(run.kinds.window, &[0; 12]);
    // SAFETY: `pool` outlives the window.
    let attach =
        |first: usize, len: usize| unsafe { window.attach(pool.address(8 * first), 8 * len) };
    if run.flavor != Flavor::Dynamic {
        refused(attach(0, 2), ErrorClass::RmaFlavor, &[]);
        refused(window.detach(pool.address(0)), ErrorClass::RmaFlavor, &[]);
        return window.free();
    }
    for first in [8, 0, 4] {
        attach(first, 2).unwrap();
    }
    refused(attach(3, 2), ErrorClass::RmaAttach, &[]);
    refused(window.detach(pool.address(8)), ErrorClass::Base, &[]);

    let pools = run.comm.allgather_pod(&[pool.address(0) as u64]).unwrap();
    let pairs = Datatype::vector(3, 2, 4, &Datatype::of(Primitive::U64)).unwrap().commit();
    let origin = Memory::holding_words(run.kinds.origin, &[1, 2, 3, 4, 5, 6]);
    let add = |peer: u32, count: usize, layout: &Layout| {
        let target =
            Target { rank: peer, displacement: pools[peer as usize] as isize, count, layout };
        attempt(&window, Call::new(Verb::Accumulate, words(&origin, 0, 6), target))
    };
    let peers = || (0..ranks).map(|step| (rank + step) % ranks);
    window.lock_all(PLAIN).unwrap();
    for peer in peers() {
        add(peer, 1, &pairs).unwrap();
        refused(add(peer, 6, Layout::of(Primitive::U64)), ErrorClass::RmaRange, &[]);
    }
    window.barrier();
    window.detach(pool.address(32)).unwrap();
    window.barrier();
    for peer in peers() {
        refused(add(peer, 1, &pairs), ErrorClass::RmaRange, &[]);
    }
    window.barrier();
    attach(3, 3).unwrap();
    window.barrier();
    for peer in peers() {
        add(peer, 1, &pairs).unwrap();
    }
    window.unlock_all().unwrap();
    window.barrier();
    let expected = [1, 2, 0, 0, 3, 4, 0, 0, 5, 6, 0, 0].map(|word| word * 2 * u64::from(ranks));
    assert_eq!(window.locked(|_| pool.read_words(0, 12)), expected);
    window.free();
}

#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::log::{CAPACITY, Log};
use super::*;
use crate::shm::{Heap, OnFork};

const LEN: usize = 1 << 20;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn map(at: usize, access: ProtFlags, flags: MapFlags) -> Range<usize> {
    // SAFETY: a fixed address is one that the test has mapped.
    let start = unsafe { mm::mmap_anonymous(at as _, LEN, access, flags) }.unwrap() as usize;
    start..start + LEN
}

fn attach_over(at: usize) {
    // SAFETY: the test has mapped `LEN` bytes there.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, LEN, 0o600);
        assert_eq!(libc::shmat(segment, at as _, libc::SHM_REMAP) as usize, at);
        libc::shmctl(segment, libc::IPC_RMID, null_mut());
    }
}

fn has_kernel() -> bool {
    // One that is still closing would refuse its mappings to the next.
    std::mem::forget(Shared::get());
    let Err(cause) = availability() else { return true };
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{cause}");
    eprintln!("skipped: {cause}");
    false
}

fn has_changed(monitor: &mut Monitor, address: usize) -> bool {
    let mut found = false;
    monitor.take_changes(std::slice::from_ref(&(address..address + 1)), |bytes| {
        found |= bytes.contains(&address)
    });
    found
}

#[test]
fn every_call_that_replaces_pages_is_reported() {
    type Call = fn(usize);
    // SAFETY: each is given a mapping of `LEN` bytes, which nothing uses.
    let calls: [(&str, Call); 8] = unsafe {
        [
            ("munmap", |at| mm::munmap(at as _, LEN).unwrap()),
            ("mmap", |at| _ = map(at, WRITABLE, MapFlags::PRIVATE | MapFlags::FIXED)),
            ("dontneed", |at| mm::madvise(at as _, LEN, Advice::LinuxDontNeed).unwrap()),
            ("free", |at| mm::madvise(at as _, LEN, Advice::LinuxFree).unwrap()),
            ("shrink", |at| _ = mm::mremap(at as _, LEN, LEN / 4, MremapFlags::empty()).unwrap()),
            ("shmat", |at| attach_over(at)),
            ("shmat, and then another watch", |at| {
                attach_over(at);
                Monitor::default()
                    .watch(map(at, WRITABLE, MapFlags::PRIVATE | MapFlags::FIXED))
                    .unwrap();
            }),
            ("move", |at| {
                let to = map(0, WRITABLE, MapFlags::PRIVATE).start;
                mm::mremap_fixed(at as _, LEN, LEN, MremapFlags::MAYMOVE, to as _).unwrap();
            }),
        ]
    };
    for (name, call) in calls.into_iter().filter(|_| has_kernel()) {
        let (bytes, mut monitor) = (map(0, WRITABLE, MapFlags::PRIVATE), Monitor::default());
        let middle = bytes.start + LEN / 2;
        monitor.watch(middle..middle + 1).expect(name);
        monitor.take_changes(&[], drop);
        call(bytes.start);
        assert!(has_changed(&mut monitor, middle), "{name}");
    }
}

/// An old kernel answers only for one mapping at a time, and a heap that has grown has several.
#[test]
fn memory_in_two_mappings_is_asked_about_in_two_parts() {
    if has_kernel() {
        let (Range { start, end }, mut monitor) =
            (map(0, WRITABLE, MapFlags::PRIVATE), Monitor::default());
        // SAFETY: nothing uses the mapping.
        unsafe { mm::madvise(start as _, LEN / 2, Advice::LinuxDontDump) }.unwrap();
        let parts = monitor.watch(start..end).unwrap().parts(&(start + 1..end - 1));
        assert_eq!(*parts, [start + 1..start + LEN / 2, start + LEN / 2..end - 1]);
        let mut states = std::iter::repeat_with(|| monitor.state(&parts));
        assert_eq!(states.find(|&state| state != State::Changing), Some(State::Watched));
    }
}

/// The thread that unmaps may still be waiting for its report to be read.
#[test]
fn a_thread_that_finds_the_addresses_free_hears_of_it() {
    let rounds = if has_kernel() { 200 } else { 0 };
    for _ in 0..rounds {
        let (bytes, mut monitor) = (map(0, WRITABLE, MapFlags::PRIVATE), Monitor::default());
        monitor.watch(bytes.clone()).unwrap();
        monitor.take_changes(&[], drop);
        let has_returned = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // SAFETY: nothing uses the mapping.
                unsafe { mm::munmap(bytes.start as _, LEN) }.unwrap();
                has_returned.store(true, SeqCst);
            });
            // SAFETY: it changes nothing, and fails where nothing is mapped.
            let is_mapped = || unsafe { mm::msync(bytes.start as _, 1, mm::MsyncFlags::ASYNC) };
            while is_mapped().is_ok() && !has_returned.load(SeqCst) {}
            assert!(has_changed(&mut monitor, bytes.start));
        });
    }
}

#[test]
fn memory_that_may_change_unseen_is_not_watched() {
    let (file, mut monitor) = (tempfile::tempfile().unwrap(), Monitor::default());
    file.set_len(LEN as u64).unwrap();
    // SAFETY: the kernel chooses the address.
    let of_file = unsafe { mm::mmap(null_mut(), LEN, WRITABLE, MapFlags::PRIVATE, &file, 0) };
    let of_file = of_file.unwrap() as usize;
    assert!(monitor.watch(of_file..of_file + LEN).is_none());
    assert!(monitor.watch(map(0, WRITABLE, MapFlags::SHARED)).is_none());
    assert!(monitor.watch(map(0, ProtFlags::READ, MapFlags::PRIVATE)).is_none());
    assert!(monitor.watch(4096..8192).is_none());
}

#[test]
fn a_heap_reports_the_pages_that_it_gives_back() {
    let (heap, mut monitor) = (Heap::new(OnFork::Share).unwrap(), Monitor::default());
    let block = heap.zeroed(64 << 20).unwrap();
    let start = block.base().addr();
    monitor.watch(start..start + block.size()).unwrap();
    monitor.take_changes(&[], drop);
    drop(block);
    let mut found = false;
    assert!(monitor.has_news());
    monitor.take_changes(&[], |bytes| found |= bytes.contains(&start));
    assert!(found);
}

#[test]
fn a_reader_that_has_fallen_behind_is_told_so() {
    let (log, mut read, mut seen) = (Log::new(), 0, Vec::new());
    let write = |count| (0..count as usize).for_each(|at| log.write(|record| record(at..at + 1)));
    write(CAPACITY);
    assert!(log.read(&mut read, &mut |bytes| seen.push(bytes.start)));
    assert_eq!(seen, Vec::from_iter(0..CAPACITY as usize));
    write(CAPACITY + 1);
    assert!(!log.read(&mut read, &mut drop));
    assert!(log.read(&mut read, &mut |_| panic!("nothing is new")));
}

//! Plays the random [schedules](schedule) of locks, messages and barriers.
#![allow(unsafe_code)]

use std::time::Duration;

use farside::Op;
use farside::raw::{Buffer, SendMode};

use super::super::Run;
use super::super::call::{Call, Verb};
use super::super::memory::Memory;
use super::super::origin::words;
use super::super::schedule::{self, Scope, Step, WINDOWS};
use super::super::window::{Exposed, PLAIN};

/// Nothing is flushed, since that would show whether a lock is held.
pub fn mixed_locks(run: &mut Run) {
    let (rank, ranks) = (run.rank() as usize, run.ranks() as usize);
    let steps = schedule::random(&mut run.rng, ranks, 120 * ranks).swap_remove(rank);
    let windows = [(); WINDOWS].map(|()| Exposed::of_zeros(run, 1));
    let new_words = steps.iter().map(|step| match step {
        Step::Access { new: Some(new), .. } => *new,
        _ => 0,
    });
    let sources = Memory::holding_words(run.kinds.origin, &new_words.collect::<Vec<_>>());
    let results = Memory::holding_words(run.kinds.origin, &vec![u64::MAX; steps.len()]);

    let (comm, empty) = (&run.comm, Buffer::bytes(std::ptr::null_mut(), 0));
    let finish = |request| comm.runtime().wait(&"news of a lock", &request).map(drop);
    for (index, step) in steps.iter().enumerate() {
        match *step {
            Step::Lock { scope: Scope { window, target }, kind, ref then_tell } => {
                match target {
                    Some(target) => windows[window].lock(kind, target, PLAIN).unwrap(),
                    None => windows[window].lock_all(PLAIN).unwrap(),
                }
                for &(to, tag) in then_tell {
                    // SAFETY: the buffer is empty.
                    unsafe { comm.send(empty, to, tag, SendMode::Standard) }
                        .and_then(finish)
                        .unwrap();
                }
            }
            Step::Unlock(Scope { window, target: Some(at) }) => windows[window].unlock(at).unwrap(),
            Step::Unlock(Scope { window, target: None }) => windows[window].unlock_all().unwrap(),
            Step::Hear { from, tag } => {
                // SAFETY: the buffer is empty.
                unsafe { comm.recv(empty, Some(from), Some(tag)) }.and_then(finish).unwrap();
            }
            Step::Access { window, target, new, .. } => {
                let (window, result) = (&windows[window], words(&results, index, 1));
                let call = Call::new(Verb::FetchAndOp, result, window.words(target, 0, 1));
                let op = new.map_or(Op::NoOp, |_| Op::Replace);
                Call { op, source: words(&sources, index, 1), ..call }.start(window);
            }
            Step::Barrier => comm.barrier().unwrap(),
            Step::Pause => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    for (index, (step, read)) in steps.iter().zip(results.read_words(0, steps.len())).enumerate() {
        if let Step::Access { found, .. } = *step {
            assert_eq!(
                read,
                found,
                "rank {rank}, after {:#?}",
                &steps[index.saturating_sub(8)..=index]
            );
        }
    }
    windows.into_iter().for_each(Exposed::free);
}

//! Many small operations with no flush between them. Like ones share a record, so the streaks here
//! end in every way that they can: by another verb, size, operation, target, window or epoch.

use std::thread;

use farside::ErrorClass::{RmaRange, RmaSync};
use farside::Op;
use farside::raw::LockKind;
use fastrand::Rng;

use super::super::Run;
use super::super::call::{Call, Verb};
use super::super::memory::{Kind, Memory};
use super::super::origin::words;
use super::super::window::{Exposed, Flavor, PLAIN};
use super::mistakes::refused;

/// The words that one thread of one origin has in each part: a third that it only puts to, a third
/// that it only gets from, and a third for its accumulates.
const THIRD: usize = 1200;
const OPERATIONS: usize = 900;

fn initial(window: usize, rank: u32, word: usize) -> u64 {
    (word as u64) << 16 | u64::from(rank) << 1 | window as u64
}

/// Issues streaks on the words from `first`, and checks what they fetch and leave against plain arrays.
fn streaks(windows: &[Exposed; 2], kind: &'static dyn Kind, first: usize, rng: &mut Rng) {
    let ranks = windows[0].comm().size();
    let row = |window, rank| {
        Vec::from_iter((first..first + 3 * THIRD).map(|at| initial(window, rank, at)))
    };
    let mut model = [0, 1].map(|window| Vec::from_iter((0..ranks).map(|rank| row(window, rank))));
    let values = Vec::from_iter((0..THIRD).map(|_| rng.u64(..) | 1));
    let (source, mut fetched) = (Memory::holding_words(kind, &values), vec![0; 32 * OPERATIONS]);
    let results = Memory::holding_words(kind, &fetched);
    let (mut window, mut rank, mut verb, mut op, mut len, mut left) =
        (0, 0, Verb::Put, Op::Sum, 1, 0);
    for index in 0..OPERATIONS {
        if left == 0 {
            left = rng.choice([1, 2, 5, 300]).unwrap();
            match rng.u8(..6) {
                0 => window ^= 1,
                1 => rank = rng.u32(..ranks),
                2 => op = rng.choice([Op::Sum, Op::Prod, Op::Replace]).unwrap(),
                3 => len = rng.choice([1, 2, 31, 32]).unwrap(),
                _ => {
                    verb = rng
                        .choice([Verb::Put, Verb::Get, Verb::Accumulate, Verb::GetAccumulate])
                        .unwrap()
                }
            }
        }
        left -= 1;
        // Accumulates overlap, and show their order. Puts to the same word agree on its value.
        let (third, from) = match verb {
            Verb::Put => (0, rng.usize(..=THIRD - len)),
            Verb::Get => (1, rng.usize(..=THIRD - len)),
            _ => (2, THIRD - len - rng.usize(..40)),
        };
        // Results lie in no order.
        let (at, result) = (third * THIRD + from, 32 * (index * 7 % OPERATIONS));
        let call = Call::new(
            verb,
            words(&source, from, len),
            windows[window].words(rank, first + at, len),
        );
        Call { op, result: words(&results, result, len), ..call }.start(&windows[window]);
        let hit = &mut model[window][rank as usize][at..at + len];
        if verb.fetches() {
            fetched[result..result + len].copy_from_slice(hit);
        }
        for (word, &value) in hit.iter_mut().zip(&values[from..]) {
            *word = match (verb, op) {
                (Verb::Get, _) => *word,
                (Verb::Put, _) | (_, Op::Replace) => value,
                (_, Op::Sum) => word.wrapping_add(value),
                _ => word.wrapping_mul(value),
            };
        }
    }
    windows.iter().for_each(|window| window.flush_all().unwrap());
    results.expect(bytemuck::cast_slice(&fetched), |_| "what was fetched".into());
    for (window, rows) in windows.iter().zip(&model) {
        for (rank, row) in (0..).zip(rows) {
            let found = Memory::holding_words(kind, &[0; 3 * THIRD]);
            Call::new(Verb::Get, words(&found, 0, row.len()), window.words(rank, first, row.len()))
                .start(window);
            window.flush(rank).unwrap();
            found.expect(bytemuck::cast_slice(row), |_| format!("the words at rank {rank}"));
        }
    }
}

/// First one thread of each rank issues them, and then two at once.
pub fn agree_with_plain_arrays(run: &mut Run) {
    let (rank, kind, mut rng) = (run.rank(), run.kinds.origin, run.private_rng());
    let len = run.ranks() as usize * 9 * THIRD;
    let windows = [0, 1].map(|window| {
        let contents = Vec::from_iter((0..len).map(|at| initial(window, rank, at)));
        Exposed::new(run, bytemuck::cast_slice(&contents), 8)
    });
    let first = |thread: usize| (3 * rank as usize + thread) * 3 * THIRD;
    windows.iter().for_each(|window| window.lock_all(PLAIN).unwrap());
    streaks(&windows, kind, first(0), &mut rng);
    thread::scope(|scope| {
        for (thread, mut rng) in [(1, rng.fork()), (2, rng.fork())] {
            let windows = &windows;
            scope.spawn(move || streaks(windows, kind, first(thread), &mut rng));
        }
    });
    windows.iter().for_each(|window| window.unlock_all().unwrap());
    windows.into_iter().for_each(Exposed::free);
}

pub fn stop_at_the_windows_edge_and_the_epochs_end(run: &mut Run) {
    const WORDS: usize = 40;
    let (peer, dynamic) = ((run.rank() + 1) % run.ranks(), run.flavor == Flavor::Dynamic);
    let (window, one) =
        (Exposed::of_zeros(run, WORDS), Memory::holding_words(run.kinds.origin, &[1]));
    let add = |at: isize| {
        let target = window.target(peer, 8 * at, 1, words(&one, 0, 1).layout);
        Call::new(Verb::Accumulate, words(&one, 0, 1), target).issue(&window)
    };
    window.lock(LockKind::Shared, peer, PLAIN).unwrap();
    for outside in [WORDS as isize, -1, isize::MAX / 16] {
        (0..WORDS as isize).for_each(|at| drop(add(at).unwrap()));
        // On a dynamic window, the error may come later.
        if !dynamic {
            refused(add(outside), RmaRange, &[]);
        }
        window.flush_local(peer).unwrap();
    }
    (0..WORDS as isize).for_each(|at| drop(add(at).unwrap()));
    window.unlock(peer).unwrap();
    refused(add(0), RmaSync, &[]);
    window.barrier();
    assert_eq!(window.locked(|memory| memory.read_words(0, WORDS)), [4; WORDS]);
    window.free();
}

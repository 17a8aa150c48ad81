//! Several threads of each rank on one window.

use std::thread;

use farside::Op;
use farside::raw::LockKind;

use super::super::Run;
use super::super::call::{Call, Verb};
use super::super::memory::{Memory, noise};
use super::super::origin::words;
use super::super::window::{Exposed, PLAIN};

/// Each thread writes and reads back its own row at random targets, and draws tickets from word 0 of rank 0.
pub fn share_an_epoch(run: &mut Run) {
    const THREADS: usize = 3;
    const STEPS: usize = 16;
    const ROW: usize = 3000;
    let (rank, ranks, kind) = (run.rank() as usize, run.ranks(), run.kinds.origin);
    let (rows, mut rng) = (ranks as usize * THREADS, run.private_rng());
    let window = Exposed::of_zeros(run, 1 + rows * ROW);
    let work = |row: usize, mut rng: fastrand::Rng| {
        let ticket = Memory::holding_words(kind, &[1, 0]);
        let step = |_| {
            let (peer, len) = (rng.u32(..ranks), rng.choice([1, 40, ROW]).unwrap());
            let data = noise(&mut rng, 8 * len);
            let (buffer, target) =
                (Memory::holding(kind, &data), window.words(peer, 1 + row * ROW, len));
            Call::new(Verb::Put, words(&buffer, 0, len), target).start(&window);
            let draw = Call::new(Verb::FetchAndOp, words(&ticket, 0, 1), window.words(0, 0, 1));
            Call { result: words(&ticket, 1, 1), ..draw }.start(&window);
            window.flush(peer).unwrap();
            buffer.write(0, &vec![0; 8 * len]);
            Call::new(Verb::Get, words(&buffer, 0, len), target).start(&window);
            if rng.bool() { window.flush_all() } else { window.flush_local_all() }.unwrap();
            buffer.expect(&data, |_| format!("row {row} of rank {peer}"));
            ticket.read_words(1, 1)[0]
        };
        (0..STEPS).map(step).collect::<Vec<_>>()
    };
    let mut drawn = vec![0_u32; rows * STEPS];
    window.lock_all(PLAIN).unwrap();
    thread::scope(|scope| {
        let threads: [_; THREADS] = std::array::from_fn(|thread| {
            let rng = rng.fork();
            scope.spawn(move || work(rank * THREADS + thread, rng))
        });
        for ticket in threads.into_iter().flat_map(|thread| thread.join().unwrap()) {
            drawn[ticket as usize] += 1;
        }
    });
    window.unlock_all().unwrap();
    run.comm.allreduce_pod(&mut drawn, Op::Sum).unwrap();
    assert_eq!(drawn, vec![1; rows * STEPS], "how often each ticket was drawn");
    window.free();
}

/// One thread for each target, counting up its word under an exclusive lock.
///
/// A thread's lock must not wait for another thread's, or two ranks could wait for each other.
pub fn lock_different_targets(run: &mut Run) {
    const TURNS: u64 = 8;
    let (ranks, kind) = (run.ranks(), run.kinds.origin);
    let window = Exposed::of_zeros(run, 1);
    let count_up = |peer: u32| {
        let word = Memory::holding_words(kind, &[0]);
        let transfer =
            |verb| Call::new(verb, words(&word, 0, 1), window.words(peer, 0, 1)).start(&window);
        for _ in 0..TURNS {
            window.lock(LockKind::Exclusive, peer, PLAIN).unwrap();
            transfer(Verb::Get);
            window.flush(peer).unwrap();
            word.write(0, &(word.read_words(0, 1)[0] + 1).to_ne_bytes());
            transfer(Verb::Put);
            window.unlock(peer).unwrap();
        }
    };
    thread::scope(|scope| {
        for peer in 0..ranks {
            scope.spawn(move || count_up(peer));
        }
    });
    window.barrier();
    assert_eq!(window.locked(|memory| memory.read_words(0, 1)), [TURNS * u64::from(ranks)]);
    window.free();
}

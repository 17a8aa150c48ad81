//! Ranks that hit the same words at once.

use farside::raw::LockKind;
use farside::{Datatype, Layout, Op, Primitive};

use super::super::Run;
use super::super::call::{Call, Verb};
use super::super::memory::Memory;
use super::super::origin::words;
use super::super::window::{Exposed, PLAIN};

/// Enough words for several chunks, and so for several rails.
const WORDS: usize = 3 * 13_001;

fn every_third_word() -> Layout {
    Datatype::vector(WORDS / 3, 1, 3, &Datatype::of(Primitive::U64)).unwrap().commit()
}

/// Four ranks each count in their own 16 bits of rank 0's words, with bulk, strided and single
/// accumulates and no flush. So a fetch shows how many updates of each rank came before it.
pub fn no_update_is_lost(run: &mut Run) {
    const ROUNDS: usize = 4;
    const SINGLES: usize = 30;
    const HOT: [usize; 3] = [0, 3 * 5461, WORDS - 3];
    /// The updates of a hot word by one rank in one round.
    const UPDATES: usize = 3 + SINGLES;
    let (rank, kind, contenders) = (run.rank(), run.kinds.origin, run.ranks().min(4));
    let window = Exposed::of_zeros(run, WORDS);
    let field = |word: u64, rank: u32| (word >> (16 * rank) & 0xFFFF) as usize;
    let updates = contenders as usize * ROUNDS * UPDATES;
    let mut fetched_at = vec![0_u64; HOT.len() * updates];

    if rank < contenders {
        let ones = Memory::holding_words(kind, &vec![1 << (16 * rank); WORDS]);
        let per_round = WORDS + HOT.len() * SINGLES;
        let results = Memory::holding_words(kind, &vec![0; ROUNDS * per_round]);
        let (all, third) = (window.words(0, 0, WORDS), every_third_word());
        // For each fetch: its hot word, its place in `results`, and this rank's updates before it.
        let mut fetches = Vec::new();
        window.lock_all(PLAIN).unwrap();
        for round in 0..ROUNDS {
            let (first, before) = (round * per_round, round * UPDATES);
            Call::new(Verb::Accumulate, words(&ones, 0, WORDS), all).start(&window);
            for index in 0..SINGLES * HOT.len() {
                let (hot, place) = (index % HOT.len(), first + WORDS + index);
                let call =
                    Call::new(Verb::FetchAndOp, words(&ones, 0, 1), window.words(0, HOT[hot], 1));
                Call { result: words(&results, place, 1), ..call }.start(&window);
                fetches.push((hot, place, before + 1 + index / HOT.len()));
            }
            let strided = window.target(0, 0, 1, &third);
            Call::new(Verb::Accumulate, words(&ones, 0, WORDS / 3), strided).start(&window);
            let call = Call::new(Verb::GetAccumulate, words(&ones, 0, WORDS), all);
            Call { result: words(&results, first, WORDS), ..call }.start(&window);
            fetches.extend((0..HOT.len()).map(|hot| (hot, first + HOT[hot], before + UPDATES - 1)));
        }
        window.unlock_all().unwrap();
        for (hot, place, before) in fetches {
            let word = results.read_words(place, 1)[0];
            assert_eq!(field(word, rank), before, "own updates that word {} had", HOT[hot]);
            fetched_at[hot * updates + (0..4).map(|rank| field(word, rank)).sum::<usize>()] += 1;
        }
    }
    run.comm.allreduce_pod(&mut fetched_at, Op::Sum).unwrap();
    assert_eq!(fetched_at.iter().max(), Some(&1), "fetches that saw the same value");
    if rank == 0 {
        let once: u64 = (0..contenders).map(|rank| 1 << (16 * rank)).sum();
        let per_round = |at| if HOT.contains(&at) { UPDATES } else { 2 + usize::from(at % 3 == 0) };
        let expected: Vec<_> =
            (0..WORDS).map(|at| once * (ROUNDS * per_round(at)) as u64).collect();
        window
            .locked(|memory| memory.expect(bytemuck::cast_slice(&expected), |_| "the sums".into()));
    }
    window.free();
}

/// Long and short accumulates that do not commute, with nothing between them.
pub fn accumulates_keep_their_order(run: &mut Run) {
    let (peer, kind) = ((run.rank() + run.ranks().div_ceil(2)) % run.ranks(), run.kinds.origin);
    let window = Exposed::of_zeros(run, WORDS);
    let (third, mut expected, mut sources) = (every_third_word(), vec![0_u64; WORDS], Vec::new());
    window.fence(PLAIN).unwrap();
    for step in 0..12 {
        let op = if step == 2 { Op::Replace } else { [Op::Sum, Op::Prod][step % 2] };
        let (value, single) = (run.rng.u64(2..1000) | 1, run.rng.usize(..WORDS));
        let (target, hit) = match run.rng.u8(..3) {
            0 => (window.words(peer, 0, WORDS), (0..WORDS).step_by(1)),
            1 => (window.target(peer, 0, 1, &third), (0..WORDS).step_by(3)),
            _ => (window.words(peer, single, 1), (single..single + 1).step_by(1)),
        };
        let source = Memory::holding_words(kind, &vec![value; hit.len()]);
        Call { op, ..Call::new(Verb::Accumulate, words(&source, 0, hit.len()), target) }
            .start(&window);
        sources.push(source);
        for at in hit {
            expected[at] = match op {
                Op::Sum => expected[at].wrapping_add(value),
                Op::Prod => expected[at].wrapping_mul(value),
                _ => value,
            };
        }
    }
    window.fence(PLAIN).unwrap();
    window.memory.expect(bytemuck::cast_slice(&expected), |_| "the window".into());
    window.free();
}

pub fn compare_and_swap_has_one_winner(run: &mut Run) {
    const PRIZES: usize = 200;
    let (me, ranks, kind) = (u64::from(run.rank()) + 1, run.ranks(), run.kinds.origin);
    let window = Exposed::of_zeros(run, PRIZES);
    let (claim, results) =
        (Memory::holding_words(kind, &[me, 0]), Memory::holding_words(kind, &[me; PRIZES]));
    window.lock_all(PLAIN).unwrap();
    for prize in 0..PRIZES {
        let target = window.words(prize as u32 % ranks, prize, 1);
        let call = Call::new(Verb::CompareAndSwap, words(&claim, 0, 2), target);
        Call { result: words(&results, prize, 1), ..call }.start(&window);
        if prize % 16 == 0 {
            window.flush_all().unwrap();
            window.barrier();
        }
    }
    window.unlock_all().unwrap();
    window.barrier();
    let mut winners = window.locked(|memory| memory.read_words(0, PRIZES));
    run.comm.allreduce_pod(&mut winners, Op::Sum).unwrap();
    assert!(!winners.contains(&0), "a swap that nobody won");
    let expected: Vec<_> =
        winners.iter().map(|&winner| if winner == me { 0 } else { winner }).collect();
    assert_eq!(results.read_words(0, PRIZES), expected);
    window.free();
}

/// Writers count up a row of words with get and put. Readers must never see it half written.
pub fn exclusive_locks_exclude(run: &mut Run) {
    const TURNS: u64 = 20;
    const ROW: usize = 1500;
    let (owner, ranks) = (run.rng.u32(..run.comm.size()), u64::from(run.ranks()));
    let window = Exposed::of_zeros(run, ROW);
    let row = Memory::holding_words(run.kinds.origin, &[0; ROW]);
    for turn in 0..2 * TURNS {
        let kind = [LockKind::Exclusive, LockKind::Shared][turn as usize % 2];
        // The long piece and the short one may take different paths.
        let transfer = |verb| {
            for (first, len) in [(0, 1), (1, ROW - 1)] {
                Call::new(verb, words(&row, first, len), window.words(owner, first, len))
                    .start(&window);
            }
        };
        window.lock(kind, owner, PLAIN).unwrap();
        transfer(Verb::Get);
        window.flush(owner).unwrap();
        let count = row.read_words(0, 1)[0];
        row.expect(bytemuck::cast_slice(&[count; ROW]), |_| {
            format!("a row read under a {kind:?} lock")
        });
        if kind == LockKind::Exclusive {
            row.write(0, bytemuck::cast_slice(&[count + 1; ROW]));
            transfer(Verb::Put);
        }
        window.unlock(owner).unwrap();
    }
    window.barrier();
    if run.rank() == owner {
        assert_eq!(window.locked(|memory| memory.read_words(0, 1)), [TURNS * ranks]);
    }
    window.free();
}

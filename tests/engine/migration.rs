//! A migrating window returns what a remote one does, to every program that keeps its promise.
//!
//! Each part is striped, 16 words at a time, among the threads of all ranks, so that every page is
//! shared and written by several. The stripes change hands between phases. A plain array gives the
//! values that each fetch must see.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::thread;

use farside::raw::{Assert, Buffer, Comm, Hints, LockKind, Need, Simulation, Target, Window};
use farside::{Datatype, ErrorClass, Layout, Op, Primitive, Stats};
use fastrand::Rng;

use crate::support::tuning;

const RANKS: usize = 3;
const THREADS: usize = 2;
const STRIPE: usize = 16;
/// One class of stripes for each thread, and one that nobody writes.
const CLASSES: usize = RANKS * THREADS + 1;
/// No part ends on a page.
const WORDS: [usize; RANKS] = [2900, 1700, 2567];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Get,
    Rget,
    GetNotify,
    Put,
    Rput,
    PutNotify,
    Add,
    FetchAndAdd,
    AtomicRead,
    Swap,
    Declare(Need),
    Flush,
    FlushLocal,
}

use Verb::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Epoch {
    Fence,
    PostStart,
    Locks(LockKind),
    /// Its phases are parted by a flush, a barrier and a sync.
    LockAll,
}

/// `blocks` runs of `len` words from `first`, one in each round of stripes.
#[derive(Clone, Copy, Debug)]
struct Region {
    rank: usize,
    first: usize,
    len: usize,
    blocks: usize,
}

impl Region {
    fn words(self) -> impl Iterator<Item = usize> {
        (0..self.blocks)
            .flat_map(move |block| (self.first + block * CLASSES * STRIPE..).take(self.len))
    }
}

#[derive(Debug)]
struct Step {
    verb: Verb,
    region: Region,
    /// The origin's buffers use every word, or every other.
    spacing: usize,
    operand: u64,
    before: Vec<u64>,
}

/// The steps of each thread of each rank.
type Phase = Vec<Vec<Step>>;
type Program = Vec<(Epoch, Vec<Phase>)>;

fn initial(rank: usize) -> Vec<u64> {
    (0..WORDS[rank] as u64).map(|word| word << 8 | rank as u64).collect()
}

/// The steps of one thread. `own` is the class that it may write and the one that nobody does.
/// Without it, nobody writes at all.
fn plan(
    rng: &mut Rng,
    model: &mut [Vec<u64>],
    own: Option<[usize; 2]>,
    passive: bool,
) -> Vec<Step> {
    let (mut steps, mut read, mut written) = (Vec::new(), HashSet::new(), HashSet::new());
    let mut previous = None;
    for _ in 0..60 {
        let others = [Rget, GetNotify, Put, Rput, PutNotify, Add, FetchAndAdd, AtomicRead, Swap];
        let verb = match rng.u8(..20) {
            0..10 => Get,
            10 => rng.choice([Declare(Need::Soon), Declare(Need::Done)]).unwrap(),
            11..14 if passive => rng.choice([Flush, FlushLocal]).unwrap(),
            _ => rng.choice(others).unwrap(),
        };
        let writes = matches!(verb, Put | Rput | PutNotify | Add | FetchAndAdd | Swap);
        let rank = rng.usize(..RANKS);
        let mut region = match own {
            None if writes => continue,
            None => {
                let first = rng.usize(..WORDS[rank]);
                let most = (WORDS[rank] - first).min(1 << rng.u32(..11));
                let first = if rng.u8(..8) == 0 { WORDS[rank] - most } else { first };
                Region { rank, first, len: most, blocks: 1 }
            }
            Some([mine, nobodys]) => {
                let class = if writes || rng.bool() { mine } else { nobodys };
                let (skip, round) =
                    (rng.usize(..STRIPE), rng.usize(..=WORDS[rank] / CLASSES / STRIPE));
                let first = (round * CLASSES + class) * STRIPE + skip;
                let blocks = rng.choice([1, 1, 1, 2, 3, 12]).unwrap();
                let fresh = Region { rank, first, len: rng.usize(1..=STRIPE - skip), blocks };
                previous.filter(|_| rng.u8(..3) == 0).unwrap_or(fresh)
            }
        };
        if verb == Swap {
            (region.len, region.blocks) = (1, 1);
        }
        let rank = region.rank;
        if region.words().any(|word| word >= WORDS[rank]) {
            continue;
        }
        let step = |verb, rng: &mut Rng, model: &[Vec<u64>]| Step {
            verb,
            region,
            spacing: rng.usize(1..=2),
            operand: rng.u64(..),
            before: region.words().map(|word| model[rank][word]).collect(),
        };
        let keys = || region.words().map(|word| (rank, word));
        let moves = !matches!(verb, Declare(_) | Flush | FlushLocal);
        let conflict =
            moves && keys().any(|key| written.contains(&key) || writes && read.contains(&key));
        if conflict && !passive {
            continue;
        }
        if conflict {
            steps.push(step(Flush, rng, model));
        }
        if conflict || verb == Flush {
            read.retain(|&(other, _)| other != rank);
            written.retain(|&(other, _)| other != rank);
        }
        let step = step(verb, rng, model);
        for word in region.words().filter(|_| writes) {
            let base = if matches!(verb, Add | FetchAndAdd) { model[rank][word] } else { 0 };
            model[rank][word] = base.wrapping_add(step.operand);
        }
        if moves {
            if writes { &mut written } else { &mut read }.extend(keys());
        }
        previous = if writes { Some(region) } else { previous };
        steps.push(step);
    }
    steps
}

/// The epochs of a program, and the windows that it leaves.
fn program(seed: u64) -> (Program, Vec<Vec<u64>>) {
    let (mut rng, mut model) = (Rng::with_seed(seed), Vec::from_iter((0..RANKS).map(initial)));
    let locks = [LockKind::Shared, LockKind::Exclusive].map(Epoch::Locks);
    let mut kinds = [Epoch::Fence, Epoch::PostStart, Epoch::LockAll, locks[0], locks[1]].repeat(2);
    rng.shuffle(&mut kinds);
    let mut phase = |kind| -> Phase {
        let (shift, only_reads) = (rng.usize(..CLASSES), rng.u8(..5) == 0);
        let passive = matches!(kind, Epoch::Locks(_) | Epoch::LockAll);
        let own = |player: usize| [player, CLASSES - 1].map(|class| (class + shift) % CLASSES);
        let steps =
            |player| plan(&mut rng, &mut model, (!only_reads).then(|| own(player)), passive);
        (0..RANKS * THREADS).map(steps).collect()
    };
    let epoch = |kind| {
        (kind, (0..if kind == Epoch::LockAll { 3 } else { 1 }).map(|_| phase(kind)).collect())
    };
    (kinds.into_iter().map(epoch).collect(), model)
}

/// Issues `step`, and returns the buffer of its operands and that of what it fetches.
fn play(window: &Window, step: &Step) -> farside::Result<[Vec<u64>; 2]> {
    let Step { verb, region, spacing, operand, ref before } = *step;
    let (word, len) = (Datatype::of(Primitive::U64), before.len());
    let layout = &Datatype::vector(region.blocks, region.len, CLASSES * STRIPE, &word)?.commit();
    let spaced = &Datatype::vector(len, 1, spacing, &word)?.commit();
    let (rank, displacement) = (region.rank as u32, region.first as isize);
    let target = Target { rank, displacement, count: 1, layout };
    let mut buffers = [operand, 0].map(|value| vec![value; len * spacing]);
    let [source, sink] = buffers.each_mut().map(|b| Buffer::new(b.as_mut_ptr().cast(), 1, spaced));
    let wait = |request| window.comm().runtime().wait(&"a request", &request).map(drop);
    // SAFETY: the caller keeps the buffers until the phase is over.
    unsafe {
        match verb {
            Get => window.get(sink, target)?,
            Rget => {
                wait(window.rget(sink, target)?)?;
                assert!(buffers[1].iter().step_by(spacing).eq(before), "{step:?}");
            }
            GetNotify => window.get_notify(sink, target, 0)?,
            Put => window.put(source, target)?,
            Rput => wait(window.rput(source, target)?)?,
            PutNotify => window.put_notify(source, target, 0)?,
            Add => window.accumulate(source, target, Op::Sum)?,
            FetchAndAdd => window.get_accumulate(source, sink, target, Op::Sum)?,
            AtomicRead => window.get_accumulate(source, sink, target, Op::NoOp)?,
            Swap => {
                let (new, old) = (source.base, before.as_ptr().cast());
                window.compare_and_swap(new, old, sink.base, Primitive::U64, rank, displacement)?;
            }
            Declare(need) => window.declare(target, need)?,
            Flush => window.flush(rank)?,
            FlushLocal => window.flush_local(rank)?,
        }
    }
    Ok(buffers)
}

/// Plays this rank's steps, has `end` complete them, and checks every fetch.
fn run_phase(window: &Window, phase: &Phase, end: impl FnOnce() -> farside::Result<()>) {
    let mine = &phase[window.comm().rank() as usize * THREADS..][..THREADS];
    let buffers: Vec<_> = thread::scope(|scope| {
        let play_all =
            |steps: &[Step]| Vec::from_iter(steps.iter().map(|s| play(window, s).unwrap()));
        let threads = Vec::from_iter(mine.iter().map(|steps| scope.spawn(move || play_all(steps))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    end().unwrap();
    for (step, [_, fetched]) in mine.iter().flatten().zip(buffers) {
        let fetches = matches!(step.verb, Get | Rget | GetNotify | FetchAndAdd | AtomicRead | Swap);
        let mut expected = vec![0; fetched.len()];
        for (index, &word) in step.before.iter().enumerate().filter(|_| fetches) {
            expected[index * step.spacing] = word;
        }
        assert_eq!(fetched, expected, "{step:?}");
    }
    window.comm().barrier().unwrap();
}

fn run_epoch(window: &Window, kind: Epoch, phases: &[Phase]) -> farside::Result<()> {
    let (plain, all) = (Assert::default(), window.comm().group());
    match kind {
        Epoch::Fence => {
            window.fence(plain)?;
            run_phase(window, &phases[0], || window.fence(plain));
        }
        Epoch::PostStart => {
            window.post(all, plain)?;
            window.start(all, plain)?;
            run_phase(window, &phases[0], || window.complete().and_then(|()| window.wait()));
        }
        Epoch::Locks(lock) => {
            all.iter().try_for_each(|rank| window.lock(lock, rank, plain))?;
            run_phase(window, &phases[0], || all.iter().try_for_each(|rank| window.unlock(rank)));
        }
        Epoch::LockAll => {
            window.lock_all(plain)?;
            for phase in phases {
                run_phase(window, phase, || window.flush_all());
                window.sync()?;
            }
            window.unlock_all()?;
        }
    }
    window.comm().barrier()
}

fn hints(access: &str, pages: usize) -> Hints {
    let cache = ("farside_cache_size".into(), (pages * 4096).to_string());
    Hints::from([("farside_access".into(), access.into()), cache])
}

fn window_holding(world: &Comm, bytes: &[u8], unit: usize, hints: &Hints) -> Window {
    let window = Window::allocate(world, bytes.len(), unit, hints).unwrap();
    // SAFETY: no peer uses the window before the barrier.
    unsafe { window.base().copy_from(bytes.as_ptr(), bytes.len()) };
    world.barrier().unwrap();
    window
}

fn run_program(seed: u64, hints: &Hints) -> Vec<Stats> {
    let (epochs, end) = program(seed);
    let mut job =
        Simulation::new(if seed.is_multiple_of(3) { vec![0, 1, 1] } else { vec![0, 1, 2] });
    (job.config.seed, job.config.emulated, job.rails) =
        (seed, seed.is_multiple_of(2), 1 + seed as u32 / 2 % 2);
    job.run(|runtime, _| {
        let (world, rank) = (Comm::world(&runtime), runtime.rank() as usize);
        let window = window_holding(&world, bytemuck::cast_slice(&initial(rank)), 8, hints);
        epochs.iter().for_each(|(kind, phases)| run_epoch(&window, *kind, phases).unwrap());
        // SAFETY: every epoch is over.
        let part = unsafe { std::slice::from_raw_parts(window.base().cast::<u64>(), WORDS[rank]) };
        assert!(part == end[rank]);
        let steps = epochs.iter().flat_map(|(_, phases)| phases).flatten().flatten();
        let notified =
            |step: &&Step| matches!(step.verb, GetNotify | PutNotify) && step.region.rank == rank;
        assert_eq!(window.notify_test(0).unwrap(), steps.filter(notified).count() as u64);
        window.free().unwrap();
        runtime.stats()
    })
}

#[test]
fn programs_that_keep_the_promise_get_the_same_data_in_both_modes() {
    let first = tuning("TEST_SEED").unwrap_or(0);
    for seed in first..first + tuning("TEST_PROGRAMS").unwrap_or(4) {
        println!("TEST_SEED={seed}");
        let total = |access, pages| {
            let all = run_program(seed, &hints(access, pages));
            all.iter()
                .fold([0, 0], |[pages, hits], s| [pages + s.pages_migrated, hits + s.cache_hits])
        };
        assert_eq!(total("remote", 1), [0, 0]);
        // The parts have 16 pages, so the first of these caches evicts and the second does not.
        for pages in [1 + seed as usize % 4, 16] {
            assert!(total("migrate", pages).iter().all(|&count| count > 0));
        }
    }
}

/// Runs `test` on rank 0, in a shared epoch on a rank of another host. That has 3 pages and 100
/// bytes in units of 100, and byte `i` is `i % 251`.
fn from_afar(pages: usize, test: impl Fn(&Window) + Sync) {
    Simulation::new(vec![0, 1]).run(|runtime, _| {
        let bytes = Vec::from_iter((0..3 * 4096 + 100).map(|index| (index % 251) as u8));
        let window = window_holding(&Comm::world(&runtime), &bytes, 100, &hints("migrate", pages));
        if runtime.rank() == 0 {
            window.lock(LockKind::Shared, 1, Assert::default()).unwrap();
            test(&window);
            window.unlock(1).unwrap();
        }
        window.free().unwrap();
    });
}

fn bytes_at(offset: usize, count: usize) -> Target<'static> {
    Target { rank: 1, displacement: offset as isize / 100, count, layout: Layout::bytes() }
}

/// Checks `len` bytes from `offset`, and returns the pages migrated and the hits so far.
fn look(window: &Window, offset: usize, len: usize) -> farside::Result<[u64; 2]> {
    let mut got = vec![0; len];
    // SAFETY: the flush completes the get.
    unsafe { window.get(Buffer::bytes(got.as_mut_ptr(), len), bytes_at(offset, len))? };
    window.flush(1)?;
    assert!(got.into_iter().eq((offset..offset + len).map(|index| (index % 251) as u8)));
    Ok([window.stats().pages_migrated, window.stats().cache_hits])
}

#[test]
fn a_small_get_brings_its_page_until_sync_or_the_end_of_the_epoch() {
    from_afar(4, |window| {
        assert_eq!(look(window, 100, 8), Ok([1, 0]));
        assert_eq!(look(window, 4000, 96), Ok([1, 1]));
        assert_eq!(look(window, 4000, 97), Ok([2, 1]));
        assert_eq!(look(window, 0, 8192), Ok([2, 2]));
        assert_eq!(look(window, 0, 8193), Ok([2, 2]), "a large get brings no page");
        window.sync().unwrap();
        assert_eq!(look(window, 100, 8), Ok([3, 2]));
        window.unlock(1).unwrap();
        assert_eq!(look(window, 100, 8).unwrap_err().class(), ErrorClass::RmaSync);
        window.lock(LockKind::Shared, 1, Assert::default()).unwrap();
        assert_eq!(look(window, 100, 8), Ok([4, 2]));
    });
}

#[test]
fn the_last_page_is_clipped_and_its_bounds_still_hold() {
    from_afar(4, |window| {
        assert_eq!(look(window, 12300, 8), Ok([1, 0]));
        assert_eq!(look(window, 12300, 88), Ok([1, 1]));
        assert_eq!(look(window, 12300, 89).unwrap_err().class(), ErrorClass::RmaRange);
    });
}

#[test]
fn a_full_cache_evicts() {
    from_afar(2, |window| {
        let counts = [0, 5000, 9000, 0].map(|offset| look(window, offset, 8).unwrap());
        assert_eq!(counts[3], [4, 0]);
    });
}

#[test]
fn a_written_page_is_fetched_again_once_its_write_is_complete() {
    from_afar(4, |window| {
        assert_eq!(look(window, 100, 8), Ok([1, 0]));
        // SAFETY: the byte is a constant, and equals the one that it replaces.
        unsafe { window.put(Buffer::bytes([0_u8].as_ptr().cast_mut(), 1), bytes_at(0, 1)) }
            .unwrap();
        window.flush(1).unwrap();
        assert_eq!(look(window, 100, 8), Ok([2, 0]));
        assert_eq!(look(window, 100, 8), Ok([2, 1]));
    });
}

#[test]
fn declared_regions_are_fetched_and_dropped() {
    from_afar(4, |window| {
        window.declare(bytes_at(4200, 8188), Need::Soon).unwrap();
        assert_eq!(look(window, 4100, 8288), Ok([3, 1]));
        assert_eq!(window.stats().bytes_prefetched, 2 * 4096 + 100);
        window.declare(bytes_at(4000, 5000), Need::Done).unwrap();
        assert_eq!(look(window, 8200, 8), Ok([3, 2]));
        assert_eq!(look(window, 4100, 8), Ok([4, 2]));
    });
}

#[test]
fn a_page_waits_for_the_lock() {
    Simulation::new(vec![0, 1]).run(|runtime, _| {
        let world = Comm::world(&runtime);
        let window = window_holding(&world, &[9; 200], 100, &hints("migrate", 1));
        if runtime.rank() == 0 {
            world.barrier().unwrap();
            // The fetch travels behind the request for the lock.
            window.lock(LockKind::Shared, 1, Assert::default()).unwrap();
            window.declare(bytes_at(0, 200), Need::Soon).unwrap();
            assert_eq!(look(&window, 100, 100), Ok([1, 1]));
        } else {
            window.lock(LockKind::Exclusive, 1, Assert::default()).unwrap();
            world.barrier().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(50));
            // SAFETY: this rank has its own exclusive lock.
            (0..200).for_each(|index| unsafe { window.base().add(index).write(index as u8) });
        }
        window.unlock(1).unwrap();
        window.free().unwrap();
    });
}

//! The counters show each density case on its path, and agree with figures worked out by hand.
#![allow(unsafe_code)]

use farside::Path::{self, *};
use farside::raw::sim;
use farside::raw::{Assert, Buffer, Comm, Hints, Need, Simulation, Target, Window};
use farside::{Datatype, Layout, Op, Primitive, Stats};

use crate::support::{Job, Words, all_gather, require, word_at};

const OVER_A_NETWORK: [Path; 4] = [Rdma, PackRdma, ActiveMessage, PackActiveMessage];
const THROUGH_THE_KERNEL: [Path; 4] =
    [CrossMemory, PackActiveMessage, ActiveMessage, PackActiveMessage];

/// `words` words in blocks of `block`, with a word between each two.
fn blocks(words: usize, block: usize) -> Layout {
    Datatype::vector(words / block, block, block + 1, &Datatype::of(Primitive::U64))
        .unwrap()
        .commit()
}

/// Puts or gets one copy of each layout between `memory` and `rank`, and waits for it.
fn transfer(
    window: &Window,
    put: bool,
    memory: &mut [u64],
    [here, there]: [&Layout; 2],
    rank: u32,
) {
    assert!(here.extent() as usize <= size_of_val(memory));
    let origin = Buffer::new(memory.as_mut_ptr().cast(), 1, here);
    let target = Target { rank, displacement: 0, count: 1, layout: there };
    // SAFETY: the layout lies within `memory`, which is borrowed until after the flush.
    unsafe { if put { window.put(origin, target) } else { window.get(origin, target) } }.unwrap();
    window.flush(rank).unwrap();
}

/// Operations and bytes for each path that has any.
fn by_path(stats: &Stats) -> Vec<(Path, u64, u64)> {
    stats.paths.iter().map(|(&path, traffic)| (path, traffic.operations, traffic.bytes)).collect()
}

/// `paths` are for dense to dense, sparse to dense, dense to sparse, and sparse to sparse.
fn density_cases(
    world: &Comm,
    make: fn(&Comm, usize) -> Words,
    [dense, sparse]: [usize; 2],
    paths: [Path; 4],
) {
    let words = 2 * dense * sparse;
    let (dense, sparse) = (&blocks(words, dense), &blocks(words, sparse));
    let cases = [[dense, dense], [sparse, dense], [dense, sparse], [sparse, sparse]];
    for (layouts, path) in cases.into_iter().zip(paths) {
        for put in [true, false] {
            let window = make(world, 2 * words);
            let mut expected = Vec::new();
            if world.rank() == 0 {
                window.lock_all(Assert::default()).unwrap();
                transfer(&window, put, &mut vec![1; 2 * words], layouts, 1);
                window.unlock_all().unwrap();
                expected.push((path, 1, 8 * words as u64));
            }
            world.barrier().unwrap();
            let stats = window.stats();
            assert_eq!(by_path(&stats), expected, "put: {put}");
            let is_rdma = world.rank() == 0 && matches!(path, Rdma | PackRdma);
            assert_eq!(stats.rdma_out > 0, is_rdma, "RDMA on the path {path}");
        }
    }
}

/// Words per block on either side of any default threshold.
const FAR_APART: [usize; 2] = [1 << 16, 1];
/// Words per block at and just below a threshold of 64 bytes.
const ADJACENT: [usize; 2] = [8, 7];

fn with_threshold(job: Job) -> Job {
    job.setting("FARSIDE_DENSITY_THRESHOLD", 64)
}

#[test]
fn density_cases_take_their_paths_between_hosts_by_default() {
    Job::on_hosts(&[1, 1])
        .run(|world| density_cases(world, Words::allocate, FAR_APART, OVER_A_NETWORK));
}

#[test]
fn density_cases_take_their_paths_between_hosts_at_a_set_threshold() {
    let job = with_threshold(Job::on_hosts(&[1, 1]));
    job.run(|world| density_cases(world, Words::allocate, ADJACENT, OVER_A_NETWORK));
}

#[test]
fn density_cases_take_their_paths_on_rdma_hardware_by_default() {
    let job = Job::simulated(&[1, 1], sim::Config { emulated: false, ..Default::default() });
    job.run(|world| density_cases(world, Words::create, FAR_APART, OVER_A_NETWORK));
}

fn density_cases_on_one_host(world: &Comm, blocks: [usize; 2]) {
    density_cases(world, Words::allocate, blocks, [Mapped; 4]);
    density_cases(world, Words::create, blocks, THROUGH_THE_KERNEL);
}

#[test]
fn density_cases_take_their_paths_on_one_host_by_default() {
    Job::on_hosts(&[2]).run(|world| density_cases_on_one_host(world, FAR_APART));
}

#[test]
fn density_cases_take_their_paths_on_one_host_at_a_set_threshold() {
    with_threshold(Job::on_hosts(&[2])).run(|world| density_cases_on_one_host(world, ADJACENT));
}

/// Rank 0 reaches its neighbour, rank 1, and the remote rank 2, which reaches rank 1.
#[test]
fn counters_agree_with_figures_worked_out_by_hand() {
    let job = with_threshold(Job::on_hosts(&[2, 1])).setting("FARSIDE_MAX_MSG_SIZE", 4096);
    job.run(|world| {
        let (rank, mut memory) = (world.rank() as usize, vec![1; 4096]);
        let window = Words::allocate(world, 4096);
        window.lock_all(Assert::default()).unwrap();
        let mut run = |put, words, [here, there]: [usize; 2], rank| {
            transfer(
                &window,
                put,
                &mut memory,
                [&blocks(words, here), &blocks(words, there)],
                rank,
            );
        };
        if rank == 0 {
            run(true, 100, [1, 1], 1);
            // 12,000 bytes are 3 writes of at most 4,096.
            run(true, 1500, [1500, 1500], 2);
            // Blocks that end at 20, 40, 60 meet blocks that end at 30, 60 in 4 pieces.
            run(false, 60, [20, 30], 2);
            // One packed chunk goes out as 2 blocks.
            run(true, 60, [1, 30], 2);
            run(true, 50, [50, 1], 2);
            run(false, 70, [1, 1], 2);
            window.fetch(Op::Sum, 1, 2, 0);
        } else if rank == 2 {
            run(false, 40, [8, 40], 1);
        }
        window.unlock_all().unwrap();
        let paths: [&[_]; 3] = [
            &[
                (Mapped, 1, 800),
                (Rdma, 2, 12_480),
                (PackRdma, 1, 480),
                (ActiveMessage, 2, 408),
                (PackActiveMessage, 1, 560),
            ],
            &[],
            &[(Rdma, 1, 320)],
        ];
        let peers: [&[_]; 3] = [&[(1, 1, 800), (2, 6, 13_928)], &[], &[(1, 1, 320)]];
        assert_eq!(by_path(&window.stats()), paths[rank]);
        drop(window);

        // Another window's traffic shows only in that window and in the whole.
        let other = Words::allocate(world, 1);
        assert_eq!(by_path(&other.stats()), []);
        let stats = world.runtime().stats();
        assert_eq!(by_path(&stats), paths[rank]);
        let by_peer =
            stats.peers.iter().map(|(&peer, traffic)| (peer, traffic.operations, traffic.bytes));
        assert_eq!(Vec::from_iter(by_peer), peers[rank]);
        assert_eq!((stats.rdma_out, stats.rdma_in), [(9, 0), (0, 5), (5, 9)][rank]);
        assert!(stats.largest_message <= 4096 && (rank != 0 || stats.largest_message == 4096));

        // Headers and the collectives of two windows come on top of the data.
        let (data_out, data_in) = [(12_888, 1048), (320, 0), (1048, 13_208)][rank];
        for (name, nic) in &stats.nics {
            assert_eq!(name, "rail0");
            assert!((data_out..data_out + 4096).contains(&nic.bytes_out), "{nic:?}");
            assert!((data_in..data_in + 4096).contains(&nic.bytes_in), "{nic:?}");
        }
        assert_eq!(stats.nics.len(), 1);
    });
}

#[test]
fn transactions_out_and_in_add_up_alike_and_every_rail_carries_a_share() {
    const WORDS: usize = 1 << 19;
    Job::on_hosts(&[2, 1, 1]).rails(3).run(|world| {
        let (window, mut memory) = (Words::create(world, WORDS), vec![0_u64; WORDS]);
        let mut rng = fastrand::Rng::with_seed(world.rank().into());
        window.lock_all(Assert::default()).unwrap();
        for step in 0..16 {
            let (peer, len) = (step % world.size(), rng.usize(WORDS / 2..WORDS));
            let origin = Buffer::new(memory.as_mut_ptr().cast(), len, Layout::of(Primitive::U64));
            let target = word_at(peer, 0, len);
            // SAFETY: `memory` outlives the flush. Only zeros move, so the races are harmless.
            unsafe {
                if rng.bool() { window.put(origin, target) } else { window.get(origin, target) }
            }
            .unwrap();
            window.flush(peer).unwrap();
        }
        window.unlock_all().unwrap();
        drop(window);
        let stats = world.runtime().stats();
        let total = |count| all_gather(world, count).iter().sum::<u64>();
        assert!(stats.rdma_out > 0);
        assert_eq!(total(stats.rdma_out), total(stats.rdma_in));
        assert_eq!(Vec::from_iter(stats.nics.keys()), ["rail0", "rail1", "rail2"]);
        for nic in stats.nics.values() {
            assert!(nic.bytes_out.min(nic.bytes_in) > 1 << 20, "{:?}", stats.nics);
        }
    });
}

#[test]
fn a_burst_of_like_operations_costs_an_offset_for_each_and_counts_them_all() {
    const BURST: usize = 500;
    Job::on_hosts(&[1, 1]).run(|world| {
        let window = Words::allocate(world, BURST);
        if world.rank() == 0 {
            let bytes_out = || world.runtime().stats().nics["rail0"].bytes_out as usize;
            window.lock_all(Assert::default()).unwrap();
            window.fetch(Op::NoOp, 0, 1, 0);
            let before = bytes_out();
            (0..BURST).for_each(|at| window.add(&1, 1, at));
            window.unlock_all().unwrap();
            // A record of its own would take 40 bytes.
            let each = (bytes_out() - before) / BURST;
            assert!((16..28).contains(&each), "{each} bytes for each");
            let count = BURST as u64 + 1;
            assert_eq!(by_path(&window.stats()), [(ActiveMessage, count, 8 * count)]);
        }
        world.barrier().unwrap();
        assert!((0..BURST).all(|at| window.load(at) == u64::from(world.rank())));
    });
}

#[test]
fn many_dense_transfers_to_a_waiting_neighbour_try_both_ways() {
    const WORDS: usize = 8 << 10;
    if !require(std::thread::available_parallelism().unwrap().get() > 1, "two cores") {
        return;
    }
    Job::on_hosts(&[2]).run(|world| {
        let (window, layout) = (Words::create(world, WORDS), blocks(WORDS, WORDS));
        if world.rank() == 0 {
            window.lock_all(Assert::default()).unwrap();
            for step in 0..600 {
                let (mut sent, mut back) = (vec![step; WORDS + 1], vec![0; WORDS + 1]);
                transfer(&window, true, &mut sent, [&layout; 2], 1);
                transfer(&window, false, &mut back, [&layout; 2], 1);
                assert!(sent[..WORDS] == back[..WORDS], "step {step}");
            }
            window.unlock_all().unwrap();
            assert_eq!(
                Vec::from_iter(window.stats().paths.into_keys()),
                [CrossMemory, ActiveMessage]
            );
        }
        world.barrier().unwrap();
    });
}

/// The other host makes the files go by messages, and a declaration has the engine meet the neighbour,
/// whose rank is not where the fast path looks.
#[test]
fn a_neighbour_that_has_been_sent_advice_stays_mapped() {
    let mut simulation = Simulation::new(vec![0, 1, 0]);
    simulation.config.emulated = false;
    simulation.run(|runtime, _| {
        let (world, file) = (Comm::world(&runtime), tempfile::NamedTempFile::new().unwrap());
        let hints = Hints::from([("farside_file".into(), file.path().to_str().unwrap().into())]);
        let (window, word) =
            (Window::allocate(&world, 8, 8, &hints).unwrap(), Layout::of(Primitive::U64));
        if world.rank() == 0 {
            window.declare(word_at(2, 0, 1), Need::Soon).unwrap();
            window.lock_all(Assert::default()).unwrap();
            [true, false]
                .into_iter()
                .for_each(|put| transfer(&window, put, &mut [7], [word; 2], 2));
            window.unlock_all().unwrap();
            assert_eq!(by_path(&window.stats()), [(Mapped, 2, 16)]);
        }
        window.free().unwrap();
    });
}

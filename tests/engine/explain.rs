//! `farside explain` foretells what the counters then show.
#![allow(unsafe_code)]

use std::process::{Command, Output};

use farside::raw::{Assert, Buffer, Comm, Hints, Simulation, Target, Window, sim};
use farside::{Datatype, Layout, Op, Path};

use crate::support::{Job, Words, all_gather};

const DENSE: &str = "vector(2,32768,40000,f64)";
const SPARSE: &str = "vector(65536,1,2,f64)";

fn explain(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farside"));
    command.arg("explain").args(arguments).env("FARSIDE_MAX_MSG_SIZE", "50000").output().unwrap()
}

#[test]
fn the_path_and_the_messages_are_those_of_a_real_put() {
    for (origin, target) in [(DENSE, DENSE), (SPARSE, DENSE), (DENSE, SPARSE), (SPARSE, SPARSE)] {
        let text = String::from_utf8(explain(&[origin, target]).stdout).unwrap();
        let row = text.lines().find_map(|line| line.strip_prefix("other host, tcp")).unwrap();
        let words: Vec<_> = row.split_whitespace().collect();

        let mut simulation = Simulation::new(vec![0, 1]);
        simulation.settings.max_msg_size = Some(50_000);
        let counted = simulation.run(|runtime, _| {
            let comm = Comm::world(&runtime);
            let window = Window::allocate(&comm, 1 << 20, 1, &Hints::new()).unwrap();
            let [ours, theirs] =
                [origin, target].map(|text| text.parse::<Datatype>().unwrap().commit());
            let (mut data, mut counted) = (vec![0_u8; 1 << 20], 0);
            window.lock_all(Assert { no_check: true, ..Assert::default() }).unwrap();
            // The first put also sends a layout or fetches a key.
            for _ in (0..2).filter(|_| comm.rank() == 0) {
                let before = runtime.stats();
                let target = Target { rank: 1, displacement: 0, count: 1, layout: &theirs };
                // SAFETY: the data outlives the flush.
                unsafe { window.put(Buffer::new(data.as_mut_ptr(), 1, &ours), target) }.unwrap();
                window.flush(1).unwrap();
                let after = runtime.stats();
                counted = match after.rdma_out - before.rdma_out {
                    0 => after.messages_out - before.messages_out,
                    writes => writes,
                };
            }
            window.unlock_all().unwrap();
            let paths: Vec<Path> = window.stats().paths.into_keys().collect();
            window.free().unwrap();
            (paths, counted)
        });
        let (paths, messages) = &counted[0];
        assert_eq!([paths[0].name(), &messages.to_string()], words[..2], "{text}");
    }
}

/// The bytes of a word, and those on both sides of each size at which some plan changes.
const SIZES: [usize; 8] =
    [8, 8 << 10, (8 << 10) + 8, 16 << 10, 32 << 10, (32 << 10) + 8, 256 << 10, 1 << 20];
const WORDS: usize = 2 * SIZES[7] / 8;

/// Each verb and size, with one block or with short or long rows on each side.
fn cases() -> impl Iterator<Item = (&'static str, [String; 2])> {
    let shapes = |size: usize| {
        let rows = move |row: usize| format!("vector({},{},{},u64)", size / row, row / 8, row / 4);
        let pairs = [[size, size], [8, size], [size, 8], [4096, 4096], [size / 4, size / 4]];
        let fits = move |row: &usize| row.is_multiple_of(8) && size.is_multiple_of(*row);
        pairs.into_iter().filter(move |pair| pair.iter().all(fits)).map(move |pair| pair.map(rows))
    };
    let verbs = ["put", "get", "accumulate", "get-accumulate"].into_iter();
    verbs.flat_map(move |verb| SIZES.into_iter().flat_map(shapes).map(move |types| (verb, types)))
}

/// Rank 0 issues every case twice to `displacement` of rank 1, and then calls `complete`, as rank 1 does.
fn check_row(route: &str, window: &Window, displacement: isize, complete: impl Fn()) {
    let [mut data, mut result] = [(); 2].map(|()| vec![1_u64; WORDS]);
    for (verb, types) in cases() {
        if window.comm().rank() != 0 {
            complete();
            continue;
        }
        let [ours, layout] =
            &types.each_ref().map(|text| text.parse::<Datatype>().unwrap().commit());
        let [origin, result] =
            [&mut data, &mut result].map(|it| Buffer::new(it.as_mut_ptr().cast(), 1, ours));
        let (target, before) = (Target { rank: 1, displacement, count: 1, layout }, window.stats());
        // SAFETY: both buffers hold any of the layouts, and outlive the operations.
        let issue = |_| unsafe {
            match verb {
                "put" => window.put(origin, target),
                "get" => window.get(origin, target),
                "accumulate" => window.accumulate(origin, target, Op::Sum),
                _ => window.get_accumulate(origin, result, target, Op::Sum),
            }
        };
        (0..2).try_for_each(issue).unwrap();
        complete();

        let text =
            String::from_utf8(explain(&[&types[0], &types[1], "--verb", verb]).stdout).unwrap();
        let row = text.lines().find_map(|line| line.strip_prefix(route)).unwrap();
        let is_named = |path: &&Path| {
            row.split_whitespace().next() == Some(path.name())
                || (**path == Path::ActiveMessage
                    && row.ends_with("if those are timed to be faster"))
        };
        let after = window.stats();
        let gained = |&path| after.path(path).operations - before.path(path).operations;
        let counted = [
            Path::ALL.iter().filter(is_named).map(gained).sum::<u64>(),
            Path::ALL.iter().map(gained).sum(),
        ];
        assert_eq!(counted, [2, 2], "{verb} of {types:?}, {route}: {row}\n{before:?}\n{after:?}");
    }
}

fn check_in_fences(route: &str, window: &Window, displacement: isize) {
    let fence = || window.fence(Assert::default()).unwrap();
    fence();
    check_row(route, window, displacement, fence);
}

fn check_dynamic(route: &str, world: &Comm) {
    check_attached(route, world, vec![0_u64; WORDS].as_mut_ptr().cast());
}

fn check_attached(route: &str, world: &Comm, memory: *mut u8) {
    let window = Window::create_dynamic(world, &Hints::new()).unwrap();
    // SAFETY: the memory outlives the window.
    unsafe { window.attach(memory, 8 * WORDS) }.unwrap();
    let displacement = all_gather(world, memory as u64)[1] as isize;
    let mut sink = vec![0_u8; 1 << 20];
    let target = Target { rank: 1, displacement, count: sink.len(), layout: Layout::bytes() };
    window.fence(Assert::default()).unwrap();
    // SAFETY: the next fence completes the get, which leases the region.
    unsafe { window.get(Buffer::bytes(sink.as_mut_ptr(), sink.len()), target) }.unwrap();
    check_in_fences(route, &window, displacement);
    window.free().unwrap();
}

#[test]
fn every_verb_and_size_takes_the_path_that_is_named_on_one_host() {
    Job::on_hosts(&[2]).run(|world| {
        check_in_fences("same host, allocated", &Words::allocate(world, WORDS), 0);
        check_in_fences("same host, own memory", &Words::create(world, WORDS), 0);
        check_dynamic("same host, own memory", world);
        check_attached(
            "same host, allocated",
            world,
            world.runtime().alloc_mem(8 * WORDS).unwrap(),
        );

        let (window, stage) = (Words::create(world, WORDS), Words::allocate(world, 1));
        [&window, &stage].iter().for_each(|window| window.lock_all(Assert::default()).unwrap());
        if world.rank() == 0 {
            while stage.fetch(Op::NoOp, 0, 1, 0) == 0 {}
            check_row("same host, computing", &window, 0, || window.flush(1).unwrap());
            stage.fetch(Op::Replace, 2, 1, 0);
        } else {
            stage.store(0, 1);
            while stage.load(0) == 1 {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        [&window, &stage].iter().for_each(|window| window.unlock_all().unwrap());
    });
}

#[test]
fn every_verb_and_size_takes_the_path_that_is_named_on_libfabric() {
    Job::on_hosts(&[1, 1]).run(|world| {
        check_in_fences("other host, tcp", &Words::allocate(world, WORDS), 0);
        check_dynamic("other host, tcp", world);
    });
}

#[test]
fn every_verb_and_size_takes_the_path_that_is_named_on_ucx() {
    let job = Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", "ucx");
    job.run(|world| check_in_fences("other host, UCX tcp", &Words::allocate(world, WORDS), 0));
}

#[test]
fn every_verb_and_size_takes_the_path_that_is_named_on_rdma_hardware() {
    let job = Job::simulated(&[1, 1], sim::Config { emulated: false, ..Default::default() });
    job.run(|world| {
        check_in_fences("other host, RDMA", &Words::create(world, WORDS), 0);
        check_dynamic("other host, RDMA", world);
    });
}

#[test]
fn sizes_blocks_and_densities_are_shown() {
    let text = String::from_utf8(explain(&["vector(100,3,5,f64)", "f64"]).stdout).unwrap();
    let row = |side| text.lines().find(|line| line.starts_with(side)).unwrap().split_whitespace();
    assert!(row("origin").take(5).eq(["origin", "1", "2400", "100", "24"]), "{text}");
    assert!(row("target").take(5).eq(["target", "300", "2400", "1", "2400"]), "{text}");
}

#[test]
fn a_mistake_is_named() {
    for (arguments, cause) in [
        (&["vector(1,2", "f64"][..], "the origin's datatype `vector(1,2`"),
        (&["f64", "u8", "--target-count", "7"], "8 bytes, but the target describes only 7"),
    ] {
        let output = explain(arguments);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause)
        );
    }
}

#[test]
fn a_huge_transfer_gets_its_paths_but_no_count_of_messages() {
    let huge = "vector(1000000000000,1,2,f64)";
    let text = String::from_utf8(explain(&[huge, huge]).stdout).unwrap();
    let row = |name| text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    assert!(row("origin").split_whitespace().take(3).eq(["1", "8000000000000", "1000000000000"]));
    assert!(row("other host, tcp").split_whitespace().take(2).eq(["pack-active-message", "many"]));
}

//! One conformance suite, run on every route.
//!
//! Each test here is a placement: it starts one job, whose ranks run every case of the suite on every
//! flavour of window. A failure prints the `TEST_CASES` and `TEST_SEED` that repeat it.

#[path = "../support/mod.rs"]
pub mod support;

#[path = "../../src/bin/farside/check/conformance/mod.rs"]
mod conformance;
#[cfg(feature = "test-device")]
mod device;
mod files;
mod soak;
mod suite;

use farside::Path::{self, *};
use farside::raw::sim;
use farside::raw::{Comm, Runtime};

use conformance::{cases, memory, window};
use memory::Kinds;
use support::{Imitation, Job};

const ONE_HOST: &[Path] = &[Mapped, CrossMemory, ActiveMessage, PackActiveMessage];
const NETWORK: &[Path] = &[Mapped, Rdma, PackRdma, ActiveMessage, PackActiveMessage];

/// Runs the suite, and checks by the counters that it took exactly these paths.
fn conforms(job: Job, seed: u64, paths: &[Path]) {
    job.run(|world| {
        if suite::run(world, Kinds::HOST, "", seed) && world.rank() == 0 {
            let taken = world.runtime().stats().paths;
            assert_eq!(Vec::from_iter(taken.into_keys()), paths);
        }
    });
}

fn two_hosts(fabric: &str) -> Job {
    Job::on_hosts(&[1, 1]).setting("FARSIDE_FABRIC", fabric)
}

fn imitated(provider: &'static str, options: &str) -> Job {
    Job::on_hosts(&[1, 1]).imitating(Imitation::of(provider).with(options))
}

#[test]
fn one_host() {
    conforms(Job::on_hosts(&[3]), 1, ONE_HOST);
}

#[test]
fn one_host_that_refuses_cross_memory() {
    let job = Job::on_hosts(&[2]).without_cross_memory();
    conforms(job, 2, &[Mapped, ActiveMessage, PackActiveMessage]);
}

#[test]
fn libfabric_tcp() {
    conforms(two_hosts("ofi:tcp"), 3, NETWORK);
}

#[test]
fn libfabric_rxm_with_small_messages() {
    let job = two_hosts("ofi:tcp;ofi_rxm").setting("FARSIDE_MAX_MSG_SIZE", 5000);
    conforms(job.rails(2), 4, NETWORK);
}

#[test]
fn libfabric_sockets() {
    conforms(two_hosts("ofi:sockets"), 5, NETWORK);
}

#[test]
fn ucx() {
    conforms(two_hosts("ucx").rails(2), 6, NETWORK);
}

#[test]
fn imitated_verbs() {
    conforms(imitated("verbs", ""), 20, NETWORK);
}

#[test]
fn imitated_cxi() {
    conforms(imitated("cxi", ""), 21, NETWORK);
}

#[test]
fn imitated_psm3() {
    conforms(imitated("psm3", ""), 22, NETWORK);
}

#[test]
fn imitated_efa() {
    conforms(imitated("efa", ""), 23, NETWORK);
}

/// Late writes, a slow connection, a shallow queue, and injections that are refused or lost.
const FAULTS: &str =
    "--write-delay 20000 --connect-time 100000 --depth 24 --refuse-every 7 --lose-every 1009";

#[test]
fn imitated_verbs_with_faults_on_two_rails() {
    conforms(imitated("verbs", FAULTS).rails(2), 24, NETWORK);
}

#[test]
fn imitated_cxi_with_faults_on_two_rails() {
    conforms(imitated("cxi", FAULTS).rails(2), 25, NETWORK);
}

#[test]
fn two_ranks_on_each_of_two_hosts() {
    conforms(Job::on_hosts(&[2, 2]).rails(3), 7, Path::ALL);
}

#[test]
fn sim_with_the_smallest_messages() {
    let config = sim::Config { seed: 8, max_msg_size: 256, ..Default::default() };
    conforms(Job::simulated(&[1, 1], config), 8, NETWORK);
}

#[test]
fn sim_with_neighbours_and_two_rails() {
    let config = sim::Config { seed: 9, max_msg_size: 1001, ..Default::default() };
    conforms(Job::simulated(&[2, 1], config).rails(2), 9, Path::ALL);
}

#[test]
fn sim_like_rdma_hardware_with_three_rails() {
    let (emulated, atomics) = (false, true);
    let config =
        sim::Config { seed: 10, max_msg_size: 16 << 10, emulated, atomics, ..Default::default() };
    conforms(Job::simulated(&[1, 1, 1], config).rails(3), 10, NETWORK);
}

#[test]
fn sim_without_local_registration_on_four_rails() {
    let config =
        sim::Config { seed: 11, local_registration: false, refuse: 0.3, ..Default::default() };
    conforms(Job::simulated(&[1, 1], config).rails(4), 11, NETWORK);
}

/// More ranks, and more programs, than the placements above have time for: programs of operations,
/// and programs of locks, messages and barriers.
#[test]
fn random_programs_on_sim_agree_with_the_model() {
    let config = sim::Config { seed: 12, max_msg_size: 300, ..Default::default() };
    Job::simulated(&[2, 1, 2, 1], config).rails(2).run(|world| {
        for seed in 12..16 {
            suite::run(world, Kinds::HOST, "core/mixed_", seed);
        }
    });
}

/// Alone, this is a job of one rank. Under any launcher it is one rank of that launcher's job:
/// `mpiexec -n 2 BINARY --exact core_under_any_launcher --nocapture`. `TEST_CASES=/` runs every case.
#[test]
fn core_under_any_launcher() {
    let runtime = Runtime::start().unwrap();
    suite::run(&Comm::world(&runtime), Kinds::HOST, "core/", 0);
    runtime.finish().unwrap();
}

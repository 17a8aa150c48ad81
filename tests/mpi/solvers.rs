//! What solvers call: persistent, buffered and generalized requests, graphs, and splits by hardware.

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::harness::{ONE_HOST_AND_TWO, passes};
use crate::support::require;

#[test]
fn persistent_requests_start_again_and_are_null_while_inactive() {
    passes("persistent", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn buffered_sends_never_wait_for_their_receiver() {
    passes("buffered", ONE_HOST_AND_TWO, &[]);
}

#[test]
fn generalized_requests_call_back_in_order() {
    passes("generalized", &[&[1], &[1, 1]], &[]);
}

#[test]
fn graphs_tell_each_rank_its_edges() {
    passes("graphs", &[&[1], &[4], &[3, 2]], &[]);
}

#[test]
fn ranks_split_by_the_hardware_that_they_are_bound_to() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu.to_string());
    let pair = cpus.next().zip(cpus.next());
    if let (true, Some((first, second))) = (require(pair.is_some(), "two cpus"), pair) {
        passes("hardware", &[&[5], &[4, 1]], &[&first, &second]);
    }
}

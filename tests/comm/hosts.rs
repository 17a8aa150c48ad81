//! What collectives send between hosts of many ranks.

use std::sync::Barrier;

use farside::Op;
use farside::raw::{Comm, Simulation, sim};

use crate::numbers;

const HOSTS: u32 = 4;
/// What a frame and its acknowledgement may add to the data, and a connection's hellos.
const HEADERS: u64 = 1024;

/// A collective, the most frames that a leader may send for it, and the bytes of data in them.
type Case = (&'static str, fn(&Comm), u64, u64);

fn costs_are_those_of_one_rank_on_each_host(each: u32) {
    let gathered = u64::from(8 * (HOSTS - 1) * each);
    let cases: [Case; 5] = [
        ("barrier", |comm| comm.barrier().unwrap(), 2, 0),
        ("allreduce of 8 B", |comm| comm.allreduce_pod(&mut [1_u64], Op::Sum).unwrap(), 2, 16),
        (
            "allreduce of 64 KiB",
            |comm| comm.allreduce_pod(&mut numbers(0, 8192), Op::Sum).unwrap(),
            4,
            96 << 10,
        ),
        (
            "broadcast of 1 KiB",
            |comm| comm.broadcast_pod(&mut numbers(0, 128), 5).unwrap(),
            2,
            2 << 10,
        ),
        ("allgather of 8 B", |comm| drop(comm.allgather_pod(&[1_u64]).unwrap()), 3, gathered),
    ];
    let mut simulation = Simulation::new((0..HOSTS * each).map(|rank| rank / each).collect());
    simulation.config =
        sim::Config { max_msg_size: 1 << 20, reorder: false, refuse: 0.0, ..Default::default() };
    let all_there = Barrier::new((HOSTS * each) as usize);
    let counts = simulation.run(|runtime, _| {
        let comm = Comm::world(&runtime);
        let sent = || {
            all_there.wait();
            let stats = runtime.stats();
            all_there.wait();
            [stats.messages_out, stats.nics.values().map(|nic| nic.bytes_out).sum()]
        };
        cases.map(|(_, collective, ..)| {
            collective(&comm);
            let before = sent();
            collective(&comm);
            let after = sent();
            [after[0] - before[0], after[1] - before[1]]
        })
    });
    for (index, (name, _, frames, data)) in cases.into_iter().enumerate() {
        let of_leaders =
            |column: usize| counts.iter().step_by(each as usize).map(move |it| it[index][column]);
        let [most_frames, most_bytes] = [0, 1].map(|column| of_leaders(column).max().unwrap());
        println!(
            "{HOSTS} hosts of {each}, {name}: at most {most_frames} frames and {most_bytes} bytes from a host"
        );
        assert!(most_frames <= frames && (data..data + HEADERS).contains(&most_bytes), "{name}");
        assert_eq!(
            of_leaders(1).sum::<u64>(),
            counts.iter().map(|it| it[index][1]).sum::<u64>(),
            "{name}"
        );
    }
}

#[test]
fn only_leaders_talk_between_hosts_of_3_ranks() {
    costs_are_those_of_one_rank_on_each_host(3);
}

#[test]
fn only_leaders_talk_between_hosts_of_128_ranks() {
    costs_are_those_of_one_rank_on_each_host(128);
}

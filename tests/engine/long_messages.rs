//! Long messages, and the collectives that are made of them, go by RDMA as a get does.

use farside::Op;
use farside::raw::{Comm, sim};

use crate::support::{Job, all_gather};

const WORDS: usize = 1 << 18;
const MAX_MSG_SIZE: usize = 20_000;

/// Runs `collective`, and checks what all ranks together have sent for it.
fn goes_by_rdma(world: &Comm, collective: impl FnOnce()) {
    let counts = || {
        let stats = world.runtime().stats();
        [stats.rdma_out, stats.messages_out].map(|mine| all_gather(world, mine).iter().sum::<u64>())
    };
    let before = counts();
    collective();
    let (after, pieces) = (counts(), (8 * WORDS / MAX_MSG_SIZE) as u64);
    let [reads, messages] = [0, 1].map(|index| after[index] - before[index]);
    assert!(reads >= 2 * pieces && messages < reads / 2, "{reads} reads and {messages} messages");
}

#[test]
fn long_collectives_are_read_over_every_rail_within_the_limit_on_messages() {
    let config = sim::Config { emulated: false, max_msg_size: MAX_MSG_SIZE, ..Default::default() };
    Job::simulated(&[1, 1, 1], config).rails(2).run(|world| {
        let of_rank = |rank: u32| (0..WORDS as u64).map(move |index| index * u64::from(rank + 1));
        let mine = Vec::from_iter(of_rank(world.rank()));
        let [mut sums, mut copy] = [mine.clone(), mine.clone()];
        goes_by_rdma(world, || world.allreduce_pod(&mut sums, Op::Sum).unwrap());
        goes_by_rdma(world, || world.broadcast_pod(&mut copy, 2).unwrap());
        goes_by_rdma(world, || {
            assert!(world.allgather_pod(&mine).unwrap().into_iter().eq((0..3).flat_map(of_rank)));
        });
        assert!(sums.into_iter().eq(of_rank(5)) && copy.into_iter().eq(of_rank(2)));
        let stats = world.runtime().stats();
        assert!(stats.largest_message <= MAX_MSG_SIZE as u64);
        assert_eq!(stats.nics.values().filter(|nic| nic.bytes_in > WORDS as u64).count(), 2);
    });
}

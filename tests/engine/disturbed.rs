//! Real fabrics in awkward surroundings: resets, cuts that heal, few descriptors, a rank that is killed.

use std::process::{Command, Output};
use std::time::Duration;

use farside::raw::Comm;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::on_both_fabrics;
use crate::support::{Job, Words, all_gather, open_descriptors, require};
use crate::traffic::{Traffic, shell};

on_both_fabrics!(
    connections_that_are_reset_are_made_again,
    connections_that_are_reset_for_good_lose_the_peer,
    the_soft_limit_on_descriptors_is_raised,
    an_origin_at_the_hard_limit_on_descriptors_names_it,
    a_target_at_the_hard_limit_on_descriptors_names_it,
    a_peer_that_never_answers_is_lost_with_each_nic_named,
    the_spare_takes_over_and_hands_back,
    a_pair_that_began_on_the_spare_moves_to_the_better_lane,
    a_rail_that_returns_is_used_again,
    the_only_rail_returns,
    one_bad_cable_leaves_the_rail_to_other_pairs,
    a_rail_with_a_wrong_mtu_stays_out,
    a_killed_rank_is_the_only_one_named,
);

const RESET: &str = "meta l4proto tcp reject with tcp reset";
const UNFILTER: &str = "nft delete table inet test";

/// A script that applies `rule` to what arrives at `nic`.
pub fn filter(nic: &str, rule: &str) -> String {
    format!(
        "nft 'add table inet test; add chain inet test in {{ type filter hook input priority 0; }}
         add rule inet test in iifname {nic} {rule}'"
    )
}

pub fn has_nftables() -> bool {
    require(Command::new("nft").arg("--version").output().is_ok(), "nftables")
}

fn job(fabric: &str, ranks: &[u32], rails: u32) -> Job {
    Job::on_hosts(ranks).rails(rails).setting("FARSIDE_FABRIC", fabric)
}

fn is_on(host: &str) -> bool {
    Job::is_running() && rustix::system::uname().nodename().to_bytes() == host.as_bytes()
}

/// What a job that had to fail has said.
fn errors(output: Output) -> String {
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !errors.contains("--timeout"), "{errors}");
    errors
}

fn connections_that_are_reset_are_made_again(fabric: &str) {
    if has_nftables() {
        job(fabric, &[2, 2], 1).run(|world| {
            let mut traffic = Traffic::between_halves(world);
            for _ in 0..3 {
                traffic.during(&format!(
                    "sleep 0.1; {}; sleep 0.3; {UNFILTER}",
                    filter("rail0", RESET)
                ));
            }
        });
    }
}

/// The refusals come from the peer's host, and yet are no sign of life.
fn connections_that_are_reset_for_good_lose_the_peer(fabric: &str) {
    if has_nftables()
        && let Some(output) =
            job(fabric, &[1, 1], 1).setting("FARSIDE_PEER_TIMEOUT", 3).output(|world| {
                Traffic::between_halves(world)
                    .during(&format!("{}; sleep 1000", filter("rail0", RESET)));
            })
    {
        let errors = errors(output);
        assert!(
            errors.contains("cannot be reached over rail0: its host has not answered for 3s"),
            "{errors}"
        );
    }
}

/// Rank 0 needs 4 descriptors for each of 8 peers. After its start, it is left with 6: too few even for one rail.
fn with_few_descriptors(fabric: &str, is_hard: bool, is_origin: bool) -> Option<Output> {
    let limit =
        |count| Rlimit { current: Some(count), maximum: Some(if is_hard { count } else { 1024 }) };
    if is_on("host1") && !is_hard {
        setrlimit(Resource::Nofile, limit(20)).unwrap();
    }
    job(fabric, &[1, 8], 4).setting("FARSIDE_PEER_TIMEOUT", 20).output(|world| {
        // UCX cannot wait for a limit that is lowered under it to be raised again.
        if world.rank() == 0 && (is_hard || fabric != "ucx") {
            setrlimit(Resource::Nofile, limit(open_descriptors() as u64 + 6)).unwrap();
        }
        let window = Words::allocate(world, 1);
        window.lock_all(Default::default()).unwrap();
        let targets = match (is_origin, world.rank()) {
            (true, 0) => 1..world.size(),
            (false, 1..) => 0..1,
            _ => 0..0,
        };
        targets.for_each(|target| _ = window.fetch(farside::Op::Sum, 1, target, 0));
        window.unlock_all().unwrap();
        world.barrier().unwrap();
        assert_eq!(all_gather(world, window.load(0)).iter().sum::<u64>(), 8);
    })
}

fn the_soft_limit_on_descriptors_is_raised(fabric: &str) {
    if let Some(output) = with_few_descriptors(fabric, false, false) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

fn names_the_limit(output: Option<Output>) {
    if let Some(errors) = output.map(errors) {
        assert!(
            errors.contains("open files (RLIMIT_NOFILE)") && errors.contains("ulimit -Hn"),
            "{errors}"
        );
    }
}

fn an_origin_at_the_hard_limit_on_descriptors_names_it(fabric: &str) {
    names_the_limit(with_few_descriptors(fabric, true, true));
}

fn a_target_at_the_hard_limit_on_descriptors_names_it(fabric: &str) {
    names_the_limit(with_few_descriptors(fabric, true, false));
}

/// On loopback the peer's address is this host's own. On the other NIC nothing arrives.
fn a_peer_that_never_answers_is_lost_with_each_nic_named(fabric: &str) {
    if !has_nftables() {
        return;
    }
    if is_on("host1") || is_on("host2") {
        shell(&filter("rail1", "drop"));
    }
    let job = job(fabric, &[1, 1], 2).setting("FARSIDE_NETMAP", "lo+rail1");
    if let Some(output) =
        job.setting("FARSIDE_PEER_TIMEOUT", 4).output(|world| world.barrier().unwrap())
    {
        let errors = errors(output);
        assert!(
            errors.contains("PeerLost") && errors.contains("cannot be reached over lo, rail1"),
            "{errors}"
        );
        assert!(errors.contains("(lo: ") && errors.contains("127.0.0.1"), "{errors}");
        assert!(errors.contains("; rail1: ") && errors.contains("10.77.1."), "{errors}");
    }
}

/// Each host's first rank has `rail0` and its second `rail1`, with the other as a spare.
fn with_spares(fabric: &str) -> Job {
    job(fabric, &[2, 2], 2).setting("FARSIDE_NETMAP", "rail0,rail1")
}

fn own_rail(world: &Comm) -> &'static str {
    ["rail0", "rail1"][world.rank() as usize % 2]
}

fn the_spare_takes_over_and_hands_back(fabric: &str) {
    with_spares(fabric).run(|world| {
        let mut traffic = Traffic::between_halves(world);
        traffic.during("sleep 0.1; ip link set rail1 down");
        traffic.until_carried_by(&["rail0"]);
        traffic.during("ip link set rail1 up");
        traffic.until_carried_by(&[own_rail(world)]);
    });
}

fn a_pair_that_began_on_the_spare_moves_to_the_better_lane(fabric: &str) {
    if !has_nftables() {
        return;
    }
    if is_on("host2") {
        shell(&filter("rail1", "drop"));
    }
    with_spares(fabric).run(|world| {
        let mut traffic = Traffic::between_halves(world);
        traffic.during(&format!("sleep 3; {UNFILTER}"));
        let received = || {
            let count = std::fs::read_to_string("/sys/class/net/rail1/statistics/rx_bytes");
            count.unwrap().trim().parse::<u64>().unwrap()
        };
        let before = received();
        traffic.until(|_| received() > before + (8 << 20));
    });
}

fn a_rail_that_returns_is_used_again(fabric: &str) {
    job(fabric, &[1, 1], 2).run(|world| {
        let mut traffic = Traffic::between_halves(world);
        traffic.until_carried_by(&["rail0", "rail1"]);
        let descriptors = open_descriptors();
        for rail in ["rail0", "rail1", "rail0"] {
            traffic.during(&format!(
                "sleep 0.1; ip link set {rail} down; sleep 1; ip link set {rail} up"
            ));
            traffic.until_carried_by(&["rail0", "rail1"]);
        }
        assert!(open_descriptors() <= descriptors + 6, "the tries to connect have leaked");
    });
}

/// It is out for longer than the kernel keeps a connection.
fn the_only_rail_returns(fabric: &str) {
    job(fabric, &[1, 1], 1).run(|world| {
        Traffic::between_halves(world)
            .during("sleep 0.1; ip link set rail0 down; sleep 9; ip link set rail0 up");
    });
}

fn one_bad_cable_leaves_the_rail_to_other_pairs(fabric: &str) {
    job(fabric, &[1, 1, 1], 2).run(|world| {
        // Each rank has lanes to the last, whose cable fails.
        Traffic::new(world, (world.rank() + 1) % 3)
            .during("sleep 0.1; ip link set rail0 down; sleep 0.5");
        let mut traffic = Traffic::new(world, [1, 0, 2][world.rank() as usize]);
        traffic.until_carried_by(if world.rank() < 2 { &["rail0", "rail1"] } else { &[] });
    });
}

fn a_rail_with_a_wrong_mtu_stays_out(fabric: &str) {
    if has_nftables() {
        job(fabric, &[1, 1], 2).run(|world| {
            let mut traffic = Traffic::between_halves(world);
            traffic.during(&format!("{}; sleep 1", filter("rail1", "meta length gt 1000 drop")));
            traffic.until_carried_by(&["rail0"]);
            let failovers = world.runtime().stats().failovers;
            traffic.during("sleep 2");
            assert_eq!(world.runtime().stats().failovers, failovers);
        });
    }
}

fn a_killed_rank_is_the_only_one_named(fabric: &str) {
    let output = job(fabric, &[2, 2], 2).output(|world| {
        let mut traffic = Traffic::between_halves(world);
        traffic.during("true");
        // Its agent, and so the launcher, learns of it only when its peers have had time to notice.
        let (rank, agent) = (std::process::id(), std::os::unix::process::parent_id());
        traffic.during(&format!(
            "sleep 0.1; kill -STOP {agent}; kill -KILL {rank}; sleep 1; kill -CONT {agent}"
        ));
        std::thread::sleep(Duration::from_secs(1000));
    });
    if let Some(errors) = output.map(errors) {
        assert_eq!(errors.trim(), "farside: rank 3 on host2 was killed by SIGKILL");
    }
}

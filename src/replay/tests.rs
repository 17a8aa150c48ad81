use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use farside_fabric::sim::{Config, Network};

use super::job::{Job, Outcome};
use super::rank;
use crate::Path;
use crate::part::testing::{block, start_over};
use crate::protocol::{Envelope, SendMode};

fn tuning(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

fn run(seed: u64) -> Outcome {
    let job = Job::new(seed);
    catch_unwind(AssertUnwindSafe(|| job.run()))
        .unwrap_or_else(|_| panic!("{}\nTEST_SEED={seed} repeats this failure", job.trace()))
}

/// Runs `TEST_SEEDS` seeds, or else prints the trace of `TEST_SEED`.
#[test]
fn every_seed_ends_with_exact_data_unless_no_lane_is_left() {
    if let Some(seed) = tuning("TEST_SEED") {
        return print!("{}", run(seed).trace);
    }
    let seeds = tuning("TEST_SEEDS").unwrap_or(300);
    let (mut paths, mut frames, mut with_failover, mut with_loss) = (BTreeSet::new(), 0, 0, 0);
    for Outcome { stats, has_lost_a_peer, .. } in (0..seeds).map(run) {
        paths.extend(stats.iter().flat_map(|stats| stats.paths.keys().copied()));
        frames += stats.iter().map(|stats| stats.messages_out).sum::<u64>();
        with_failover += u64::from(stats.iter().any(|stats| stats.failovers > 0));
        with_loss += u64::from(has_lost_a_peer);
    }
    println!(
        "{seeds} seeds passed, with {frames} frames; in {with_failover} a lane was taken out, \
         and {with_loss} ended with PeerLost where none was left"
    );
    assert!(paths.contains(&Path::Rdma) && paths.contains(&Path::ActiveMessage));
    assert!(with_failover > seeds / 4 && (1..seeds / 10).contains(&with_loss));
}

/// Under this seed, a cut swallows so many hellos that the only rail of a rank takes nothing more.
#[test]
fn a_rail_that_is_full_of_lost_work_recovers() {
    assert!(!run(9995).has_lost_a_peer);
}

#[test]
fn a_seed_gives_the_same_trace_twice_and_another_does_not() {
    for seed in 0..10 {
        // Another thread's memory lies elsewhere.
        assert_eq!(run(seed), std::thread::spawn(move || run(seed)).join().unwrap());
    }
    assert_ne!(run(0).trace, run(1).trace);
}

/// A step polls the rails, which over tcp is a system call that every finished wait would make.
#[test]
fn a_message_that_awaits_only_its_acknowledgement_needs_ticks_and_no_step() {
    start_over();
    let network = Network::new(Config { refuse: 0.0, ..Config::default() });
    let (_, ranks) = rank::start(&[0, 1], &network, 1, 1 << 20);
    let (peer, settle) = (ranks[0].meet(1), || {
        ranks.iter().cycle().take(400).for_each(|rank| (rank.step(), rank.run_errands()).0)
    });
    let needs = || ranks[0].call(|engine| (engine.needs_step(), engine.needs_tick()));
    settle();
    let envelope = Envelope { context: 1, source: 0, tag: 0 };
    ranks[0].call(|engine| engine.send(peer, envelope, block(&[7]).into(), SendMode::Standard));
    assert_eq!(needs(), (false, true));
    settle();
    assert!(needs() == (false, true) && !ranks[0].call(|engine| engine.is_drained()));
    for now in (0..20).map(Duration::from_millis) {
        ranks.iter().for_each(|rank| rank.call(|engine| engine.tick(now)));
        settle();
    }
    assert!(needs() == (false, false) && ranks[0].call(|engine| engine.is_drained()));
}

//! Draws a job from a seed, and runs its schedule.

use std::cell::{Cell, RefCell};
use std::fmt::{Arguments, Write};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use farside_fabric::sim::{Config, Network};
use fastrand::Rng;

use super::outages::Outages;
use super::program::{PART, Program, WINDOW};
use super::rank::{self, Rank, TICK, World};
use crate::memory::HostBlock;
use crate::part::{Part, testing};
use crate::{ErrorClass, Stats};

/// A job that has not ended by then hangs.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the programs have done to one rank's part, by their own account.
#[derive(Default)]
pub struct Ledger {
    /// The values that additions to its counter have fetched, and the additions under its lock.
    pub fetched: Vec<u64>,
    pub locked_additions: u64,
    pub has_writer: bool,
}

pub struct Job {
    pub ranks: Vec<Rank>,
    pub world: Arc<World>,
    pub memory: Vec<HostBlock>,
    pub parts: Vec<Part>,
    pub ledgers: Vec<RefCell<Ledger>>,
    /// The epochs of `lock_all` that are open.
    pub readers: Cell<u32>,
    /// The settings that every rank has.
    pub max_msg_size: usize,
    pub threshold: Option<usize>,
    network: Network,
    outages: Outages,
    trace: RefCell<String>,
    rng: Rng,
}

/// What a job has left behind.
#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub trace: String,
    pub stats: Vec<Stats>,
    /// Whether it has ended early, because two ranks had no lane left.
    pub has_lost_a_peer: bool,
}

/// Lets the rest of the job run until `ready` has a value.
pub async fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| ready().map_or(Poll::Pending, Poll::Ready)).await
}

impl Job {
    pub fn new(seed: u64) -> Self {
        testing::start_over();
        let mut rng = Rng::with_seed(seed);
        let mut hosts: Vec<_> = (0..rng.u32(2..=testing::COUNTERS)).map(|_| rng.u32(..4)).collect();
        hosts[1] = hosts[0] + 1;
        let (rails, is_dynamic) = (rng.u32(1..=3), rng.u8(..6) == 0);
        let max_msg_size = [256, 1001, 4096, 64 << 10, 1 << 20][rng.usize(..5)];
        // Without severing, what fails costs its rail, so the first must never fail.
        let severs = rng.u8(..8) > 0;
        let mut rarely =
            |most: f64| if severs && rng.u8(..3) == 0 { most * rng.f64() } else { 0.0 };
        let config = Config {
            fail: rarely(0.02),
            forget: rarely(0.01),
            severs,
            first_spare: rng.u32(1..=3),
            seed,
            local_registration: rng.bool(),
            emulated: rng.bool(),
            refuse: 0.3 * rng.f64(),
            lose: if rng.bool() { 0.05 * rng.f64() } else { 0.0 },
            repeat: if rng.bool() { 0.2 * rng.f64() } else { 0.0 },
            ..Config::default()
        };
        let network = Network::new(config);
        let (world, ranks) = rank::start(&hosts, &network, rails, max_msg_size);
        let memory: Vec<_> = hosts.iter().map(|_| testing::block(&vec![0; PART])).collect();
        let parts: Vec<_> = memory.iter().map(|&block| testing::part(block, is_dynamic)).collect();
        ranks.iter().for_each(|rank| rank.expose(WINDOW, &parts, PART));
        let may_be_fatal = severs && rng.u8(..16) == 0;
        let outages = Outages::draw(&mut rng, &network, hosts.len(), !severs, may_be_fatal);
        let trace =
            format!("hosts {hosts:?}, {rails} rails of {max_msg_size} bytes, {config:?}\n").into();
        let (ledgers, readers) = (hosts.iter().map(|_| RefCell::default()).collect(), Cell::new(0));
        let threshold = rng.bool().then(|| 1 << rng.u8(..12));
        Self {
            ranks,
            world,
            memory,
            parts,
            ledgers,
            readers,
            max_msg_size,
            threshold,
            network,
            outages,
            trace,
            rng,
        }
    }

    /// Adds a line to the trace, with the time and the number of messages so far.
    pub fn note(&self, rank: u32, event: Arguments<'_>) {
        let (now, messages) = (self.world.now(), self.network.messages());
        writeln!(self.trace.borrow_mut(), "{now:>12.3?} {messages:>6} rank {rank}: {event}")
            .unwrap();
    }

    pub fn trace(&self) -> String {
        self.trace.borrow().clone()
    }

    /// # Panics
    /// If a byte is wrong, a lock is shared, an engine fails although it has a lane, or the job hangs.
    pub fn run(&self) -> Outcome {
        let mut rng = self.rng.clone();
        let programs: Vec<_> =
            (0..self.ranks.len() as u32).map(|rank| Program::new(self, rank, rng.fork())).collect();
        let mut threads: Vec<_> = programs.iter().map(Program::threads).collect();
        // When each rank runs again, and when it ticks.
        let mut due = vec![[Duration::ZERO; 2]; self.ranks.len()];
        while threads.iter().any(|threads| !threads.is_empty()) {
            self.pass_time(rng.u64(50..300));
            for _ in 0..self.ranks.len() {
                let (index, now) = (rng.usize(..self.ranks.len()), self.world.now());
                let (rank, [runs, ticks]) = (&self.ranks[index], &mut due[index]);
                if rng.u16(..2000) == 0 {
                    *runs = now + Duration::from_millis(rng.u64(..40));
                }
                if now < *runs {
                    continue;
                }
                let context = &mut Context::from_waker(Waker::noop());
                threads[index].retain_mut(|thread| {
                    rng.u8(..4) == 0 || thread.as_mut().poll(context).is_pending()
                });
                (0..rng.u8(1..6)).for_each(|_| rank.step());
                if now >= *ticks && rank.call(|engine| engine.is_busy()) {
                    *ticks = now + TICK;
                    rank.call(|engine| engine.tick(now));
                }
                if rng.bool() {
                    rank.run_errands();
                }
                if self.has_lost_a_peer(index) {
                    return self.outcome(true);
                }
            }
        }
        // What is still on its way gets the chance to land.
        while self.network.has_late_requests() {
            self.ranks.iter().for_each(|rank| {
                rank.step();
                rank.call(|engine| _ = engine.arm(&mut Vec::new()));
                rank.run_errands();
            });
        }
        programs.iter().for_each(Program::check_at_the_end);
        self.outcome(false)
    }

    fn has_lost_a_peer(&self, rank: usize) -> bool {
        let Some(error) = self.ranks[rank].failure() else { return false };
        self.note(rank as u32, format_args!("{error}"));
        let is_named =
            |peer: &usize| error.to_string().starts_with(&format!("rank {peer} cannot be reached"));
        let peer = (0..self.ranks.len()).find(is_named).expect("the error names a peer");
        assert!(
            error.class() == ErrorClass::PeerLost && self.outages.part([rank, peer]),
            "a lane was left"
        );
        true
    }

    fn outcome(&self, has_lost_a_peer: bool) -> Outcome {
        assert_eq!(self.network.violations(), [""; 0]);
        let stats = self.ranks.iter().map(|rank| rank.call(|engine| engine.stats())).collect();
        Outcome { trace: self.trace(), stats, has_lost_a_peer }
    }

    fn pass_time(&self, microseconds: u64) {
        let before = self.world.now();
        assert!(before < PATIENCE, "the job hangs");
        self.world.microseconds.fetch_add(microseconds, Relaxed);
        for (place, is_cut) in self.outages.apply(before..self.world.now(), &self.network) {
            let change = if is_cut { "is cut" } else { "is restored" };
            writeln!(self.trace.borrow_mut(), "{before:>12.3?} {place:?} {change}").unwrap();
        }
    }
}

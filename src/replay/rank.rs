//! A rank without a process: an engine, and stand-ins for its lock, its clock and its launcher.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use farside_fabric::shm::{Heap, Mailbox, OnFork};
use farside_fabric::sim::Network;
use farside_fabric::transport::Transport;

use crate::Result;
use crate::engine::{Contact, Engine, Errands, Membership, Surroundings};
use crate::link::{LinkConfig, PeerId, Seat, Timeouts};
use crate::part::Part;
use crate::path::{Card, Rails, Registration, Tally};
use crate::protocol::{Descriptor, Exposure, Neighbour, parent_of};
use crate::settings::Settings;

pub const SECRET: u64 = 0x5ec2e7;
pub const TICK: Duration = Duration::from_millis(1);
const TIMEOUTS: Timeouts =
    Timeouts { rail: Duration::from_millis(80), peer: Duration::from_secs(2), tick: TICK };

/// What all the ranks of a job share.
pub struct World {
    pub hosts: Vec<u32>,
    mailboxes: Vec<Arc<Mailbox>>,
    cards: Vec<Vec<Card>>,
    pub microseconds: AtomicU64,
}

impl World {
    pub fn now(&self) -> Duration {
        Duration::from_micros(self.microseconds.load(Relaxed))
    }

    /// The ranks on the host of `rank`.
    pub fn neighbours(&self, rank: u32) -> Vec<u32> {
        let host = self.hosts[rank as usize];
        (0..).zip(&self.hosts).filter_map(|(rank, &its)| (its == host).then_some(rank)).collect()
    }
}

struct Process {
    rank: u32,
    world: Arc<World>,
    is_locked: AtomicBool,
}

impl Surroundings for Process {
    fn wall_clock(&self) -> Duration {
        self.world.now()
    }

    fn look_up(&self, rank: u32) -> Result<Contact> {
        assert!(!self.is_locked.load(Relaxed), "a look-up under the lock");
        let seat = |rank: u32| {
            let index = self.world.neighbours(self.rank).binary_search(&rank).ok()?;
            Some(Seat { mailbox: Arc::clone(&self.world.mailboxes[rank as usize]), index })
        };
        Ok(match seat(self.rank).zip(seat(rank)) {
            Some((ours, theirs)) => Contact::Neighbour(ours, theirs),
            None => Contact::Remote(self.world.cards[rank as usize].clone()),
        })
    }

    fn met_remote(&self) {}

    fn check_descriptors(&self, _: bool) -> Result<()> {
        Ok(())
    }

    fn warn(&self, _: std::fmt::Arguments<'_>) {}
}

pub struct Rank {
    engine: RefCell<Engine>,
    process: Arc<Process>,
    errands: RefCell<Vec<Errands>>,
    registrations: RefCell<Vec<Arc<Registration>>>,
}

/// Starts a rank on each of `hosts`, with so many `rails`. No message exceeds `max_msg_size`.
pub fn start(
    hosts: &[u32],
    network: &Network,
    rails: u32,
    max_msg_size: usize,
) -> (Arc<World>, Vec<Rank>) {
    thread_local! {
        static HEAP: Arc<Heap> = Heap::new(OnFork::Share).expect("a heap");
    }
    let rail = |index| Box::new(network.rail(index)) as Box<dyn Transport>;
    // What a cache holds depends on where memory lies, which no seed repeats.
    let settings =
        Settings { max_msg_size: Some(max_msg_size), registration_cache: 0, ..Settings::default() };
    let open = |_| Rails::new((0..rails).map(rail).collect(), &settings);
    let mailbox =
        |_| Arc::new(HEAP.with(|heap| Mailbox::create(heap, hosts.len())).expect("a mailbox"));
    let mut rails: Vec<_> = hosts.iter().map(open).collect();
    let world = Arc::new(World {
        hosts: hosts.into(),
        mailboxes: hosts.iter().map(mailbox).collect(),
        cards: rails.iter_mut().map(Rails::cards).collect(),
        microseconds: 0.into(),
    });
    let rank = |(rank, rails)| {
        let link = LinkConfig { rank, secret: SECRET, max_msg_size, timeouts: TIMEOUTS };
        let (size, neighbours) = (hosts.len() as u32, world.neighbours(rank).into());
        let process =
            Arc::new(Process { rank, world: Arc::clone(&world), is_locked: false.into() });
        let inbox = world.mailboxes[rank as usize].reader();
        let engine = Engine::new(
            Membership { link, size, neighbours, tick: TICK, fallback: None },
            rails,
            inbox,
            process.clone(),
        );
        Rank {
            engine: engine.into(),
            process,
            errands: RefCell::default(),
            registrations: RefCell::default(),
        }
    };
    let ranks = (0..).zip(rails).map(rank).collect();
    (world, ranks)
}

impl Rank {
    /// Makes one call under the lock. Its errands wait for [`run_errands`](Self::run_errands).
    pub fn call<R>(&self, call: impl FnOnce(&mut Engine) -> R) -> R {
        let engine = &mut *self.engine.borrow_mut();
        self.process.is_locked.store(true, Relaxed);
        let result = call(engine);
        engine.book();
        if engine.settle() {
            self.errands.borrow_mut().extend(engine.take_errands());
        }
        self.process.is_locked.store(false, Relaxed);
        result
    }

    /// Makes progress. An engine that is not busy gets no ticks, so it prepares for a sleep.
    #[cfg(test)]
    pub fn step(&self) {
        self.call(|engine| {
            if !engine.progress() && !engine.is_busy() {
                let _ = engine.arm(&mut Vec::new());
            }
        });
    }

    pub fn run_errands(&self) {
        for mut errands in self.errands.take() {
            errands.run();
            self.call(|engine| engine.resume(errands));
        }
    }

    /// Why its engine has stopped, if it has.
    #[cfg(test)]
    pub fn failure(&self) -> Option<crate::Error> {
        self.call(|engine| engine.has_failed()).then(|| self.run_errands())?;
        self.call(|engine| engine.failure().cloned())
    }

    pub fn meet(&self, rank: u32) -> PeerId {
        let contact = self.process.look_up(rank).expect("every rank is known");
        self.call(|engine| engine.add_peer(rank, contact))
    }

    /// Serves this rank's one of `parts`, which are [for tests](crate::part::testing). One that has no
    /// size is dynamic, and has its first `attached` bytes attached.
    pub fn expose(&self, window: u64, parts: &[Part], attached: usize) {
        let Process { rank, world, .. } = &*self.process;
        let (part, neighbours) = (parts[*rank as usize], world.neighbours(*rank));
        let (extent, is_dynamic) = (part.extent(), part.extent().size == 0);
        let mut nics = self.call(Engine::lend_nics).expect("no errand has them");
        // SAFETY: the memory of such a part is never freed.
        let registration = unsafe { nics.expose(&part, is_dynamic) }.expect("it is registered");
        let keys = registration.as_ref().map(|it| it.keys().into()).unwrap_or_default();
        self.registrations.borrow_mut().extend(registration);
        let neighbour = |&rank: &u32| Neighbour {
            control: *parts[rank as usize].control(),
            mailbox: Arc::clone(&world.mailboxes[rank as usize]),
        };
        let exposure = Exposure {
            part,
            is_dynamic,
            descriptor: Descriptor { extent, keys },
            neighbours: neighbours.iter().map(neighbour).collect(),
            leader: neighbours[0],
            parent: parent_of(neighbours[0]),
            declare: None,
        };
        self.call(|engine| {
            engine.take_back(nics);
            engine.expose(window, exposure, Arc::new(Tally::new([].into())));
            if let Some(regions) = engine.server().regions(window) {
                regions.attach(0, attached).expect("nothing is attached");
            }
        });
    }
}

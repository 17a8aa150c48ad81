//! The engine: one of each part of the protocol, and the routing of events between them.
//!
//! Each pair of ranks shares one reliable, ordered [link](crate::link) of records. Order is what keeps
//! the rest simple: a lock, its operations and the unlock can travel together, accumulates cannot
//! overtake each other, and an acknowledgement means "applied".
//!
//! Its owner keeps it behind one lock, and nothing slow runs under that. A look-up with the launcher,
//! a registration, and a copy by the kernel or a GPU are [errands](errands), which the owner runs after
//! unlocking. Mapped operations never come here.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use farside_fabric::shm::Reader;
use farside_fabric::transport::Armed;
use rustc_hash::FxHashMap;

use crate::link::{LinkConfig, Links, PeerId, Seat};
use crate::path::{
    Card, CrossFetches, Grants, Notices, Rails, Rdma, RdmaContext, Recovery, Repair, Sender,
    Streams, Tally,
};
use crate::plan::Heat;
use crate::protocol::{LayoutCache, Matcher, Origin, Outbox, Server};
use crate::{Error, Result, Stats};

mod calls;
mod errands;
mod inbound;
mod offers;

#[cfg(any(test, fuzzing))]
pub use errands::Errands;
use errands::{Errand, NicErrand};

/// The shortest turn of a recall between hosts, in ticks.
const TURN_TICKS: u32 = 8;

/// How another rank is reached.
pub enum Contact {
    /// This rank's seat, and the neighbour's.
    Neighbour(Seat, Seat),
    Remote(Vec<Card>),
}

/// All that an engine needs from its process, besides rails and a mailbox.
pub trait Surroundings: Send + Sync {
    fn wall_clock(&self) -> Duration;
    /// Asks the launcher about a rank of the job. The engine is not locked.
    fn look_up(&self, rank: u32) -> Result<Contact>;
    /// A rank on another host has got a link, so it will open no further connection unasked.
    fn met_remote(&self);
    /// This rank has had to queue for the lock of `rank`, which is on another host.
    fn lock_was_taken(&self, _window: u64, _rank: u32) {}
    /// Fails if the process has been out of descriptors for a while, and a connection needs one. One of
    /// this rank's own may if it `is_unanswered`.
    fn check_descriptors(&self, is_unanswered: bool) -> Result<()>;
    fn warn(&self, message: std::fmt::Arguments<'_>);
}

/// A rank's place in its job.
pub struct Membership {
    pub link: LinkConfig,
    pub size: u32,
    /// The ranks on this host, by seat.
    pub neighbours: Box<[u32]>,
    pub tick: Duration,
    /// Why it has no rail on its host's RDMA devices, if there are any.
    pub fallback: Option<String>,
}

pub struct Engine {
    /// First, so that the rails close before the memory that they use is freed.
    rails: Rails,
    links: Links,
    origin: Origin,
    server: Server,
    matcher: Matcher,
    outbox: Outbox,
    layouts: LayoutCache,
    streams: Streams,
    cross_fetches: CrossFetches,
    /// Of this rank's own memory.
    heat: Heat,
    rdma: Rdma,
    grants: Grants,
    recovery: Recovery,
    /// It is away while a letter is being applied.
    inbox: Option<Reader>,
    membership: Membership,
    surroundings: Arc<dyn Surroundings>,
    /// The counters of live windows, and the sums of all earlier ones.
    tallies: FxHashMap<u64, Arc<Tally>>,
    totals: Stats,
    errands: Vec<Errand>,
    nic_errands: Vec<NicErrand>,
    /// Whoever is out on errands, or has the NICs, holds a clone.
    absence: Arc<()>,
    /// Whether an errand must return before anything more is received.
    is_paused: bool,
    /// The job is ending, so peers may close their rails at any time.
    expects_losses: bool,
    failure: Option<Error>,
}

impl Engine {
    pub fn new(
        membership: Membership,
        rails: Rails,
        inbox: Reader,
        surroundings: Arc<dyn Surroundings>,
    ) -> Self {
        Self {
            rails,
            links: Links::new(membership.link),
            origin: Origin::default(),
            server: Server::new(
                membership.link.rank,
                membership.size,
                TURN_TICKS * membership.tick,
            ),
            matcher: Matcher::default(),
            outbox: Outbox::default(),
            layouts: LayoutCache::default(),
            streams: Streams::default(),
            cross_fetches: CrossFetches::default(),
            heat: Heat::default(),
            rdma: Rdma::default(),
            grants: Grants::default(),
            recovery: Recovery::new(
                membership.link.timeouts,
                Notices::new(membership.link.rank, membership.fallback.clone()),
            ),
            inbox: Some(inbox),
            membership,
            surroundings,
            tallies: FxHashMap::default(),
            totals: Stats::default(),
            errands: Vec::new(),
            nic_errands: Vec::new(),
            absence: Arc::default(),
            is_paused: false,
            expects_losses: false,
            failure: None,
        }
    }

    /// The peer with this rank in the job, if it has been met.
    #[inline(always)]
    pub fn find_peer(&self, rank: u32) -> Option<PeerId> {
        self.links.find(rank)
    }

    /// Opens the link to a rank that has been [looked up](Surroundings::look_up), unless it has one.
    pub fn add_peer(&mut self, rank: u32, contact: Contact) -> PeerId {
        self.find_peer(rank).unwrap_or_else(|| match contact {
            Contact::Neighbour(ours, theirs) => self.links.add_neighbour(rank, ours, theirs),
            Contact::Remote(cards) => {
                let specs: Vec<_> = cards.iter().map(|card| card.spec).collect();
                let peer = self.links.add_remote(rank, self.rails.infos(), &specs);
                self.rails.introduce(peer, cards);
                for rail in 0..self.rails.infos().len() as u16 {
                    if self.rails.why_closed(rail).is_some() {
                        self.repair(|repair| repair.close_lanes(peer, rail));
                    }
                }
                self.surroundings.met_remote();
                peer
            }
        })
    }

    /// Sends what is batched, and handles a bounded amount of what has arrived. Returns whether
    /// anything happened.
    pub fn progress(&mut self) -> bool {
        if self.has_failed() {
            return false;
        }
        self.outbox.end_burst();
        let sent = self.pump();
        let arrived = self.read_inbox() | self.poll_rails();
        let served = self.server.has_work() && self.advance_server();
        if arrived {
            self.pump();
        }
        sent | arrived | served
    }

    /// Sends all that can be sent. Returns whether anything that had been held back left.
    #[inline(always)]
    fn pump(&mut self) -> bool {
        !self.links.active().is_empty() && self.pump_active()
    }

    /// Rings the doorbells and sends the packets that the links have ready.
    #[inline(always)]
    fn flush_links(&mut self) {
        if self.links.has_news() {
            self.links.flush(&mut self.rails);
        }
    }

    fn pump_active(&mut self) -> bool {
        let (mut worked, mut index) = (false, 0);
        while let Some(&peer) = self.links.active().get(index) {
            worked |= self.links.transmit(peer, &mut self.rails) | self.advance_transfers(peer);
            self.links.seal(peer, false);
            index += usize::from(!self.dismiss(index));
        }
        self.flush_links();
        worked
    }

    /// Takes the peer at `index` off the active list, unless a step could do something for it. Returns whether it did.
    ///
    /// A peer that merely owes an acknowledgement is left to the ticks. Otherwise each step would visit it,
    /// and each wait that is already over would poll the rails.
    #[inline(always)]
    fn dismiss(&mut self, index: usize) -> bool {
        let peer = self.links.active()[index];
        let link = &self.links[peer];
        if link.has_output() || !self.streams.is_idle(peer) || self.rdma.has_transfers(peer) {
            return false;
        }
        match link.ring().is_some() && self.rdma.is_idle(peer) {
            true => self.links.deactivate(index),
            false => self.links.park(index),
        }
        true
    }

    /// Issues as much of the transfers to `peer` as there is room for. Returns whether there was any.
    #[inline(always)]
    fn advance_transfers(&mut self, peer: PeerId) -> bool {
        // Once the engine has failed, their buffers may be gone.
        let streamed =
            !self.streams.is_idle(peer) && !self.has_failed() && self.advance_streams(peer);
        streamed | (self.rdma.has_transfers(peer) && !self.has_failed() && self.advance_rdma(peer))
    }

    fn advance_rdma(&mut self, peer: PeerId) -> bool {
        let (rdma, mut context) = self.rdma();
        rdma.advance(peer, &mut context)
    }

    #[inline(always)]
    fn rdma(&mut self) -> (&mut Rdma, RdmaContext<'_>) {
        let Self { rdma, origin, links, rails, .. } = self;
        (rdma, RdmaContext { origin, links, rails })
    }

    fn advance_streams(&mut self, peer: PeerId) -> bool {
        self.links.set_streaming(peer, true);
        let mut moved = false;
        loop {
            let (mut sender, streams) = self.sender();
            let advanced = sender.advance(streams, peer);
            self.flush_links();
            match advanced {
                Ok(true) => moved = true,
                Ok(false) => break,
                Err(pack) => {
                    break self.later(
                        move || pack.run(),
                        move |engine, bytes| engine.streams.take_packed(peer, bytes),
                    );
                }
            }
        }
        self.links.set_streaming(peer, false);
        moved
    }

    #[inline(always)]
    fn sender(&mut self) -> (Sender<'_>, &mut Streams) {
        (
            Sender { origin: &mut self.origin, layouts: &mut self.layouts, links: &mut self.links },
            &mut self.streams,
        )
    }

    /// Whether `peer` needs neither progress nor ticks.
    fn is_idle(&self, peer: PeerId) -> bool {
        self.links[peer].is_idle()
            && self.streams.is_idle(peer)
            && self.rdma.is_idle(peer)
            && !self.rails.is_probing(peer)
    }

    /// Does the work that is due when a steady clock reads `now`. It is called about once a tick while
    /// the engine is busy.
    pub fn tick(&mut self, now: Duration) {
        self.server.tick();
        self.rails.tick();
        while let Some(peer) = self.links.unpark() {
            if !self.is_idle(peer) {
                self.links.activate(peer);
            }
        }
        let mut is_unanswered = false;
        for index in 0..self.links.active().len() {
            let peer = self.links.active()[index];
            // While nothing is received, silence says nothing.
            if self.has_failed() || self.is_suspended() {
                return;
            }
            self.rdma.tick(peer, now, &mut self.links);
            for finding in self.links.tick(peer, now, &mut self.rails) {
                self.repair(|repair| repair.heed(peer, finding));
            }
            match self.links[peer].channel().is_some_and(|channel| channel.is_silent()) {
                true => is_unanswered = true,
                false => self.rails.end_probes(peer),
            }
        }
        if !self.rails.infos().is_empty() && self.recover() && self.recovery.begin_audit(now) {
            let descriptors = self.surroundings.check_descriptors(is_unanswered);
            self.repair(|repair| descriptors.and_then(|()| repair.audit()));
        }
    }

    /// Sees to what has failed on the rails, unless they are lent. Returns whether it could.
    #[inline(never)]
    fn recover(&mut self) -> bool {
        let can = self.rails.nics().is_some() && !self.has_failed();
        if can && (self.rails.has_faults() || self.recovery.has_work()) {
            self.repair(|repair| repair.advance());
        }
        can
    }

    fn repair(&mut self, work: impl FnOnce(&mut Repair<'_>) -> Result<()>) {
        let (rdma, mut context) = self.rdma();
        rdma.close_ways();
        rdma.promote(&mut context);
        let Self { recovery, links, rails, rdma, origin, .. } = self;
        let outcome = work(&mut Repair { recovery, links, rails, rdma, origin });
        let lines = self.recovery.notices.take_lines();
        match outcome {
            _ if self.expects_losses => {}
            Ok(()) => lines.iter().for_each(|line| self.surroundings.warn(format_args!("{line}"))),
            Err(error) => self.fail(error),
        }
    }

    /// Carries out what the last calls have left to do. It comes before every unlocking, and returns
    /// whether the owner must look at the [errands](Self::take_errands) and the [failure](Self::failure).
    #[inline(always)]
    pub fn settle(&mut self) -> bool {
        self.flush_links();
        if self.links.active().last().is_some_and(|&last| !self.links[last].has_batch()) {
            self.release_last_peer();
        }
        self.has_errands() || self.has_failed()
    }

    /// Spares the next wait a step, if a call has left its peer with nothing to do.
    #[inline(never)]
    fn release_last_peer(&mut self) {
        self.dismiss(self.links.active().len() - 1);
    }

    /// Whether there is work that no incoming message will trigger.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.needs_step() || self.needs_tick()
    }

    /// Whether some of that cannot wait for a tick.
    #[inline(always)]
    pub fn needs_step(&self) -> bool {
        (!self.links.active().is_empty() || self.server.is_busy() || self.is_suspended())
            && !self.has_failed()
    }

    /// Whether some peer is left to the next tick.
    #[inline(always)]
    pub fn needs_tick(&self) -> bool {
        !self.links.parked().is_empty() && !self.has_failed()
    }

    /// Whether it cannot receive until some thread has returned from an errand.
    #[inline(always)]
    pub fn is_suspended(&self) -> bool {
        self.is_paused || self.rails.nics().is_none()
    }

    /// Whether work is held up by something that raises no event when it clears.
    pub fn is_stalled(&self) -> bool {
        let waits_for_room = |&peer: &PeerId| {
            self.links[peer]
                .ring()
                .is_some_and(|ring| ring.is_backed_up() || !self.streams.is_idle(peer))
        };
        !self.has_failed()
            && (self.is_suspended() || self.links.active().iter().any(waits_for_room))
    }

    /// Prepares the rails for a sleep, and adds their descriptors to `watched`.
    pub fn arm(&mut self, watched: &mut Vec<RawFd>) -> Armed {
        if self.is_suspended() { Armed::Nap } else { self.rails.arm(watched) }
    }

    /// Tells every peer what it has not been told, and asks for every missing acknowledgement.
    pub fn begin_draining(&mut self) {
        for peer in self.links.peers() {
            self.rdma.report(peer, &mut self.links);
            if self.links[peer].channel().is_some() {
                self.links.ask_receipt(peer, self.links[peer].mark());
            }
        }
    }

    /// Whether everything that this rank has sent is sure to be applied.
    pub fn is_drained(&self) -> bool {
        let is_drained = |&peer| self.links[peer].is_drained() && !self.rdma.has_transfers(peer);
        let mut peers = self.links.active().iter().chain(self.links.parked());
        !self.origin.has_operations() && self.cross_fetches.is_empty() && peers.all(is_drained)
    }

    /// Whether every message that has reached this rank, and has a receive, is in its buffer.
    pub fn has_fetched_all(&self) -> bool {
        let has_read_all = self.inbox.as_ref().is_some_and(|inbox| inbox.peek().is_none());
        let is_home = !self.has_errands() && Arc::strong_count(&self.absence) == 1;
        has_read_all && is_home && !self.origin.has_operations() && self.cross_fetches.is_empty()
    }

    /// Tells of the lanes that are still out. From now on, one that fails is no news.
    pub fn expect_losses(&mut self) {
        self.repair(|Repair { recovery, links, rails, .. }| {
            links.peers().for_each(|peer| recovery.notices.review(peer, links, rails));
            Ok(())
        });
        self.expects_losses = true;
    }

    /// Stops the engine, so that no buffer is touched after an error.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.rdma.close_ways();
        self.failure.get_or_insert(error);
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether it has stopped while a neighbour may write to a buffer. That cannot be called off.
    pub fn has_failed_mid_copy(&self) -> bool {
        self.has_failed() && self.cross_fetches.are_pushed()
    }

    /// Why it has stopped, once nothing touches a buffer any more. Only then may waits end.
    pub fn failure(&mut self) -> Option<&Error> {
        let failure = self.failure.as_ref()?;
        self.errands.clear();
        self.nic_errands.clear();
        self.rails.close();
        Arc::get_mut(&mut self.absence).map(|()| failure)
    }

    /// Adds the counters of one window to `stats`.
    pub fn add_window_stats(&self, window: u64, stats: &mut Stats) {
        self.tallies.get(&window).into_iter().for_each(|tally| tally.add_to(stats));
        self.origin.add_stats(window, &self.links, stats);
    }

    pub fn stats(&self) -> Stats {
        let (messages_out, longest_frame) = self.links.counts();
        let largest_message = longest_frame.max(self.rdma.longest()) as u64;
        let mut stats = Stats { messages_out, largest_message, ..self.totals.clone() };
        self.tallies.keys().for_each(|&window| self.add_window_stats(window, &mut stats));
        stats.rdma_out += self.rdma.message_reads();
        self.rails.add_stats(&mut stats);
        self.recovery.notices.add_stats(&mut stats);
        stats
    }
}

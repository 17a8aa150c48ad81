//! Moves the work of lanes that have failed, and makes sure that none of it lands late.
//!
//! Frames are simply sent again. RDMA is first fenced off by three records: each rank severs its end of
//! the lane and shuts out the other's, and starts no RDMA to its peer until it has heard that the peer
//! has done so. Only where a transport cannot sever one connection is its whole rail closed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use farside_fabric::transport::{Flow, Severed};

use super::flight::{Cargo, Flight};
use super::notices::{self, Notices};
use super::rails::Fault;
use super::{RailEvent, Rails, Rdma};
use crate::link::{Channel, Finding, Lane, Links, Packet, PeerId, Sensors, State, Timeouts};
use crate::protocol::Origin;
use crate::wire::{Step, ToPath};
use crate::{Error, Result};

/// The audits of what is in flight within the rail timeout.
const AUDITS: u32 = 4;
/// A piece that has failed so often, and for the peer timeout, will never arrive.
const HOPELESS: u32 = 4;

/// A step that the peer has taken towards severing a lane.
struct Severing {
    peer: PeerId,
    lane: Lane,
    step: Step,
    theirs: Option<Severed>,
    /// What this end has severed in turn, once it has.
    ours: Option<Severed>,
    /// The last audit before it came.
    audit: u32,
}

pub struct Recovery {
    timeouts: Timeouts,
    severings: Vec<Severing>,
    /// Their number so far is a clock that stops while this rank does.
    audits: u32,
    next_audit: Duration,
    /// The rail of NIC atomics. One that is given up cannot be sent again, so its lanes get every chance.
    pub atomic_rail: Option<u16>,
    pub notices: Notices,
}

impl Recovery {
    pub fn new(timeouts: Timeouts, notices: Notices) -> Self {
        Self {
            timeouts,
            severings: Vec::new(),
            audits: 0,
            next_audit: Duration::ZERO,
            atomic_rail: None,
            notices,
        }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.severings.is_empty()
    }

    /// Takes a [`ToPath::Sever`], for [`Repair::advance`] to see to.
    pub fn take_step(&mut self, peer: PeerId, lane: Lane, step: Step, severed: Option<u32>) {
        let theirs = severed.map(Severed);
        self.severings.push(Severing { peer, lane, step, theirs, ours: None, audit: self.audits });
    }

    /// Returns whether an [audit](Repair::audit) is due.
    pub fn begin_audit(&mut self, now: Duration) -> bool {
        let is_due = now >= self.next_audit;
        if is_due {
            (self.audits, self.next_audit) = (self.audits + 1, now + self.audit_interval());
        }
        is_due
    }

    fn audit_interval(&self) -> Duration {
        self.timeouts.rail.min(self.timeouts.peer) / AUDITS
    }

    /// Whether so many audits take the peer timeout.
    fn is_too_long(&self, audits: u32) -> bool {
        audits * self.audit_interval() >= self.timeouts.peer
    }
}

/// The recovery, with all that it acts on. An error means that a peer is lost.
pub struct Repair<'a> {
    pub recovery: &'a mut Recovery,
    pub links: &'a mut Links,
    pub rails: &'a mut Rails,
    pub rdma: &'a mut Rdma,
    pub origin: &'a mut Origin,
}

impl Repair<'_> {
    /// Acts on what the watchdog of `peer` has found.
    pub fn heed(&mut self, peer: PeerId, finding: Finding) -> Result<()> {
        let timeout = self.recovery.timeouts.peer;
        tracing::debug!(rank = self.links[peer].rank(), ?finding);
        match finding {
            Finding::Silent(lane @ Lane { rail, peer_rail }) => {
                self.take_out(peer, lane, false);
                self.tell(peer, ToPath::LaneSilent { rail: peer_rail, peer_rail: rail });
            }
            Finding::Dead(lane) => {
                if self.recovery.atomic_rail == Some(lane.rail) || !self.try_to_sever(peer, lane) {
                    // What is stuck on it is left to the audits.
                    self.take_out(peer, lane, true);
                }
            }
            Finding::Degraded => self.recovery.notices.review(peer, self.links, self.rails),
            Finding::Unreachable => {
                return Err(self.loss(peer, &format!("its host has not answered for {timeout:?}")));
            }
            Finding::Undeliverable => {
                let cause = format!(
                    "it answers, but no data has reached it for {timeout:?}; check the MTU"
                );
                return Err(self.loss(peer, &cause));
            }
        }
        Ok(())
    }

    /// Moves the frames of `lane` to the others, until it answers again.
    pub fn take_out(&mut self, peer: PeerId, lane: Lane, is_severed: bool) {
        let channel = self.links.channel(peer);
        for flight in self.rails.in_flight().filter(|flight| flight.is_on(peer, lane)) {
            if let Cargo::Packet(packet) = &mut flight.cargo {
                channel.reclaim(packet);
            }
        }
        if channel.take_out(lane, is_severed) {
            self.recovery.notices.count_failover();
        }
        self.follow_lanes(peer);
    }

    fn follow_lanes(&mut self, peer: PeerId) {
        self.origin.replan(peer, self.links.channel(peer).costs());
        self.links.retire(peer, |op| self.origin.release(op));
        self.links.activate(peer);
    }

    /// Sends a record at once. Its acknowledgement makes up for any that were lost.
    fn tell(&mut self, peer: PeerId, head: ToPath) {
        self.links.send(peer, head, true);
        self.links.seal(peer, true);
    }

    fn send_step(&mut self, peer: PeerId, lane: Lane, step: Step, severed: Option<Severed>) {
        let (Lane { rail, peer_rail }, severed) = (lane, severed.map(|Severed(name)| name));
        self.tell(peer, ToPath::Sever { rail: peer_rail, peer_rail: rail, step, severed });
    }

    fn request(&mut self, peer: PeerId, lane: Lane, severed: Option<Severed>) {
        self.take_out(peer, lane, true);
        self.links.channel(peer).hold_rdma();
        self.send_step(peer, lane, Step::Request, severed);
    }

    fn try_to_sever(&mut self, peer: PeerId, lane: Lane) -> bool {
        let severed = self.rails.sever(peer, lane);
        severed.inspect(|_| self.request(peer, lane, severed)).is_some()
    }

    /// Severs `lane`, or else closes its rail.
    fn give_up(&mut self, peer: PeerId, lane: Lane) -> Result<()> {
        let is_closed = self.rails.why_closed(lane.rail).is_some();
        if is_closed || !self.try_to_sever(peer, lane) {
            self.request(peer, lane, None);
            self.close(lane.rail, notices::reason(peer, lane, self.links, self.rails))?;
        }
        Ok(())
    }

    /// Sees to the rails' faults and to the peers' steps. The NICs are here, and no message is out.
    pub fn advance(&mut self) -> Result<()> {
        while let Some(fault) = self.rails.take_fault() {
            match fault {
                Fault::Frame(peer, lane) => self.take_out(peer, lane, false),
                Fault::Piece { peer, lane, mut piece, is_severed } => {
                    let (audits, (count, first)) = (self.recovery.audits, piece.failures);
                    piece.failures = (count + 1, if count == 0 { audits } else { first });
                    if count >= HOPELESS && self.recovery.is_too_long(audits - first) {
                        return Err(self.loss(peer, "RDMA to it fails again and again"));
                    }
                    self.rdma.take_back(peer, lane, piece, self.links);
                    if !is_severed {
                        self.give_up(peer, lane)?;
                    }
                }
                Fault::Rail(rail, cause) => self.close(rail, cause)?,
            }
        }
        for mut severing in std::mem::take(&mut self.recovery.severings) {
            if !self.pursue(&mut severing)? {
                self.recovery.severings.push(severing);
            }
        }
        Ok(())
    }

    /// Returns whether this end has done its part.
    fn pursue(&mut self, severing: &mut Severing) -> Result<bool> {
        let Severing { peer, lane, step, theirs, .. } = *severing;
        if severing.ours.is_none() && step != Step::Done {
            if step == Step::Request {
                self.links.channel(peer).hold_rdma();
            }
            // What the peer's kernel still sends for a rail that is closed can only be stopped that way.
            if theirs.is_none() && self.rails.infos()[usize::from(lane.rail)].limits.emulated {
                self.close(lane.rail, format!("rank {} has lost it", self.links[peer].rank()))?;
            }
            // A reply does so again, since the lane may have reconnected since the request.
            severing.ours = Some(self.rails.sever(peer, lane).unwrap_or_default());
            self.take_out(peer, lane, true);
        }
        if !self.rails.shut_out(peer, lane, theirs.unwrap_or_default()) {
            return Ok(false);
        }
        match step {
            Step::Request => self.send_step(peer, lane, Step::Reply, severing.ours),
            Step::Reply => self.send_step(peer, lane, Step::Done, severing.ours),
            Step::Done => {}
        }
        if step != Step::Request {
            self.links.channel(peer).release_rdma();
            self.links.activate(peer);
        }
        Ok(true)
    }

    /// Finds what a rail has lost without a word: it is still in flight, although the peer has answered
    /// hello after hello that followed it. Its lane is severed, and if that does not free it, its rail closed.
    pub fn audit(&mut self) -> Result<()> {
        self.rails.check();
        self.clear_jams();
        let (mut lost, mut stuck) = (BTreeMap::new(), Vec::new());
        for flight @ &mut Flight { peer, lane, .. } in self.rails.in_flight() {
            // A hello matters only for the room that it takes on a lane that is in use.
            let is_work = !matches!(flight.cargo, Cargo::Packet(Packet { sequence: None, .. }));
            let channel = self.links[peer].channel_mut();
            let Some(channel) = channel.filter(|it| is_work || it.lanes().state(lane) == State::Up)
            else {
                continue;
            };
            let is_overtaken = flight.hello.is_some_and(|round| channel.has_welcomed(lane, round));
            flight.overtaken += u32::from(is_overtaken);
            flight.hello = Some(channel.greet(lane));
            if !flight.is_severed && flight.overtaken >= AUDITS {
                *lost.entry((peer, lane)).or_default() |= is_work;
            } else if is_work
                && !channel.holds_rdma()
                && self.recovery.is_too_long(flight.overtaken)
            {
                stuck.push(lane.rail);
            }
            self.links.activate(peer);
        }
        let recovery = &*self.recovery;
        let late =
            recovery.severings.iter().filter(|it| recovery.is_too_long(recovery.audits - it.audit));
        stuck.extend(late.map(|severing| severing.lane.rail));
        for ((peer, lane), is_work) in lost {
            if is_work { self.give_up(peer, lane)? } else { _ = self.try_to_sever(peer, lane) }
        }
        let cause = "its provider does not let go of a connection that has failed";
        stuck.into_iter().try_for_each(|rail| self.close(rail, cause.into()))
    }

    /// What a rail has lost may take all its room, so that no hello can follow. Its lanes are then severed
    /// without proof, which costs a peer that is merely stopped no more than a new connection.
    fn clear_jams(&mut self) {
        let channels = self.links.active().iter().filter_map(|&peer| self.links[peer].channel());
        let jammed =
            BTreeSet::from_iter(channels.flat_map(Channel::jammed_lanes).map(|it| it.rail));
        let mut lanes = BTreeSet::new();
        for flight in self.rails.in_flight().filter(|flight| !flight.is_severed) {
            flight.jams = if jammed.contains(&flight.lane.rail) { flight.jams + 1 } else { 0 };
            lanes.extend((flight.jams >= AUDITS).then_some((flight.peer, flight.lane)));
        }
        for (peer, lane) in lanes {
            if self.recovery.atomic_rail != Some(lane.rail)
                && self.rails.flow(peer, lane) != Flow::Moving
            {
                self.try_to_sever(peer, lane);
            }
        }
    }

    /// Closes `rail` for good, for every peer. A peer must do the same only if it cannot otherwise be safe
    /// from this rank's RDMA.
    fn close(&mut self, rail: u16, cause: String) -> Result<()> {
        let is_open_piece = |it: &&mut Flight| {
            it.lane.rail == rail && !it.is_severed && matches!(it.cargo, Cargo::Piece(_))
        };
        let pieces = self.rails.in_flight().filter(is_open_piece);
        for (peer, lane) in BTreeSet::from_iter(pieces.map(|flight| (flight.peer, flight.lane))) {
            let severed = self.rails.sever(peer, lane);
            self.request(peer, lane, severed);
        }
        let Some(flights) = self.rails.close_rail(rail, cause) else { return Ok(()) };
        for flight in flights {
            match flight.complete(None) {
                RailEvent::Released(peer, packet) => self.links.release(peer, packet),
                RailEvent::Piece(peer, lane, piece) => {
                    self.rdma.take_back(peer, lane, piece, self.links)
                }
                _ => {}
            }
        }
        self.links.peers().try_for_each(|peer| self.close_lanes(peer, rail))
    }

    /// Closes the lanes that lead to `peer` from a `rail` that is closed.
    pub fn close_lanes(&mut self, peer: PeerId, rail: u16) -> Result<()> {
        let Some(channel) = self.links[peer].channel_mut() else { return Ok(()) };
        let has_others = channel.close(rail);
        self.follow_lanes(peer);
        if !has_others {
            return Err(self.loss(peer, "no rail is left"));
        }
        self.recovery.notices.note_closing(rail, self.rails);
        Ok(())
    }

    fn loss(&self, peer: PeerId, cause: &str) -> Error {
        notices::loss(peer, cause, self.links, self.rails)
    }
}

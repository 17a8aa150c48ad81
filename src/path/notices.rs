//! What the user is told about lanes that are out. A rank names each NIC once, and its fallback to tcp
//! once, however many peers they concern.

use super::Rails;
use crate::error::error;
use crate::link::{Lane, Links, PeerId, State};
use crate::{Error, Fallback, Stats};

pub struct Notices {
    rank: u32,
    /// The lines that are yet to be printed, and the rails that any has named.
    lines: Vec<String>,
    named: Vec<u16>,
    has_named_fallback: bool,
    fallback: Option<Fallback>,
    failovers: u64,
}

impl Notices {
    /// `fallback` says why none of this rank's rails is on its host's RDMA devices.
    pub fn new(rank: u32, fallback: Option<String>) -> Self {
        let fallback = fallback.map(|reason| Fallback { reason, peers: Default::default() });
        Self {
            rank,
            lines: Vec::new(),
            named: Vec::new(),
            has_named_fallback: false,
            fallback,
            failovers: 0,
        }
    }

    pub fn take_lines(&mut self) -> Vec<String> {
        std::mem::take(&mut self.lines)
    }

    pub(super) fn count_failover(&mut self) {
        self.failovers += 1;
    }

    /// Tells of the lanes to `peer` that are out.
    pub fn review(&mut self, peer: PeerId, links: &Links, rails: &Rails) {
        let (rank, Some(channel)) = (links[peer].rank(), links[peer].channel()) else { return };
        for (lane, was_up) in channel.missed_lanes() {
            let (info, reason) =
                (&rails.infos()[usize::from(lane.rail)], reason(peer, lane, links, rails));
            if channel.costs().emulated && !info.limits.emulated {
                let reason = format!("{}: {reason}", info.nic);
                // One end speaks for the pair.
                let is_first =
                    self.rank < rank || rails.cards_of(peer).iter().all(|it| it.spec.emulated);
                if is_first && !std::mem::replace(&mut self.has_named_fallback, true) {
                    self.lines.push(format!(
                        "traffic with rank {rank} falls back from RDMA to tcp: {reason}"
                    ));
                    self.named.push(lane.rail);
                }
                let new = || Fallback { reason, peers: Default::default() };
                self.fallback.get_or_insert_with(new).peers.insert(rank);
            }
            if was_up {
                self.name(
                    lane.rail,
                    rails,
                    &format!("for rank {rank} until it answers again"),
                    &reason,
                );
            }
        }
    }

    pub(super) fn note_closing(&mut self, rail: u16, rails: &Rails) {
        self.name(rail, rails, "for good", rails.why_closed(rail).expect("it is closed"));
    }

    fn name(&mut self, rail: u16, rails: &Rails, scope: &str, reason: &str) {
        if !self.named.contains(&rail) {
            self.named.push(rail);
            let nic = &rails.infos()[usize::from(rail)].nic;
            self.lines.push(format!("{nic} is taken out {scope}, and its work moves on: {reason}"));
        }
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        (stats.failovers, stats.fallback) = (self.failovers, self.fallback.clone());
    }
}

/// Why `lane` is out.
pub(super) fn reason(peer: PeerId, lane: Lane, links: &Links, rails: &Rails) -> String {
    let silence = || format!("rank {} does not answer on it", links[peer].rank());
    rails.trouble(peer, lane).map_or_else(silence, str::to_owned)
}

/// The error for a peer that is lost. It names each NIC that was tried, and why its likeliest lane failed.
pub(super) fn loss(peer: PeerId, cause: &str, links: &Links, rails: &Rails) -> Error {
    let lanes = links[peer].channel().expect("the peer is on another host").lanes().all();
    let (mut nics, mut reasons) = (Vec::new(), Vec::new());
    for (rail, info) in (0..).zip(rails.infos()) {
        let tried = lanes.iter().filter(|it| it.lane.rail == rail && it.state != State::Untried);
        if let Some(entry) = tried.min_by_key(|entry| (!entry.is_direct, entry.tier)) {
            nics.push(&*info.nic);
            reasons.push(format!("{}: {}", info.nic, reason(peer, entry.lane, links, rails)));
        }
    }
    let (rank, nics, reasons) = (links[peer].rank(), nics.join(", "), reasons.join("; "));
    error!(PeerLost, "rank {rank} cannot be reached over {nics}: {cause} ({reasons})")
}

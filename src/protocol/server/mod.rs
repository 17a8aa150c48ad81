//! The target's side: serves this rank's parts of all windows.
//!
//! A note about a permit goes to a rank whose number the child host can work out. If that rank is not
//! its host's leader, it passes the note on. So no rank needs to know where the others are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Handled, LayoutCache, Outcome, Slow};
use crate::link::{Doorbell, Links, PeerId};
use crate::part::gate::{Gate, Mode};
use crate::part::{Part, Regions};
use crate::wire::{Malformed, Note, ToOrigin, ToServer};

mod arbiter;
mod lock_queue;
mod part;
#[cfg(test)]
mod tests;

use arbiter::Arbiter;
pub use arbiter::parent_of;
use lock_queue::Parked;
use part::ServedPart;
pub use part::{Declare, Exposure, Neighbour};

/// What the server needs its engine to do.
pub enum Event {
    Wake(Arc<[Neighbour]>, Doorbell),
    /// Send this at once to a rank of the job, which may be a stranger.
    Send(u32, ToServer),
}

struct Served {
    part: ServedPart,
    /// The unused posts of ranks on other hosts.
    posts: FxHashMap<u32, u32>,
    /// As its host's leader, from the first lock that needs a permit.
    arbiter: Option<Box<Arbiter>>,
}

pub struct Server {
    /// This rank in the job, and the job's size.
    rank: u32,
    size: u32,
    /// The shortest turn of a recall between hosts. Each turn is a wave of notes.
    turn: Duration,
    windows: FxHashMap<u64, Box<Served>>,
    /// The windows for whose lock origins wait, and those whose permits this rank recalls, as the root.
    contended: Vec<u64>,
    recalling: Vec<u64>,
    /// Notes for the arbiters: the window, and the job rank that each is from.
    notes: VecDeque<(u64, u32, Note)>,
    events: VecDeque<Event>,
}

impl Server {
    pub fn new(rank: u32, size: u32, turn: Duration) -> Self {
        let (windows, contended, recalling, notes, events) = Default::default();
        Self { rank, size, turn, windows, contended, recalling, notes, events }
    }

    /// Starts to serve a window, which has this number on all its ranks.
    pub fn expose(&mut self, window: u64, exposure: Exposure) {
        let served =
            Served { part: ServedPart::new(exposure), posts: FxHashMap::default(), arbiter: None };
        self.windows.insert(window, Box::new(served));
    }

    /// Stops serving a window that has no operation in progress.
    pub fn withdraw(&mut self, window: u64) {
        self.windows.remove(&window);
        self.contended.retain(|&contended| contended != window);
    }

    pub fn part(&self, window: u64) -> Option<&Part> {
        self.windows.get(&window).map(|served| &served.part.exposure.part)
    }

    /// What is attached to a window, if it is dynamic.
    pub fn regions(&mut self, window: u64) -> Option<&mut Regions> {
        self.windows.get_mut(&window)?.part.regions.as_mut()
    }

    /// Uses up a post from `rank`, on another host, if one has come.
    pub fn take_post(&mut self, window: u64, rank: u32) -> bool {
        let count = self.windows.get_mut(&window).and_then(|served| served.posts.get_mut(&rank));
        count.filter(|count| **count > 0).map(|count| *count -= 1).is_some()
    }

    /// Has this host's leader look at the window's gate.
    pub fn alert_gate(&mut self, window: u64) {
        self.notes.push_back((window, self.rank, Note::Look));
    }

    /// Lets the recalls that alternate by the clock do so.
    pub fn tick(&mut self) {
        while let Some(window) = self.recalling.pop() {
            self.alert_gate(window);
        }
    }

    /// Whether it must [advance](Self::advance), or has events.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.contended.len() | self.notes.len() | self.events.len() != 0
    }

    /// Whether it has work now, or will have at a tick.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.has_work() || !self.recalling.is_empty()
    }

    pub fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline(always)]
    pub fn handle(
        &mut self,
        peer: PeerId,
        head: ToServer,
        payload: &[u8],
        layouts: &mut LayoutCache,
        links: &mut Links,
    ) -> Handled {
        let (window, slot) = match head {
            ToServer::Piece { window, layout, .. } => (window, layout),
            ToServer::Blocks { window, .. }
            | ToServer::Notify { window, .. }
            | ToServer::Sync { window, .. }
            | ToServer::Unlock { window } => (window, None),
            ToServer::Define { slot, total } => {
                return layouts.define(peer, slot, total as usize, payload).map(|()| None);
            }
            _ => return self.handle_control(peer, head, links),
        };
        let (part, layout) = (&mut self.served(window)?.part, layouts.get(peer, slot)?);
        if part.locks.parks(peer) {
            return part
                .locks
                .park(peer, Parked { head, payload: payload.into(), layout: layout.clone() })
                .map(|()| None);
        }
        let handled = part.apply(peer, head, payload, layout, links);
        if let ToServer::Unlock { .. } = head {
            self.pass_on_alerts(window);
        }
        handled
    }

    #[inline(always)]
    fn served(&mut self, window: u64) -> Result<&mut Served, Malformed> {
        self.windows.get_mut(&window).map(|served| &mut **served).ok_or(Malformed("no such window"))
    }

    #[inline(never)]
    fn handle_control(&mut self, peer: PeerId, head: ToServer, links: &mut Links) -> Handled {
        match head {
            ToServer::Lock { window, kind, demand } => {
                if self.served(window)?.part.locks.request(
                    peer,
                    links[peer].rank(),
                    kind,
                    demand,
                )? {
                    links.send(peer, ToOrigin::Grant { window, was_queued: false }, false);
                } else if !self.contended.contains(&window) {
                    self.contended.push(window);
                }
                self.pass_on_alerts(window);
            }
            ToServer::Permit { window, from, note } if from < self.size => {
                self.notes.push_back((window, from, note))
            }
            ToServer::Describe { window } => {
                let descriptor = &self.served(window)?.part.exposure.descriptor;
                let descriptor = &serde_json::to_vec(descriptor).expect("it is plain data");
                links.send_in_pieces(
                    peer,
                    ToOrigin::Descriptor { window, total: descriptor.len() as u32 },
                    descriptor,
                );
            }
            ToServer::Arrive { window, round } => {
                let arrivals = self.served(window)?.part.exposure.part.control().arrivals();
                arrivals
                    .get(round as usize)
                    .ok_or(Malformed("no such round"))?
                    .fetch_add(1, Release);
            }
            ToServer::Complete { window } => {
                self.served(window)?
                    .part
                    .exposure
                    .part
                    .control()
                    .completions()
                    .fetch_add(1, Release);
            }
            ToServer::Post { window, rank } if rank < self.size => {
                *self.served(window)?.posts.entry(rank).or_default() += 1
            }
            ToServer::Declare { window, need, start, len } => {
                let Exposure { part, declare, .. } = &self.served(window)?.part.exposure;
                if !part.extent().contains(start as isize, len) {
                    return Err(Malformed("a declaration outside the window"));
                }
                return Ok(declare.clone().map(|declare| {
                    Slow::new(move || {
                        declare(start..start + len, need);
                        Outcome::Nothing
                    })
                }));
            }
            _ => return Err(Malformed("from no such rank")),
        }
        Ok(None)
    }

    fn pass_on_alerts(&mut self, window: u64) {
        let Some(Served { part, .. }) = self.windows.get_mut(&window).map(|served| &mut **served)
        else {
            return;
        };
        let alerts = part.locks.take_alerts();
        if alerts.waiters {
            self.events
                .push_back(Event::Wake(Arc::clone(&part.exposure.neighbours), Doorbell::Sleepers));
        }
        if alerts.gate {
            self.alert_gate(window);
        }
    }

    /// Grants what can be granted when the wall clock reads `now`, and passes permits on. Returns
    /// whether anything happened, and the work for a parked record, if one has stopped it short.
    pub fn advance(&mut self, now: Duration, links: &mut Links) -> (bool, Option<(PeerId, Slow)>) {
        let (mut worked, mut slow) = (false, None);
        for index in (0..self.contended.len()).rev() {
            let window = self.contended[index];
            let part =
                &mut self.windows.get_mut(&window).expect("a contended window is served").part;
            part.locks.retry(now, |peer, holder| {
                links.send(peer, ToOrigin::Queued { window, holder }, false)
            });
            while slow.is_none()
                && let Some((peer, record)) = part.locks.next_admitted()
            {
                worked = true;
                let Some(Parked { head, payload, layout }) = record else {
                    links.send(peer, ToOrigin::Grant { window, was_queued: true }, false);
                    links.seal(peer, false);
                    continue;
                };
                match part.apply(peer, head, &payload, &layout, links) {
                    Ok(work) => slow = work.map(|work| (peer, work)),
                    Err(Malformed(reason)) => tracing::debug!(reason, "dropped a parked record"),
                }
            }
            if part.locks.is_empty() {
                self.contended.swap_remove(index);
            }
            self.pass_on_alerts(window);
        }
        while let Some((window, from, note)) = self.notes.pop_front() {
            self.route_note(window, from, note, now);
            worked = true;
        }
        (worked, slow)
    }

    /// Gives a note from job rank `from` to this host's arbiter, wherever that is.
    fn route_note(&mut self, window: u64, from: u32, note: Note, now: Duration) {
        // Nobody waits for a note that has come too late, so it may outlive its window.
        let Some(served) = self.windows.get_mut(&window) else { return };
        let Exposure { leader, parent, .. } = served.part.exposure;
        if leader != self.rank {
            return self
                .events
                .push_back(Event::Send(leader, ToServer::Permit { window, from, note }));
        }
        let arbiter =
            served.arbiter.get_or_insert_with(|| Box::new(Arbiter::new(parent, self.turn)));
        arbiter.receive(
            &mut ThisHost { window, part: &served.part, now, events: &mut self.events },
            from,
            note,
        );
        if arbiter.is_timed() && !self.recalling.contains(&window) {
            self.recalling.push(window);
        }
    }
}

/// This host, for one step of an arbiter.
struct ThisHost<'a> {
    window: u64,
    part: &'a ServedPart,
    now: Duration,
    events: &'a mut VecDeque<Event>,
}

impl arbiter::Host for ThisHost<'_> {
    fn gate(&self) -> &Gate {
        self.part.locks.gate()
    }

    fn has_writer(&self) -> bool {
        self.part.exposure.neighbours.iter().any(|neighbour| neighbour.control.lock().has_writer())
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn send(&mut self, to: u32, note: Note) {
        self.events.push_back(Event::Send(
            to,
            ToServer::Permit { window: self.window, from: self.part.exposure.leader, note },
        ));
    }

    fn wake(&mut self, mode: Mode) {
        // A neighbour's engine may be waiting for a writer on another host.
        let doorbell =
            if mode == Mode::Exclusive { Doorbell::AnyThread } else { Doorbell::Sleepers };
        self.events.push_back(Event::Wake(Arc::clone(&self.part.exposure.neighbours), doorbell));
    }
}

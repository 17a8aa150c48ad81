//! Connects each window's [arbiter](super::arbiter) to its gate and to the links.
//!
//! A note for a parent goes to a rank whose number the child can work out. If that rank is not its
//! host's leader, it passes the note on. So no rank needs to know where the others are.

use std::time::Duration;

use smallvec::SmallVec;

use super::arbiter::{Arbiter, Host, Note};
use super::{Core, Exposure, WindowKey};
use crate::part::gate::{Gate, Mode};
use crate::part::wall_clock;
use crate::wire::{Header, Kind, Malformed};

/// The shortest turn of a recall between hosts, in ticks. Each turn is a wave of notes.
const TURN_TICKS: u32 = 8;

/// This host, for one step of an arbiter.
struct Surroundings<'a> {
    exposure: &'a Exposure,
    notes: SmallVec<[(u32, Note); 4]>,
}

impl Host for Surroundings<'_> {
    fn gate(&self) -> &Gate {
        self.exposure.gate()
    }

    fn has_writer(&self) -> bool {
        self.exposure.neighbours.iter().any(|neighbour| neighbour.control.lock().has_writer())
    }

    fn now(&self) -> Duration {
        wall_clock()
    }

    fn send(&mut self, to: u32, note: Note) {
        self.notes.push((to, note));
    }

    fn wake(&mut self, mode: Mode) {
        for neighbour in &self.exposure.neighbours {
            match mode {
                Mode::All => neighbour.mailbox.wake_sleepers(),
                // Its engine may be waiting for a writer on another host.
                Mode::Exclusive => neighbour.mailbox.summon(),
            }
        }
    }
}

impl Core {
    /// Has this host's leader look at the window's gate.
    pub(crate) fn alert_gate(&mut self, key: WindowKey) {
        self.route_note(key, self.node.rank, Note::Look);
    }

    pub(super) fn take_note(&mut self, header: Header) -> Result<(), Malformed> {
        let note = Note::ALL.get(usize::from(header.op)).filter(|_| header.id < self.node.size);
        let note = *note.ok_or(Malformed("no such note"))?;
        // Nobody waits for a note that has come too late, so it may outlive its window.
        if let Some(key) = self.windows.find(header.window) {
            self.route_note(key, header.id, note);
        }
        Ok(())
    }

    /// Lets the recalls that alternate by the clock do so.
    pub(super) fn tick_recalls(&mut self) {
        for key in std::mem::take(&mut self.windows.recalling) {
            self.alert_gate(key);
        }
    }

    /// Gives a note from job rank `from` to this host's arbiter, wherever that is.
    fn route_note(&mut self, key: WindowKey, from: u32, note: Note) {
        let state = &mut self.windows[key];
        let Exposure { id, leader, parent, .. } = state.exposure;
        if leader != self.node.rank {
            return self.send_note(id, from, leader, note);
        }
        let new = || Box::new(Arbiter::new(parent, TURN_TICKS * self.node.tick));
        let arbiter = state.arbiter.get_or_insert_with(new);
        let mut host = Surroundings { exposure: &state.exposure, notes: SmallVec::new() };
        arbiter.receive(&mut host, from, note);
        let notes = host.notes;
        if arbiter.is_timed() && !self.windows.recalling.contains(&key) {
            self.windows.recalling.push(key);
        }
        notes.into_iter().for_each(|(to, note)| self.send_note(id, leader, to, note));
    }

    /// Sends a note of job rank `from` to job rank `to`, at once.
    fn send_note(&mut self, window: u64, from: u32, to: u32, note: Note) {
        let code = Note::ALL.iter().position(|&known| known == note).expect("every note is listed");
        let header = Header { op: code as u8, ..Header::new(Kind::Permit, window, from) };
        match self.peer(to) {
            Ok(peer) => {
                self.send_record(peer, header, &[], true);
                self.seal(peer, false);
            }
            Err(error) => self.fail(error),
        }
    }
}

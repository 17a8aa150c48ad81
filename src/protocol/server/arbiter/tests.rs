//! Trees of arbiters on one thread and on virtual time, with notes that are late by any amount.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

use super::*;
use crate::part::gate::Ticket;
use crate::wire::Field;

const TURN: Duration = Duration::from_millis(8);

/// The notes on their way, by sender and receiver.
type Links = BTreeMap<(u32, u32), VecDeque<Note>>;

struct View<'a> {
    rank: u32,
    gate: &'a Gate,
    now: Duration,
    links: &'a mut Links,
}

impl Host for View<'_> {
    fn gate(&self) -> &Gate {
        self.gate
    }

    fn has_writer(&self) -> bool {
        false
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn send(&mut self, to: u32, note: Note) {
        assert_eq!(Note::from_raw(note.to_raw()), Some(note));
        self.links.entry((self.rank, to)).or_default().push_back(note);
    }

    fn wake(&mut self, _: Mode) {}
}

struct Tree {
    hosts: Vec<(Arbiter, Gate)>,
    links: Links,
    now: Duration,
    delivered: usize,
}

impl Tree {
    fn new(hosts: u32) -> Self {
        let host = |rank| (Arbiter::new(parent_of(rank), TURN), Gate::default());
        let hosts = (0..hosts).map(host).collect();
        Self { hosts, links: Links::new(), now: Duration::ZERO, delivered: 0 }
    }

    fn gate(&self, rank: u32) -> &Gate {
        &self.hosts[rank as usize].1
    }

    fn tell(&mut self, from: u32, rank: u32, note: Note) {
        let (arbiter, gate) = &mut self.hosts[rank as usize];
        let mut view = View { rank, gate, now: self.now, links: &mut self.links };
        arbiter.receive(&mut view, from, note);
    }

    /// Has the leader look at its gate, as late as any other note may come.
    fn alert(&mut self, rank: u32) {
        self.links.entry((rank, rank)).or_default().push_back(Note::Look);
    }

    fn request(&mut self, rank: u32, mode: Mode, demand: Demand) -> Option<Ticket> {
        self.gate(rank).request(mode, demand).inspect(|_| self.alert(rank))
    }

    fn leave(&mut self, rank: u32) {
        if self.gate(rank).leave() {
            self.alert(rank);
        }
    }

    /// Delivers the oldest note of a random link. Returns whether there was one.
    fn deliver(&mut self, rng: &mut Rng) -> bool {
        self.links.retain(|_, notes| !notes.is_empty());
        let Some((&(from, to), notes)) = rng.choice(&mut self.links) else { return false };
        let note = notes.pop_front().unwrap();
        self.delivered += usize::from(from != to);
        self.tell(from, to, note);
        true
    }

    fn settle(&mut self) {
        while self.deliver(&mut Rng::with_seed(0)) {}
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        if self.hosts[0].0.is_timed() {
            self.tell(0, 0, Note::Look);
        }
    }

    /// Asks for `mode` and lets no time pass. Returns the notes that it took, if that was enough.
    fn enter(&mut self, rank: u32, mode: Mode, demand: Demand) -> Result<usize, Ticket> {
        let (before, ticket) = (self.delivered, self.request(rank, mode, demand));
        self.settle();
        ticket
            .filter(|&ticket| !self.gate(rank).retry(ticket))
            .map_or(Ok(self.delivered - before), Err)
    }
}

#[test]
fn a_permit_costs_two_notes_for_each_level_and_is_then_kept() {
    let mut tree = Tree::new(4096);
    assert_eq!(tree.enter(4095, Mode::All, Demand::Plain), Ok(2 * 12));
    tree.leave(4095);
    assert_eq!(tree.enter(4095, Mode::All, Demand::Plain), Ok(0));
    tree.leave(4095);
    // Only the branch that holds the permit hears of its recall.
    assert_eq!(tree.enter(1, Mode::Exclusive, Demand::Plain), Ok(2 + 2 * 12));
}

#[test]
fn a_strict_recall_lets_only_a_pressing_writer_pass_and_a_lenient_one_any() {
    let mut tree = Tree::new(8);
    tree.enter(3, Mode::Exclusive, Demand::Plain).unwrap();
    let all = tree.enter(5, Mode::All, Demand::Plain).unwrap_err();
    let plain = tree.enter(6, Mode::Exclusive, Demand::Plain).unwrap_err();
    tree.enter(1, Mode::Exclusive, Demand::Pressing).unwrap();
    // The permit that it brings to a host is not for the plain writers there.
    tree.enter(6, Mode::Exclusive, Demand::Pressing).unwrap();
    assert!(!tree.gate(6).retry(plain));
    tree.pass(TURN * 7 / 4);
    tree.settle();
    assert!(tree.gate(6).retry(plain));
    for writer in [3, 1, 6, 6] {
        assert!(!tree.gate(5).retry(all));
        tree.leave(writer);
        tree.settle();
    }
    assert!(tree.gate(5).retry(all));
}

#[test]
fn the_modes_never_meet_and_everybody_gets_in() {
    enum Holder {
        Idle,
        Waiting(Ticket),
        Inside(Mode),
    }
    const VISITS: u32 = 6;
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let hosts = rng.u32(2..14);
        let mut tree = Tree::new(hosts);
        let holder = |_| (rng.u32(..hosts), VISITS, Holder::Idle);
        let mut holders: Vec<_> = (0..2 * hosts).map(holder).collect();
        for step in 0.. {
            assert!(step < 1_000_000, "seed {seed} hangs");
            holders.retain(|&(_, visits, _)| visits > 0);
            let Some((rank, visits, holder)) = rng.choice(&mut holders) else { break };
            match *holder {
                Holder::Idle => {
                    let mode = rng.choice(Mode::BOTH).unwrap();
                    let presses = mode == Mode::Exclusive && rng.u8(..4) == 0;
                    let demand = if presses { Demand::Pressing } else { Demand::Plain };
                    let ticket = tree.request(*rank, mode, demand);
                    *holder = ticket.map_or(Holder::Inside(mode), Holder::Waiting);
                }
                Holder::Waiting(ticket) if tree.gate(*rank).retry(ticket) => {
                    *holder = Holder::Inside(ticket.mode());
                }
                Holder::Waiting(_) => {}
                Holder::Inside(_) => {
                    tree.leave(*rank);
                    (*visits, *holder) = (*visits - 1, Holder::Idle);
                }
            }
            let inside =
                |mode| holders.iter().any(|h| matches!(h.2, Holder::Inside(m) if m == mode));
            assert!(!Mode::BOTH.into_iter().all(inside), "seed {seed} mixes the modes");
            for _ in 0..rng.u8(..3) {
                tree.deliver(&mut rng);
            }
            // With odd seeds the clock stands still, so a lost note cannot be made up for.
            tree.pass(Duration::from_millis(rng.u64(..2) * (1 - seed % 2)));
        }
        tree.settle();
        assert!(tree.hosts.iter().all(|(_, gate)| !gate.is_recalled()), "seed {seed} never rests");
    }
}

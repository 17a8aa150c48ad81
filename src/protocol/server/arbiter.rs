//! Passes the permits of a window's [gates](crate::part::gate) between its hosts. It does no I/O and
//! reads no clock.
//!
//! The hosts form a tree, in which each is represented by its *leader*, its lowest rank. A host asks
//! its parent for a permit, and may pass its own on to its children. The root chooses the mode. It
//! recalls a permit only along the branches that hold it, and changes the mode when all have
//! returned it. So a first lock costs O(log P) notes, and later ones in the same mode cost none.
//!
//! Notes between two hosts keep their order, but may cross.

use std::time::Duration;

use crate::part::Insistence;
use crate::part::gate::{Demand, Gate, Mode, Recall};
use crate::wire::Note;

/// The rank whose host is the parent of the host of `leader`. The tree is binomial, so a barrier
/// has connected the two already.
pub fn parent_of(leader: u32) -> Option<u32> {
    leader.checked_sub(1).map(|below| leader & below)
}

/// What an arbiter needs from its surroundings.
pub trait Host {
    fn gate(&self) -> &Gate;
    /// Whether any part on the host is locked exclusively.
    fn has_writer(&self) -> bool;
    /// The wall clock.
    fn now(&self) -> Duration;
    fn send(&mut self, to: u32, note: Note);
    /// Wakes those who wait before the gate for `mode`.
    fn wake(&mut self, mode: Mode);
}

/// A host that has asked this one for a permit.
#[derive(Debug)]
struct Child {
    leader: u32,
    /// Whether it holds this host's permit, and how it has been told to return it.
    holds: bool,
    told: Option<Recall>,
    wants: [Option<Demand>; 2],
}

/// One host's place in the tree.
#[derive(Debug)]
pub struct Arbiter {
    parent: Option<u32>,
    children: Vec<Child>,
    /// What the parent has been asked for, and has not granted.
    asked: [Option<Demand>; 2],
    /// At the root: the shortest turn of a recall, and the turns of the one in progress.
    shortest_turn: Duration,
    insistence: Option<Insistence>,
}

impl Arbiter {
    pub fn new(parent: Option<u32>, shortest_turn: Duration) -> Self {
        Self { parent, children: Vec::new(), asked: [None; 2], shortest_turn, insistence: None }
    }

    /// Whether it must [look](Note::Look) again after some time, even if nothing happens.
    pub fn is_timed(&self) -> bool {
        self.insistence.is_some()
    }

    /// Takes a note from the leader `from`, and does all that has become possible.
    pub fn receive(&mut self, host: &mut impl Host, from: u32, note: Note) {
        let permit = host.gate().state().permit();
        match note {
            Note::Want(mode, demand) => {
                let child = self.child(from);
                // Otherwise it has crossed the grant.
                if !(child.holds && permit == Some(mode)) {
                    child.wants[mode as usize] = Some(demand);
                }
            }
            Note::Return => self.child(from).holds = false,
            Note::Grant(mode, least) if permit.is_none() => {
                self.change_permit(host, Some((mode, least)));
            }
            Note::Recall(recall) if permit.is_some() => Self::recall(host, recall),
            // A recall may cross the return.
            Note::Grant(..) | Note::Recall(_) | Note::Look => {}
        }
        match self.parent {
            Some(parent) => self.act_under(parent, host),
            None => self.act_as_root(host),
        }
    }

    fn act_under(&mut self, parent: u32, host: &mut impl Host) {
        self.serve_children(host);
        if host.gate().is_recalled() && self.change_permit(host, None) {
            host.send(parent, Note::Return);
        }
        for mode in Mode::BOTH {
            if let Some(demand) = self.unmet_demand(host, mode)
                && Some(demand) > self.asked[mode as usize]
            {
                self.asked[mode as usize] = Some(demand);
                host.send(parent, Note::Want(mode, demand));
            }
        }
    }

    fn act_as_root(&mut self, host: &mut impl Host) {
        // Those who get a permit are inside at once, so a second change rarely succeeds.
        while let Some(mode) =
            Mode::BOTH.into_iter().find(|&mode| self.unmet_demand(host, mode).is_some())
        {
            let insistence = self.insistence.get_or_insert(Insistence::new(self.shortest_turn));
            Self::recall(host, Recall::new(insistence.insists(host.now())));
            if !self.change_permit(host, Some((mode, Demand::Plain))) {
                break;
            }
            self.insistence = None;
        }
        self.serve_children(host);
    }

    /// The strongest demand on this host and below it for `mode`, unless that is the permit's.
    fn unmet_demand(&self, host: &impl Host, mode: Mode) -> Option<Demand> {
        let state = host.gate().state();
        let below = self.children.iter().map(|child| child.wants[mode as usize]);
        below.fold(state.demand(mode), Ord::max).filter(|_| state.permit() != Some(mode))
    }

    fn recall(host: &mut impl Host, recall: Recall) {
        if let (true, Some(mode)) = (host.gate().set_recall(recall), host.gate().state().permit()) {
            host.wake(mode);
        }
    }

    /// Changes the permit if nobody here or below holds the old one. Returns whether it did.
    fn change_permit(&mut self, host: &mut impl Host, permit: Option<(Mode, Demand)>) -> bool {
        if self.children.iter().any(|child| child.holds)
            || !host.gate().change_permit(permit, || host.has_writer())
        {
            return false;
        }
        if let Some((mode, _)) = permit {
            self.asked[mode as usize] = None;
            host.wake(mode);
            // Before any recall, so that all who have waited get their turn.
            self.serve_children(host);
        }
        true
    }

    /// Passes on the permit to the children that may have it, and its recall to those that do.
    fn serve_children(&mut self, host: &mut impl Host) {
        let state = host.gate().state();
        let Some(mode) = state.permit() else { return };
        for child in &mut self.children {
            if child.wants[mode as usize]
                .take_if(|&mut demand| state.admits(mode, demand))
                .is_some()
            {
                let strict = state.recall().filter(|&recall| recall == Recall::Strict);
                (child.holds, child.told) = (true, strict);
                let least = strict.map_or(Demand::Plain, |_| Demand::Pressing);
                host.send(child.leader, Note::Grant(mode, least));
            }
            if let Some(recall) = state.recall()
                && child.holds
                && child.told.replace(recall) != Some(recall)
            {
                host.send(child.leader, Note::Recall(recall));
            }
        }
    }

    fn child(&mut self, leader: u32) -> &mut Child {
        let index = self.children.iter().position(|child| child.leader == leader);
        let index = index.unwrap_or_else(|| {
            self.children.push(Child { leader, holds: false, told: None, wants: [None; 2] });
            self.children.len() - 1
        });
        &mut self.children[index]
    }
}

#[cfg(test)]
mod tests;

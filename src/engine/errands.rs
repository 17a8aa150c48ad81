//! Slow work, which the engine's owner does while the engine is unlocked.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Engine;
use crate::Result;
use crate::link::PeerId;
use crate::path::Nics;

/// What an errand leaves to do under the lock.
type Sequel = Box<dyn FnOnce(&mut Engine) + Send>;
pub(super) type Errand = Box<dyn FnOnce() -> Sequel + Send>;
pub(super) type NicErrand = Box<dyn FnOnce(&mut Nics) -> Sequel + Send>;

/// The NICs, while the engine does without them.
pub struct Loan {
    nics: Box<Nics>,
    _absence: Arc<()>,
}

impl Deref for Loan {
    type Target = Nics;

    fn deref(&self) -> &Nics {
        &self.nics
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut Nics {
        &mut self.nics
    }
}

/// Errands to [run](Self::run), and then to [bring back](Engine::resume).
#[must_use]
pub struct Errands {
    undone: Vec<Errand>,
    sequels: Vec<Sequel>,
    loan: Option<(Loan, Vec<NicErrand>)>,
    _absence: Arc<()>,
}

impl Errands {
    pub fn run(&mut self) {
        if let Some((nics, undone)) = &mut self.loan {
            nics.transports.deregister_retired();
            self.sequels.extend(undone.drain(..).map(|errand| errand(nics)));
        }
        self.sequels.extend(self.undone.drain(..).map(|errand| errand()));
    }
}

impl Engine {
    /// Has `work` done outside the lock, and then `sequel` under it.
    pub(super) fn later<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.errands.push(Box::new(move || {
            let result = work();
            Box::new(move |engine| sequel(engine, result))
        }));
    }

    /// As [`later`](Self::later), for `work` that needs the NICs.
    pub(super) fn later_with_nics<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Nics) -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.nic_errands.push(Box::new(move |nics| {
            let result = work(nics);
            Box::new(move |engine| sequel(engine, result))
        }));
    }

    /// As [`later`](Self::later), and nothing is received in between.
    pub(super) fn pause_for<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.is_paused = true;
        self.later(work, move |engine, result| {
            engine.is_paused = false;
            sequel(engine, result);
        });
    }

    /// Pauses to meet the stranger `rank`.
    #[cold]
    pub(super) fn meet(
        &mut self,
        rank: u32,
        sequel: impl FnOnce(&mut Self, Result<PeerId>) + Send + 'static,
    ) {
        let surroundings = Arc::clone(&self.surroundings);
        self.pause_for(
            move || surroundings.look_up(rank),
            move |engine, contact| {
                let peer = contact.map(|contact| engine.add_peer(rank, contact));
                sequel(engine, peer);
            },
        );
    }

    /// Lends the NICs, unless another thread has them.
    pub fn lend_nics(&mut self) -> Option<Loan> {
        self.rails.lend().map(|nics| Loan { nics, _absence: Arc::clone(&self.absence) })
    }

    /// Takes the NICs back, and sends what they have missed.
    pub fn take_back(&mut self, loan: Loan) {
        self.rails.restore(loan.nics);
        self.pump();
    }

    /// Whether the NICs are here, and an errand needs them.
    #[inline(always)]
    fn has_work_for_nics(&self) -> bool {
        self.rails
            .nics()
            .is_some_and(|nics| nics.transports.has_retired() || !self.nic_errands.is_empty())
    }

    #[inline(always)]
    pub(super) fn has_errands(&self) -> bool {
        !self.errands.is_empty() || self.rdma.has_stages() || self.has_work_for_nics()
    }

    pub fn take_errands(&mut self) -> Option<Errands> {
        if self.has_failed() || !self.has_errands() {
            return None;
        }
        for stage in self.rdma.take_stages() {
            self.later(
                move || stage.run(),
                |engine, piece| {
                    let (rdma, mut context) = engine.rdma();
                    rdma.staged(piece, &mut context)
                },
            );
        }
        let loan = self.has_work_for_nics().then(|| self.lend_nics()).flatten();
        Some(Errands {
            undone: std::mem::take(&mut self.errands),
            sequels: Vec::new(),
            loan: loan.map(|loan| (loan, std::mem::take(&mut self.nic_errands))),
            _absence: Arc::clone(&self.absence),
        })
    }

    /// Goes on from errands that have been run.
    pub fn resume(&mut self, Errands { sequels, loan, .. }: Errands) {
        loan.into_iter().for_each(|(loan, _)| self.rails.restore(loan.nics));
        for sequel in sequels {
            if !self.has_failed() {
                sequel(self);
            }
        }
        self.recover();
        self.pump();
    }
}

//! Slow work, which the engine's owner does while the engine is unlocked.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Engine;
use crate::Result;
use crate::link::PeerId;
use crate::path::{Chore, Nics};

/// What an errand leaves to do under the lock.
type Sequel = Box<dyn FnOnce(&mut Engine) + Send>;
pub(super) type Errand = Box<dyn FnOnce(Option<&mut Nics>) -> Sequel + Send>;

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
    loan: Option<Loan>,
    _absence: Arc<()>,
}

impl Errands {
    pub fn run(&mut self) {
        self.sequels.extend(self.undone.drain(..).map(|errand| errand(self.loan.as_deref_mut())));
    }
}

impl Engine {
    /// Has `work` done outside the lock, and then `sequel` under it.
    pub(super) fn later<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.errands.push(Box::new(move |_| {
            let result = work();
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

    pub fn take_errands(&mut self) -> Option<Errands> {
        if self.has_failed() {
            return None;
        }
        let mut loan = None;
        for chore in self.rdma.take_chores(self.rails.nics().is_some()) {
            match chore {
                Chore::Stage(piece, buffer) => self.later(
                    move || {
                        piece.stage(&buffer);
                        piece
                    },
                    |engine, piece| {
                        engine.rdma.staged(piece, &mut engine.origin, &mut engine.links)
                    },
                ),
                Chore::Deregister(transfer, regions) => {
                    loan = loan.or_else(|| self.lend_nics());
                    self.errands.push(Box::new(move |nics| {
                        nics.expect("they are lent for this").release(regions, []);
                        Box::new(move |engine| {
                            engine.rdma.end(transfer, &mut engine.origin, &mut engine.links)
                        })
                    }));
                }
            }
        }
        let undone = std::mem::take(&mut self.errands);
        (!undone.is_empty()).then(|| Errands {
            undone,
            sequels: Vec::new(),
            loan,
            _absence: Arc::clone(&self.absence),
        })
    }

    /// Goes on from errands that have been run.
    pub fn resume(&mut self, Errands { sequels, loan, .. }: Errands) {
        loan.into_iter().for_each(|loan| self.rails.restore(loan.nics));
        for sequel in sequels {
            if !self.has_failed() {
                sequel(self);
            }
        }
        self.recover();
        self.pump();
    }
}

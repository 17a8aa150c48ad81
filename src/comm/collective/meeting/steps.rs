//! One rank's steps on the [`Board`] of its communicator, and its waits for the others'.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use farside_datatype::Op;
use farside_fabric::shm::{Board, Desk, Share};

use crate::comm::collective::{Team, Tiers, data};
use crate::error::{Result, error};
use crate::memory::HostBlock;
use crate::profile::Awaited;

/// A rank's place at a board, between two calls. Only one thread at a time uses it.
pub(in crate::comm) struct Seat {
    board: Board,
    next: AtomicU64,
    /// A step that every member is known to have reached.
    cleared: AtomicU64,
}

impl Seat {
    #[inline(always)]
    pub fn members(&self) -> u32 {
        self.board.desks().len() as u32
    }

    /// Seats the whole of `team`, or none of it if one member cannot be. Collective.
    pub async fn take(team: Team<'_>) -> Result<Option<Self>> {
        let (node, members) = (team.runtime().node(), team.size() as usize);
        let (mut board, mut share) = (None, [Share::default()]);
        if team.rank() == 0
            && let Ok(made) = node.boards.create(&node.heap, members)
        {
            (board, share[0]) = (Some(made.0), made.1);
        }
        team.broadcast_pod(&mut share, 0).await?;
        if team.rank() > 0 && share[0].is_some() {
            let open = |seat| {
                Board::open(&node.mappings, node.mailbox(seat).ok()?.owner(), share[0], members)
                    .ok()
            };
            board = node.seat_of(team.group().member(0)).and_then(open);
        }
        let mut absent = [u32::from(board.is_none())];
        Tiers::flat(team).allreduce_pod(&mut absent, Op::Sum).await?;
        if let (Some(board), 0) = (&board, team.rank()) {
            board.excuse(absent[0]);
        }
        let seat = |board| Self { board, next: 1.into(), cleared: 1.into() };
        Ok(board.filter(|_| absent == [0]).map(seat))
    }
}

/// The steps of one call. Ranks are those of `team`.
pub(super) struct Steps<'a> {
    pub team: Team<'a>,
    seat: &'a Seat,
    own: &'a Desk,
    pub what: &'a dyn Display,
    /// The step that this rank is in.
    step: u64,
    /// Whether its desk has changed since it last looked for sleepers. Looking only before a wait, and at the
    /// end, lets its stores travel while it loads.
    has_news: bool,
}

impl<'a> Steps<'a> {
    #[inline(always)]
    pub fn new(team: Team<'a>, seat: &'a Seat, what: &'a dyn Display) -> Self {
        let own = &seat.board.desks()[team.rank() as usize];
        Self { team, seat, own, what, step: seat.next.load(Relaxed), has_news: false }
    }

    /// The `len` bytes that this rank may post in this step, or so many steps `ahead`.
    #[inline(always)]
    pub fn claim(&mut self, ahead: u64, len: usize) -> Result<HostBlock> {
        let step = self.step + ahead;
        if self.seat.cleared.load(Relaxed) < Desk::clearance(step) {
            self.await_clearance(Desk::clearance(step))?;
        }
        Ok(data::slot(&self.seat.board, self.team.rank(), step, len))
    }

    #[inline(never)]
    fn await_clearance(&mut self, step: u64) -> Result<()> {
        let mut slowest = u64::MAX;
        for member in 0..self.team.size() {
            let has_reached = |desk: &Desk| Some(desk.reached().max(1)).filter(|&it| it >= step);
            slowest = slowest.min(self.wait(member, has_reached)?);
        }
        self.seat.cleared.store(slowest, Relaxed);
        Ok(())
    }

    /// Posts what has been [claimed](Self::claim) for this step.
    #[inline(always)]
    pub fn post(&mut self, label: u64) {
        self.own.post(self.step, label);
        self.has_news = true;
    }

    /// Waits for the post of `member` in this step, and returns its label.
    #[inline(always)]
    pub fn await_post(&mut self, member: u32) -> Result<u64> {
        let step = self.step;
        self.wait(member, |desk| desk.posted(step))
    }

    /// The `len` bytes that `member` has posted in this step.
    #[inline(always)]
    pub fn posted(&self, member: u32, len: usize) -> HostBlock {
        data::slot(&self.seat.board, member, self.step, len)
    }

    /// The posts that this rank has seen prove that no member is more than so many steps `behind`.
    #[inline(always)]
    pub fn note_all_reached(&mut self, behind: u64) {
        self.seat.cleared.store(self.step - behind, Relaxed);
    }

    /// Goes on by so many `steps`, and gives up all earlier posts.
    #[inline(always)]
    pub fn advance(&mut self, steps: u64) {
        self.step += steps;
        self.own.reach(self.step);
        self.has_news = true;
    }

    #[inline(always)]
    fn wait<T>(&mut self, member: u32, look: impl Fn(&Desk) -> Option<T>) -> Result<T> {
        let (board, runtime) = (&self.seat.board, self.team.runtime());
        let desk = &board.desks()[member as usize];
        if let Some(found) = look(desk) {
            return Ok(found);
        }
        self.wake_watchers();
        let (me, bell, mut found) = (self.team.rank(), runtime.node().inbox.bell(), None);
        let _wait =
            runtime.time_wait(|| Awaited::peer(None, Some(self.team.group().member(member))));
        runtime.wait_until(self.what, || {
            if bell.may_have_sleepers() {
                board.watchers(member as usize)[me as usize / 64].fetch_or(1 << (me % 64), SeqCst);
                fence(SeqCst);
            }
            found = look(desk);
            found.is_some()
        })?;
        found.ok_or_else(|| error!(Internal, "a wait has ended early"))
    }

    #[inline(always)]
    fn wake_watchers(&mut self) {
        if std::mem::take(&mut self.has_news) {
            fence(SeqCst);
            let watchers = self.seat.board.watchers(self.team.rank() as usize);
            if watchers.iter().any(|word| word.load(Relaxed) != 0) {
                wake(self.team, watchers);
            }
        }
    }
}

/// A watcher whose mailbox cannot be opened looks again when its sleep is over.
#[cold]
fn wake(team: Team<'_>, watchers: &[AtomicU64]) {
    let node = team.runtime().node();
    for (first, word) in (0..).step_by(64).zip(watchers) {
        let bits = word.swap(0, SeqCst);
        let members = (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit);
        let seats = members.filter_map(|member| node.seat_of(team.group().member(member)));
        seats.flat_map(|seat| node.mailbox(seat)).for_each(|mailbox| mailbox.wake_sleepers());
    }
}

impl Drop for Steps<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.seat.next.store(self.step, Relaxed);
        self.wake_watchers();
    }
}

//! What an origin keeps about one target of one window, and how it learns that work is complete.
//!
//! An access exists only for targets that were touched and are not mapped. An operation is locally
//! complete when its [`Op`](super::ops::Op) is gone, and remotely complete when, besides, the target
//! has applied the frame that the access has marked.

use std::collections::VecDeque;

use farside_fabric::transport::RemoteRegion;
use smallvec::SmallVec;

use super::core::PeerId;
use super::locks::{LOCK_REQUESTS, NO_HOLDER};
use super::nic_atomics::NicRoute;
use super::windows::{Descriptor, WindowKey};
use super::{Core, Transfer};
use crate::contest::Contest;
use crate::part::LockKind;
use crate::part::gate::Demand;
use crate::stats::Traffic;
use crate::wire::{Header, Kind, Malformed, Record};
use crate::{Error, Path, Result};

/// The bytes that may be sent behind a lock request before it is granted.
pub const MAX_PARKED: usize = 32 << 10;
const MAX_DESCRIPTOR: usize = 128 << 10;

/// A position in [`Core::accesses`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccessId(pub(super) usize);

/// How far an origin has got with a lock that it asks for by message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Locking {
    None,
    /// So many bytes have been sent behind the request.
    Requested(usize),
    /// The unlock has been sent behind the request too.
    Leaving,
    Granted,
}

/// Counts incomplete operations by age, so that a flush does not wait for later ones.
#[derive(Debug, Default)]
pub(super) struct Generations {
    /// The counts of the closed generations, from `oldest` on. The first is never zero.
    closed: VecDeque<u32>,
    oldest: u64,
    current: u32,
}

impl Generations {
    fn number(&self) -> u64 {
        self.oldest + self.closed.len() as u64
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.current == 0 && self.closed.is_empty()
    }

    #[inline]
    pub fn join(&mut self) -> u64 {
        self.current += 1;
        self.number()
    }

    #[inline]
    pub fn leave(&mut self, generation: u64) {
        *self.closed.get_mut((generation - self.oldest) as usize).unwrap_or(&mut self.current) -= 1;
        while self.closed.front() == Some(&0) {
            self.closed.pop_front();
            self.oldest += 1;
        }
    }

    /// Returns the number that `oldest` reaches when all operations so far have left.
    fn close(&mut self) -> u64 {
        if self.current > 0 {
            self.closed.push_back(std::mem::take(&mut self.current));
        }
        self.number()
    }
}

pub struct Access {
    /// Whether the window's epoch admits operations, and whether it is a passive one.
    pub open: bool,
    pub passive: bool,
    /// The target's size and displacement unit, once known.
    pub extent: Option<(usize, usize)>,
    /// The cross-memory copies since the last flush.
    pub copies: u32,
    pub(super) peer: PeerId,
    pub(super) window: WindowKey,
    pub(super) window_id: u64,
    pub(super) dynamic: bool,
    pub(super) locking: Locking,
    pub(super) holder: Option<u32>,
    /// The target's key for each of its rails, and the bytes of a descriptor on its way.
    pub(super) keys: Option<Vec<Option<Vec<u8>>>>,
    described: Option<Vec<u8>>,
    /// The keys that each lane has imported.
    pub(super) imported: SmallVec<[(usize, RemoteRegion); 2]>,
    pub(super) nic_route: Option<NicRoute>,
    /// The frame of the last record that gets no reply.
    pub(super) mark: u64,
    /// The mark at the end of the last epoch that did not wait for it. Direct access must.
    closing_mark: u64,
    /// On a dynamic window, the marks for which a `Sync` was sent, and answered.
    sync_sent: u64,
    synced: u64,
    pub(super) generations: Generations,
    /// Transfers that are not wholly issued, and RDMA transfers that are not complete.
    pub(super) queued: u32,
    pub(super) in_rdma: u32,
    pub(super) fault: Option<Error>,
    /// Whether the window lists it as having work outstanding.
    pub(super) dirty: bool,
    pub(super) traffic: [Traffic; Path::ALL.len()],
    pub(super) rdma_out: u64,
}

/// A flush of one access in progress.
#[derive(Clone, Copy, Debug)]
pub struct Flush {
    pub access: AccessId,
    generation: u64,
    goal: Goal,
}

#[derive(Clone, Copy, Debug)]
enum Goal {
    Local,
    /// The mark is not final while earlier transfers are still being issued.
    Remote(Option<u64>),
}

impl Core {
    /// The access to `rank` of a window, if there has been one.
    #[inline(always)]
    pub(crate) fn find_access(&self, window: WindowKey, rank: u32) -> Option<AccessId> {
        let state = &self.windows[window];
        match state.last_access.get() {
            Some((last, id)) if last == rank => Some(id),
            _ => state.look_up(rank),
        }
    }

    /// The access to `rank` of a window, who is `job_rank` in the job.
    pub(crate) fn ensure_access(
        &mut self,
        window: WindowKey,
        rank: u32,
        job_rank: u32,
        extent: Option<(usize, usize)>,
    ) -> Result<AccessId> {
        if let Some(id) = self.find_access(window, rank) {
            return Ok(id);
        }
        let peer = self.peer(job_rank)?;
        let state = &mut self.windows[window];
        let id = AccessId(self.accesses.insert(Access {
            open: false,
            passive: false,
            extent,
            copies: 0,
            peer,
            window,
            window_id: state.exposure.id,
            dynamic: state.regions.is_some(),
            locking: Locking::None,
            holder: None,
            keys: None,
            described: None,
            imported: SmallVec::new(),
            nic_route: None,
            mark: 0,
            closing_mark: 0,
            sync_sent: 0,
            synced: 0,
            generations: Generations::default(),
            queued: 0,
            in_rdma: 0,
            fault: None,
            dirty: false,
            traffic: Default::default(),
            rdma_out: 0,
        }));
        state.accesses.insert(rank, id);
        Ok(id)
    }

    #[inline]
    pub(crate) fn access(&mut self, id: AccessId) -> &mut Access {
        &mut self.accesses[id.0]
    }

    /// The contest for puts, or for `gets`, of about `len` bytes to the access's target.
    pub(crate) fn contest(&mut self, id: AccessId, transfer: &Transfer<'_>) -> &mut Contest {
        let Transfer { verb, source, sink, target, len, .. } = *transfer;
        let origin = if verb.fetches() { sink } else { source };
        let density = origin.layout.density(origin.count).min(target.layout.density(target.count));
        let contests = self.peers[self.accesses[id.0].peer.0].contests.get_or_insert_default();
        contests.of(verb.fetches(), len, density)
    }

    /// Counts an operation.
    #[inline]
    pub(crate) fn count(&mut self, id: AccessId, path: Path, len: usize) {
        self.accesses[id.0].traffic[path as usize] += Traffic::one(len);
    }

    /// Lists the access for the window's next flush.
    #[inline]
    pub(crate) fn soil(&mut self, id: AccessId) {
        let access = &mut self.accesses[id.0];
        if !access.dirty {
            access.dirty = true;
            self.windows[access.window].dirty.push(id);
        }
    }

    /// Sends a record of `kind` about the access's window, and has flushes wait for it.
    pub(super) fn send_marked(&mut self, id: AccessId, kind: Kind, number: u32, op: u8) {
        let Access { peer, window_id, passive, .. } = self.accesses[id.0];
        self.send_record(peer, Header { op, ..Header::new(kind, window_id, number) }, &[], passive);
        self.accesses[id.0].mark = self.peers[peer.0].link.mark();
        self.soil(id);
    }

    /// Asks for the target's lock. The request stays in the batch, for operations to join it.
    pub(crate) fn request_lock(&mut self, id: AccessId, kind: LockKind, demand: Demand) {
        let code = LOCK_REQUESTS.iter().position(|&request| request == (kind, demand));
        let access = &mut self.accesses[id.0];
        (access.locking, access.passive) = (Locking::Requested(0), true);
        // A shared lock needs no permit, so its demand is of no account.
        self.send_marked(id, Kind::Lock, id.0 as u32, code.unwrap_or(0) as u8);
    }

    /// Whether the access need not wait for a lock.
    #[inline]
    pub(crate) fn has_lock(&self, id: AccessId) -> bool {
        !matches!(self.accesses[id.0].locking, Locking::Requested(_))
    }

    /// Says what an access is waiting for.
    #[cold]
    pub(crate) fn describe_access(&self, id: AccessId) -> String {
        let Access { peer, locking, holder, .. } = self.accesses[id.0];
        let rank = self.peers[peer.0].rank;
        match (locking, holder) {
            (Locking::Requested(_) | Locking::Leaving, Some(NO_HOLDER)) => {
                format!("the lock of rank {rank}, which an epoch of lock_all holds")
            }
            (Locking::Requested(_) | Locking::Leaving, Some(holder)) => {
                format!("the lock of rank {rank}, which rank {holder} took last")
            }
            (Locking::Requested(_) | Locking::Leaving, None) => format!("the lock of rank {rank}"),
            _ => format!("rank {rank} to answer"),
        }
    }

    /// Whether every operation so far is in the link, or complete.
    pub(crate) fn is_issued(&self, id: AccessId) -> bool {
        self.accesses[id.0].queued == 0 && self.accesses[id.0].in_rdma == 0
    }

    /// Gives up the lock, if it has asked for one. The access [`is_issued`](Self::is_issued).
    pub(crate) fn unlock(&mut self, id: AccessId) {
        let locking = std::mem::replace(&mut self.accesses[id.0].locking, Locking::None);
        if let Locking::Requested(_) = locking {
            self.accesses[id.0].locking = Locking::Leaving;
        }
        if let Locking::Requested(_) | Locking::Granted = locking {
            self.send_marked(id, Kind::Unlock, 0, 0);
        }
    }

    /// Asks for the target's descriptor if need be, and returns whether it is here.
    pub(crate) fn pursue_descriptor(&mut self, id: AccessId) -> bool {
        let access = &mut self.accesses[id.0];
        if access.keys.is_none() && access.described.is_none() {
            access.described = Some(Vec::new());
            let (peer, header) =
                (access.peer, Header::new(Kind::Describe, access.window_id, id.0 as u32));
            self.send_record(peer, header, &[], true);
        }
        self.accesses[id.0].keys.is_some()
    }

    /// Works towards touching the target's memory past the link, and returns whether that is safe.
    #[inline]
    pub(crate) fn pursue_direct_access(&mut self, id: AccessId) -> bool {
        let Access { peer, closing_mark, .. } = self.accesses[id.0];
        self.ask_receipt(peer, closing_mark);
        self.has_lock(id) && self.may_bypass_link(id)
    }

    /// Whether the target has applied all that earlier epochs sent through the link.
    #[inline(always)]
    pub(crate) fn may_bypass_link(&self, id: AccessId) -> bool {
        let Access { peer, closing_mark, .. } = self.accesses[id.0];
        self.peers[peer.0].link.has_applied(closing_mark)
    }

    /// Notes that an epoch ends with a signal behind its operations, rather than with a flush.
    /// Returns whether some of them may still be unapplied.
    pub(crate) fn close_unflushed(&mut self, id: AccessId) -> bool {
        let access = &mut self.accesses[id.0];
        access.closing_mark = access.mark;
        !self.peers[access.peer.0].link.has_applied(access.mark)
    }

    /// Starts to wait for the operations so far: for their buffers, or for their effect if `remote`.
    #[inline]
    pub(crate) fn begin_flush(&mut self, id: AccessId, remote: bool) -> Flush {
        let access = &mut self.accesses[id.0];
        access.copies = 0;
        let generation = access.generations.close();
        let settled = access.queued == 0 && access.in_rdma == 0;
        let goal = if remote {
            Goal::Remote(settled.then(|| self.ask_confirmation(id)))
        } else {
            Goal::Local
        };
        let Access { peer, ref generations, .. } = self.accesses[id.0];
        if !generations.is_empty() {
            self.seal(peer, false);
        }
        self.release(peer);
        Flush { access: id, generation, goal }
    }

    /// Asks the target to confirm the mark, and returns it. A dynamic target may have faults to
    /// report, which an acknowledgement could overtake.
    #[inline]
    fn ask_confirmation(&mut self, id: AccessId) -> u64 {
        let access = &mut self.accesses[id.0];
        let Access { peer, mark, window_id, .. } = *access;
        if !access.dynamic {
            self.ask_receipt(peer, mark);
        } else if std::mem::replace(&mut access.sync_sent, mark) < mark {
            let header = Header::new(Kind::Sync, window_id, id.0 as u32);
            self.send_record(peer, Header { offset: mark as i64, ..header }, &[], true);
            self.seal(peer, false);
        }
        mark
    }

    #[inline]
    fn is_confirmed(&self, access: &Access, mark: u64) -> bool {
        !matches!(access.locking, Locking::Requested(_) | Locking::Leaving)
            && if access.dynamic {
                access.synced >= mark
            } else {
                self.peers[access.peer.0].link.has_applied(mark)
            }
    }

    /// Whether `flush` is over.
    #[inline]
    pub(crate) fn poll_flush(&mut self, flush: &mut Flush) -> bool {
        if self.accesses[flush.access.0].generations.oldest < flush.generation {
            return false;
        }
        let Goal::Remote(mark) = &mut flush.goal else { return true };
        let mark = *mark.get_or_insert_with(|| self.ask_confirmation(flush.access));
        self.is_confirmed(&self.accesses[flush.access.0], mark)
    }

    /// The error that the target has reported since the last call, if any.
    #[inline]
    pub(crate) fn take_fault(&mut self, id: AccessId) -> Result<()> {
        self.accesses[id.0].fault.take().map_or(Ok(()), Err)
    }

    /// Whether every operation so far is known to be complete at the target.
    #[inline]
    pub(crate) fn is_complete(&self, id: AccessId) -> bool {
        let access = &self.accesses[id.0];
        access.generations.is_empty() && self.is_confirmed(access, access.mark)
    }

    /// The accesses of `window` that a flush may have to wait for: for their buffers, or if `remote`
    /// for their effect.
    #[inline]
    pub(crate) fn dirty_accesses(
        &mut self,
        window: WindowKey,
        remote: bool,
    ) -> SmallVec<[AccessId; 8]> {
        let (mut dirty, mut list) =
            (std::mem::take(&mut self.windows[window].dirty), SmallVec::new());
        dirty.retain(|&id| {
            let complete = self.is_complete(id);
            let access = &mut self.accesses[id.0];
            (access.dirty, access.copies) = (!complete || access.fault.is_some(), 0);
            if access.fault.is_some() || !(complete || (!remote && access.generations.is_empty())) {
                list.push(id);
            }
            access.dirty
        });
        self.windows[window].dirty = dirty;
        list
    }

    /// Handles a record that a target has sent to one of this rank's accesses.
    pub(super) fn answer_access(
        &mut self,
        peer: PeerId,
        record: &Record<'_>,
    ) -> Result<(), Malformed> {
        let Record { kind, header, payload, .. } = *record;
        let access = self.accesses.get_mut(header.id as usize);
        let access =
            access.filter(|access| access.peer == peer && access.window_id == header.window);
        let access = access.ok_or(Malformed("no such access"))?;
        match (kind, access.locking, &mut access.described) {
            (Kind::Grant, locking @ (Locking::Requested(_) | Locking::Leaving), _) => {
                let left = locking == Locking::Leaving;
                access.locking = if left { Locking::None } else { Locking::Granted };
                access.holder = None;
                self.end_deferral(AccessId(header.id as usize));
            }
            (Kind::Queued, ..) => access.holder = Some(header.len),
            (Kind::Synced, ..) => access.synced = access.synced.max(header.offset as u64),
            (Kind::Descriptor, _, Some(bytes)) if bytes.len() + payload.len() <= MAX_DESCRIPTOR => {
                bytes.extend_from_slice(payload);
                if bytes.len() >= header.len as usize {
                    let Descriptor { size, unit, keys } =
                        serde_json::from_slice(bytes).map_err(|_| Malformed("bad descriptor"))?;
                    (access.extent, access.keys) = (Some((size, unit)), Some(keys));
                    access.described = None;
                }
            }
            _ => return Err(Malformed("an answer that was not asked for")),
        }
        Ok(())
    }
}

//! RDMA on dynamic windows. A *lease* gives an origin the keys to one attached region.
//!
//! An origin asks for one once its messages to that target have cost as much. It then checks accesses
//! against the lease, and sends all others as messages, which the target checks. A detach *recalls* the
//! region's lease, and returns only when every holder has ended its RDMA and has given the lease back.

mod grants;

use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::Rails;
use crate::link::{Links, PeerId};
use crate::part::Place;
use crate::protocol::{RemoteId, TargetMut, TargetSpec};
use crate::wire::{Malformed, ToPath};

pub use grants::Grants;

/// A lease costs as much as sending so many bytes by message, and each message as much as so many more.
const LEASE_COST: usize = 128 << 10;
const MESSAGE_COST: usize = 512;

#[derive(Clone, Copy)]
pub struct LeaseId(usize);

struct Lease {
    peer: PeerId,
    /// Its name with the target.
    grant: u32,
    end: usize,
    /// The region's memory, and what makes an address an offset there. It is missing if the target cannot
    /// register the region.
    remote: Option<(RemoteId, isize)>,
    /// The transfers that use it.
    users: usize,
    is_recalled: bool,
}

/// What an origin knows about one target.
#[derive(Default)]
struct Lessor {
    /// By the addresses where their regions start.
    leases: BTreeMap<usize, LeaseId>,
    /// The cost of what has gone by message since the last request.
    spent: usize,
    requests: u64,
    answers: u64,
}

/// How far one operation has got in looking for a lease.
#[derive(Clone, Copy, Default)]
pub enum LeaseQuery {
    #[default]
    New,
    Wanted,
    /// It has made the request with this number.
    Asked(u64),
}

/// The leases that this rank holds.
#[derive(Default)]
pub struct Leases {
    all: Slab<Lease>,
    lessors: FxHashMap<(PeerId, u64), Lessor>,
}

impl Leases {
    /// The lease of the region where `place` begins, and whether RDMA reaches all of `place` under it.
    fn find(&self, spec: &TargetSpec, place: Place<'_>) -> Option<(LeaseId, bool)> {
        let Range { start, end } = place.span()?;
        let lessor = self.lessors.get(&(spec.peer, spec.window))?;
        let (_, &id) = lessor.leases.range(..=start as usize).next_back()?;
        let lease = &self.all[id.0];
        ((start as usize) < lease.end)
            .then_some((id, lease.remote.is_some() && end as usize <= lease.end))
    }

    pub fn cover(&self, spec: &TargetSpec, place: Place<'_>) -> bool {
        self.find(spec, place).is_some_and(|(_, covers)| covers)
    }

    /// Works towards a lease for `len` bytes of `place`. Returns whether there is none to wait for.
    pub fn pursue(
        &mut self,
        query: &mut LeaseQuery,
        target: &mut TargetMut<'_>,
        place: Place<'_>,
        len: usize,
    ) -> bool {
        let (TargetSpec { peer, window, .. }, is_known) =
            (*target.spec(), self.find(target.spec(), place).is_some());
        let Some(span) = place.span().filter(|_| !is_known) else { return true };
        let lessor = self.lessors.entry((peer, window)).or_default();
        if let LeaseQuery::New = query {
            lessor.spent = lessor.spent.saturating_add(len + MESSAGE_COST);
            if lessor.spent < LEASE_COST {
                return true;
            }
            (lessor.spent, *query) = (0, LeaseQuery::Wanted);
        }
        // The target may attach the region under the lock that this rank is waiting for.
        if matches!(query, LeaseQuery::Wanted) && target.pursue_direct_access() {
            lessor.requests += 1;
            *query = LeaseQuery::Asked(lessor.requests);
            target.links().send_now(peer, ToPath::Lease { window, address: span.start as usize });
        }
        matches!(*query, LeaseQuery::Asked(number) if lessor.answers >= number)
    }

    /// Holds the lease that [covers](Self::cover) `place`, and moves that from addresses to offsets.
    pub fn begin_use(&mut self, spec: &TargetSpec, place: &mut Place<'_>) -> (LeaseId, RemoteId) {
        let (id, _) = self.find(spec, *place).expect("a lease covers it");
        let lease = &mut self.all[id.0];
        let (remote, shift) = lease.remote.expect("a lease covers it");
        lease.users += 1;
        place.offset = place.offset.wrapping_add(shift);
        (id, remote)
    }

    pub fn end_use(&mut self, id: LeaseId, links: &mut Links, rails: &mut Rails) {
        self.all[id.0].users -= 1;
        self.return_if_due(id, links, rails);
    }

    /// Takes the answer to a request: a `grant` of `bytes`, which begin at `offset` under `keys`.
    pub fn take_answer(
        &mut self,
        (peer, window): (PeerId, u64),
        grant: Option<(u32, Range<usize>)>,
        (offset, keys): (isize, &[u8]),
        rails: &mut Rails,
    ) -> Result<(), Malformed> {
        let lessor = self.lessors.get_mut(&(peer, window)).filter(|it| it.answers < it.requests);
        let lessor = lessor.ok_or(Malformed("a lease that was not asked for"))?;
        lessor.answers += 1;
        if let Some((grant, Range { start, end })) = grant {
            // Two threads may have asked.
            lessor.leases.entry(start).or_insert_with(|| {
                let shift = offset.wrapping_sub_unsigned(start);
                let remote = (!keys.is_empty()).then(|| (rails.add_remote(keys), shift));
                LeaseId(self.all.insert(Lease {
                    peer,
                    grant,
                    end,
                    remote,
                    users: 0,
                    is_recalled: false,
                }))
            });
        }
        Ok(())
    }

    pub fn recall(
        &mut self,
        lessor: (PeerId, u64),
        start: usize,
        links: &mut Links,
        rails: &mut Rails,
    ) -> Result<(), Malformed> {
        let id = self.lessors.get_mut(&lessor).and_then(|lessor| lessor.leases.remove(&start));
        let id = id.ok_or(Malformed("no such lease"))?;
        self.all[id.0].is_recalled = true;
        self.return_if_due(id, links, rails);
        Ok(())
    }

    fn return_if_due(&mut self, id: LeaseId, links: &mut Links, rails: &mut Rails) {
        if let Lease { peer, grant, is_recalled: true, users: 0, .. } = self.all[id.0] {
            self.remove(id, rails);
            links.send_now(peer, ToPath::Returned { grant });
        }
    }

    /// Forgets a target whose window has no operation in progress, on any rank.
    pub fn remove_lessor(&mut self, lessor: (PeerId, u64), rails: &mut Rails) {
        let leases = self.lessors.remove(&lessor).unwrap_or_default().leases;
        leases.into_values().for_each(|id| self.remove(id, rails));
    }

    fn remove(&mut self, id: LeaseId, rails: &mut Rails) {
        self.all
            .remove(id.0)
            .remote
            .into_iter()
            .for_each(|(remote, _)| rails.remove_remote(remote));
    }
}

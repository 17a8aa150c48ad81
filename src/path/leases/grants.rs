//! The target's side of leases: which of its regions are leased, and to whom.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::link::{Links, PeerId};
use crate::path::{Local, Registration};
use crate::protocol::{Request, Status};
use crate::wire::{MAX_HEAD, Malformed, ToPath};

/// Further regions are reached by messages, since a NIC holds only so many registrations.
const MAX_GRANTS: usize = 1024;

struct Grant {
    bytes: Range<usize>,
    /// With the offset of the region in it. It is missing if the rails do not take the region.
    registration: Option<(Arc<Registration>, isize)>,
    holders: BTreeSet<PeerId>,
    /// It is complete once the lease has come back from them all.
    recall: Option<Request>,
}

#[derive(Default)]
pub struct Grants {
    all: Slab<Grant>,
    /// Those that are not recalled, by their windows and the addresses where their regions start.
    open: FxHashMap<(u64, usize), usize>,
}

impl Grants {
    /// Whether the region at `start` must be registered and [added](Self::add) before it can be leased.
    pub fn lack(&self, window: u64, start: usize) -> bool {
        self.all.len() < MAX_GRANTS && !self.open.contains_key(&(window, start))
    }

    pub fn add(&mut self, window: u64, bytes: Range<usize>, local: Option<Local>) {
        self.open.entry((window, bytes.start)).or_insert_with(|| {
            let registration = local.and_then(Local::into_registration);
            self.all.insert(Grant { bytes, registration, holders: BTreeSet::new(), recall: None })
        });
    }

    /// Leases the region at `start` to `peer`, or refuses if there is no such grant.
    pub fn answer(&mut self, peer: PeerId, window: u64, start: Option<usize>, links: &mut Links) {
        let Some(&key) = start.and_then(|start| self.open.get(&(window, start))) else {
            let refusal = ToPath::Leased { window, grant: None, start: 0, end: 0, offset: 0 };
            return links.send_now(peer, refusal);
        };
        let Grant { bytes: Range { start, end }, registration, holders, .. } = &mut self.all[key];
        holders.insert(peer);
        let (keys, offset) = registration
            .as_ref()
            .map(|(registration, offset)| (registration.keys(), *offset))
            .filter(|(keys, _)| MAX_HEAD + keys.len() <= links[peer].capacity())
            .unwrap_or_default();
        let head =
            ToPath::Leased { window, grant: Some(key as u32), start: *start, end: *end, offset };
        links.write(peer, head, keys.len(), true, |payload| payload.copy_from_slice(keys));
        links.seal(peer, false);
    }

    /// Recalls the lease of the region at `start`, if it has one. The request is complete once no RDMA can
    /// reach the region.
    pub fn recall(&mut self, window: u64, start: usize, links: &mut Links) -> Option<Request> {
        let grant = &mut self.all[self.open.remove(&(window, start))?];
        grant
            .holders
            .iter()
            .for_each(|&peer| links.send_now(peer, ToPath::Recall { window, start }));
        Some(grant.recall.insert(Request::pending()).clone())
    }

    pub fn take_return(&mut self, peer: PeerId, key: u32) -> Result<(), Malformed> {
        let grant = self.all.get_mut(key as usize).filter(|grant| grant.recall.is_some());
        let grant = grant.ok_or(Malformed("a lease that was not recalled"))?;
        if grant.holders.remove(&peer) && grant.holders.is_empty() {
            let recall = self.all.remove(key as usize).recall;
            recall.into_iter().for_each(|request| request.complete(Ok(Status::default())));
        }
        Ok(())
    }

    /// Forgets a window that has no operation in progress, on any rank.
    pub fn remove_window(&mut self, window: u64) {
        self.open.retain(|&(its, _), &mut key| its != window || self.all.try_remove(key).is_none());
    }
}

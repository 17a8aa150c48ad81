//! What the engine keeps about each window: its exposed memory, and the origins at its door.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use farside_fabric::shm::Mailbox;
use farside_fabric::transport::{Access as Rights, Eager};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::access::AccessId;
use super::arbiter::Arbiter;
use super::core::PeerId;
use super::locks::LockRequest;
use super::{Core, MappedTally, registration};
use crate::error::error;
use crate::part::gate::Gate;
use crate::part::{Control, LockKind, Part, Regions};
use crate::plan::Route;
use crate::storage::Pager;
use crate::wire::{Header, Kind};
use crate::{Error, Result};

/// A position in [`Windows`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowKey(usize);

/// This rank's side of a window.
pub struct Exposure {
    /// The same on every rank of the window.
    pub id: u64,
    pub part: Part,
    /// The window's ranks on this host, in order. The first is the host's leader.
    pub neighbours: Vec<Neighbour>,
    /// The job ranks of that leader, and of the rank through which it reaches the parent host.
    pub leader: u32,
    pub parent: Option<u32>,
    pub tally: Arc<MappedTally>,
    /// A file has one, and so has a GPU's memory. Of those, only device memory is ever registered:
    /// the others would be pinned in place.
    pub pager: Option<Arc<dyn Pager>>,
}

impl Exposure {
    pub fn gate(&self) -> &Gate {
        self.neighbours[0].control.gate()
    }
}

/// One of a window's ranks on this host, which may hold its locks or wait for them.
pub struct Neighbour {
    pub control: Control,
    pub mailbox: Arc<Mailbox>,
}

/// What an origin on another host must know for RDMA, or where parts differ.
#[derive(Serialize, Deserialize)]
pub struct Descriptor {
    pub size: usize,
    pub unit: usize,
    pub keys: Vec<Option<Vec<u8>>>,
}

pub struct WindowState {
    pub exposure: Exposure,
    /// What is attached, if the window is dynamic.
    pub regions: Option<Regions>,
    registrations: registration::Regions,
    pub rdma_in: u64,
    /// As an origin: the accesses by target, the last that was asked for, and those with work outstanding.
    pub accesses: FxHashMap<u32, AccessId>,
    pub last_access: Cell<Option<(u32, AccessId)>>,
    pub dirty: Vec<AccessId>,
    /// The unused posts of targets on other hosts.
    pub posts: FxHashMap<u32, u32>,
    /// As a target: the origins that hold the lock by message, and those that wait, in order.
    pub holders: FxHashMap<usize, LockKind>,
    pub requests: FxHashMap<usize, LockRequest>,
    pub queue: VecDeque<PeerId>,
    /// As its host's leader, from the first lock that needs a permit.
    pub arbiter: Option<Box<Arbiter>>,
    /// The origins whose last access was out of bounds.
    pub refused: FxHashSet<usize>,
}

impl WindowState {
    #[inline(never)]
    pub fn look_up(&self, rank: u32) -> Option<AccessId> {
        self.accesses.get(&rank).copied().inspect(|&id| self.last_access.set(Some((rank, id))))
    }
}

#[derive(Default)]
pub struct Windows {
    states: Slab<WindowState>,
    by_id: FxHashMap<u64, WindowKey>,
    /// The windows whose queue is not empty.
    pub contended: Vec<WindowKey>,
    /// Those whose permits this rank is recalling, as the root.
    pub recalling: Vec<WindowKey>,
}

impl Windows {
    #[inline]
    pub fn find(&self, id: u64) -> Option<WindowKey> {
        self.by_id.get(&id).copied()
    }

    /// The part of the window with this id, unless it is dynamic or origins wait for its lock.
    pub fn plain(&self, id: u64) -> Option<Part> {
        let state = &self[self.find(id)?];
        (state.regions.is_none() && state.queue.is_empty()).then_some(state.exposure.part)
    }

    pub fn keys(&self) -> impl Iterator<Item = WindowKey> {
        self.by_id.values().copied()
    }

    #[inline]
    pub fn has_lock_requests(&self) -> bool {
        !self.contended.is_empty() || !self.recalling.is_empty()
    }
}

impl Index<WindowKey> for Windows {
    type Output = WindowState;

    #[inline]
    fn index(&self, key: WindowKey) -> &WindowState {
        &self.states[key.0]
    }
}

impl IndexMut<WindowKey> for Windows {
    #[inline]
    fn index_mut(&mut self, key: WindowKey) -> &mut WindowState {
        &mut self.states[key.0]
    }
}

/// The error for an access that covers `span` of a part of `size` bytes, or of a dynamic window.
#[cold]
pub fn out_of_bounds(
    verb: &str,
    rank: u32,
    span: Option<Range<isize>>,
    size: Option<usize>,
) -> Error {
    let access = format!("{verb} {} rank {rank}", if verb == "get" { "from" } else { "to" });
    match (span, size) {
        (None, _) => error!(RmaRange, "{access} covers bytes beyond the range of 64-bit offsets"),
        (Some(span), Some(size)) => {
            error!(RmaRange, "{access} covers bytes {span:?}, but its window has {size} bytes")
        }
        (Some(span), None) => {
            error!(
                RmaRange,
                "{access} covers addresses {:#x}..{:#x}, which are not all attached",
                span.start,
                span.end
            )
        }
    }
}

impl Core {
    /// Starts to serve a window. Its memory is registered if `remote` origins may use RDMA on it.
    ///
    /// # Safety
    /// The part stays valid until the window is [withdrawn](Self::withdraw).
    pub(crate) unsafe fn expose(
        &mut self,
        exposure: Exposure,
        dynamic: bool,
        remote: bool,
    ) -> Result<WindowKey> {
        let (id, Part { base, size, .. }) = (exposure.id, exposure.part);
        // SAFETY: as the caller promises.
        let registrations = unsafe {
            match exposure.pager {
                _ if !remote || size == 0 => registration::Regions::new(),
                Some(_) => self.register_device_part(base, size),
                None => self.register(None, (base, size), Rights::Remote)?,
            }
        };
        let key = WindowKey(self.windows.states.insert(WindowState {
            exposure,
            regions: dynamic.then(Regions::default),
            registrations,
            rdma_in: 0,
            accesses: FxHashMap::default(),
            last_access: Cell::new(None),
            dirty: Vec::new(),
            posts: FxHashMap::default(),
            holders: FxHashMap::default(),
            requests: FxHashMap::default(),
            queue: VecDeque::new(),
            arbiter: None,
            refused: FxHashSet::default(),
        }));
        self.windows.by_id.insert(id, key);
        Ok(key)
    }

    /// Whether origins on other hosts can reach the window's part only by messages.
    pub(crate) fn needs_messages(&self, key: WindowKey) -> bool {
        let state = &self.windows[key];
        state.exposure.pager.is_some() && state.registrations.is_empty()
    }

    /// Stops serving a window that has no operation in progress, and keeps its counters.
    pub(crate) fn withdraw(&mut self, key: WindowKey) {
        let mut totals = std::mem::take(&mut self.totals);
        self.add_window_stats(key, &mut totals);
        self.totals = totals;
        let state = self.windows.states.remove(key.0);
        self.windows.by_id.remove(&state.exposure.id);
        self.windows.contended.retain(|&contended| contended != key);
        self.windows.recalling.retain(|&recalling| recalling != key);
        for id in state.accesses.into_values() {
            let access = self.accesses.remove(id.0);
            if let Some(route) = access.nic_route
                && let Some(transport) = &mut self.net.rails[route.rail].transport
            {
                transport.forget(route.remote);
            }
            for (lane, remote) in access.imported {
                let rail = self.channel(access.peer).lanes.all[lane].rail;
                if let Some(transport) = &mut self.net.rails[rail].transport {
                    transport.forget(remote);
                }
            }
        }
        self.deregister(state.registrations);
    }

    /// What is attached to a window, if it is dynamic.
    pub(crate) fn regions(&mut self, key: WindowKey) -> Option<&mut Regions> {
        self.windows[key].regions.as_mut()
    }

    /// The route of a put, or of a get, to another host.
    #[inline]
    pub(crate) fn net_route(&self, gets: bool) -> Route {
        let Eager { write, read } = self.net.eager();
        Route::Net { emulated: self.net.is_emulated(), eager: if gets { read } else { write } }
    }

    /// Sends a window's descriptor to access `id` of `peer`.
    pub(super) fn send_descriptor(&mut self, peer: PeerId, key: WindowKey, id: u32) {
        let state = &self.windows[key];
        let mut keys = Vec::new();
        for (index, (rail, region)) in
            self.net.rails.iter_mut().zip(&state.registrations).enumerate()
        {
            let key = rail.transport.as_mut().zip(*region).map(|(t, region)| t.export(region));
            keys.push(key.transpose().unwrap_or_else(|cause| {
                self.net.broken.push((index, cause.to_string()));
                None
            }));
        }
        let Part { size, unit, .. } = state.exposure.part;
        let bytes = serde_json::to_vec(&Descriptor { size, unit, keys }).expect("it is plain data");
        self.send_in_pieces(peer, Header::new(Kind::Descriptor, state.exposure.id, id), &bytes);
    }

    /// Sends a synchronisation record to `job_rank`, behind everything else, at once.
    pub(crate) fn signal(&mut self, job_rank: u32, kind: Kind, window: u64, id: u32) -> Result<()> {
        let peer = self.peer(job_rank)?;
        self.send_record(peer, Header::new(kind, window, id), &[], false);
        self.seal(peer, false);
        self.release(peer);
        Ok(())
    }

    /// Uses up a post from `rank`, on another host, if one has come.
    pub(crate) fn take_post(&mut self, key: WindowKey, rank: u32) -> bool {
        let posts = &mut self.windows[key].posts;
        match posts.remove(&rank) {
            Some(count @ 2..) => posts.insert(rank, count - 1).is_none(),
            count => count.is_some(),
        }
    }
}

//! Routes long messages. The sender offers one, and its receiver gets it as it would from a window.

use std::sync::Arc;

use super::Engine;
use crate::Path;
use crate::link::PeerId;
use crate::memory::ValidBuffer;
use crate::part::{Place, Verb};
use crate::path::{Local, Role};
use crate::plan::{Demand, Plan};
use crate::protocol::{Envelope, Fetch, Readable, Registered, Request, fits_cache};

impl Engine {
    /// The path of a get from `peer`, where there are rails to it.
    fn path_of_get(&self, peer: PeerId, demand: Demand) -> Option<Path> {
        Some(Plan::new(self.net_route(peer)?, None).path(&demand))
    }

    /// Whether a receiver with a dense buffer would read `data` by RDMA, if it were registered.
    pub fn would_be_read(&self, peer: PeerId, data: ValidBuffer<'_>) -> bool {
        let (layout, count) = (data.raw().layout, data.count());
        let target_density = Demand::density(layout, count);
        let demand = Demand { target_density, ..Demand::block(Verb::Get, data.len()) };
        self.path_of_get(peer, demand).is_some_and(Path::is_rdma) && fits_cache(layout)
    }

    /// Offers `data`, for RDMA too if its `local` side is registered.
    pub fn offer(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        data: ValidBuffer<'_>,
        local: Option<Local>,
    ) -> Request {
        let registration = local.and_then(Local::into_registration);
        let registered = registration.as_ref().map(|(registration, offset)| Registered {
            keys: registration.keys(),
            offset: *offset,
            keeper: Arc::clone(registration) as _,
        });
        self.matcher.offer(peer, envelope, data, registered, &mut self.layouts, &mut self.links)
    }

    /// Brings an offer to the receive that has matched it.
    #[inline(never)]
    pub(super) fn fetch(&mut self, fetch: Fetch) {
        let Some((readable, role)) = self.plan_reads(&fetch) else { return self.pull(fetch) };
        let (sink, len) = (fetch.sink.clone(), fetch.len);
        match self.rails.nics_mut().and_then(|nics| nics.at_once(sink.get(), len, role)) {
            Some(local) => self.read(fetch, &readable, local),
            None => self.later_with_nics(
                move |nics| nics.prepare(sink.get(), len, role),
                move |engine, local| match local {
                    Ok(local) => engine.read(fetch, &readable, local),
                    Err(_) => engine.pull(fetch),
                },
            ),
        }
    }

    fn plan_reads(&self, fetch: &Fetch) -> Option<(Arc<Readable>, Role)> {
        let readable = fetch.readable.as_ref()?;
        let Place { count, layout, .. } = readable.place.get();
        let demand = Demand::between(Verb::Get, fetch.len, fetch.sink.get(), (layout, count));
        Some((Arc::clone(readable), Role::on(self.path_of_get(fetch.peer, demand)?, Verb::Get)?))
    }

    fn read(&mut self, fetch: Fetch, readable: &Readable, local: Local) {
        let (peer, (rdma, context)) = (fetch.peer, self.rdma());
        rdma.receive(fetch, readable, local, context);
        self.start_transfers(peer);
    }

    fn pull(&mut self, fetch: Fetch) {
        let (peer, (mut sender, streams)) = (fetch.peer, self.sender());
        sender.fetch(streams, fetch);
        self.start_transfers(peer);
    }
}

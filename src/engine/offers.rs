//! Routes a matched offer to the path that fetches it: RDMA, the kernel's copy, or else messages.

use std::sync::Arc;

use super::Engine;
use crate::link::PeerId;
use crate::memory::{HostBlock, ValidBuffer};
use crate::part::{Place, Verb};
use crate::path::{BlockCopy, Local, Next, Role};
use crate::plan::{CROSSING_MESSAGE, Demand};
use crate::protocol::{Fetch, Readable, Source};
use crate::wire::{OpId, ToPath};

/// Brings an offer to the receive that has matched it.
#[inline(never)]
pub fn fetch(engine: &mut Engine, fetch: Fetch) {
    // A receive's pages grow hot whether or not the sender's are huge yet.
    let sink = crossing_block(engine, fetch.peer, fetch.sink.get(), fetch.len);
    match (&fetch.source, sink) {
        (Source::Readable(readable), _) => read(engine, Arc::clone(readable), fetch),
        (&Source::Address(source), Some(sink)) => {
            let next = engine.cross_fetches.begin(fetch, source, sink, &mut engine.links);
            follow(engine, next)
        }
        _ => pull(engine, fetch),
    }
}

/// The first `len` bytes of `buffer`, if the kernel should copy them as a message to or from `peer`. It beats
/// the ring only where it pins huge pages. A failed engine could not wait for a neighbour's share.
pub fn crossing_block(
    engine: &mut Engine,
    peer: PeerId,
    buffer: ValidBuffer<'_>,
    len: usize,
) -> Option<HostBlock> {
    let may_cross = len >= CROSSING_MESSAGE && !engine.has_failed();
    engine.links[peer].ring()?.mailbox().pid().filter(|_| may_cross)?;
    let block = buffer.as_host_block()?.slice(0..len);
    engine.note_own_copy(block.addresses(), len);
    engine.heat.is_huge(block.addresses()).then_some(block)
}

/// Goes on with a fetch by the kernel.
pub fn follow(engine: &mut Engine, next: Next) {
    match next {
        Next::Wait => {}
        Next::Read(op, copy) => engine.later(
            move || copy.run(),
            move |engine, copied| {
                let next = engine.cross_fetches.end_read(op, copied, &mut engine.links);
                // Rounds may follow each other with no wait between, and other ranks must be served.
                if matches!(next, Next::Read(..)) {
                    engine.progress();
                }
                follow(engine, next)
            },
        ),
        Next::Pull(fetch) => pull(engine, fetch),
    }
}

/// Has the kernel make the `copy` that the receiver of an offer has asked for.
pub fn push(engine: &mut Engine, peer: PeerId, op: OpId, copy: BlockCopy) {
    engine.later(
        move || copy.run(),
        move |engine, copied| engine.links.send_now(peer, ToPath::Pushed { op, copied }),
    );
}

fn read(engine: &mut Engine, readable: Arc<Readable>, fetch: Fetch) {
    let (Place { count, layout, .. }, sink, len) =
        (readable.place.get(), fetch.sink.clone(), fetch.len);
    let path = engine
        .path_of_get(fetch.peer, Demand::between(Verb::Get, len, sink.get(), (layout, count)));
    let Some(role) = path.and_then(|path| Role::on(path, Verb::Get)) else {
        return pull(engine, fetch);
    };
    let start = move |engine: &mut Engine, local: crate::Result<Local>| {
        let Ok(local) = local else { return pull(engine, fetch) };
        let (peer, (rdma, context)) = (fetch.peer, engine.rdma());
        rdma.receive(fetch, &readable, local, context);
        engine.start_transfers(peer);
    };
    match engine.nics().and_then(|nics| nics.at_once(sink.get(), len, role)) {
        Some(local) => start(engine, Ok(local)),
        None => engine.later_with_nics(move |nics| nics.prepare(sink.get(), len, role), start),
    }
}

fn pull(engine: &mut Engine, fetch: Fetch) {
    let (peer, (mut sender, streams)) = (fetch.peer, engine.sender());
    sender.fetch(streams, fetch);
    engine.start_transfers(peer);
}

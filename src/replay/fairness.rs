//! One thread's operation beside another's endless stream of them.
//!
//! The schedule is the worst: the target is slow, and the stream is always the first to look for room.

use std::collections::VecDeque;

use farside_datatype::{Op, Primitive};
use farside_fabric::sim::{Config, Network};

use super::rank::{self, Rank};
use crate::Path::{self, ActiveMessage, Rdma};
use crate::engine::Engine;
use crate::memory::HostBlock;
use crate::part::testing::{self, block, contents};
use crate::part::{Extent, Place, Reduction, SmallOp, Transfer, Verb};
use crate::path::Role;
use crate::plan::{BATCHED, Plan, Route};
use crate::protocol::{Completeness, Request, TargetId, TargetSpec, Ticket};

const WINDOW: u64 = 7;
const PART: usize = 2 << 20;
const LONG: usize = 1 << 20;
const SUM: Reduction = Reduction { op: Op::Sum, primitive: Primitive::U64 };
const ADD: Verb = Verb::Accumulate(SUM);
const FETCH_AND_ADD: Verb = Verb::GetAccumulate(SUM);
/// The rails between the two ranks. With none, they share a host.
const RAILS: [u32; 3] = [0, 1, 2];

/// The verb, the length and the path of an operation.
type Kind = (Verb, usize, Path);

/// A call that has not returned.
struct Call {
    op: SmallOp,
    path: Path,
    ticket: Ticket,
}

impl Call {
    fn new((verb, len, path): Kind, displacement: usize) -> Self {
        let source = block(bytemuck::cast_slice(&vec![1_u64; verb.bytes_sent(len) / 8]));
        let (sink, displacement) =
            (block(&vec![9; verb.bytes_fetched(len)]), displacement as isize);
        Self {
            op: SmallOp { verb, source, sink, displacement, len },
            path,
            ticket: Ticket::default(),
        }
    }
}

/// Rank 0, with a thread that repeats one operation for ever, and its target.
struct Rig {
    ranks: Vec<Rank>,
    memory: HostBlock,
    id: TargetId,
    stream: Call,
    /// The stream keeps at most `depth` operations in flight.
    requests: VecDeque<Request>,
    depth: usize,
    issued: usize,
}

impl Rig {
    fn new(rails: u32, stream: Kind, depth: usize) -> Self {
        testing::start_over();
        let network = Network::new(Config { reorder: false, refuse: 0.0, ..Config::default() });
        let hosts = [0, rails.min(1)];
        let (_, ranks) = rank::start(&hosts, &network, rails.max(1), 1 << 20);
        let memory = hosts.map(|_| block(&vec![0; PART]));
        let parts = memory.map(|memory| testing::part(memory, false));
        ranks.iter().for_each(|rank| rank.expose(WINDOW, &parts, PART));
        let (peer, extent) = (ranks[0].meet(1), Some(Extent { size: PART, unit: 1 }));
        let id = ranks[0].call(|engine| {
            let plan = Plan::new(engine.net_route(peer).unwrap_or(Route::Messages), None);
            let spec =
                TargetSpec { window: WINDOW, rank: 1, peer, extent, is_dynamic: false, plan };
            let id = engine.add_target(spec);
            engine.target(id).open(true);
            id
        });
        let (stream, requests) = (Call::new(stream, 0), VecDeque::new());
        let mut rig = Self { ranks, memory: memory[1], id, stream, requests, depth: 0, issued: 0 };
        (0..200).for_each(|_| rig.step());
        rig.until(|rig| rig.ranks[0].call(|engine| engine.target(id).pursue_descriptor()));
        rig.depth = depth;
        (0..20).for_each(|_| rig.step());
        rig
    }

    /// Issues `call` if it is admitted, and returns its request, if it has one.
    fn issue(rank: &Rank, id: TargetId, call: &mut Call) -> Option<Option<Request>> {
        let Call { op, path, ref mut ticket } = *call;
        let place = Place::bytes(op.displacement as usize, op.len);
        let transfer = Transfer { place, wants_request: true, ..op.at(0) };
        rank.call(|engine| engine.admits(id, &transfer, path, ticket)).then_some(())?;
        *ticket = Ticket::default();
        let Some(role) = Role::on(path, op.verb) else {
            return Some(rank.call(|engine| engine.submit(id, &transfer, path)));
        };
        let mut nics = rank.call(Engine::lend_nics).expect("no errand has them");
        let local = nics.prepare(transfer.local(), op.len, role).unwrap();
        rank.call(|engine| engine.take_back(nics));
        Some(rank.call(|engine| engine.submit_rdma(id, &transfer, local)))
    }

    /// Each rank makes progress once, and after each the stream takes all the room that there is.
    fn step(&mut self) {
        for rank in self.ranks.iter().rev() {
            rank.step();
            rank.run_errands();
            self.requests.retain(|request| !request.is_complete());
            while self.requests.len() < self.depth
                && let Some(request) = Self::issue(&self.ranks[0], self.id, &mut self.stream)
            {
                self.requests.extend(request);
                self.issued += 1;
            }
        }
    }

    /// Fails if the stream moves 64 MiB before `done` holds.
    fn until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let most = self.issued + (64 << 20) / self.stream.op.len.max(1024);
        for _ in 0..100_000 {
            if done(self) {
                return;
            }
            assert!(self.issued < most, "it starves");
            self.step();
        }
        panic!("it hangs");
    }

    /// Issues `call` from the other thread, and flushes.
    fn complete(&mut self, call: &mut Call) {
        let id = self.id;
        self.until(|rig| Self::issue(&rig.ranks[0], id, call).is_some());
        let mut flush = self.ranks[0].call(|it| it.target(id).begin_flush(Completeness::Remote));
        self.until(|rig| rig.ranks[0].call(|engine| engine.target(id).poll_flush(&mut flush)));
    }
}

/// Checks that an operation of each of `kinds` has its effect while `stream` goes on.
fn completes_beside(rails: u32, stream: Kind, depth: usize, kinds: &[Kind]) {
    for &kind @ (verb, len, _) in kinds {
        println!("{kind:?} beside {stream:?}, over {rails} rails");
        let (mut rig, mut call) = (Rig::new(rails, stream, depth), Call::new(kind, LONG));
        rig.complete(&mut call);
        let sent = contents(call.op.source);
        assert!(contents(rig.memory.slice(LONG..LONG + sent.len())) == sent);
        assert!(contents(call.op.sink) == vec![0; verb.bytes_fetched(len)]);
    }
}

fn by_messages(verb: Verb, len: usize) -> Kind {
    (verb, len, ActiveMessage)
}

#[test]
fn an_atomic_waits_for_the_earlier_atomic_streams_and_for_no_later_one() {
    for rails in RAILS {
        let mut rig = Rig::new(rails, by_messages(ADD, LONG), 4);
        let (before, mut call) = (rig.issued, Call::new(by_messages(FETCH_AND_ADD, 8), LONG - 8));
        rig.complete(&mut call);
        let seen = usize::from_ne_bytes(contents(call.op.sink).try_into().unwrap());
        assert!((before..before + 4).contains(&seen), "{seen} after {before}");
    }
}

#[test]
fn a_short_operation_gets_room_and_its_reply_beside_long_transfers() {
    let kinds = [(Verb::Put, BATCHED), (Verb::Get, BATCHED), (FETCH_AND_ADD, 8)];
    let kinds = kinds.map(|(verb, len)| by_messages(verb, len));
    for rails in RAILS {
        for verb in [Verb::Put, Verb::Get] {
            completes_beside(rails, by_messages(verb, LONG), 4, &kinds);
        }
    }
}

#[test]
fn a_longer_operation_gets_room_and_its_replies_beside_short_ones() {
    for rails in RAILS {
        for verb in [Verb::Put, Verb::Get] {
            let kinds = [BATCHED, 128 << 10].map(|len| by_messages(verb, len));
            for len in [2000, BATCHED] {
                completes_beside(rails, by_messages(verb, len), usize::MAX, &kinds);
            }
        }
    }
}

#[test]
fn a_transfer_gets_a_place_in_a_queue_that_is_kept_full() {
    for (rails, path) in [(0, ActiveMessage), (2, ActiveMessage), (2, Rdma)] {
        let kind = (Verb::Put, 32 << 10, path);
        completes_beside(rails, kind, usize::MAX, &[kind]);
    }
}

#[test]
fn rdma_and_messages_share_the_lanes() {
    let (write, add) = ((Verb::Put, LONG, Rdma), by_messages(ADD, LONG));
    completes_beside(2, add, 8, &[write, (Verb::Get, 8, Rdma)]);
    completes_beside(2, write, 8, &[add]);
}

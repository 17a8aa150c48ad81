//! What one rank does in a job, and what must come of it.
//!
//! Each part begins with two words that all ranks add to: one atomically, and one under the part's
//! lock. Behind them, each origin has a slot of its own, so it knows what every byte there must be.
//! A program can look straight into any part, and does so as soon as a flush or a counter allows.

use std::cell::RefCell;
use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::Ordering::Acquire;

use farside_datatype::{Datatype, Op, Primitive};
use fastrand::Rng;

use super::job::{Job, until};
use super::rank::Rank;
use crate::Path;
use crate::engine::Engine;
use crate::memory::{HostBlock, ValidBuffer};
use crate::part::gate::{self, Mode};
use crate::part::testing::{COUNTERS, block, contents};
use crate::part::{LockKind, Place, Reduction, SmallOp, Transfer, Verb};
use crate::path::{LeaseQuery, Local, Role};
use crate::plan::{BATCHED, Demand, Plan, Route};
use crate::protocol::{
    Completeness, Envelope, Pattern, Request, SendMode, TargetId, TargetSpec, Ticket,
};

pub const WINDOW: u64 = 7;
const ATOMIC_WORD: usize = 0;
const LOCKED_WORD: usize = 8;
const SLOT: usize = 160 << 10;
pub const PART: usize = 16 + COUNTERS as usize * SLOT;
const ROUNDS: usize = 6;
const MESSAGES: u64 = 4;

const SUM: Reduction = Reduction { op: Op::Sum, primitive: Primitive::U64 };
const REPLACE: Reduction = Reduction { op: Op::Replace, ..SUM };

fn word(block: HostBlock) -> u64 {
    u64::from_ne_bytes(contents(block).try_into().unwrap())
}

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

pub struct Program<'a> {
    job: &'a Job,
    me: u32,
    rng: RefCell<Rng>,
    /// What this rank's slot of each part must hold once its operations are complete.
    slots: RefCell<Vec<Vec<u8>>>,
    /// The buffers that are being fetched into, and what they must then hold.
    fetches: RefCell<Vec<(HostBlock, Vec<u8>)>>,
}

impl<'a> Program<'a> {
    pub fn new(job: &'a Job, me: u32, rng: Rng) -> Self {
        let slots = vec![vec![0; SLOT]; job.ranks.len()].into();
        Self { job, me, rng: rng.into(), slots, fetches: RefCell::default() }
    }

    pub fn threads(&self) -> Vec<Pin<Box<dyn Future<Output = ()> + '_>>> {
        vec![Box::pin(self.access_the_window()), Box::pin(self.pass_messages())]
    }

    async fn access_the_window(&self) {
        for _ in 0..ROUNDS {
            let [target, other] = [(); 2].map(|()| self.other_rank());
            match self.random(0..8) {
                0 => self.add_atomically(target).await,
                1 => self.add_under_the_lock(target).await,
                2 => self.put_under_the_lock(target).await,
                3 => self.hold_every_lock().await,
                4 => self.put_and_notify(target).await,
                5 => self.burst([target, other]).await,
                _ => self.transfer([target, other]).await,
            }
            if self.random(0..3) == 0 {
                self.recall_lease().await;
            }
        }
        self.rank().call(Engine::begin_draining);
        self.wait_for(|engine| engine.is_drained()).await;
        self.job.note(self.me, format_args!("has drained"));
    }

    /// Many short operations of one kind, which can share records.
    async fn burst(&self, targets: [u32; 2]) {
        let (verb, len, count) = (self.verb(), 8 * self.random(1..5), self.random(2..150));
        self.job
            .note(self.me, format_args!("{count} × {} of {len} bytes, {targets:?}", verb.name()));
        for index in 0..count {
            self.apply(targets[index % 2], verb, Place::bytes(index * len, len), None).await;
        }
        self.flush_and_check(targets).await;
    }

    /// Operations of any size and shape. Only those whose order MPI promises overlap.
    async fn transfer(&self, targets: [u32; 2]) {
        let mut start = 0;
        while start < SLOT / 2 && self.random(0..4) > 0 {
            let (target, verb) = (targets[self.random(0..2)], self.verb());
            let words = 1 + self.random(0..self.longest() / 8);
            let (rows, gap) = (self.random(1..9).min(words), self.random(0..3));
            let (width, inner) = ((words / rows) as i64, Datatype::of(Primitive::U64));
            let layout =
                Datatype::vector(rows as i64, width, width + gap as i64, &inner).unwrap().commit();
            let place = Place { offset: start as isize, count: 1, layout: &layout };
            self.job
                .note(self.me, format_args!("{} of {layout} at {start} of {target}", verb.name()));
            self.apply(target, verb, place, None).await;
            if verb.is_atomic() {
                self.apply(target, Verb::Accumulate(REPLACE), Place::bytes(start, 8), None).await;
            }
            start = place.span().unwrap().end as usize;
        }
        self.flush_and_check(targets).await;
    }

    async fn put_and_notify(&self, target: u32) {
        let counter = &self.job.parts[target as usize].control().counters()[self.me as usize];
        let (before, len) = (counter.load(Acquire), self.random(1..self.longest()));
        self.job.note(self.me, format_args!("notified put of {len} bytes to {target}"));
        self.apply(target, Verb::Put, Place::bytes(0, len), Some(self.me)).await;
        until(|| (counter.load(Acquire) != before).then_some(())).await;
        self.check_slot(target);
        self.flush_and_check([target]).await;
        assert_eq!(counter.load(Acquire), before + 1);
    }

    async fn add_atomically(&self, target: u32) {
        let old = block(&[0; 8]);
        self.issue_word(target, Verb::GetAccumulate(SUM), ATOMIC_WORD, 1, old).await;
        self.flush_and_check([target]).await;
        self.job.note(self.me, format_args!("has fetched {} from {target}", word(old)));
        self.job.ledgers[target as usize].borrow_mut().fetched.push(word(old));
    }

    async fn add_under_the_lock(&self, target: u32) {
        let (id, ledger, old) = (
            self.lock(target, LockKind::Exclusive),
            &self.job.ledgers[target as usize],
            block(&[0; 8]),
        );
        self.issue_word(target, Verb::Get, LOCKED_WORD, 0, old).await;
        self.flush_and_check([target]).await;
        assert!(!ledger.borrow().has_writer && self.job.readers.get() == 0, "the lock is shared");
        ledger.borrow_mut().has_writer = true;
        self.issue_word(target, Verb::Put, LOCKED_WORD, word(old) + 1, block(&[])).await;
        self.wait_for(|engine| engine.target(id).is_issued()).await;
        ledger.borrow_mut().has_writer = false;
        ledger.borrow_mut().locked_additions += 1;
        self.unlock(target, id).await;
    }

    /// The put and the unlock may leave before the lock is granted.
    async fn put_under_the_lock(&self, target: u32) {
        let id = self.lock(target, [LockKind::Shared, LockKind::Exclusive][self.random(0..2)]);
        self.apply(target, Verb::Put, Place::bytes(0, self.random(1..self.longest())), None).await;
        self.wait_for(|engine| engine.target(id).is_issued()).await;
        self.unlock(target, id).await;
    }

    fn lock(&self, target: u32, kind: LockKind) -> TargetId {
        let id = self.touch(target);
        self.rank().call(|engine| engine.close_target(id));
        self.job.note(self.me, format_args!("asks for the lock of {target}, {kind:?}"));
        self.rank().call(|engine| engine.target(id).request_lock(kind, gate::Demand::Plain));
        id
    }

    async fn unlock(&self, target: u32, id: TargetId) {
        self.rank().call(|engine| engine.target(id).unlock());
        self.flush_and_check([target]).await;
    }

    async fn hold_every_lock(&self) {
        let Job { world, parts, readers, ledgers, .. } = self.job;
        let gate = parts[world.neighbours(self.me)[0] as usize].control().gate();
        if let Some(ticket) = gate.request(Mode::All, gate::Demand::Plain) {
            self.rank().call(|engine| engine.alert_gate(WINDOW));
            until(|| gate.retry(ticket).then_some(())).await;
        }
        self.job.note(self.me, format_args!("holds every lock"));
        assert!(ledgers.iter().all(|ledger| !ledger.borrow().has_writer), "a lock is shared");
        readers.set(readers.get() + 1);
        self.add_atomically(self.other_rank()).await;
        readers.set(readers.get() - 1);
        if gate.leave() {
            self.rank().call(|engine| engine.alert_gate(WINDOW));
        }
    }

    /// Sends to the next rank, and receives from the one before. They must come in order.
    async fn pass_messages(&self) {
        let size = self.job.ranks.len() as u32;
        let (next, previous) =
            (self.rank().meet((self.me + 1) % size), (self.me + size - 1) % size);
        let text = |source: u32, index| {
            let rng = &mut Rng::with_seed(
                u64::from(source) * MESSAGES + index + self.job.max_msg_size as u64,
            );
            let len = rng.usize(..self.job.max_msg_size.min(2000) * 32) >> rng.u8(..8);
            random_bytes(rng, len)
        };
        let mut sends = Vec::new();
        for index in 0..MESSAGES {
            let envelope = Envelope { context: 1, source: self.me, tag: 0 };
            let (data, rank) = (ValidBuffer::from(block(&text(self.me, index))), self.rank());
            let mode = [SendMode::Standard, SendMode::Nonblocking, SendMode::Synchronous]
                [self.random(0..3)];
            sends.push(if rank.call(|engine| engine.is_eager(next, data.len(), mode)) {
                rank.call(|engine| engine.send(next, envelope, data, mode));
                Request::DONE
            } else if rank.call(|engine| engine.would_be_read(next, data)) {
                let local = self.prepare(data, data.len(), Role::Offer).await;
                rank.call(|engine| engine.offer(next, envelope, data, Some(local)))
            } else {
                rank.call(|engine| engine.offer(next, envelope, data, None))
            });
        }
        for expected in (0..MESSAGES).map(|index| text(previous, index)) {
            let (pattern, sink) =
                (Pattern { context: 1, source: None, tag: None }, block(&vec![0; expected.len()]));
            let receive = self.rank().call(|engine| match engine.matcher().claim(pattern) {
                Some(message) => engine.recv_claimed(message, sink.into()),
                None => engine.matcher().post(pattern, sink.into()),
            });
            let status = receive.await.unwrap();
            self.job.note(self.me, format_args!("has received {} bytes", status.bytes));
            assert!(status.source == previous && contents(sink) == expected, "a wrong message");
        }
        for send in sends {
            send.await.unwrap();
        }
    }

    /// Issues `verb` on `place` of this rank's slot, with random operands, and notes what must come of it.
    async fn apply(&self, target: u32, verb: Verb, place: Place<'_>, notify: Option<u32>) {
        let len = place.count * place.layout.size();
        let (sent, mut old) =
            (random_bytes(&mut self.rng.borrow_mut(), verb.bytes_sent(len)), Vec::new());
        for range in place.blocks(usize::MAX) {
            let (bytes, at) = (&mut self.slots.borrow_mut()[target as usize][range], old.len());
            old.extend_from_slice(bytes);
            match verb {
                Verb::Get => {}
                Verb::Put | Verb::Accumulate(REPLACE) => {
                    bytes.copy_from_slice(&sent[at..old.len()])
                }
                _ => {
                    for (sum, operand) in
                        bytes.as_chunks_mut().0.iter_mut().zip(sent[at..].as_chunks().0)
                    {
                        *sum = u64::from_ne_bytes(*sum)
                            .wrapping_add(u64::from_ne_bytes(*operand))
                            .to_ne_bytes();
                    }
                }
            }
        }
        old.truncate(verb.bytes_fetched(len));
        let (source, sink) = (block(&sent), block(&vec![0; old.len()]));
        self.fetches.borrow_mut().push((sink, old));
        let place = Place { offset: place.offset + self.slot().start as isize, ..place };
        self.issue(target, verb, [source, sink], place, notify).await;
    }

    async fn issue_word(
        &self,
        target: u32,
        verb: Verb,
        offset: usize,
        operand: u64,
        sink: HostBlock,
    ) {
        let source = block(&operand.to_ne_bytes()[..verb.bytes_sent(8)]);
        self.issue(target, verb, [source, sink], Place::bytes(offset, 8), None).await;
    }

    /// Starts an operation as a window would: by the fast path if it can, and by the target's plan.
    async fn issue(
        &self,
        target: u32,
        verb: Verb,
        [source, sink]: [HostBlock; 2],
        place: Place<'_>,
        notify: Option<u32>,
    ) {
        let (id, rank, len) = (self.touch(target), self.rank(), place.count * place.layout.size());
        let demand = Demand {
            target_density: Demand::density(place.layout, place.count),
            awaits_lock: rank.call(|engine| engine.target(id).awaits_grant()),
            ..Demand::block(verb, len)
        };
        let TargetSpec { plan, is_dynamic, .. } = rank.call(|engine| *engine.target(id).spec());
        let (mut path, op) =
            (plan.path(&demand), SmallOp { verb, source, sink, displacement: place.offset, len });
        let inject = |engine: &mut Engine| engine.try_inject(WINDOW, target, op);
        let fast = |engine: &mut Engine| {
            engine.try_join(WINDOW, target, op)
                || ((path, verb) == (Path::Rdma, Verb::Put)
                    && (inject(engine) || (engine.open_way(id) && inject(engine))))
                || engine.try_small(id, op, place.offset as usize, path, None)
        };
        if place.layout.is_gapless()
            && len <= BATCHED
            && notify.is_none()
            && !is_dynamic
            && rank.call(fast)
        {
            return;
        }
        let [source, sink] = [source, sink].map(ValidBuffer::from);
        let transfer = Transfer { verb, source, sink, place, len, notify, wants_request: false };
        if let Some(role) = Role::on(path, verb) {
            let query = &mut LeaseQuery::default();
            self.wait_for(|engine| !is_dynamic || engine.pursue_lease(id, &transfer, query)).await;
            let local = self.prepare(transfer.local(), len, role).await;
            let ticket = &mut Ticket::default();
            self.wait_for(|engine| engine.admits(id, &transfer, path, ticket)).await;
            if rank.call(|engine| engine.may_reach(id, place)) {
                rank.call(|engine| engine.target(id).count(path, len));
                return drop(rank.call(|engine| engine.submit_rdma(id, &transfer, local)));
            }
            path = plan.rerouted(Route::Messages).path(&demand);
        }
        let ticket = &mut Ticket::default();
        self.wait_for(|engine| engine.admits(id, &transfer, path, ticket)).await;
        rank.call(|engine| engine.target(id).count(path, len));
        rank.call(|engine| engine.submit(id, &transfer, path));
    }

    async fn prepare(&self, buffer: ValidBuffer<'_>, len: usize, role: Role) -> Local {
        let mut nics = until(|| self.rank().call(Engine::lend_nics)).await;
        let local = nics.prepare(buffer, len, role).unwrap();
        self.rank().call(|engine| engine.take_back(nics));
        local
    }

    /// Takes back the lease of this rank's part, as a detach would.
    async fn recall_lease(&self) {
        if let Some(recall) = self.rank().call(|engine| engine.recall_lease(WINDOW, 0)) {
            recall.await.unwrap();
            self.job.note(self.me, format_args!("has its lease back"));
        }
    }

    fn touch(&self, rank: u32) -> TargetId {
        let (peer, extent) = (self.rank().meet(rank), self.job.parts[rank as usize].extent());
        self.rank().call(|engine| {
            let is_dynamic = extent.size == 0;
            let route = engine.net_route(peer).unwrap_or(Route::Messages);
            let (extent, plan) = (Some(extent), Plan::new(route, self.job.threshold));
            let id = engine.add_target(TargetSpec {
                window: WINDOW,
                rank,
                peer,
                extent,
                is_dynamic,
                plan,
            });
            engine.target(id).open(true);
            id
        })
    }

    async fn flush_and_check(&self, targets: impl IntoIterator<Item = u32>) {
        for target in targets {
            let id = self.touch(target);
            let mut flush =
                self.rank().call(|engine| engine.target(id).begin_flush(Completeness::Remote));
            self.wait_for(|engine| engine.target(id).poll_flush(&mut flush)).await;
            self.rank().call(|engine| engine.target(id).check_fault()).unwrap();
            self.job.note(self.me, format_args!("has flushed {target}"));
            self.check_slot(target);
        }
        for (sink, expected) in self.fetches.take() {
            assert!(contents(sink) == expected, "rank {} has fetched wrong bytes", self.me);
        }
    }

    fn check_slot(&self, target: u32) {
        let slot = contents(self.job.memory[target as usize].slice(self.slot()));
        assert!(
            slot == self.slots.borrow()[target as usize],
            "rank {} finds wrong bytes at {target}",
            self.me
        );
    }

    /// Every rank has ended. No late write has landed, and every addition has counted once.
    pub fn check_at_the_end(&self) {
        (0..self.job.ranks.len() as u32).for_each(|target| self.check_slot(target));
        let (memory, mut ledger) =
            (self.job.memory[self.me as usize], self.job.ledgers[self.me as usize].take());
        ledger.fetched.sort_unstable();
        let [atomic, locked] = [ATOMIC_WORD, LOCKED_WORD].map(|at| word(memory.slice(at..at + 8)));
        assert_eq!((Vec::from_iter(0..atomic), locked), (ledger.fetched, ledger.locked_additions));
    }

    async fn wait_for(&self, mut ready: impl FnMut(&mut Engine) -> bool) {
        until(|| self.rank().call(&mut ready).then_some(())).await;
    }

    fn rank(&self) -> &Rank {
        &self.job.ranks[self.me as usize]
    }

    fn slot(&self) -> Range<usize> {
        let start = PART - (1 + self.me as usize) * SLOT;
        start..start + SLOT
    }

    fn random(&self, range: Range<usize>) -> usize {
        self.rng.borrow_mut().usize(range)
    }

    fn other_rank(&self) -> u32 {
        let size = self.job.ranks.len();
        ((self.me as usize + self.random(1..size)) % size) as u32
    }

    fn verb(&self) -> Verb {
        [Verb::Put, Verb::Get, Verb::Accumulate(SUM), Verb::GetAccumulate(SUM)][self.random(0..4)]
    }

    /// A bound on the bytes of an operation: from 16 up to many messages, or half a slot.
    fn longest(&self) -> usize {
        ((SLOT / 2 - 256).min(32 * self.job.max_msg_size) >> self.random(0..3).pow(3)).max(16)
    }
}

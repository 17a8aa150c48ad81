//! Gives the time of each call and wait to what has caused it. The time is an argument.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::account::{Accounts, Spent, Unflushed};
use super::pairs::{Operation, PairId, Pairs};
use super::timeline::{Span, Timeline};
use super::times::Times;
use super::{Awaited, Cause, Nanos};
use crate::names::{Names, Object};
use crate::part::Verb;
use crate::plan::BATCHED;

/// A call in progress. The lowest numbers are used again, so they also serve as the rows of a timeline.
pub(super) type CallId = usize;

/// What a call has started.
#[derive(Clone, Copy)]
struct Started {
    pair: PairId,
    is_unmapped: bool,
}

#[derive(Clone, Default)]
struct OpenCall {
    name: &'static str,
    object: Option<Object>,
    since: Nanos,
    /// The wait that it is in, and since when.
    wait: Option<(Awaited, Nanos)>,
    /// The time of its waits that has gone to another cause than its own operation.
    charged: Nanos,
    /// The target of its operation, or else the peer of its longest wait, and that time.
    peer: Option<(u32, Nanos)>,
    bytes: usize,
    started: Option<Started>,
    is_lone_flush: bool,
    /// Whether its object is gone, and its account is to be closed with it.
    has_freed: bool,
}

#[derive(Clone)]
pub(super) struct Ledger {
    open: Slab<OpenCall>,
    /// The time in which a call was open, and in which none was, up to the last change between the two.
    inside: Nanos,
    outside: Nanos,
    waits: FxHashMap<Option<u32>, Spent>,
    pub accounts: Accounts,
    pub pairs: Pairs,
    timeline: Option<Timeline>,
}

impl Ledger {
    pub fn new(names: Arc<Names>, timeline: Option<Timeline>) -> Self {
        let (open, waits, pairs) = Default::default();
        Self { open, inside: 0, outside: 0, waits, accounts: Accounts::new(names), pairs, timeline }
    }

    /// Threads read the clock before they lock this, so `now` may be a little behind.
    fn since_last_change(&self, now: Nanos) -> Nanos {
        now.saturating_sub(self.inside + self.outside)
    }

    pub fn begin(&mut self, name: &'static str, object: Option<Object>, now: Nanos) -> CallId {
        if self.open.is_empty() {
            self.outside += self.since_last_change(now);
        }
        self.accounts.of(object);
        self.open.insert(OpenCall { name, object, since: now, ..OpenCall::default() })
    }

    pub fn end(&mut self, id: CallId, now: Nanos) {
        self.finish(id, now, true);
    }

    fn finish(&mut self, id: CallId, now: Nanos, has_returned: bool) {
        let call = self.open.remove(id);
        if self.open.is_empty() {
            self.inside += self.since_last_change(now);
        }
        let (nanos, account) = (now.saturating_sub(call.since), self.accounts.of_call(call.object));
        account.call(call.name).add(nanos);
        if call.is_lone_flush {
            account.lone_flushes.add(nanos);
        }
        if let Some(Started { pair, is_unmapped }) = call.started {
            let own = nanos.saturating_sub(call.charged);
            self.pairs.charge(pair, own);
            account.unmapped.nanos += if is_unmapped { own } else { 0 };
        }
        if let Some(timeline) = self.timeline.as_mut().filter(|it| !has_returned || it.wants(nanos))
        {
            let OpenCall { name, since, bytes, .. } = call;
            let (label, peer) = (Arc::clone(&account.label), call.peer.map(|(peer, _)| peer));
            timeline.push(Span { nanos, since, name, label, row: id, peer, bytes, has_returned });
        }
        call.object
            .filter(|_| call.has_freed)
            .into_iter()
            .for_each(|it| self.accounts.retire(it.context()));
    }

    pub fn note_object(&mut self, id: CallId, object: Object) {
        self.accounts.of(Some(object));
        self.open[id].object.get_or_insert(object);
    }

    /// The object of `context` is gone, perhaps in the call `id`.
    pub fn retire(&mut self, context: u64, id: Option<CallId>) {
        match id.map(|id| &mut self.open[id]) {
            Some(call) if call.object.map(Object::context) == Some(context) => {
                call.has_freed = true
            }
            _ => self.accounts.retire(context),
        }
    }

    /// Returns whether the call was not waiting already.
    pub fn begin_wait(&mut self, id: CallId, awaited: Awaited, now: Nanos) -> bool {
        if self.open[id].wait.is_some() {
            return false;
        }
        // A call that waits for requests has no object of its own.
        awaited.object.into_iter().for_each(|object| self.note_object(id, object));
        self.open[id].wait = Some((awaited, now));
        true
    }

    /// The wait is blamed on `last`, if that is given.
    pub fn end_wait(&mut self, id: CallId, last: Option<u32>, now: Nanos) {
        let Some((Awaited { cause, object, peer }, since)) = self.open[id].wait.take() else {
            return;
        };
        let (nanos, mut blamed) = (now.saturating_sub(since), last.or(peer));
        match (cause, peer) {
            (Cause::Transfers, _) => blamed = blamed.or(self.complete(object, peer, nanos)),
            (Cause::Lock, Some(peer)) => {
                self.complete(object, Some(peer), 0);
                self.accounts.of_call(object).lock_of(peer).nanos += nanos;
            }
            _ => {}
        }
        let call = &mut self.open[id];
        call.charged += nanos;
        self.waits.entry(blamed).or_default().add(nanos);
        if let Some(peer) = blamed {
            call.peer = call.peer.filter(|&(_, longest)| longest > nanos).or(Some((peer, nanos)));
        }
    }

    /// Shares `nanos` by bytes among the pending operations on `peer`, or on all. Returns the peer with the most.
    fn complete(&mut self, window: Option<Object>, peer: Option<u32>, nanos: Nanos) -> Option<u32> {
        let account = self.accounts.of_call(window);
        let peers = (peer.unwrap_or(0), 0, false)..=(peer.unwrap_or(u32::MAX), PairId::MAX, true);
        let ended: SmallVec<[_; 8]> =
            account.pending.range(peers).map(|(&it, &bytes)| (it, bytes)).collect();
        let total: u64 = ended.iter().map(|(_, bytes)| bytes).sum();
        for (pending @ (_, pair, is_unmapped), bytes) in &ended {
            let share = (nanos as f64 * *bytes as f64 / total as f64) as Nanos;
            self.pairs.charge(*pair, share);
            account.unmapped.nanos += if *is_unmapped { share } else { 0 };
            account.pending.remove(pending);
        }
        ended.iter().max_by_key(|(_, bytes)| bytes).map(|&((peer, ..), _)| peer)
    }

    /// Returns its pair, if that is new.
    pub fn note_operation(&mut self, id: CallId, operation: &Operation<'_>) -> Option<PairId> {
        let Operation { window, peer, verb, len, path, is_unmapped, is_own, .. } = *operation;
        let (call, account) = (&mut self.open[id], self.accounts.of(Some(Object::Window(window))));
        // What an atomic fetches is needed at once, as a rule.
        let could_share = !is_own && len <= BATCHED && (verb == Verb::Get || !verb.fetches());
        account.unflushed = match account.unflushed {
            Unflushed::None if could_share => Unflushed::Small { fetches: verb.fetches() },
            _ => Unflushed::Other,
        };
        account.operations += 1;
        account.unmapped.count += u64::from(is_unmapped);
        (call.peer, call.bytes) = (Some((peer, Nanos::MAX)), call.bytes + len);
        let (pair, is_new) = self.pairs.count(operation)?;
        call.started = Some(Started { pair, is_unmapped });
        if !path.is_synchronous() {
            *account.pending.entry((peer, pair, is_unmapped)).or_default() += len as u64;
        }
        is_new.then_some(pair)
    }

    /// A local flush of what only sends costs no round trip, so it is ignored. Lone flushes count only where they
    /// follow each other: one between others may have to be there, as for a flag behind its data. Returns whether it
    /// was ignored.
    pub fn note_flush(&mut self, id: CallId, window: u64, is_remote: bool) -> bool {
        let account = self.accounts.of(Some(Object::Window(window)));
        match account.unflushed {
            Unflushed::None => return false,
            Unflushed::Small { fetches: false } if !is_remote => return true,
            Unflushed::Small { .. } => account.lone_run += 1,
            Unflushed::Other => account.lone_run = 0,
        }
        account.unflushed = Unflushed::None;
        account.lone_flushes.count += u64::from(account.lone_run == 2);
        self.open[id].is_lone_flush = account.lone_run >= 2;
        false
    }

    /// Ends what is in progress, and adds everything up.
    pub fn close(mut self, now: Nanos, has_finished: bool) -> (Times, Option<Timeline>) {
        for id in Vec::from_iter(self.open.iter().map(|(id, _)| id)) {
            self.end_wait(id, None, now);
            self.finish(id, now, has_finished);
        }
        let times = Times {
            inside: self.inside as f64 * 1e-9,
            outside: (self.outside + self.since_last_change(now)) as f64 * 1e-9,
            objects: self.accounts.into_times(),
            other_waits: self.waits.get(&None).copied().unwrap_or_default().into(),
            waits: self
                .waits
                .into_iter()
                .filter_map(|(peer, spent)| Some((peer?, spent.into())))
                .collect(),
            pairs: self.pairs.into_costliest(),
        };
        (times, self.timeline)
    }
}

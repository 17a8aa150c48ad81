//! What has been spent on each window and communicator.
//!
//! A program may make millions of them. So the account of one that is gone joins those with the same label,
//! and of many labels only the costliest stay apart.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Nanos;
use super::pairs::PairId;
use super::times::{ObjectTimes, Usage};
use crate::names::{Names, Object};

/// At least so many labels of objects that are gone stay apart, and at most twice as many.
const RETIRED: usize = 100;
const OTHERS: &str = "the rest of those freed";

/// A [`Usage`] that is still being added to.
#[derive(Clone, Copy, Default)]
pub(super) struct Spent {
    pub count: u64,
    pub nanos: Nanos,
}

impl Spent {
    pub fn add(&mut self, nanos: Nanos) {
        self.count += 1;
        self.nanos += nanos;
    }
}

impl From<Spent> for Usage {
    fn from(Spent { count, nanos }: Spent) -> Self {
        Self::new(count, nanos)
    }
}

/// Operations that are not known to be complete: their peer, their pair, and whether they count as unmapped.
pub(super) type Pending = (u32, PairId, bool);

/// The operations on a window since its last flush.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Unflushed {
    #[default]
    None,
    /// A single one, which could have shared its flush with others.
    Small {
        fetches: bool,
    },
    Other,
}

#[derive(Clone, Default)]
pub(super) struct Account {
    pub label: Arc<str>,
    calls: Vec<(&'static str, Spent)>,
    pub operations: u64,
    pub unmapped: Spent,
    pub lone_flushes: Spent,
    locks: FxHashMap<u32, Spent>,
    pub unflushed: Unflushed,
    /// How many of the last flushes were each of a single small operation.
    pub lone_run: u64,
    /// With their bytes.
    pub pending: BTreeMap<Pending, u64>,
}

impl Account {
    /// Names are compared by address. Equal ones that differ in that are added up in the end.
    pub fn call(&mut self, name: &'static str) -> &mut Spent {
        let found = self.calls.iter().position(|&(known, _)| std::ptr::eq(known, name));
        let index = found.unwrap_or_else(|| {
            self.calls.push((name, Spent::default()));
            self.calls.len() - 1
        });
        &mut self.calls[index].1
    }

    pub fn lock_of(&mut self, peer: u32) -> &mut Spent {
        self.locks.entry(peer).or_default()
    }
}

impl From<Account> for ObjectTimes {
    fn from(Account { calls, operations, unmapped, lone_flushes, locks, .. }: Account) -> Self {
        let locks = locks.into_iter().map(|(peer, spent)| (peer, spent.into())).collect();
        let (unmapped, lone_flushes) = (unmapped.into(), lone_flushes.into());
        let mut times = Self { operations, unmapped, lone_flushes, locks, ..Self::default() };
        calls
            .into_iter()
            .for_each(|(name, spent)| *times.calls.entry(name.into()).or_default() += spent.into());
        times
    }
}

#[derive(Clone)]
pub(super) struct Accounts {
    names: Arc<Names>,
    /// Of the calls that work on no object.
    general: Account,
    /// By context.
    live: FxHashMap<u64, Account>,
    /// By label.
    retired: BTreeMap<Arc<str>, ObjectTimes>,
}

impl Accounts {
    pub fn new(names: Arc<Names>) -> Self {
        let (general, live, retired) = Default::default();
        Self { names, general, live, retired }
    }

    /// It is opened if need be, so `object` is alive.
    pub fn of(&mut self, object: Option<Object>) -> &mut Account {
        let Some(object) = object else { return &mut self.general };
        let open = || Account { label: self.names.label(object).into(), ..Account::default() };
        self.live.entry(object.context()).or_insert_with(open)
    }

    /// The same for a call that has begun. If another thread has freed its object, it counts as having none.
    pub fn of_call(&mut self, object: Option<Object>) -> &mut Account {
        object.and_then(|it| self.live.get_mut(&it.context())).unwrap_or(&mut self.general)
    }

    pub fn rename(&mut self, object: Object) {
        self.of(Some(object)).label = self.names.label(object).into();
    }

    pub fn retire(&mut self, context: u64) {
        let Some(account) = self.live.remove(&context) else { return };
        let label = Arc::clone(&account.label);
        *self.retired.entry(label).or_default() += account.into();
        if self.retired.len() > 2 * RETIRED {
            let mut all = Vec::from_iter(std::mem::take(&mut self.retired));
            all.sort_by(|a, b| b.1.seconds().total_cmp(&a.1.seconds()));
            let rest = all.split_off(RETIRED);
            self.retired.extend(all);
            rest.into_iter()
                .for_each(|(_, times)| *self.retired.entry(OTHERS.into()).or_default() += times);
        }
    }

    pub fn into_times(mut self) -> Vec<ObjectTimes> {
        for account in self.live.into_values().chain([self.general]) {
            let label = Arc::clone(&account.label);
            *self.retired.entry(label).or_default() += account.into();
        }
        let labelled =
            |(label, times): (Arc<str>, _)| ObjectTimes { label: label.to_string(), ..times };
        self.retired.into_iter().map(labelled).filter(|times| !times.calls.is_empty()).collect()
    }
}

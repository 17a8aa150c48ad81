//! What has been spent on each window and communicator.
//!
//! A program may make millions of them. So the account of one that is gone joins those with the same label,
//! and beyond a limit all the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Nanos;
use super::pairs::PairId;
use super::times::{ObjectTimes, Usage};
use crate::names::{Names, Object};

/// The most labels of objects that are gone and had no name, and of all that are gone.
const MAX_UNNAMED: usize = 64;
const MAX_RETIRED: usize = 1024;
const OTHERS: &str = "others that were freed";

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
    is_named: bool,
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

    fn add_to(self, times: &mut ObjectTimes) {
        for (name, spent) in self.calls {
            *times.calls.entry(name.into()).or_default() += spent.into();
        }
        for (peer, spent) in self.locks {
            *times.locks.entry(peer).or_default() += spent.into();
        }
        times.operations += self.operations;
        times.unmapped += self.unmapped.into();
        times.lone_flushes += self.lone_flushes.into();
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
        let label = self.names.label(object).into();
        let account = self.of(Some(object));
        (account.label, account.is_named) = (label, true);
    }

    pub fn retire(&mut self, context: u64) {
        let Some(account) = self.live.remove(&context) else { return };
        let is_named = account.is_named || context == Object::WORLD.context();
        let has_room = self.retired.len() < if is_named { MAX_RETIRED } else { MAX_UNNAMED };
        let is_kept = has_room || self.retired.contains_key(&account.label);
        let label = if is_kept { Arc::clone(&account.label) } else { OTHERS.into() };
        account.add_to(self.retired.entry(label).or_default());
    }

    pub fn into_times(mut self) -> Vec<ObjectTimes> {
        for account in self.live.into_values().chain([self.general]) {
            let times = self.retired.entry(Arc::clone(&account.label)).or_default();
            account.add_to(times);
        }
        let labelled =
            |(label, times): (Arc<str>, _)| ObjectTimes { label: label.to_string(), ..times };
        self.retired.into_iter().map(labelled).filter(|times| !times.calls.is_empty()).collect()
    }
}

//! Holds back the completions of writes where the provider [gives them early](super::provider::Provider::completes_early).
//!
//! The writes to one region between two polls are a *burst*. One short read of that region follows
//! them, without waiting for them, and each ends only when both it and the read have completed. A
//! connection carries out a read after the writes before it (`FI_ORDER_RAW`), and on the target's bus a
//! read does not pass them either. A region has a read of its own because it may lie in another device.

use super::regions::Regions;
use super::work::{Kind, SLOTS, Slot, Table, Work};
use crate::transport::{Endpoint, RemoteRegion, Token};

pub(super) struct Bursts {
    /// The regions whose bursts still need their reads. Each has a write in a slot.
    due: [RemoteRegion; SLOTS],
    due_count: usize,
    /// What is left of the bursts whose reads have ended, each with whether that failed.
    settled: Vec<(Slot, bool)>,
}

/// A write that has ended, and whose slot is vacant again.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Ended {
    pub token: Token,
    pub to: Endpoint,
    pub has_failed: bool,
}

impl Bursts {
    pub fn new() -> Self {
        Self { due: [RemoteRegion(0); SLOTS], due_count: 0, settled: Vec::new() }
    }

    /// Books a write that was posted to `remote`, whose burst it becomes the `newest` of.
    #[inline(always)]
    pub fn join(
        &mut self,
        table: &mut Table,
        (remote, newest): (RemoteRegion, &mut Slot),
        token: Token,
        to: Endpoint,
    ) {
        let next = *newest;
        *newest = table.insert(Work { kind: Kind::Unconfirmed, token, to, next });
        if next == Slot::NONE {
            self.due[self.due_count % SLOTS] = remote;
            self.due_count += 1;
        }
    }

    /// Undoes the [joining](Self::join) of the write in `slot`, which came after the one in `earlier`.
    pub fn leave(&mut self, regions: &mut Regions, slot: Slot, earlier: Slot) {
        for index in (0..self.due_count).rev() {
            if let Some(imported) = regions.imported(self.due[index]).filter(|it| it.burst == slot)
            {
                imported.burst = earlier;
                if earlier == Slot::NONE {
                    self.remove_due(index);
                }
                return;
            }
        }
    }

    #[inline(always)]
    pub fn are_due(&self) -> bool {
        self.due_count > 0
    }

    /// The `index`th region that needs a read.
    pub fn due(&self, index: usize) -> Option<RemoteRegion> {
        self.due[..self.due_count].get(index).copied()
    }

    /// That region needs none any more, and the last takes its place.
    pub fn remove_due(&mut self, index: usize) {
        self.due_count -= 1;
        self.due[index] = self.due[self.due_count];
    }

    /// The read behind the write `newest` has ended, or will never be posted.
    pub fn settle(&mut self, newest: Slot, has_failed: bool) {
        self.settled.push((newest, has_failed));
    }

    #[inline(always)]
    pub fn are_settled(&self) -> bool {
        !self.settled.is_empty()
    }

    /// Tells one more write that its read has ended.
    pub fn release(&mut self, table: &mut Table) -> Option<Ended> {
        let (slot, has_failed) = self.settled.pop()?;
        let next = table.get(slot).next;
        if next != Slot::NONE {
            self.settled.push((next, has_failed));
        }
        Self::end_half(table, slot, has_failed)
    }

    /// The write in `slot` has its completion, or its read has ended.
    #[inline]
    pub fn end_half(table: &mut Table, slot: Slot, has_failed: bool) -> Option<Ended> {
        let Work { kind, token, to, .. } = *table.get(slot);
        let Kind::HalfEnded { has_failed: had_failed } = kind else {
            table.get(slot).kind = Kind::HalfEnded { has_failed };
            return None;
        };
        table.remove(slot);
        Some(Ended { token, to, has_failed: has_failed || had_failed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three writes and their read end in every order, with one of the four failing, or none.
    #[test]
    fn a_write_ends_once_after_its_completion_and_its_read() {
        const READ: usize = 3;
        let orders = (0..256).map(|n| [n % 4, n / 4 % 4, n / 16 % 4, n / 64]);
        let orders = orders.filter(|order| (0..4).all(|step| order.contains(&step)));
        for (order, failing) in orders.flat_map(|order| (0..5).map(move |it| (order, it))) {
            let (mut table, mut bursts, mut newest) = (Table::new(), Bursts::new(), Slot::NONE);
            let slots = [0, 1, 2].map(|token| {
                bursts.join(&mut table, (RemoteRegion(7), &mut newest), Token(token), Endpoint(1));
                newest
            });
            assert_eq!([0, 1].map(|index| bursts.due(index)), [Some(RemoteRegion(7)), None]);
            let mut ended = Vec::new();
            for (done, step) in (1..).zip(order) {
                match step {
                    READ => bursts.settle(newest, failing == READ),
                    _ => ended.extend(Bursts::end_half(&mut table, slots[step], failing == step)),
                }
                while bursts.are_settled() {
                    ended.extend(bursts.release(&mut table));
                }
                ended.sort_by_key(|it| it.token.0);
                let is_over = |it: &usize| [*it, READ].iter().all(|it| order[..done].contains(it));
                let expected = (0..3).filter(is_over).map(|write| Ended {
                    token: Token(write as u64),
                    to: Endpoint(1),
                    has_failed: failing == write || failing == READ,
                });
                assert_eq!(ended, expected.collect::<Vec<_>>(), "{order:?}");
            }
            assert!(table.iter_mut().all(|work| work.kind == Kind::Vacant));
        }
    }
}

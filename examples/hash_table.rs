//! A hash table that is spread over all ranks, with no locks of its own and no help from owners.
//!
//! It counts how often each key occurs. A rank claims a slot for a key with compare-and-swap, and
//! adds to the slot's count with an accumulate. All ranks insert overlapping keys at once.

use std::collections::BTreeMap;

use farside::{Epoch, Op, Passive, Result, Window};

/// Each slot is a key and then its count.
const SLOTS_PER_RANK: u64 = 512;
const INSERTS_PER_RANK: u64 = 400;
const EMPTY: u64 = 0;

struct Table<'a, 'env> {
    epoch: &'a Epoch<'env, u64, Passive>,
    slots: u64,
}

impl Table<'_, '_> {
    fn insert(&self, key: u64) -> Result<()> {
        for (rank, index) in self.probes(key) {
            let holder = self.epoch.compare_and_swap_now(EMPTY, key, (rank, index))?;
            if holder == EMPTY || holder == key {
                return self.epoch.accumulate(&[1], (rank, index + 1), Op::Sum);
            }
        }
        panic!("the table is full");
    }

    fn count(&self, key: u64) -> Result<u64> {
        for place in self.probes(key) {
            let mut slot = [0; 2];
            self.epoch.get_now(&mut slot, place)?;
            if let [EMPTY, _] = slot {
                break;
            } else if slot[0] == key {
                return Ok(slot[1]);
            }
        }
        Ok(0)
    }

    /// The slots in which `key` may lie, in the order to try them.
    fn probes(&self, key: u64) -> impl Iterator<Item = (u32, usize)> {
        let (slots, home) = (self.slots, scramble(key) % self.slots);
        (home..home + slots).map(move |slot| {
            let slot = slot % slots;
            ((slot / SLOTS_PER_RANK) as u32, 2 * (slot % SLOTS_PER_RANK) as usize)
        })
    }
}

fn main() {
    farside::run(|world| {
        let (rank, size) = (u64::from(world.rank()), u64::from(world.size()));
        let slots = size * SLOTS_PER_RANK;
        let keys_of = |rank: u64| {
            let inserts = rank * INSERTS_PER_RANK..(rank + 1) * INSERTS_PER_RANK;
            inserts.map(move |insert| 1 + scramble(insert) % (slots / 2))
        };

        let window = Window::<u64, Passive>::allocate(world, 2 * SLOTS_PER_RANK as usize)?;
        window.lock_all(|epoch| {
            let table = Table { epoch, slots };
            keys_of(rank).try_for_each(|key| table.insert(key))
        })?;
        world.barrier()?;

        let mut expected = BTreeMap::new();
        for key in (0..size).flat_map(keys_of) {
            *expected.entry(key).or_insert(0) += 1;
        }
        window.lock_all(|epoch| {
            let table = Table { epoch, slots };
            for key in (1 + rank..=slots / 2).step_by(size as usize) {
                assert_eq!(table.count(key)?, *expected.get(&key).unwrap_or(&0), "for key {key}");
            }
            Ok(())
        })?;

        world.barrier()?;
        if rank == 0 {
            let (inserts, keys) = (size * INSERTS_PER_RANK, expected.len());
            println!("hash_table: {size} ranks counted {inserts} inserts of {keys} keys exactly");
        }
        Ok(())
    });
}

fn scramble(n: u64) -> u64 {
    let n = (n ^ (n >> 7)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (n ^ (n >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32
}

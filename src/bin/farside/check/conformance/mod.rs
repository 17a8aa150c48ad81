//! The conformance suite: the list of cases, and the loop that runs each on every flavour of window.
//!
//! `farside check` runs it on the user's cluster, and `tests/conformance` on every route. A case
//! that fails panics. The suite names nothing outside this folder, so that both can take it in.

mod arithmetic;
mod call;
pub mod cases;
pub mod memory;
mod model;
mod origin;
mod player;
mod schedule;
mod shape;
pub mod window;

use std::hash::{DefaultHasher, Hash, Hasher};

use farside::raw::{Comm, Hints};
use fastrand::Rng;

use self::cases::{bursts, contention, locks, mistakes, programs, threads, transfers, windows};
use self::memory::Kinds;
use self::model::Mode;
use self::window::Flavor;

/// What a case runs with.
pub struct Run {
    pub comm: Comm,
    pub flavor: Flavor,
    pub kinds: Kinds,
    /// The same on every rank, for as long as they all draw the same numbers.
    pub rng: Rng,
}

impl Run {
    pub fn rank(&self) -> u32 {
        self.comm.rank()
    }

    pub fn ranks(&self) -> u32 {
        self.comm.size()
    }

    /// Collective: a generator for this rank alone.
    pub fn private_rng(&mut self) -> Rng {
        Rng::with_seed(self.rng.u64(..) ^ u64::from(self.rank()) << 32)
    }

    /// Collective: hints for a new window. Half of them fix a threshold, so that small transfers take
    /// every path, unbatched.
    pub fn hints(&mut self) -> Hints {
        let mut hints = self.kinds.window.hints();
        if self.rng.bool() {
            let threshold = self.rng.choice([16, 64, 4096]).unwrap();
            hints.insert("farside_density_threshold".into(), threshold.to_string());
        }
        hints
    }
}

type Case = (String, Box<dyn Fn(&mut Run)>);

/// The cases whose names start with `core` make a short suite for slow machines.
fn cases() -> Vec<Case> {
    type Plain = fn(&mut Run);
    let plain: [(&str, Plain); _] = [
        ("core/mixed_modes", programs::mixed_modes),
        ("core/mixed_locks", locks::mixed_locks),
        ("core/long_transfers", programs::long_transfers),
        ("core/exclusive_locks_exclude", contention::exclusive_locks_exclude),
        ("every_reduction", programs::every_reduction),
        ("long_irregular_transfers", programs::long_irregular_transfers),
        ("subgroups", programs::subgroups),
        ("one_rank", programs::one_rank),
        ("empty_parts", programs::empty_parts),
        ("nested_pairs", transfers::nested_pairs),
        ("nothing_to_move", transfers::nothing_to_move),
        ("less_than_the_receiver_describes", transfers::less_than_the_receiver_describes),
        ("get_accumulate_of_a_short_origin", transfers::get_accumulate_of_a_short_origin),
        ("absolute_addresses", transfers::absolute_addresses),
        ("attributes", windows::attributes),
        ("shared_memory", windows::shared_memory),
        ("attached_regions", windows::attached_regions),
        ("no_update_is_lost", contention::no_update_is_lost),
        ("accumulates_keep_their_order", contention::accumulates_keep_their_order),
        ("compare_and_swap_has_one_winner", contention::compare_and_swap_has_one_winner),
        ("bursts_agree_with_plain_arrays", bursts::agree_with_plain_arrays),
        ("bursts_stop", bursts::stop_at_the_windows_edge_and_the_epochs_end),
        ("threads_share_an_epoch", threads::share_an_epoch),
        ("threads_lock_different_targets", threads::lock_different_targets),
        ("mistakes_of_range", mistakes::of_range),
        ("mistakes_of_argument", mistakes::of_argument),
        ("mistakes_of_epoch", mistakes::of_epoch),
        ("mistakes_of_creation", mistakes::of_creation),
    ];
    let every_call = Mode::ALL.map(|mode| -> Case {
        (format!("every_call/{mode:?}"), Box::new(move |run| programs::every_call(run, mode)))
    });
    let plain = plain.map(|(name, case)| -> Case { (name.into(), Box::new(case)) });
    every_call.into_iter().chain(plain).collect()
}

/// Collective: runs the cases whose names contain `filter`, and returns how many there were.
/// Every rank calls `announce` with the name of each, once all have finished the last.
pub fn run(world: &Comm, kinds: Kinds, filter: &str, seed: u64, announce: impl Fn(&str)) -> usize {
    let mut ran = 0;
    for &flavor in kinds.window.flavors() {
        let comm = flavor.members(world);
        for (name, case) in cases() {
            let name = format!("{name}/{flavor:?}/");
            if !name.contains(filter) {
                continue;
            }
            world.barrier().unwrap();
            announce(&name);
            world.barrier().unwrap();
            let mut hasher = DefaultHasher::new();
            (name, seed).hash(&mut hasher);
            let rng = Rng::with_seed(hasher.finish());
            case(&mut Run { comm: comm.clone(), flavor, kinds, rng });
            ran += 1;
        }
    }
    ran
}

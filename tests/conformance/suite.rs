//! Runs the suite as a test does, so that the environment can repeat a failure.

use farside::raw::Comm;

use crate::conformance;
use crate::memory::Kinds;
use crate::support::tuning;

/// Collective: runs the cases whose names contain `filter`. Returns whether that was all of them.
///
/// `TEST_CASES` replaces the filter, and `TEST_SEED` changes every case.
pub fn run(world: &Comm, kinds: Kinds, filter: &str, seed: u64) -> bool {
    let filter = tuning("TEST_CASES").unwrap_or(filter.to_owned());
    let seed = tuning("TEST_SEED").unwrap_or(seed);
    // The last such line names the case that failed or hung.
    let ran = conformance::run(world, kinds, &filter, seed, |name| {
        if world.rank() == 0 {
            println!("TEST_CASES={name} TEST_SEED={seed}");
        }
    });
    assert!(ran > 0, "no case has {filter:?} in its name");
    filter.is_empty()
}

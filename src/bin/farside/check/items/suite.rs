//! Runs the conformance suite, in teams that are small enough for its model.

use anyhow::Result;

use crate::check::conformance::{self, memory::Kinds};
use crate::check::event::Finding;
use crate::check::rank::Checker;

/// The most ranks in a team.
const TEAM: u32 = 8;

pub fn check(checker: &Checker) -> Result<()> {
    let (world, teams) = (&checker.world, checker.world.size().div_ceil(TEAM));
    // Ranks are dealt out two at a time, so that a team has both neighbours and other hosts.
    let team = world.split(Some(world.rank() / 2 % teams), 0)?.expect("it has a colour");
    let filter = if checker.plan.quick { "core/" } else { "" };
    let cases = conformance::run(&team, Kinds::HOST, filter, 0, |name| {
        // A team that hangs must be found in its own case.
        world.barrier().expect("a barrier between two cases");
        checker.step(name.trim_end_matches('/'));
    });
    let among = if teams > 1 { format!(", in each of {teams} teams") } else { String::new() };
    let text = format!("{cases} cases of operations, datatypes, epochs and windows{among}");
    checker.note(Finding::new(text).figure("cases", cases as f64));
    Ok(())
}

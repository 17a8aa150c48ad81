//! The cores that ranks are bound to.

#![allow(unsafe_code)]

use std::env;

use anyhow::Result;
use farside_fabric::topology::Machine;

use crate::run::binding::{Cpus, Seating};
use crate::run::policy::Policy;

/// hwloc's plugins find no cores, and loading them takes a quarter of a short job's time.
const PLUGINS: &str = "HWLOC_PLUGINS_PATH";

/// The CPUs of each of a host's `ranks`, unless they stay unbound.
pub fn shares(policy: &Policy, ranks: usize) -> Result<Option<Vec<Cpus>>> {
    let machine = if Seating::is_needless(policy, ranks) { None } else { this_machine() };
    machine.map_or(Ok(None), |machine| Seating::new(policy, &machine).shares(ranks))
}

/// Binding only makes a job faster, so a host that hwloc cannot read goes without.
fn this_machine() -> Option<Machine> {
    if env::var_os(PLUGINS).is_some() {
        return Machine::discover_cpus().ok();
    }
    // SAFETY: an agent has only one thread.
    unsafe { env::set_var(PLUGINS, "") };
    let machine = Machine::discover_cpus();
    // SAFETY: as above. The ranks inherit this environment, and do need the plugins.
    unsafe { env::remove_var(PLUGINS) };
    machine.ok()
}

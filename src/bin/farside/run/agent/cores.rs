//! The cores that ranks are bound to.

#![allow(unsafe_code)]

use std::env;

use farside_fabric::topology;

/// hwloc's plugins find no cores, and loading them takes a quarter of a short job's time.
const PLUGINS: &str = "HWLOC_PLUGINS_PATH";

/// The CPUs of each core, if there are at least `ranks` cores.
///
/// Binding only makes a job faster, so a host that hwloc cannot read goes without.
pub fn at_least(ranks: usize) -> Option<Vec<Vec<usize>>> {
    let cores = if env::var_os(PLUGINS).is_some() {
        topology::cores()
    } else {
        // SAFETY: an agent has only one thread.
        unsafe { env::set_var(PLUGINS, "") };
        let cores = topology::cores();
        // SAFETY: as above. The ranks inherit this environment, and do need the plugins.
        unsafe { env::remove_var(PLUGINS) };
        cores
    };
    cores.ok().filter(|cores| cores.len() >= ranks)
}

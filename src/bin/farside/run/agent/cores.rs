//! The cores that ranks are bound to.

#![allow(unsafe_code)]

use std::env;

use farside_fabric::topology;

use crate::run::placement::Binding;

/// hwloc's plugins find no cores, and loading them takes a quarter of a short job's time.
const PLUGINS: &str = "HWLOC_PLUGINS_PATH";

/// The CPUs of each of a host's `ranks`, unless they stay unbound.
pub fn shares(binding: Binding, ranks: usize) -> Option<Vec<Vec<usize>>> {
    let enough = || cores().filter(|cores| cores.len() >= ranks);
    match binding {
        Binding::Auto if ranks > 1 => enough().map(|cores| divide(&cores, ranks)),
        Binding::Core => enough(),
        Binding::Auto | Binding::None => None,
    }
}

/// Cuts `cores` into runs whose lengths differ by one at most. They are in the order of the topology,
/// so where the ranks can be spread evenly over sockets, domains or caches, no run crosses a border.
fn divide(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let border = |rank| rank * cores.len() / ranks;
    (0..ranks).map(|rank| cores[border(rank)..border(rank + 1)].concat()).collect()
}

/// The CPUs of each core. Binding only makes a job faster, so a host that hwloc cannot read goes without.
fn cores() -> Option<Vec<Vec<usize>>> {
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
    cores.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_evenly_and_within_a_socket() {
        // Two sockets of seven cores, numbered alternately. Each core has two threads.
        let sockets = [0, 1].into_iter().flat_map(|first| (first..14).step_by(2));
        let cores: Vec<_> = sockets.map(|cpu| vec![cpu, cpu + 14]).collect();
        for ranks in 1..=14 {
            let shares = divide(&cores, ranks);
            assert_eq!((shares.len(), shares.concat()), (ranks, cores.concat()));
            for share in shares {
                assert!(
                    [14 / ranks, 14_usize.div_ceil(ranks)].map(|n| 2 * n).contains(&share.len())
                );
                assert!(ranks % 2 == 1 || share.iter().all(|cpu| cpu % 2 == share[0] % 2));
            }
        }
    }
}

//! Which NICs a rank uses. This is a pure function: it does no I/O.
//!
//! A NIC is *close* if it is of the best kind, not much slower than the fastest of that kind, and
//! as near to one of the rank's cpus as any such NIC. Every network that the close NICs miss gets
//! one *spare*.

use super::{MAX_RAILS, Netmap};
use crate::topology::{Kind, Machine, Nic};
use crate::{Error, Result};

/// A NIC more than this many times slower than the fastest is on a management network.
const SLOWER: u64 = 4;

/// The most spares. Each costs an endpoint and its buffers.
const MAX_SPARES: usize = 4;

/// Where a rank runs.
#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    /// The host. Without it, every NIC is equally near.
    pub machine: Option<&'a Machine>,
    /// The cpus that the rank may run on.
    pub cpus: &'a [usize],
    /// The rank's index among those on its host.
    pub local_index: usize,
}

/// The NICs to open, as indexes into the list that they were chosen from.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Choice {
    /// The NICs for all traffic. Small messages use the first.
    pub close: Vec<usize>,
    /// The NICs for peers that no close one reaches, best first.
    pub spare: Vec<usize>,
}

/// Whether the choice among `nics` depends on where a rank runs.
pub(super) fn depends_on_seat(nics: &[Nic]) -> bool {
    let placed = || nics.iter().filter(|nic| nic.up && nic.pci.is_some());
    placed().any(|a| placed().any(|b| a.kind == b.kind && a.pci != b.pci))
}

/// Chooses among `nics`. It returns at least one close NIC.
pub(super) fn choose(nics: &[Nic], seat: Seat, netmap: Option<&Netmap>) -> Result<Choice> {
    let (mut close, mut others) = match netmap {
        Some(netmap) => {
            (resolve(nics, netmap.hand(seat.local_index))?, resolve(nics, netmap.all())?)
        }
        None => {
            let usable = usable(nics)?;
            let mut close = nearest(nics, &fast(nics, &usable), seat);
            let turn = seat.local_index % close.len();
            close.rotate_left(turn);
            (close, usable)
        }
    };
    close.truncate(MAX_RAILS);

    let fast = fast(nics, &others);
    others.sort_by_cached_key(|i| {
        let distances = seat.cpus.iter().map(|&cpu| seat.distance(cpu, &nics[*i]));
        (nics[*i].kind, !fast.contains(i), distances.min())
    });
    let network = |i: &usize| (nics[*i].kind == Kind::Rdma, &nics[*i].subnet);
    let mut spare = Vec::new();
    for other in others {
        if !close.iter().chain(&spare).any(|open| network(open) == network(&other)) {
            spare.push(other);
        }
    }
    spare.truncate(MAX_SPARES.min(MAX_RAILS - close.len()));
    Ok(Choice { close, spare })
}

impl Seat<'_> {
    fn distance(&self, cpu: usize, nic: &Nic) -> Option<usize> {
        self.machine?.distance(cpu, nic)
    }
}

/// The NICs that are up, with loopback only if there is nothing else.
fn usable(nics: &[Nic]) -> Result<Vec<usize>> {
    let (loopback, real): (Vec<_>, Vec<_>) =
        (0..nics.len()).filter(|&i| nics[i].up).partition(|&i| nics[i].kind == Kind::Loopback);
    [real, loopback].into_iter().find(|found| !found.is_empty()).ok_or_else(|| {
        Error::Unavailable("no NIC is up; bring one up and give it an address".into())
    })
}

/// Those of `among` that are of the best kind and not known to be much slower than the fastest.
fn fast(nics: &[Nic], among: &[usize]) -> Vec<usize> {
    let kind = among.iter().map(|&i| nics[i].kind).min();
    let best = among.iter().copied().filter(|&i| Some(nics[i].kind) == kind);
    let fastest = best.clone().filter_map(|i| nics[i].speed).max().unwrap_or(0);
    best.filter(|&i| nics[i].speed.is_none_or(|speed| speed.saturating_mul(SLOWER) >= fastest))
        .collect()
}

/// Those of `among` that are nearest to some cpu of the rank. A NIC whose place is unknown is
/// not known to be far, and stays.
fn nearest(nics: &[Nic], among: &[usize], seat: Seat) -> Vec<usize> {
    let mut near = vec![seat.cpus.is_empty(); nics.len()];
    for &cpu in seat.cpus {
        let distances: Vec<_> = among.iter().map(|&i| seat.distance(cpu, &nics[i])).collect();
        let least = distances.iter().flatten().min().copied();
        for (&i, distance) in among.iter().zip(distances) {
            near[i] |= distance <= least;
        }
    }
    among.iter().copied().filter(|&i| near[i]).collect()
}

/// Finds the NICs that a netmap names, each once.
fn resolve<'a>(nics: &[Nic], names: impl IntoIterator<Item = &'a String>) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for name in names {
        // UCX's users write `mlx5_0:1` for a device's first port.
        let position = |name: &str| nics.iter().position(|nic| nic.name == name);
        let index = position(name)
            .or_else(|| position(name.strip_suffix(":1")?))
            .or_else(|| name.parse().ok().filter(|&index: &usize| index < nics.len()));
        let problem = match index {
            Some(index) if nics[index].up => {
                if !found.contains(&index) {
                    found.push(index);
                }
                continue;
            }
            Some(_) => "is down",
            None => "is not a usable NIC of this host",
        };
        let list = nics.iter().enumerate().filter(|(_, nic)| nic.up);
        let list: Vec<_> = list.map(|(i, nic)| format!("{} ({i})", nic.name)).collect();
        return Err(Error::Setting(format!(
            "the netmap (--netmap or FARSIDE_NETMAP) names {name:?}, which {problem}; choose \
             from {}",
            list.join(", ")
        )));
    }
    Ok(found)
}

#[cfg(test)]
mod tests;

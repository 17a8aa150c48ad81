//! Which CPUs each rank of one host gets.
//!
//! Ranks are dealt to the parts that they are mapped by, take cores there in order, and are then
//! bound to whatever holds those cores.

use anyhow::{Result, ensure};
use farside_fabric::topology::Machine;

use super::deal::{Bin, Order, deal, renumber};
use super::policy::{Binding, Level, Policy};

pub type Cpus = Vec<usize>;

/// A host, as a policy divides it.
pub struct Seating<'a> {
    policy: &'a Policy,
    /// The cores of each part that ranks are mapped by.
    parts: Vec<Vec<Cpus>>,
    /// What a rank may be bound to, if more than its own cores.
    targets: Option<Vec<Cpus>>,
}

impl<'a> Seating<'a> {
    /// Whether `ranks` ranks can do without a look at their host.
    pub fn is_needless(policy: &Policy, ranks: usize) -> bool {
        let is_alone = ranks == 1 && policy.level.is_none() && policy.width.is_none();
        let is_unbound = policy.binding == Binding::None;
        let is_checked = policy.per_part.is_some() || policy.assumed_room.is_some();
        !is_checked && (is_unbound || (policy.binding == Binding::Auto && is_alone))
    }

    /// The ranks that fit on a host like the launcher's, if the slots depend on that.
    pub fn expected_room(policy: &Policy) -> Result<Option<u64>> {
        let is_wide = policy.width.is_some() && policy.oversubscribe != Some(true);
        if policy.per_host.is_some() || (policy.per_part.is_none() && !is_wide) {
            return Ok(None);
        }
        Ok(Some(Seating::new(policy, &Machine::discover_cpus()?).room()))
    }

    pub fn new(policy: &'a Policy, machine: &Machine) -> Self {
        let usable = machine.binding();
        let divide = |Level { kind, count }: &Level| -> Vec<Cpus> {
            machine.parts(kind, &usable).chunks(*count).map(<[_]>::concat).collect()
        };
        let bound = if let Binding::To(level) = &policy.binding { Some(level) } else { None };
        let mut levels = policy.level.iter().chain(bound);
        let threads = policy.threads || levels.clone().any(|level| level.kind == "PU");
        let cores = machine.parts(if threads { "PU" } else { "Core" }, &usable);
        // A rank of several cores is not held to one.
        let spans = |level: &Level| {
            policy.width.is_some()
                && policy.per_part.is_none()
                && ["Core", "PU"].contains(&&*level.kind)
        };
        let parts =
            levels.next().filter(|level| !spans(level)).map_or(vec![usable.clone()], divide);
        let within =
            |part: Cpus| cores.iter().filter(|it| part.contains(&it[0])).cloned().collect();
        Self { policy, parts: parts.into_iter().map(within).collect(), targets: bound.map(divide) }
    }

    fn width(&self) -> usize {
        self.policy.width.unwrap_or(1) as usize
    }

    fn bins(&self) -> Vec<Bin> {
        let fit = |cores: &Vec<_>| (cores.len() / self.width()) as u64;
        let slots = self.parts.iter().map(|it| self.policy.per_part.map_or(fit(it), u64::from));
        slots.map(|slots| Bin { slots, limit: slots }).collect()
    }

    /// The ranks that the host has room for.
    fn room(&self) -> u64 {
        self.bins().iter().map(|bin| bin.slots).sum()
    }

    /// The CPUs of each of `ranks`, unless they stay unbound. An error is the rest of a sentence about the host.
    pub fn shares(&self, ranks: usize) -> Result<Option<Vec<Cpus>>> {
        let (policy, room) = (self.policy, self.room());
        let assumed = policy.assumed_room.unwrap_or(room);
        ensure!(
            room == assumed,
            "has room for {room} ranks, but the launcher's host for {assumed}; say how many with --ppn"
        );
        ensure!(
            policy.per_part.is_none() || ranks as u64 <= room,
            "has room for {room} ranks under this --map-by, not {ranks}"
        );
        if policy.binding == Binding::None {
            return Ok(None);
        }
        let shares = self.seat(ranks);
        ensure!(
            shares.is_some() || policy.width.is_none() || policy.oversubscribe == Some(true),
            "cannot give {ranks} ranks {} cores each; --oversubscribe runs them unbound",
            self.width()
        );
        Ok(shares)
    }

    fn seat(&self, ranks: usize) -> Option<Vec<Cpus>> {
        let order = if self.policy.per_part.is_some() { Order::Block } else { Order::Cyclic };
        let mut dealt = deal(&self.bins(), ranks, order)?;
        self.policy.part_numbering.inspect(|&order| renumber(&mut dealt, order));
        let mut shares = vec![Cpus::new(); ranks];
        for (part, cores) in self.parts.iter().enumerate() {
            let here: Vec<_> = (0..ranks).filter(|&rank| dealt[rank] == part).collect();
            let mut used = cores.get(..here.len() * self.width())?;
            if self.targets.is_none() && self.policy.width.is_none() {
                used = cores;
            }
            // Cores are in the order of the topology. So where the ranks can be spread evenly over
            // sockets, domains or caches, no share crosses a border.
            let border = |index| index * used.len() / here.len();
            for (index, &rank) in here.iter().enumerate() {
                shares[rank] = self.widen(used[border(index)..border(index + 1)].concat());
            }
        }
        Some(shares)
    }

    fn widen(&self, mut cpus: Cpus) -> Cpus {
        if let Some(targets) = &self.targets {
            let touched = targets.iter().filter(|it| cpus.iter().any(|cpu| it.contains(cpu)));
            cpus = touched.flatten().copied().collect();
        }
        cpus.sort_unstable();
        cpus
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::Placement;
    use crate::table::ranges;

    /// Two sockets of two domains of two cores, with two threads each.
    const HOST: &str = "pack:2 numa:2 core:2 pu:2";

    /// `options` are the values of --map-by, --bind-to and --rank-by, or `-`.
    fn seats(host: &str, options: &str, ranks: usize) -> String {
        let mut values = options.split(' ').map(|it| (it != "-").then(|| it.to_owned()));
        let [map_by, bind_to, rank_by] = [(); 3].map(|()| values.next().flatten());
        let map_by = Vec::from_iter(map_by);
        let policy = Policy::parse(&Placement { map_by, bind_to, rank_by, ..Default::default() });
        let machine = Machine::from_synthetic(host).unwrap();
        match Seating::new(&policy.unwrap(), &machine).shares(ranks) {
            Ok(Some(shares)) => shares.iter().map(|it| ranges(it)).collect::<Vec<_>>().join(" "),
            Ok(None) => "unbound".into(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn ranks_are_mapped_and_bound_as_asked() {
        for (options, ranks, expected) in [
            ("-", 4, "0-3 4-7 8-11 12-15"),
            ("-", 9, "unbound"),
            ("- core", 3, "0-1 2-3 4-5"),
            ("- core:2", 2, "0-3 4-7"),
            ("- hwthread", 3, "0 1 2"),
            ("- socket", 3, "0-7 8-15 0-7"),
            ("node NUMA", 5, "0-3 4-7 8-11 12-15 0-3"),
            ("- l3cache", 2, "0-15 0-15"),
            ("core", 2, "0-1 2-3"),
            ("core socket", 5, "0-7 0-7 0-7 0-7 8-15"),
            ("core hwthread", 9, "0 2 4 6 8 10 12 14 1"),
            ("socket", 3, "0-3 8-15 4-7"),
            ("package core", 4, "0-1 8-9 2-3 10-11"),
            ("socket core core", 4, "0-1 2-3 8-9 10-11"),
            ("socket none", 2, "unbound"),
            ("numa socket", 3, "0-7 0-7 8-15"),
            ("ppr:2:socket core", 4, "0-1 2-3 8-9 10-11"),
            ("ppr:2:socket core socket", 4, "0-1 8-9 2-3 10-11"),
            ("ppr:1:numa", 2, "0-3 4-7"),
            ("ppr:2:node socket", 2, "0-7 8-15"),
            ("ppr:1:socket:PE=3", 2, "0-5 8-13"),
            ("ppr:2:core", 2, "unbound"),
            ("slot:PE=3", 2, "0-5 6-11"),
            ("core:pe=2 core", 2, "0-3 4-7"),
            ("socket:PE=2", 3, "0-3 8-11 4-7"),
            ("socket:PE=3,HWTCPUS", 3, "0-2 8-10 3-5"),
            ("socket:PE=3:OVERSUBSCRIBE", 3, "unbound"),
            (
                "socket:PE=3",
                3,
                "cannot give 3 ranks 3 cores each; --oversubscribe runs them unbound",
            ),
            ("ppr:1:socket", 3, "has room for 2 ranks under this --map-by, not 3"),
        ] {
            assert_eq!(seats(HOST, options, ranks), expected, "{options}");
        }
    }

    #[test]
    fn shares_follow_the_topology_and_not_the_numbers_of_cpus() {
        let alternating = "pack:2 core:3 pu:1(indexes=0,2,4,1,3,5)";
        assert_eq!(seats(alternating, "-", 2), "0,2,4 1,3,5");
        assert_eq!(seats(alternating, "-", 4), "0 2,4 1 3,5");
        assert_eq!(seats(alternating, "- core", 4), "0 2 4 1");
    }

    #[test]
    fn a_second_memory_takes_no_ranks() {
        assert_eq!(seats("[numa] pack:2 [numa] [numa] pu:2", "- numa", 3), "0-1 2-3 0-1");
    }
}

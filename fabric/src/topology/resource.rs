//! The kinds of hardware that ranks share, and which one of each kind lies under some cpus.

use std::collections::HashSet;

use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::object::types::ObjectType;

use super::{Machine, cpus_of, numbers};

/// hwloc's name for each kind, and then the other names that it goes by.
const KINDS: [(ObjectType, &[&str]); 11] = [
    (ObjectType::Machine, &["Machine", "host", "node", "board"]),
    (ObjectType::Package, &["Package", "socket"]),
    (ObjectType::NUMANode, &["NUMANode", "numa"]),
    (ObjectType::Die, &["Die"]),
    (ObjectType::L5Cache, &["L5Cache", "L5", "L5uCache"]),
    (ObjectType::L4Cache, &["L4Cache", "L4", "L4uCache"]),
    (ObjectType::L3Cache, &["L3Cache", "L3", "L3uCache", "L3dCache"]),
    (ObjectType::L2Cache, &["L2Cache", "L2", "L2uCache", "L2dCache"]),
    (ObjectType::Core, &["Core"]),
    (ObjectType::L1Cache, &["L1Cache", "L1", "L1uCache", "L1dCache"]),
    (ObjectType::PU, &["PU", "hwthread", "cpu"]),
];

/// A kind of hardware that a host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resource {
    /// hwloc's name for the kind.
    pub kind: &'static str,
    /// The number, on its host, of the one that holds all the cpus in question. `None` if they span several.
    pub instance: Option<u32>,
}

impl Resource {
    /// hwloc's name for the kind that `name` stands for, in any case.
    pub fn kind_named(name: &str) -> Option<&'static str> {
        let is_it = |names: &&[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
        KINDS.into_iter().map(|(_, names)| names).find(is_it).map(|names| names[0])
    }
}

impl Machine {
    /// The cpus that the calling thread may run on. The process has more, since the progress thread is not bound.
    pub fn thread_binding(&self) -> Vec<usize> {
        self.0
            .cpu_binding(CpuBindingFlags::THREAD)
            .map_or_else(|_| self.binding(), |bound| numbers(&bound))
    }

    /// Groups `cpus` by the nearest part of that [kind](Resource::kind_named), in hwloc's order. A host
    /// that shows no cores has one for each cpu, and one that lacks another kind is one such part.
    pub fn parts(&self, kind: &str, cpus: &[usize]) -> Vec<Vec<usize>> {
        let named = KINDS.iter().filter(|(_, names)| names[0] == kind);
        let mut all: Vec<_> =
            named.flat_map(|(kind, _)| self.0.objects_with_type(*kind)).map(cpus_of).collect();
        if all.is_empty() {
            return self.parts(if kind == "Core" { "PU" } else { "Machine" }, cpus);
        }
        // Memories of different speeds lie over the same cpus.
        let mut smallest_first: Vec<_> = all.iter_mut().collect();
        smallest_first.sort_by_key(|own| own.len());
        let mut left: HashSet<_> = cpus.iter().collect();
        smallest_first.into_iter().for_each(|own| own.retain(|cpu| left.remove(cpu)));
        all.retain(|own| !own.is_empty());
        all
    }

    /// Each kind that the host has, as seen from `cpus`. Those of which it has fewer come first.
    pub fn resources(&self, cpus: &[usize]) -> Vec<Resource> {
        let mut found = Vec::new();
        for (kind, names) in KINDS {
            // Memories of different speeds lie over the same cpus. They count once, as the first of the nearest.
            let mut all: Vec<_> = self.0.objects_with_type(kind).map(cpus_of).collect();
            all.dedup();
            let touched =
                (0..).zip(&all).filter(|(_, own)| cpus.iter().any(|cpu| own.contains(cpu)));
            let is_within =
                touched.clone().all(|(_, own)| cpus.iter().all(|cpu| own.contains(cpu)));
            let nearest = touched.min_by_key(|(_, own)| own.len()).filter(|_| is_within);
            let resource = Resource { kind: names[0], instance: nearest.map(|(number, _)| number) };
            found.extend((!all.is_empty()).then_some((all.len(), resource)));
        }
        found.sort_by_key(|&(count, _)| count);
        found.into_iter().map(|(_, resource)| resource).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen_from(synthetic: &str, cpus: &[usize]) -> String {
        let resources = Machine::from_synthetic(synthetic).unwrap().resources(cpus);
        let show = |it: &Resource| {
            format!("{}={}", it.kind, it.instance.map_or("-".into(), |n| n.to_string()))
        };
        resources.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn cpus_have_an_instance_of_each_kind_that_they_do_not_span() {
        let host = "pack:2 numa:2 l3:2 core:2 pu:2";
        assert_eq!(
            seen_from(host, &[21]),
            "Machine=0 Package=1 NUMANode=2 L3Cache=5 Core=10 PU=21"
        );
        assert_eq!(
            seen_from(host, &[8, 12]),
            "Machine=0 Package=0 NUMANode=1 L3Cache=- Core=- PU=-"
        );
        assert_eq!(
            seen_from(host, &[15, 16]),
            "Machine=0 Package=- NUMANode=- L3Cache=- Core=- PU=-"
        );
    }

    #[test]
    fn the_larger_kind_comes_first_whichever_it_is() {
        assert_eq!(seen_from("numa:2 pack:2 pu:2", &[6, 7]), "Machine=0 NUMANode=1 Package=3 PU=-");
    }

    #[test]
    fn a_second_memory_makes_no_second_domain() {
        let host = "[numa] pack:2 [numa] [numa] pu:2";
        let domain = |cpus| {
            seen_from(host, cpus).split(' ').find(|it| it.starts_with("NUMA")).unwrap().to_owned()
        };
        assert_eq!(domain(&[0]), domain(&[0, 1]));
        assert_ne!(domain(&[0]), domain(&[2]));
        assert_eq!(domain(&[1, 2]), "NUMANode=-");
    }
}

//! The hints that a window takes. One that Farside does not know, or need, is ignored.

use std::collections::BTreeMap;

use super::Flavor;
use super::cache::PAGE;
use crate::Result;
use crate::error::{ensure, error};
use crate::memory::{ALIGNMENT_KEY, AllocRequest, alloc_kinds};
use crate::settings::at_least;

/// Keys and values, as in an `MPI_Info`.
pub type Hints = BTreeMap<String, String>;

const COUNTERS: &str = "farside_notify_counters";
const THRESHOLD: &str = "farside_density_threshold";
const SPREAD: &str = "alloc_shared_noncontig";
const FILE: &str = "farside_file";
const ACCESS: &str = "farside_access";
const CACHE_SIZE: &str = "farside_cache_size";
const NIC_ATOMICS: &str = "farside_nic_atomics";
const KINDS: &str = "mpi_memory_alloc_kinds";
const ASSERTED_KINDS: &str = "mpi_assert_memory_alloc_kinds";
const MAX_COUNTERS: usize = 1 << 16;

/// The standard's hints allow shortcuts that Farside does not need, so their defaults hold.
const STANDARD: [(&str, &str); 6] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
];

/// What the hints have set.
#[derive(Clone, Debug)]
pub(super) struct Options {
    pub counters: u32,
    pub threshold: Option<usize>,
    /// Whether the parts of a shared window need not follow each other.
    pub spread: bool,
    /// Whether the NICs apply all atomics. It stays set only if every rank can have that.
    pub nic_atomics: bool,
    pub file: Option<String>,
    /// Whether pages come to the rank that reads them, and how many bytes of them it keeps.
    pub migrate: bool,
    pub cache_size: usize,
    /// The memory to allocate, and the only kinds of memory that buffers will be in.
    pub memory: AllocRequest,
    asserted_kinds: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            counters: 16,
            threshold: None,
            spread: false,
            nic_atomics: false,
            file: None,
            migrate: false,
            cache_size: 64 << 20,
            memory: AllocRequest::default(),
            asserted_kinds: None,
        }
    }
}

impl Options {
    /// Whether the program has promised that no buffer is in device or managed memory.
    pub fn asserts_host(&self) -> bool {
        let is_host = |kind: &str| {
            matches!(
                kind.split_once(':').unwrap_or((kind, "")),
                ("mpi" | "system", _) | (_, "host")
            )
        };
        self.asserted_kinds
            .as_ref()
            .is_some_and(|kinds| kinds.split(',').map(str::trim).all(is_host))
    }

    pub fn parse(hints: &Hints) -> Result<Self> {
        let number = |key: &str, least| {
            let parse = |value: &String| {
                at_least(least, value.trim())
                    .map_err(|cause| error!(InfoValue, "{key}={value}: {cause}"))
            };
            hints.get(key).map(parse).transpose()
        };

        let counters = number(COUNTERS, 0)?.unwrap_or(Self::default().counters as usize);
        ensure!(
            counters <= MAX_COUNTERS,
            InfoValue,
            "{COUNTERS}={counters}: the most is {MAX_COUNTERS}"
        );
        let access = hints.get(ACCESS).map_or("remote", |value| value.trim());
        ensure!(
            matches!(access, "remote" | "migrate"),
            InfoValue,
            "{ACCESS}={access}: it must be remote or migrate"
        );
        ensure!(
            hints.get(FILE).is_none_or(|path| !path.is_empty()),
            InfoValue,
            "{FILE} must be a path, in UTF-8"
        );
        let nic_atomics = hints.get(NIC_ATOMICS).map_or("false", |value| value.trim());
        ensure!(
            matches!(nic_atomics, "true" | "false"),
            InfoValue,
            "{NIC_ATOMICS}={nic_atomics}: it must be true or false"
        );
        let memory = AllocRequest::parse(hints)?;
        let is_in_two_places = memory.from_driver.is_some() && hints.contains_key(FILE);
        ensure!(!is_in_two_places, InfoValue, "{FILE} and farside_memory exclude each other");
        Ok(Self {
            memory,
            asserted_kinds: hints.get(ASSERTED_KINDS).cloned(),
            file: hints.get(FILE).cloned(),
            migrate: access == "migrate",
            cache_size: number(CACHE_SIZE, PAGE)?.unwrap_or(Self::default().cache_size),
            counters: counters as u32,
            threshold: number(THRESHOLD, 1)?,
            spread: hints.get(SPREAD).is_some_and(|value| value.trim() == "true"),
            nic_atomics: nic_atomics == "true",
        })
    }

    /// The hints that are in effect on a window of `flavor`.
    pub fn to_hints(&self, flavor: Flavor) -> Hints {
        let Options { counters, threshold, spread, migrate, cache_size, .. } = *self;
        let mut hints = Hints::from(STANDARD.map(|(key, value)| (key.into(), value.into())));
        hints.insert(KINDS.into(), alloc_kinds());
        hints.extend(self.asserted_kinds.clone().map(|kinds| (ASSERTED_KINDS.into(), kinds)));
        hints.insert(COUNTERS.into(), counters.to_string());
        hints.insert(NIC_ATOMICS.into(), self.nic_atomics.to_string());
        hints.extend(threshold.map(|threshold| (THRESHOLD.into(), threshold.to_string())));
        hints.extend(self.file.clone().map(|path| (FILE.into(), path)));
        hints.insert(ACCESS.into(), if migrate { "migrate" } else { "remote" }.into());
        hints.extend(migrate.then(|| (CACHE_SIZE.into(), cache_size.to_string())));
        if matches!(flavor, Flavor::Allocate | Flavor::Shared) {
            hints.insert(ALIGNMENT_KEY.into(), self.memory.align.to_string());
        }
        if flavor == Flavor::Shared {
            hints.insert(SPREAD.into(), spread.to_string());
        }
        hints
    }
}

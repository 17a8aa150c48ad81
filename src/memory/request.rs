//! What the hints of an allocation ask for.

use std::collections::BTreeMap;

use farside_fabric::shm::{ALIGNMENT, Contents};

use super::allocation::{DriverRequest, MEMORY};
use crate::Result;
use crate::error::error;

pub(crate) const ALIGNMENT_KEY: &str = "mpi_minimum_memory_alignment";

#[derive(Clone, Debug)]
pub(crate) struct AllocRequest {
    /// A power of two, and at least 64.
    pub align: usize,
    /// Memory of a GPU's driver, in place of the heap's.
    pub from_driver: Option<DriverRequest>,
    /// Naming a kind of memory asks for zeros too.
    pub contents: Contents,
}

impl Default for AllocRequest {
    fn default() -> Self {
        Self { align: ALIGNMENT, from_driver: None, contents: Contents::Any }
    }
}

impl AllocRequest {
    pub fn parse(hints: &BTreeMap<String, String>) -> Result<Self> {
        let align = |value: &String| {
            let number = value.trim().parse::<usize>().ok();
            number.filter(|number| number.count_ones() <= 1).ok_or_else(|| {
                error!(InfoValue, "{ALIGNMENT_KEY}={value}: give a power of two, in bytes")
            })
        };
        Ok(Self {
            align: hints.get(ALIGNMENT_KEY).map_or(Ok(0), align)?.max(ALIGNMENT),
            from_driver: DriverRequest::parse(hints)?,
            contents: if hints.contains_key(MEMORY) { Contents::Zeros } else { Contents::Any },
        })
    }
}

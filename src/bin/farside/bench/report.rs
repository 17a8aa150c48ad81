//! The results, as ranks send them and as `--json` writes them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::cells::Group;
use super::{Memory, Plan};

/// One line of a rank's output.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The hosts are the origin's and the target's.
    Started {
        ranks: u32,
        hosts: [String; 2],
    },
    Measured(Measurement),
    Finished(End),
}

impl Event {
    pub fn emit(&self) -> Result<()> {
        Ok(writeln!(io::stdout(), "{}", serde_json::to_string(self)?)?)
    }
}

/// The JSON file. Its fields are a public interface: see docs/bench.md.
#[derive(Serialize)]
pub struct Report {
    version: u32,
    farside: &'static str,
    quick: bool,
    memory: Memory,
    pub ranks: u32,
    pub origin: End,
    pub target: End,
    pub results: Vec<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggested_density_threshold: Option<usize>,
}

impl Report {
    pub fn new(plan: &Plan) -> Self {
        Self {
            version: 1,
            farside: env!("CARGO_PKG_VERSION"),
            quick: plan.quick,
            memory: plan.memory,
            ranks: 0,
            origin: End::default(),
            target: End::default(),
            results: Vec::new(),
            suggested_density_threshold: None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub group: Group,
    pub name: String,
    /// The data of one operation.
    pub bytes: usize,
    /// The shorter block, if a side is strided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_bytes: Option<usize>,
    pub burst: usize,
    #[serde(flatten)]
    pub default: Timing,
    pub megabytes_per_second: f64,
    pub operations_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forced_dense: Option<Timing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forced_sparse: Option<Timing>,
}

impl Measurement {
    /// In the sweep: the microseconds when every type counts as dense, and when as sparse.
    pub fn forced(&self) -> Option<[f64; 2]> {
        Some([self.forced_dense.as_ref()?.microseconds, self.forced_sparse.as_ref()?.microseconds])
    }

    /// In the sweep: the default's time, divided by the better forced time.
    pub fn loss(&self) -> Option<f64> {
        self.forced().map(|[dense, sparse]| self.default.microseconds / dense.min(sparse))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Timing {
    /// The median time of a step, divided by its operations.
    pub microseconds: f64,
    pub paths: Vec<String>,
}

/// The origin or the target.
#[derive(Default, Serialize, Deserialize)]
pub struct End {
    pub rank: u32,
    pub host: String,
    pub nics: BTreeMap<String, Nic>,
}

/// Bytes over the whole run: this rank's by Farside's count, and the host's by the kernel's.
#[derive(Serialize, Deserialize)]
pub struct Nic {
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub kernel_bytes_out: Option<u64>,
    pub kernel_bytes_in: Option<u64>,
}

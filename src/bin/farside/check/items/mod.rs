//! The items of the check. Each is collective, and has a file.

mod messages;
mod network;
mod pages;
mod progress;
mod rails;
mod reuse;
mod speed;
mod stale;
mod suite;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::rank::Checker;

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Item {
    /// The hosts reach each other, and not over tcp if they have RDMA devices
    Network,
    /// Every operation, datatype, epoch and kind of window agrees with a model
    Conformance,
    /// Messages and collectives of every size arrive intact
    Messages,
    /// No registration outlives the pages that it was made for
    Stale,
    /// A buffer that is used again is not registered again
    Reuse,
    /// A target is served while it computes
    Progress,
    /// Every close rail carries a share of a large transfer
    Rails,
    /// Latency and bandwidth, beside the link's speed
    Speed,
    /// The job ends in good order. It is always checked
    Finish,
}

/// Why an item could not run, if it could not.
type Skipped = Option<String>;

const ONE_HOST: &str = "the job has one host";

impl Item {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    pub fn run(self, checker: &Checker) -> Result<Skipped> {
        match self {
            Self::Network | Self::Stale | Self::Reuse | Self::Rails if checker.hosts == 1 => {
                return Ok(Some(ONE_HOST.into()));
            }
            Self::Network => network::check(checker)?,
            Self::Conformance => suite::check(checker)?,
            Self::Messages => messages::check(checker)?,
            Self::Stale => stale::check(checker)?,
            Self::Reuse => return reuse::check(checker),
            Self::Progress => progress::check(checker)?,
            Self::Rails => rails::check(checker)?,
            Self::Speed => speed::check(checker)?,
            Self::Finish => unreachable!("the monitor judges it, once the ranks have ended"),
        }
        Ok(None)
    }
}

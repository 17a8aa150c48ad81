//! How all ranks learn whether a fabric works everywhere, through the launcher's store.
//!
//! Merging is commutative, associative and idempotent, so a dissemination gives every rank the
//! same tally with one fence and fewer than [`RADIX`] gets for each factor of [`RADIX`] in the
//! job's size.

use crate::bootstrap::Bootstrap;
use crate::{Error, Result};

const RADIX: u64 = 32;

/// How well a fabric works, worst first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grade {
    /// A setting rules it out on this rank, for this reason.
    Refused(u32, String),
    /// It is not there on this rank, for this reason.
    Missing(u32, String),
    /// It works through the kernel's sockets.
    Sockets,
    /// It works on RDMA devices.
    Rdma,
}

/// What one rank found, or what is true of them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Vote {
    /// The least and the greatest `FARSIDE_FABRIC`, which are equal if all ranks agree on it.
    pub settings: [String; 2],
    /// Whether every host has an RDMA device, usable or not.
    pub rdma_devices: bool,
    /// The worst grade.
    pub grade: Grade,
}

impl Vote {
    /// Merges the votes of all ranks. Each call of a job needs its own `ballot` name.
    pub fn tally(mut self, bootstrap: &mut dyn Bootstrap, ballot: &str) -> Result<Self> {
        let (rank, size) = (u64::from(bootstrap.rank()), u64::from(bootstrap.size()));
        let mut stride = 1;
        while stride < size {
            let key = format!("vote-{ballot}-{stride}");
            bootstrap.put(&key, self.encode().as_bytes())?;
            bootstrap.fence()?;
            for step in (stride..size.min(stride * RADIX)).step_by(stride as usize) {
                let peer = ((rank + step) % size) as u32;
                let theirs = Self::decode(&bootstrap.get(peer, &key)?).ok_or_else(|| {
                    Error::Bootstrap(format!(
                        "rank {peer}'s choice of fabric cannot be read; run one version of \
                         Farside on all hosts"
                    ))
                })?;
                self = self.merge(theirs);
            }
            stride *= RADIX;
        }
        Ok(self)
    }

    fn merge(self, other: Self) -> Self {
        let ([low, high], [other_low, other_high]) = (self.settings, other.settings);
        Self {
            settings: [low.min(other_low), high.max(other_high)],
            rdma_devices: self.rdma_devices && other.rdma_devices,
            grade: self.grade.min(other.grade),
        }
    }

    fn encode(&self) -> String {
        let grade = match &self.grade {
            Grade::Refused(rank, reason) => format!("refused {rank} {reason}"),
            Grade::Missing(rank, reason) => format!("missing {rank} {reason}"),
            Grade::Sockets => "sockets".to_owned(),
            Grade::Rdma => "rdma".to_owned(),
        };
        let [low, high] = &self.settings;
        format!("{low} {high} {} {grade}", self.rdma_devices)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(bytes).ok()?.splitn(6, ' ');
        let mut word = || words.next();
        Some(Self {
            settings: [word()?.to_owned(), word()?.to_owned()],
            rdma_devices: word()?.parse().ok()?,
            grade: match word()? {
                "refused" => Grade::Refused(word()?.parse().ok()?, word()?.to_owned()),
                "missing" => Grade::Missing(word()?.parse().ok()?, word()?.to_owned()),
                "sockets" => Grade::Sockets,
                "rdma" => Grade::Rdma,
                _ => return None,
            },
        })
    }
}

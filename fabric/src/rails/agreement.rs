//! Which fabric a job uses. Every rank takes the same steps, so none waits for one that gave up.
//!
//! `auto` tries libfabric first, and loads UCX only if that might do better: libfabric fails on
//! some rank, or it uses sockets although every host has an RDMA device.
//!
//! A port of UCX's `tcp` gives whoever reaches it all of the process's memory. So one is opened only
//! if the user has asked for UCX, and UCX cannot serve the job over RDMA devices.

use super::Fabric;
use super::device::{Candidate, NO_RDMA_FOR_UCX};
use super::vote::{Grade, Vote};
use crate::bootstrap::Bootstrap;
use crate::{Error, Result};

/// Returns what `attempt` opened on the fabric that all ranks settle on, and whether every host has
/// `rdma_devices`. An attempt also says whether it uses them. Without a launcher, this process decides alone.
pub(super) fn agree<Rails>(
    mut bootstrap: Option<&mut dyn Bootstrap>,
    setting: &Fabric,
    rdma_devices: bool,
    mut attempt: impl FnMut(&Candidate) -> Result<(Rails, bool)>,
) -> Result<(Rails, bool)> {
    let rank = bootstrap.as_ref().map_or(0, |bootstrap| bootstrap.rank());
    let mut poll = |candidate: &Candidate, ballot| {
        let (rails, grade) = match attempt(candidate) {
            Ok((rails, true)) => (Some(rails), Grade::Rdma),
            Ok(_) if *candidate == Candidate::UcxOnRdma => {
                (None, Grade::Missing(rank, NO_RDMA_FOR_UCX.into()))
            }
            Ok((rails, false)) => (Some(rails), Grade::Sockets),
            Err(Error::Setting(reason)) => (None, Grade::Refused(rank, reason)),
            Err(error) => (None, Grade::Missing(rank, error.to_string())),
        };
        let settings = [setting.to_string(), setting.to_string()];
        let mut vote = Vote { settings, rdma_devices, grade };
        if let Some(bootstrap) = &mut bootstrap {
            vote = vote.tally(*bootstrap, ballot)?;
        }
        let rails = rails.filter(|_| vote.grade >= Grade::Sockets);
        Ok::<_, Error>((rails, vote))
    };

    let first_choice = match setting {
        Fabric::Auto => Candidate::Ofi(None),
        Fabric::Ofi(provider) => Candidate::Ofi(provider.clone()),
        Fabric::Ucx => Candidate::UcxOnRdma,
    };
    let (rails, first) = poll(&first_choice, "first")?;
    if let [one, other] = &first.settings
        && one != other
    {
        return Err(Error::Setting(format!(
            "FARSIDE_FABRIC is {one} on some ranks and {other} on others; give all ranks the same"
        )));
    }
    let rails = match setting {
        Fabric::Auto if first.may_be_beaten() => {
            let (ucx, second) = poll(&Candidate::UcxOnRdma, "second")?;
            let best = if second.grade > first.grade { ucx } else { rails };
            best.ok_or_else(|| failure(&[first.grade, second.grade]))
        }
        Fabric::Ucx if rails.is_none() => {
            let (rails, second) = poll(&Candidate::Ucx, "second")?;
            rails.ok_or_else(|| failure(&[second.grade]))
        }
        _ => rails.ok_or_else(|| failure(&[first.grade])),
    };
    Ok((rails?, first.rdma_devices))
}

impl Vote {
    fn may_be_beaten(&self) -> bool {
        self.grade < Grade::Sockets || (self.grade == Grade::Sockets && self.rdma_devices)
    }
}

/// The error for a job whose fabrics got these grades. A wrong setting hides a missing library,
/// since the user need not install a second fabric to mend it.
fn failure(grades: &[Grade]) -> Error {
    let mut reasons = Vec::new();
    for grade in grades {
        match grade {
            Grade::Refused(rank, why) => return Error::Setting(format!("on rank {rank}, {why}")),
            Grade::Missing(rank, why) => reasons.push(format!("on rank {rank}, {why}")),
            Grade::Sockets | Grade::Rdma => {}
        }
    }
    reasons.dedup();
    Error::Unavailable(format!("no fabric works on every host: {}", reasons.join("; and ")))
}

#[cfg(test)]
mod tests;

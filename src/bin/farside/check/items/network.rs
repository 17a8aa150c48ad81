//! The hosts answer each other, and none has fallen back from RDMA to tcp.

use anyhow::Result;

use crate::check::event::Finding;
use crate::check::rank::Checker;

pub fn check(checker: &Checker) -> Result<()> {
    checker.in_pairs("a message each way", |pair| {
        pair.barrier()?;
        let side = &pair.sites[pair.comm.rank() as usize].host;
        let fallback = pair.comm.runtime().stats().fallback.map(|fallback| {
            let reason = fallback.reason;
            Finding::fault(format!("{side} has RDMA devices, but uses tcp: {reason}"))
        });
        Ok(Vec::from_iter(fallback))
    })?;
    checker.note(Finding::new(format!("{} hosts answer", checker.hosts)));
    Ok(())
}

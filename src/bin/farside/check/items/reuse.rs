//! Counts the registrations that repeated puts from one buffer make.

use anyhow::Result;
use farside::Op;

use super::Skipped;
use crate::check::event::Finding;
use crate::check::pair::{MIB, Pair, Stage};
use crate::check::rank::Checker;

const PUTS: usize = 100;

pub fn check(checker: &Checker) -> Result<Skipped> {
    let has_rdma = checker.site.close_rails().any(|rail| rail.rdma);
    let mut everywhere = [has_rdma, checker.site.caches_registrations].map(u8::from);
    checker.world.allreduce_pod(&mut everywhere, Op::Min)?;
    match everywhere {
        [0, _] => return Ok(Some("a host uses no RDMA NIC, so it has nothing to register".into())),
        [_, 0] => return Ok(Some("a host caches no registrations, as is said above".into())),
        _ => {}
    }
    checker.in_pairs("puts from one buffer", |pair| {
        let stage = Stage::new(pair, MIB)?;
        let finding = pair.is_origin().then(|| count(pair, &stage)).transpose()?;
        stage.free().map(|()| Vec::from_iter(finding))
    })?;
    Ok(None)
}

fn count(pair: &Pair, stage: &Stage) -> Result<Finding> {
    let registrations = || pair.comm.runtime().stats().registrations;
    // Another buffer pays for what the first transfer of all registers.
    let [first, words] = [vec![1; MIB], vec![2; MIB]];
    pair.put(&stage.window, &first, 0)?;
    let before = registrations();
    (0..PUTS).try_for_each(|_| pair.put(&stage.window, &words, 0))?;
    let made = registrations() - before;
    let plural = if made == 1 { "" } else { "s" };
    let text = format!("{PUTS} puts from one buffer of 1 MiB made {made} registration{plural}");
    let finding = Finding { merit: -(made as f64), ..Finding::new(text) };
    Ok(finding
        .figure("registrations", made as f64)
        .fails_if(made > 1, "one is enough, unless `ulimit -l` is too low to keep it"))
}

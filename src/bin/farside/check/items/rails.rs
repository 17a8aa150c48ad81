//! Each rail's share of large puts and gets, by the origin's counters.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::check::event::Finding;
use crate::check::pair::{MIB, Pair, Stage};
use crate::check::rank::Checker;

const WORDS: usize = 8 * MIB;
/// A rail with less carries only greetings.
const LEAST_SHARE: f64 = 0.01;
/// How long transfers are repeated while a rail is idle, since its lane may still be connecting.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn check(checker: &Checker) -> Result<()> {
    for (verb, is_put) in [("puts", true), ("gets", false)] {
        checker.in_pairs(&format!("large {verb}"), |pair| {
            let stage = Stage::new(pair, WORDS)?;
            let finding = pair.is_origin().then(|| measure(pair, &stage, verb, is_put));
            let finding = finding.transpose()?;
            stage.free().map(|()| Vec::from_iter(finding))
        })?;
    }
    Ok(())
}

fn measure(pair: &Pair, stage: &Stage, verb: &str, is_put: bool) -> Result<Finding> {
    let [origin, target] = &pair.sites;
    let counts = || -> Vec<u64> {
        let nics = pair.comm.runtime().stats().nics;
        let traffic = origin.rails.iter().map(|it| nics.get(&it.nic).copied().unwrap_or_default());
        traffic.map(|it| if is_put { it.bytes_out } else { it.bytes_in }).collect()
    };
    // A rail may have no partner on a host with fewer.
    let expected = origin.close_rails().count().min(target.close_rails().count());
    let (mut words, start, before) = (vec![1; WORDS], Instant::now(), counts());
    loop {
        for _ in 0..2 {
            match is_put {
                true => pair.put(&stage.window, &words, 0)?,
                false => pair.get(&stage.window, &mut words, 0)?,
            }
        }
        let bytes: Vec<_> = counts().iter().zip(&before).map(|(now, then)| now - then).collect();
        let total = bytes.iter().sum::<u64>().max(1) as f64;
        let shares = origin.rails.iter().zip(bytes).map(|(rail, its)| (rail, its as f64 / total));
        let shares: Vec<_> =
            shares.filter(|(it, share)| !it.spare || *share >= LEAST_SHARE).collect();
        let busy = shares.iter().filter(|(it, share)| !it.spare && *share >= LEAST_SHARE).count();
        if busy < expected && start.elapsed() < PATIENCE {
            continue;
        }
        let list = shares.iter().map(|(rail, share)| format!("{} {:.0}%", rail.nic, 100.0 * share));
        let finding = Finding {
            figures: shares.iter().map(|(rail, share)| (rail.nic.clone(), *share)).collect(),
            merit: shares.iter().map(|(_, share)| *share).fold(1.0, f64::min),
            ..Finding::new(format!("{verb}: {}", list.collect::<Vec<_>>().join(", ")))
        };
        let reason = "a close rail is idle; mend its link, or leave it out with --netmap";
        return Ok(finding.fails_if(busy < expected, reason));
    }
}

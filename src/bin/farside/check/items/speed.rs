//! Latency and bandwidth. They inform, and fail only where no working network could be so slow.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::check::event::Finding;
use crate::check::pair::{MIB, Pair, Stage, WORD};
use crate::check::rank::Checker;
use crate::check::site::Site;

/// A round trip this long has waited for a timer.
const BROKEN_SECONDS: f64 = 0.03;
const BROKEN_BYTES_PER_SECOND: f64 = 1e6;
const LARGEST: usize = 16 * MIB;

type Transfer<'a> = &'a mut dyn FnMut(usize) -> Result<()>;
type Measure = fn(&Pair, &str, Transfer) -> Result<Finding>;

pub fn check(checker: &Checker) -> Result<()> {
    for (what, measure) in [("latency", latency as Measure), ("bandwidth", bandwidth)] {
        for (verb, is_put) in [("put", true), ("get", false)] {
            checker.in_pairs(&format!("{verb} {what}"), |pair| {
                let (stage, mut words) = (Stage::new(pair, LARGEST)?, vec![1; LARGEST]);
                let mut transfer = |len: usize| match is_put {
                    true => pair.put(&stage.window, &words[..len], 0),
                    false => pair.get(&stage.window, &mut words[..len], 0),
                };
                let finding = pair.is_origin().then(|| measure(pair, verb, &mut transfer));
                let finding = finding.transpose()?;
                stage.free().map(|()| Vec::from_iter(finding))
            })?;
        }
    }
    Ok(())
}

fn latency(_: &Pair, verb: &str, transfer: Transfer) -> Result<Finding> {
    let seconds = Samples::take(5000, || (), || transfer(1))?.median();
    let text = format!("{verb} of 8 B and flush: {}", microseconds(seconds));
    let finding = Finding { merit: -seconds, ..Finding::new(text) };
    let finding = finding.figure("microseconds", 1e6 * seconds);
    Ok(finding.fails_if(seconds > BROKEN_SECONDS, "no working network is that slow"))
}

fn bandwidth(pair: &Pair, verb: &str, transfer: Transfer) -> Result<Finding> {
    // A slow link gets a shorter transfer.
    let mut words = MIB;
    transfer(words)?;
    while words < LARGEST && timed(|| transfer(words))? < 0.1 {
        words *= 2;
    }
    let rate = (words * WORD) as f64 / Samples::take(50, || (), || transfer(words))?.median();
    let text = format!("{verb} of {} MiB: {:.1} MB/s", words / MIB, rate / 1e6);
    let mut finding = Finding { merit: rate, ..Finding::new(text) };
    let megabits = |site: &Site| site.close_rails().map(|rail| rail.megabits_per_second).sum();
    if let [Some(origin @ 1..), Some(target @ 1..)] = pair.sites.each_ref().map(megabits) {
        let link = u64::min(origin, target) as f64;
        let percent = 100.0 * 8.0 * rate / (1e6 * link);
        finding.text += &format!(", {percent:.1}% of the link's {} Gbit/s", link / 1e3);
        finding = finding.figure("link_megabits_per_second", link);
    } else if !pair.sites[0].rails.is_empty() {
        finding.text += ", on a link of unknown speed";
    }
    let finding = finding.figure("megabytes_per_second", rate / 1e6);
    Ok(finding.fails_if(rate < BROKEN_BYTES_PER_SECOND, "no working network is that slow"))
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// Times in seconds, in ascending order.
pub struct Samples(Vec<f64>);

impl Samples {
    /// Times `work` up to `most` times, each after `prepare`. After a second, five are enough.
    pub fn take(
        most: usize,
        prepare: impl Fn(),
        mut work: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        // The first pays for keys, connections and page faults.
        work()?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.len() < 5 || (times.len() < most && start.elapsed() < Duration::from_secs(1)) {
            prepare();
            times.push(timed(&mut work)?);
        }
        times.sort_by(f64::total_cmp);
        Ok(Self(times))
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    pub fn worst(&self) -> f64 {
        self.0[self.0.len() - 1]
    }
}

pub fn microseconds(seconds: f64) -> String {
    let decimals = if seconds < 1e-5 { 2 } else { 0 };
    format!("{:.decimals$} µs", 1e6 * seconds)
}

//! The origin works on a target that computes, and that makes no call into Farside.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use farside::Op;
use farside::raw::{Hints, LockKind, Window};

use super::speed::{Samples, microseconds};
use crate::check::event::Finding;
use crate::check::pair::{Pair, WORD, source};
use crate::check::rank::Checker;

/// How long the target computes if nothing reaches it.
const PATIENCE: Duration = Duration::from_secs(10);
/// Before each epoch, so that whoever serves the target has gone to sleep.
const PAUSE: Duration = Duration::from_millis(5);

pub fn check(checker: &Checker) -> Result<()> {
    checker.in_pairs("epochs on a target that computes", |pair| {
        // No neighbour maps such memory, and no NIC does an accumulate, so the target must be served.
        let words = [const { AtomicU64::new(0) }; 2];
        let base = words.as_ptr().cast_mut().cast();
        // SAFETY: the words allow shared writes, and outlive the window.
        let window = unsafe { Window::create(&pair.comm, base, 2 * WORD, WORD, &Hints::new())? };
        pair.barrier()?;
        let finding =
            if pair.is_origin() { Some(work(pair, &window)?) } else { compute(&words[1]) };
        window.free()?;
        Ok(Vec::from_iter(finding))
    })
}

/// Counts in the first word, and at the end raises the second.
fn work(pair: &Pair, window: &Window) -> Result<Finding> {
    let add_one = |word: isize| -> Result<()> {
        window.lock(LockKind::Exclusive, 1, Default::default())?;
        // SAFETY: the constant lives for ever.
        unsafe { window.accumulate(source(&[1]), pair.there(word, 1), Op::Sum)? };
        Ok(window.unlock(1)?)
    };
    sleep(20 * PAUSE);
    let samples = Samples::take(100, || sleep(PAUSE), || add_one(0))?;
    add_one(1)?;
    let (median, worst) = (samples.median(), samples.worst());
    let text = format!(
        "lock, accumulate and unlock: {}, at worst {}",
        microseconds(median),
        microseconds(worst)
    );
    let finding = Finding { merit: -median, ..Finding::new(text) };
    Ok(finding.figure("microseconds", 1e6 * median).figure("worst_microseconds", 1e6 * worst))
}

fn compute(done: &AtomicU64) -> Option<Finding> {
    let (start, mut root) = (Instant::now(), 2.0_f64);
    while done.load(Ordering::Acquire) == 0 {
        root = black_box(root).sqrt();
        if start.elapsed() > PATIENCE {
            let text = format!("the target was not served while it computed for {PATIENCE:?}");
            return Some(Finding::fault(text));
        }
    }
    None
}

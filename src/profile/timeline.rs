//! The calls that `--trace` shows, in Chrome's trace format.
//!
//! A long run keeps its end in full, and of the time before that the longest calls.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::Nanos;

/// So many calls are kept however short they are, so that a small program is seen whole.
const FIRST: u64 = 1000;
/// After those, a call that is shorter than this has neither waited nor moved much.
const SHORTEST: Nanos = 2000;
/// The most calls that are kept for being the latest, and of the others for being the longest.
const LATEST: usize = 40_000;
const LONGEST: usize = 10_000;

/// One call. They are ordered by their length.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub nanos: Nanos,
    pub since: Nanos,
    pub name: &'static str,
    pub label: Arc<str>,
    /// Calls that overlap have different ones.
    pub row: usize,
    pub peer: Option<u32>,
    pub bytes: usize,
    pub has_returned: bool,
}

#[derive(Clone)]
pub(crate) struct Timeline {
    /// When the rank's time began on the wall clock, which is the only one that hosts share.
    start: Nanos,
    latest: VecDeque<Span>,
    longest: BinaryHeap<Reverse<Span>>,
    pushed: u64,
}

/// Times are in microseconds.
#[derive(Serialize)]
#[serde(tag = "ph")]
enum Event<'a> {
    #[serde(rename = "X")]
    Call { name: &'a str, ts: f64, dur: f64, pid: u32, tid: u64, args: Details<'a> },
    #[serde(rename = "M")]
    Title { name: &'a str, pid: u32, args: Title },
}

#[derive(Serialize)]
struct Details<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    on: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unfinished: Option<bool>,
}

#[derive(Serialize)]
struct Title {
    name: String,
}

impl Timeline {
    pub(super) fn new(since_1970: Duration) -> Self {
        // Whole months are left out, so that a double keeps nanoseconds.
        let start = (since_1970.as_nanos() % (1 << 52)) as Nanos;
        Self { start, latest: VecDeque::new(), longest: BinaryHeap::new(), pushed: 0 }
    }

    pub(super) fn wants(&self, nanos: Nanos) -> bool {
        nanos >= SHORTEST || self.pushed < FIRST
    }

    pub(super) fn push(&mut self, span: Span) {
        if self.latest.len() == LATEST {
            self.longest.extend(self.latest.pop_front().map(Reverse));
            if self.longest.len() > LONGEST {
                self.longest.pop();
            }
        }
        self.latest.push_back(span);
        self.pushed += 1;
    }

    /// The events of `rank`. The latest come first, in case the job is ended before all are written.
    pub fn events(&self, rank: u32) -> impl Iterator<Item = impl Serialize> {
        let name = match self.pushed - (self.latest.len() + self.longest.len()) as u64 {
            0 => format!("rank {rank}"),
            dropped => format!("rank {rank} ({dropped} shorter calls before its end left out)"),
        };
        let spans = self.latest.iter().rev().chain(self.longest.iter().map(|it| &it.0));
        let calls = spans.map(move |span| Event::Call {
            name: span.name,
            ts: (self.start + span.since) as f64 / 1e3,
            dur: span.nanos as f64 / 1e3,
            pid: rank,
            tid: span.row as u64,
            args: Details {
                on: Some(&*span.label).filter(|label| !label.is_empty()),
                peer: span.peer,
                bytes: Some(span.bytes).filter(|&bytes| bytes > 0),
                unfinished: (!span.has_returned).then_some(true),
            },
        });
        [Event::Title { name: "process_name", pid: rank, args: Title { name } }]
            .into_iter()
            .chain(calls)
    }
}

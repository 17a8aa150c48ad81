//! What is measured: the groups, and the cells of each.

use std::fmt;

use clap::ValueEnum;
use farside::raw::LockKind;
use serde::{Deserialize, Serialize};

use super::Plan;
use super::chase::Chase;
use super::exchange::{self, Pattern};
use super::shape::{Shape, WORD};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    /// One operation and a flush
    Latency,
    /// Up to 64 operations or 4 MiB, and then a flush
    Bandwidth,
    /// 256 small operations, and then a flush
    Rate,
    /// Dense and sparse datatypes on either side
    Density,
    /// One atomic operation and a flush
    Atomics,
    /// A whole epoch with one put in it
    Sync,
    /// A target that computes and makes no call
    Busy,
    /// Dependent gets, each with a flush, by remote access and by page migration
    Migration,
    /// A message each way, or a stream of up to 64 and an answer
    Messages,
    /// One call among all ranks
    Collectives,
    #[value(skip)]
    Sweep,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Put,
    Get,
    Accumulate,
    GetAccumulate,
    FetchAndOp,
    CompareAndSwap,
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Accumulate => "accumulate",
            Self::GetAccumulate => "get-accumulate",
            Self::FetchAndOp => "fetch-and-op",
            Self::CompareAndSwap => "compare-and-swap",
        })
    }
}

/// What completes the operations of one step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sync {
    Flush,
    Lock(LockKind),
    LockAll,
    Fence,
    PostStart,
    /// The put notifies the target, which notifies the origin back.
    Notify,
}

/// How a cell is timed.
#[derive(Clone, Copy)]
pub enum Method {
    /// As steps on a window. Only this heeds the cell's `verb` and `sync`.
    Trial,
    Chase(Chase),
    Exchange(Pattern),
}

#[derive(Clone)]
pub struct Cell {
    pub group: Group,
    pub name: String,
    pub verb: Verb,
    pub sync: Sync,
    pub origin: Shape,
    pub target: Shape,
    /// The operations in one step. Each has memory of its own.
    pub burst: usize,
    pub method: Method,
}

impl Cell {
    /// One contiguous operation and a flush.
    pub fn new(group: Group, verb: Verb, bytes: usize) -> Self {
        let (name, shape) = (verb.to_string(), Shape::contiguous(bytes));
        Self {
            group,
            name,
            verb,
            sync: Sync::Flush,
            origin: shape,
            target: shape,
            burst: 1,
            method: Method::Trial,
        }
    }

    pub fn shaped(group: Group, verb: Verb, shapes: &str, [origin, target]: [Shape; 2]) -> Self {
        Self { name: format!("{verb} {shapes}"), origin, target, ..Self::new(group, verb, 0) }
    }
}

pub fn list(plan: &Plan, ranks: u32) -> Vec<Cell> {
    plan.groups.iter().flat_map(|&group| of_group(group, plan.quick, ranks)).collect()
}

/// Powers of two from `least` to `most`. A quick run takes every third, from the top.
pub fn sizes(least: usize, most: usize, quick: bool) -> Vec<usize> {
    let powers = (least.ilog2()..=most.ilog2()).rev().step_by(if quick { 3 } else { 1 });
    let mut sizes: Vec<usize> = powers.map(|power| 1 << power).collect();
    sizes.reverse();
    sizes
}

fn of_group(group: Group, quick: bool, ranks: u32) -> Vec<Cell> {
    use Verb::*;
    let each = |verbs: &[Verb], sizes: &[usize], burst: fn(usize) -> usize| -> Vec<Cell> {
        let cell = |verb, bytes| Cell { burst: burst(bytes), ..Cell::new(group, verb, bytes) };
        verbs.iter().flat_map(|&verb| sizes.iter().map(move |&bytes| cell(verb, bytes))).collect()
    };
    let epoch = |name: &str, sync| Cell { name: name.into(), sync, ..Cell::new(group, Put, WORD) };
    let exclusive_lock = epoch("exclusive lock", Sync::Lock(LockKind::Exclusive));
    match group {
        Group::Latency => each(&[Put, Get], &sizes(WORD, 32 * KIB, quick), |_| 1),
        Group::Bandwidth => {
            let sizes = sizes(4 * KIB, if quick { 4 * MIB } else { 16 * MIB }, quick);
            each(&[Put, Get], &sizes, |bytes| (4 * MIB / bytes).clamp(1, 64))
        }
        Group::Rate => each(&[Put, Get, Accumulate], &sizes(WORD, 512, quick), |_| 256),
        Group::Density => {
            let (dense, sparse) = (Shape::strided(MIB, 256 * KIB), Shape::strided(MIB, WORD));
            let cases = [
                ("dense/dense", [dense, dense]),
                ("sparse/dense", [sparse, dense]),
                ("dense/sparse", [dense, sparse]),
                ("sparse/sparse", [sparse, sparse]),
            ];
            let of_verb =
                |verb| cases.map(|(name, shapes)| Cell::shaped(group, verb, name, shapes));
            [Put, Get].into_iter().flat_map(of_verb).collect()
        }
        Group::Atomics => [
            each(&[FetchAndOp, CompareAndSwap], &[WORD], |_| 1),
            each(&[Accumulate, GetAccumulate], &[WORD, 4 * KIB, MIB], |_| 1),
        ]
        .concat(),
        Group::Sync => vec![
            epoch("fence", Sync::Fence),
            epoch("post and start", Sync::PostStart),
            epoch("shared lock", Sync::Lock(LockKind::Shared)),
            exclusive_lock,
            epoch("lock all", Sync::LockAll),
            epoch("notify, there and back", Sync::Notify),
        ],
        Group::Busy => [
            each(&[Get, FetchAndOp], &[WORD], |_| 1),
            each(&[Accumulate], &[64 * KIB], |_| 1),
            vec![exclusive_lock],
        ]
        .concat(),
        Group::Migration => super::chase::cells(quick),
        Group::Messages => exchange::messages(quick),
        Group::Collectives => exchange::collectives(quick, ranks),
        Group::Sweep => super::sweep::cells(quick),
    }
}

//! Group handles.
#![allow(unsafe_code)]

use std::ffi::c_int;

use farside::raw::Likeness;

use crate::abi::*;
use crate::argument::{self, Integer, Out, array, fill};
use crate::environment;
use crate::error::{Result, error};
use crate::handle::{Handle, handle};

handle!(Group => farside::Group, GROUP_NULL, ERR_GROUP, "group");

impl Group {
    /// A handle for `members`: `MPI_GROUP_EMPTY` if there are none.
    pub fn of(members: farside::Group) -> Result<Self> {
        if members.is_empty() { Ok(GROUP_EMPTY) } else { Self::new(members) }
    }
}

pub fn define() {
    GROUP_EMPTY.define(farside::Group::empty());
}

pub fn likeness(likeness: Likeness) -> c_int {
    match likeness {
        Likeness::Identical => IDENT,
        Likeness::Congruent => CONGRUENT,
        Likeness::Similar => SIMILAR,
        Likeness::Unequal => UNEQUAL,
    }
}

fn rank_in(group: &farside::Group, world_rank: u32) -> c_int {
    group.rank_of(world_rank).map_or(UNDEFINED, |rank| rank as c_int)
}

pub fn size(group: Group, size: Out<c_int>) -> Result {
    size.give(group.get()?.len() as c_int)
}

pub fn rank(group: Group, rank: Out<c_int>) -> Result {
    rank.give(rank_in(group.get()?, environment::runtime()?.rank()))
}

pub fn compare(first: Group, second: Group, result: Out<c_int>) -> Result {
    result.give(likeness(first.get()?.compare(second.get()?)))
}

pub unsafe fn translate_ranks(
    from: Group,
    n: c_int,
    ranks: *const c_int,
    to: Group,
    translated: *mut c_int,
) -> Result {
    let (from, to) = (from.get()?, to.get()?);
    let translate = |&rank: &c_int| {
        let Some(rank) = argument::peer(rank)? else { return Ok(PROC_NULL) };
        let member = from.world_rank(rank).ok_or_else(|| {
            error!(ERR_RANK, "there is no rank {rank} in a group of {}", from.len())
        })?;
        Ok(rank_in(to, member))
    };
    // SAFETY: the caller's promise. The ranks are read before any is written, so the arrays may be one.
    unsafe {
        let ranks = array(ranks, n.natural(ERR_ARG, "n")?, "ranks1")?
            .iter()
            .map(translate)
            .collect::<Result<Vec<_>>>()?;
        fill(translated, n, &ranks, "ranks2")
    }
}

macro_rules! set_operations {
    ($($name:ident)+) => {$(
        pub fn $name(first: Group, second: Group, new: Out<Group>) -> Result {
            new.give(Group::of(first.get()?.$name(second.get()?))?)
        }
    )+};
}

set_operations!(union intersection difference);

macro_rules! selections {
    ($($listed:ident $ranged:ident $method:ident;)+) => {$(
        pub unsafe fn $listed(group: Group, n: c_int, ranks: *const c_int, new: Out<Group>) -> Result {
            // SAFETY: the caller's promise.
            let (group, ranks) = (group.get()?, unsafe { array(ranks, n.natural(ERR_ARG, "n")?, "ranks") }?);
            let ranks: Vec<_> = ranks.iter().map(|rank| Ok(rank.natural(ERR_RANK, "a rank")? as u32)).collect::<Result<_>>()?;
            new.give(Group::of(group.$method(&ranks)?)?)
        }

        pub unsafe fn $ranged(group: Group, n: c_int, ranges: *mut [c_int; 3], new: Out<Group>) -> Result {
            // SAFETY: the caller's promise.
            let (group, ranges) = (group.get()?, unsafe { array(ranges, n.natural(ERR_ARG, "n")?, "ranges") }?);
            new.give(Group::of(group.$method(&group.expand_ranges(ranges)?)?)?)
        }
    )+};
}

selections! {
    incl range_incl include;
    excl range_excl exclude;
}

/// Constructors give `MPI_GROUP_EMPTY`, so a program may free it.
pub fn free(group: Out<Group>) -> Result {
    if group.get() != GROUP_EMPTY {
        group.get().remove()?;
    }
    group.give(GROUP_NULL)
}

//! The hardware under a rank, and communicators of the ranks that share a part of it.
//!
//! Every split goes by host first. A rank that passes `MPI_UNDEFINED` cannot know what the others ask for, and takes
//! part only in that.

use std::ffi::{CStr, CString, c_int};
use std::sync::LazyLock;

use farside::raw;
use farside::raw::topology::{Machine, Resource};

use crate::abi::*;
use crate::argument::Out;
use crate::error::{Result, bail, error};
use crate::{environment, info};

const KEY: &CStr = c"mpi_hw_resource_type";
const PROVIDER: &str = "hwloc://";
const HOST: &str = "Machine";

/// The kinds of hardware on this host, the largest first, and which of each the calling thread is bound to.
fn resources() -> Result<Vec<Resource>> {
    static MACHINE: LazyLock<Result<Machine, String>> =
        LazyLock::new(|| Machine::discover_cpus().map_err(|cause| cause.to_string()));
    let machine = MACHINE.as_ref().map_err(|cause| error!(ERR_OTHER, "{cause}"))?;
    Ok(machine.resources(&machine.thread_binding()))
}

/// The ranks of `comm` on this host that `join`.
fn by_host(comm: &raw::Comm, joins: bool, key: c_int) -> Result<Option<raw::Comm>> {
    let host = comm.runtime().neighbours()[0];
    Ok(if comm.is_inter() {
        comm.split(joins.then_some(host), key)
    } else {
        comm.split_shared(joins, key)
    }?)
}

/// The ranks that share one resource of the kind with this `name`.
fn guided(comm: &raw::Comm, name: &str, key: c_int) -> Result<Option<raw::Comm>> {
    let kind = match name {
        "mpi_shared_memory" => Some(HOST),
        _ => Resource::kind_named(name.strip_prefix(PROVIDER).unwrap_or(name)),
    };
    let Some(kind) = kind.filter(|&kind| kind != HOST) else {
        return by_host(comm, kind.is_some(), key);
    };
    let instance = resources()?.iter().find(|it| it.kind == kind).and_then(|it| it.instance);
    let Some(host) = by_host(comm, instance.is_some(), key)? else { return Ok(None) };
    Ok(host.split(instance, 0)?)
}

/// The ranks that share the largest resource that not all of them share, and its kind.
fn unguided(comm: &raw::Comm, key: c_int) -> Result<Option<(raw::Comm, &'static str)>> {
    let members =
        |comm: &raw::Comm| comm.size() + comm.remote_group().map_or(0, |remote| remote.len());
    let Some(host) = by_host(comm, true, key)? else { return Ok(None) };
    if members(&host) < members(comm) {
        return Ok(Some((host, HOST)));
    }
    let resources = resources()?;
    let mine: Vec<_> = resources.iter().map(|it| it.instance.unwrap_or(u32::MAX)).collect();
    let all =
        if host.is_inter() { host.merge(false)? } else { host.clone() }.allgather_pod(&mine)?;
    let differs =
        |&level: &usize| all.chunks(mine.len()).any(|theirs| theirs[level] != mine[level]);
    let Some(Resource { kind, instance }) =
        (0..mine.len()).find(differs).map(|level| resources[level])
    else {
        return Ok(None);
    };
    Ok(host.split(instance, 0)?.map(|part| (part, kind)))
}

pub fn split_type(comm: Comm, kind: c_int, key: c_int, info: Info, new: Out<Comm>) -> Result {
    let (old, hints) = (comm.raw()?, info.hints()?);
    let part = match kind {
        COMM_TYPE_SHARED | UNDEFINED => by_host(&old, kind != UNDEFINED, key)?,
        COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED => {
            guided(&old, hints.get(&*KEY.to_string_lossy()).map_or("", String::as_str), key)?
        }
        COMM_TYPE_HW_UNGUIDED => {
            let found = unguided(&old, key)?;
            if let Some((_, kind)) =
                found.as_ref().filter(|_| !matches!(info, INFO_NULL | INFO_ENV))
            {
                info::set(
                    info,
                    KEY,
                    &CString::new([PROVIDER, kind].concat()).expect("it is a name"),
                )?;
            }
            found.map(|(part, _)| part)
        }
        _ => bail!(
            ERR_ARG,
            "split_type is {kind}, but must be MPI_UNDEFINED or one of the MPI_COMM_TYPE_ constants"
        ),
    };
    new.give(comm.child(part, None)?)
}

pub fn resource_info(info: Out<Info>) -> Result {
    let entry = |it: Resource| ([PROVIDER, it.kind].concat(), it.instance.is_some().to_string());
    info.give(Info::of(environment::runtime().and_then(|_| resources())?.into_iter().map(entry))?)
}

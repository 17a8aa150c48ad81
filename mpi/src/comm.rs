//! Communicator handles. Hints are accepted, and none is used.

use std::ffi::{CStr, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::{Arc, OnceLock};

use farside::raw;

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::attribute::{self, Annotated, NotesCell};
use crate::errhandler::Scope;
use crate::error::{Result, ensure, error};
use crate::handle::{Handle, handle};
use crate::message::buffered::Attachment;
use crate::topology::Topology;
use crate::{errhandler, error_code, group};

pub struct CommObject {
    pub comm: raw::Comm,
    pub topology: Option<Arc<Topology>>,
    /// Persistent requests for buffered sends share it.
    pub attachment: Arc<Attachment>,
    notes: NotesCell<Comm>,
}

impl CommObject {
    fn new(comm: raw::Comm, topology: Option<Arc<Topology>>) -> Self {
        Self { comm, topology, attachment: Arc::default(), notes: NotesCell::new() }
    }
}

handle!(Comm => CommObject, COMM_NULL, ERR_COMM, "communicator");

/// The value of the attribute `MPI_APPNUM`.
static APPLICATION: OnceLock<c_int> = OnceLock::new();

impl Annotated for Comm {
    const NULL_NAME: &str = "MPI_COMM_NULL";

    fn cell(object: &CommObject) -> &NotesCell<Self> {
        &object.notes
    }

    fn scope(self) -> Scope {
        Scope::Comm(self)
    }

    fn predefined_attribute(_: &CommObject, key: c_int) -> Option<Option<*mut c_void>> {
        let value: Option<&'static c_int> = match key {
            TAG_UB => Some(&c_int::MAX),
            IO => Some(&ANY_SOURCE),
            HOST => Some(&PROC_NULL),
            WTIME_IS_GLOBAL => Some(&0),
            APPNUM => APPLICATION.get(),
            UNIVERSE_SIZE => None,
            LASTUSEDCODE => return Some(Some(error_code::LAST_CLASS.as_ptr().cast())),
            _ => return None,
        };
        Some(value.map(|value| ptr::from_ref(value).cast_mut().cast()))
    }
}

impl Comm {
    /// The communicator itself, which stays valid if another thread frees the handle.
    #[inline]
    pub fn raw(self) -> Result<raw::Comm> {
        Ok(self.get()?.comm.clone())
    }

    /// As [`raw`](Self::raw), for calls that MPI does not define on intercommunicators.
    pub fn intra(self) -> Result<raw::Comm> {
        let comm = self.raw()?;
        ensure!(
            !comm.is_inter(),
            ERR_COMM,
            "this call needs an intracommunicator; merge the intercommunicator first"
        );
        Ok(comm)
    }

    /// A handle for a communicator made from this one, whose error handler it inherits.
    pub fn child(self, comm: Option<raw::Comm>, topology: Option<Arc<Topology>>) -> Result<Self> {
        let Some(comm) = comm else { return Ok(COMM_NULL) };
        let handler = self.notes()?.handler.clone();
        let child = Self::new(CommObject::new(comm, topology))?;
        child.notes()?.handler = handler;
        Ok(child)
    }

    /// A handle for `copy`, a duplicate of this communicator, with its topology and the attributes that are copied.
    pub fn duplicate(self, copy: raw::Comm) -> Result<Self> {
        attribute::inherit(self, self.child(Some(copy), self.get()?.topology.clone())?)
    }

    fn remote<'call>(self) -> Result<&'call farside::Group> {
        self.get()?
            .comm
            .remote_group()
            .ok_or_else(|| error!(ERR_COMM, "only an intercommunicator has a remote group"))
    }
}

pub fn define(world: &raw::Comm) -> Result {
    let runtime = world.runtime();
    APPLICATION.get_or_init(|| runtime.application() as c_int);
    let predefined = [
        (COMM_WORLD, "MPI_COMM_WORLD", world.clone()),
        (COMM_SELF, "MPI_COMM_SELF", raw::Comm::solo(runtime)),
    ];
    for (handle, name, comm) in predefined {
        handle.define(CommObject::new(comm, None));
        handle.notes()?.name = name.into();
    }
    Ok(())
}

#[inline]
pub fn rank(comm: Comm, rank: Out<c_int>) -> Result {
    rank.give(comm.get()?.comm.rank() as c_int)
}

#[inline]
pub fn size(comm: Comm, size: Out<c_int>) -> Result {
    size.give(comm.get()?.comm.size() as c_int)
}

pub fn group(comm: Comm, group: Out<Group>) -> Result {
    group.give(Group::of(comm.get()?.comm.group().clone())?)
}

pub fn test_inter(comm: Comm, flag: Out<c_int>) -> Result {
    flag.give(comm.get()?.comm.is_inter())
}

pub fn remote_size(comm: Comm, size: Out<c_int>) -> Result {
    size.give(comm.remote()?.len() as c_int)
}

pub fn remote_group(comm: Comm, group: Out<Group>) -> Result {
    group.give(Group::of(comm.remote()?.clone())?)
}

pub fn compare(first: Comm, second: Comm, result: Out<c_int>) -> Result {
    result.give(group::likeness(first.get()?.comm.compare(&second.get()?.comm)))
}

pub fn dup(comm: Comm, new: Out<Comm>) -> Result {
    new.give(comm.duplicate(comm.raw()?.dup()?)?)
}

pub fn dup_with_info(comm: Comm, info: Info, new: Out<Comm>) -> Result {
    set_info(comm, info)?;
    dup(comm, new)
}

pub fn create(comm: Comm, group: Group, new: Out<Comm>) -> Result {
    new.give(comm.child(comm.raw()?.create(&group.get()?.clone())?, None)?)
}

pub fn create_group(comm: Comm, group: Group, tag: c_int, new: Out<Comm>) -> Result {
    new.give(comm.child(comm.intra()?.create_group(&group.get()?.clone(), tag)?, None)?)
}

pub fn split(comm: Comm, color: c_int, key: c_int, new: Out<Comm>) -> Result {
    // MPICH takes any number, and programs pass it hashes.
    if color != UNDEFINED && !cfg!(mpich) {
        color.natural(ERR_ARG, "color")?;
    }
    let color = (color != UNDEFINED).then_some(color.cast_unsigned());
    new.give(comm.child(comm.raw()?.split(color, key)?, None)?)
}

pub fn intercomm_create(
    comm: Comm,
    leader: c_int,
    peer_comm: Comm,
    remote_leader: c_int,
    tag: c_int,
    new: Out<Comm>,
) -> Result {
    let (local, leader) = (comm.intra()?, leader.natural(ERR_RANK, "local_leader")? as u32);
    let joined = if local.rank() == leader {
        local.create_inter(
            leader,
            Some((&peer_comm.raw()?, remote_leader.natural(ERR_RANK, "remote_leader")? as u32)),
            tag,
        )
    } else {
        local.create_inter(leader, None, tag)
    };
    new.give(comm.child(Some(joined?), None)?)
}

/// The communicator of `group`, and the tag that stands for `name`.
fn found(group: Group, name: &CStr, info: Info) -> Result<(Option<raw::Comm>, c_int)> {
    let (group, world) = (info.hints().and(group.get())?, COMM_WORLD.raw()?);
    ensure!(
        group.is_empty() || group.rank_of(world.rank()).is_some(),
        ERR_GROUP,
        "the group does not have the caller, world rank {}",
        world.rank()
    );
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let tag = hasher.finish() as c_int & c_int::MAX;
    Ok((world.create_group(group, tag)?, tag))
}

/// Gives the program a communicator that has no parent.
fn adopt(comm: Option<raw::Comm>, handler: Errhandler, new: Out<Comm>) -> Result {
    let comm = COMM_WORLD.child(comm, None)?;
    if comm != COMM_NULL && handler != ERRHANDLER_NULL {
        errhandler::set(comm, handler).inspect_err(|_| drop(comm.remove()))?;
    }
    new.give(comm)
}

pub fn create_from_group(
    group: Group,
    name: &CStr,
    info: Info,
    handler: Errhandler,
    new: Out<Comm>,
) -> Result {
    adopt(found(group, name, info)?.0, handler, new)
}

pub fn intercomm_create_from_groups(
    local: Group,
    leader: c_int,
    remote: Group,
    remote_leader: c_int,
    name: &CStr,
    info: Info,
    handler: Errhandler,
    new: Out<Comm>,
) -> Result {
    if remote.find().is_some_and(|remote| remote.is_empty()) {
        return new.give(COMM_NULL);
    }
    let leader = leader.natural(ERR_RANK, "local_leader")? as u32;
    let (Some(local), tag) = found(local, name, info)? else { return new.give(COMM_NULL) };
    let (world, mut partner) = (COMM_WORLD.raw()?, None);
    if local.rank() == leader {
        let remote = remote.get()?;
        partner = Some(remote.world_rank(remote_leader as u32).ok_or_else(|| {
            error!(
                ERR_RANK,
                "remote_leader is {remote_leader}, but the group has {} ranks",
                remote.len()
            )
        })?);
    }
    adopt(
        Some(local.create_inter(leader, partner.map(|partner| (&world, partner)), tag)?),
        handler,
        new,
    )
}

pub fn intercomm_merge(comm: Comm, high: c_int, new: Out<Comm>) -> Result {
    new.give(comm.child(Some(comm.raw()?.merge(high != 0)?), None)?)
}

/// Frees a communicator, after its buffered sends have been delivered and a `last_call`.
fn release(comm: Out<Comm>, last_call: impl FnOnce(&raw::Comm) -> farside::Result<()>) -> Result {
    let handle = comm.get();
    let release = || {
        ensure!(
            !matches!(handle, COMM_WORLD | COMM_SELF),
            ERR_COMM,
            "a predefined communicator cannot be freed"
        );
        attribute::delete_all(handle)?;
        handle.get()?.attachment.close()?;
        last_call(&handle.raw()?)?;
        handle.remove()
    };
    release().map_err(|error| error.on(Scope::Comm(handle)))?;
    comm.give(COMM_NULL)
}

pub fn free(comm: Out<Comm>) -> Result {
    release(comm, |_| Ok(()))
}

/// After the barrier, every member has completed its communication.
pub fn disconnect(comm: Out<Comm>) -> Result {
    release(comm, raw::Comm::barrier)
}

pub fn set_info(comm: Comm, info: Info) -> Result {
    comm.get().and(info.hints()).map(drop)
}

pub fn get_info(comm: Comm, used: Out<Info>) -> Result {
    comm.get()?;
    used.give(Info::of([("mpi_memory_alloc_kinds", farside::raw::alloc_kinds())])?)
}

/// No process is spawned, so none has a parent.
pub fn get_parent(parent: Out<Comm>) -> Result {
    parent.give(COMM_NULL)
}

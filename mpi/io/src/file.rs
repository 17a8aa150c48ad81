//! A file that the ranks of a communicator have opened together.
//!
//! A collective call that fails on one rank fails on all, and none is left waiting.
#![allow(unsafe_code)]

use std::path::Path;
use std::ptr;
use std::sync::{Arc, Mutex};

use farside::Op;
use farside::raw::{Buffer, Comm, Hints};

use crate::agreement::agree;
use crate::error::{Result, ensure, error};
use crate::hints::{self, Gathering};
use crate::pointer::SharedPointer;
use crate::storage::{self, Storage};
use crate::view::Region;
use crate::worker::Worker;
use crate::{Access, Direction, Form, Mode, Position, View, lock};

/// The default number of aggregators on each host.
const AGGREGATORS: usize = 4;
/// The default window. That of a local file stays in a core's cache; any other may cross a network.
const LOCAL_WINDOW: usize = 1 << 20;
const REMOTE_WINDOW: usize = 4 << 20;

/// What a seek counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whence {
    /// The start of the view.
    Start,
    /// The pointer.
    Current,
    /// The end of the file.
    End,
}

/// An open file. Every method that is collective must be called by all its ranks, in one order.
///
/// Where such a method takes an `Option`, a rank that has no valid argument passes `None`, and the
/// call fails on all.
pub struct File {
    comm: Comm,
    storage: Arc<Storage>,
    mode: Mode,
    state: Mutex<State>,
    shared: SharedPointer,
    /// An independent access must not queue behind a collective one, which waits for other ranks.
    independent: Worker,
    collective: Worker,
}

struct State {
    view: View,
    pointer: usize,
    atomic: bool,
    gathering: Gathering,
}

fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| error!(General(Argument), "an argument is not valid"))
}

fn natural(value: i64, name: &str) -> Result<usize> {
    let negative = || error!(General(Argument), "{name} is {value}, but cannot be negative");
    value.try_into().map_err(|_| negative())
}

impl File {
    /// Opens the file with this `name`, which may begin with that of a file system and a colon. Collective.
    pub fn open(comm: &Comm, name: &Path, mode: Mode, hints: Option<&Hints>) -> Result<Self> {
        let (comm, path) = (comm.dup()?, storage::path_of(name));
        let what = ("open", &*path);
        let checked = mode.check().and(given(hints));
        let (hints, _) = agree(&comm, what, checked, &[("the access mode", mode.number())], false)?;

        // One rank creates the file before the others look for it.
        let open = |mode| Storage::open(&path, mode, hints::permissions(hints));
        let mut first = None;
        if mode.create {
            let created = (comm.rank() == 0).then(|| open(mode)).transpose();
            first = agree(&comm, what, created, &[], false)?.0;
        }
        let opened = first.map_or_else(|| open(Mode { create: false, ..mode }), Ok);
        let measured = opened.and_then(|it| Ok((if mode.append { it.size()? } else { 0 }, it)));
        let is_remote = measured.as_ref().is_ok_and(|(_, storage)| !storage.is_local());
        let ((pointer, storage), is_remote) = agree(&comm, what, measured, &[], is_remote)?;

        let seat = comm.neighbours().partition_point(|&neighbour| neighbour < comm.rank());
        let mut aggregators = [u64::from(seat < AGGREGATORS)];
        comm.allreduce_pod(&mut aggregators, Op::Sum)?;
        let window = if is_remote { REMOTE_WINDOW } else { LOCAL_WINDOW };
        let gathering = Gathering { window, aggregators: aggregators[0] as usize, enabled: true };
        let file = Self {
            storage: Arc::new(storage),
            mode,
            state: Mutex::new(State { view: View::whole(), pointer, atomic: false, gathering }),
            shared: SharedPointer::new(&comm)?,
            independent: Worker::default(),
            collective: Worker::default(),
            comm,
        };
        match file.set_hints(Some(hints)).and_then(|()| file.set_shared(|| Ok(pointer))) {
            Ok(()) => Ok(file),
            Err(error) => file.shared.free().and(Err(error)),
        }
    }

    /// Completes every access, and ends the use of the file, even if it fails. Collective.
    pub fn close(&self) -> Result {
        self.finish()?;
        let closed = self.agree("close", self.storage.flush(), &[]);
        self.shared.free()?;
        let deleted = match self.mode.delete_on_close {
            true => self.on_one_rank("delete", || storage::delete(self.storage.path())),
            false => Ok(()),
        };
        closed.and(deleted)
    }

    /// Its own duplicate of the communicator that opened it.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    fn finish(&self) -> Result {
        self.independent.finish(self.comm.runtime())?;
        self.finish_collectives()
    }

    /// Waits for the collective accesses that were [started](Self::start).
    pub fn finish_collectives(&self) -> Result {
        self.collective.finish(self.comm.runtime())
    }

    /// As [`agree`], once this rank has no access in progress.
    fn agree<T>(&self, what: &str, outcome: Result<T>, same: &[(&str, usize)]) -> Result<T> {
        self.finish()?;
        Ok(agree(&self.comm, (what, self.storage.path()), outcome, same, false)?.0)
    }

    /// Has rank 0 do `work` for all.
    fn on_one_rank(&self, what: &str, work: impl FnOnce() -> Result) -> Result {
        self.agree(what, if self.comm.rank() == 0 { work() } else { Ok(()) }, &[])
    }

    /// The hints that are in use.
    pub fn hints(&self) -> Hints {
        lock(&self.state).gathering.hints()
    }

    fn gathering(&self, hints: Option<&Hints>) -> Gathering {
        let old = lock(&self.state).gathering;
        hints.map_or(old, |hints| old.with(hints, self.comm.size()))
    }

    /// Collective.
    pub fn set_hints(&self, hints: Option<&Hints>) -> Result {
        let gathering = self.gathering(hints);
        self.agree("set hints of", given(hints), &[("their hints", gathering.number())])?;
        lock(&self.state).gathering = gathering;
        Ok(())
    }

    /// Sets the view, and both pointers to its start. With it comes a number for the representation
    /// of its data, on which the ranks must agree. Collective.
    pub fn set_view(&self, view: Option<(&View, usize, &Hints)>) -> Result {
        self.finish()?;
        let gathering = self.gathering(view.map(|(.., hints)| hints));
        let same = [
            ("the size of the etype", view.map_or(0, |(view, ..)| view.unit())),
            ("the data representation", view.map_or(0, |(_, number, _)| number)),
            ("their hints", gathering.number()),
        ];
        let what = ("set the view of", self.storage.path());
        let ((view, ..), has_moved) =
            agree(&self.comm, what, given(view), &same, self.shared.has_moved())?;
        if has_moved {
            self.shared.forget_moves();
            self.set_shared(|| Ok(0))?;
        }
        let mut state = lock(&self.state);
        (state.view, state.pointer, state.gathering) = (view.clone(), 0, gathering);
        Ok(())
    }

    /// Whether each access is atomic with respect to all others through this file's ranks.
    pub fn is_atomic(&self) -> bool {
        lock(&self.state).atomic
    }

    /// Collective.
    pub fn set_atomic(&self, atomic: bool) -> Result {
        self.agree("set the atomicity of", Ok(()), &[("the flag", atomic.into())])?;
        lock(&self.state).atomic = atomic;
        Ok(())
    }

    /// Makes what any rank has written durable. Collective.
    pub fn sync(&self) -> Result {
        self.finish()?;
        // The ranks wait for each other, since one's data may have been written by another.
        self.agree("synchronise", if self.mode.write { self.storage.sync() } else { Ok(()) }, &[])
    }

    /// The bytes in the file.
    pub fn size(&self) -> Result<usize> {
        self.storage.size()
    }

    /// Cuts or lengthens the file. Collective.
    pub fn set_size(&self, size: i64) -> Result {
        self.resize("resize", size, Storage::set_size)
    }

    /// Gives the first `size` bytes their room on the disk. Collective.
    pub fn preallocate(&self, size: i64) -> Result {
        self.resize("allocate room for", size, Storage::preallocate)
    }

    fn resize(&self, what: &str, size: i64, change: fn(&Storage, usize) -> Result) -> Result {
        let allowed = self.mode.allow(Direction::Write).and(self.mode.allow_random_access());
        let checked = allowed.and(natural(size, "the size"));
        let size = self.agree(what, checked, &[("the size", size as usize)])?;
        self.on_one_rank(what, || change(&self.storage, size))
    }

    /// The byte of the file at which unit `at` of the view lies.
    pub fn offset_of(&self, at: i64) -> Result<usize> {
        lock(&self.state).view.offset_of(natural(at, "the offset")?)
    }

    /// This rank's pointer, in units of the view.
    pub fn position(&self) -> Result<usize> {
        self.mode.allow_random_access()?;
        Ok(lock(&self.state).pointer)
    }

    /// The shared pointer, in units of the view.
    pub fn shared_position(&self) -> Result<usize> {
        self.shared.get()
    }

    /// The byte of the file at the shared pointer, once every rank has called. Collective.
    pub fn shared_offset(&self) -> Result<usize> {
        self.agree("find the shared pointer of", Ok(()), &[])?;
        self.offset_of(self.shared.get()? as i64)
    }

    fn destination(
        &self,
        by: i64,
        whence: Whence,
        now: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let from = match whence {
            Whence::Start => 0,
            Whence::Current => now()?,
            Whence::End => lock(&self.state).view.unit_at(self.size()?)?,
        };
        let to = (from as i64).checked_add(by).and_then(|to| to.try_into().ok());
        to.ok_or_else(|| {
            error!(General(Argument), "a seek by {by} from etype {from} leaves the view")
        })
    }

    /// Moves this rank's pointer.
    pub fn seek(&self, by: i64, whence: Whence) -> Result {
        let now = self.position()?;
        lock(&self.state).pointer = self.destination(by, whence, || Ok(now))?;
        Ok(())
    }

    /// Moves the shared pointer. Collective.
    pub fn seek_shared(&self, by: i64, whence: Option<Whence>) -> Result {
        let same = [("the offset", by as usize), ("whence", whence.map_or(0, |it| it as usize))];
        let whence =
            self.agree("seek in", self.mode.allow_random_access().and(given(whence)), &same)?;
        self.set_shared(|| self.destination(by, whence, || self.shared.get()))
    }

    fn set_shared(&self, to: impl FnOnce() -> Result<usize>) -> Result {
        self.on_one_rank("seek in", || self.shared.update(Op::Replace, to()?).map(drop))
    }

    /// Finds the place of an access of `len` bytes, and moves its pointer past it. This waits for
    /// other ranks only if the access is collective and at the shared pointer.
    ///
    /// The access is for [`run`](Self::run) or [`start`](Self::start). A rank that has no valid
    /// buffer for a collective one passes `None`; if this fails, the other ranks go on without it.
    pub fn prepare(&self, form: Form, len: Option<usize>) -> Result<Access> {
        let region = self.place(form, len);
        let State { atomic, gathering, .. } = *lock(&self.state);
        let exchanges = form.collective && gathering.enabled && !atomic && self.comm.size() > 1;
        let exchange = exchanges.then(|| (self.comm.clone(), gathering));
        let access =
            |region| Access { storage: Arc::clone(&self.storage), form, region, atomic, exchange };
        match region {
            Ok(region) => Ok(access(region)),
            Err(error) if exchanges => {
                // SAFETY: an empty buffer has no bytes to use.
                let abstain =
                    |it: Access| drop(unsafe { it.run(Buffer::bytes(ptr::null_mut(), 0)) });
                self.start(access(Region::empty()), abstain).and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    fn place(&self, form: Form, len: Option<usize>) -> Result<Region> {
        let view = lock(&self.state).view.clone();
        let units = given(len).and_then(|len| {
            self.mode.allow(form.direction)?;
            if form.position != Position::Shared {
                self.mode.allow_random_access()?;
            }
            ensure!(
                form.direction == Direction::Read || len == 0 || view.has_data(),
                General(Type),
                "there are {len} bytes to write, but the filetype has no data"
            );
            view.units(len)
        });
        let start = match form.position {
            Position::At(offset) => natural(offset, "the offset")?,
            Position::Shared if form.collective => self.take_turn(*units.as_ref().unwrap_or(&0))?,
            Position::Shared => self.shared.update(Op::Sum, units.clone()?)?,
            Position::Individual => {
                let (units, mut state) = (units?, lock(&self.state));
                let region = view.region(state.pointer, units * view.unit())?;
                state.pointer += units;
                return Ok(region);
            }
        };
        view.region(start, units? * view.unit())
    }

    /// Moves the shared pointer past the `units` of all ranks, and returns where this rank's begin.
    fn take_turn(&self, units: usize) -> Result<usize> {
        self.finish_collectives()?;
        let all = self.comm.allgather_pod(&[units])?;
        let sum = |some: &[usize]| some.iter().fold(0, |sum: usize, &it| sum.saturating_add(it));
        let mut start = [0];
        if self.comm.rank() == 0 {
            start[0] = self.shared.update(Op::Sum, sum(&all))?;
        }
        self.comm.broadcast_pod(&mut start, 0)?;
        Ok(start[0].saturating_add(sum(&all[..self.comm.rank() as usize])))
    }

    /// [Runs](Access::run) an `access` on this thread.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn run(&self, access: Access, memory: Buffer) -> Result<usize> {
        if access.form.collective {
            self.finish_collectives()?;
        }
        // SAFETY: as the caller promises.
        unsafe { access.run(memory) }
    }

    /// Hands an `access` to `job`, which [runs](Access::run) it, on another thread.
    pub fn start(&self, access: Access, job: impl FnOnce(Access) + Send + 'static) -> Result {
        let worker = if access.form.collective { &self.collective } else { &self.independent };
        worker.submit(self.comm.runtime(), Box::new(|| job(access)))
    }
}

//! File handles: opening, closing and describing files. The work is done in `farside_io`.
//!
//! A rank whose arguments to a collective call are bad still makes the call, so that it fails on
//! the others too, and then reports its own error.

pub mod access;
pub mod view;

use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

use farside_io::{self as io, Mode};

use crate::abi::*;
use crate::argument::Out;
use crate::errhandler::{self, Handled, Held, Scope};
use crate::error::{Error, Result};
use crate::handle::{Handle, handle};
use crate::{environment, lock};

pub struct FileObject {
    file: io::File,
    name: Vec<u8>,
    mode: c_int,
    handler: Mutex<Option<Held>>,
    view: Mutex<view::Given>,
    split: Mutex<Option<access::Split>>,
}

handle!(File => FileObject, FILE_NULL, ERR_FILE, "file");

/// The handler of `MPI_FILE_NULL`. A new file inherits it, and it hears of failures that have no file.
static DEFAULT_HANDLER: Mutex<Option<Held>> = Mutex::new(None);

impl Handled for File {
    const UNSET: Errhandler = ERRORS_RETURN;

    fn with_handler<T>(self, access: impl FnOnce(&mut Option<Held>) -> T) -> Result<T> {
        let handler = if self == FILE_NULL { &DEFAULT_HANDLER } else { &self.get()?.handler };
        Ok(access(&mut lock(handler)))
    }
}

impl File {
    /// Unlike a window, a file that was never closed keeps its handle after `MPI_Finalize`.
    fn object<'call>(self) -> Result<&'call FileObject> {
        environment::runtime().and_then(|_| self.get())
    }

    fn file<'call>(self) -> Result<&'call io::File> {
        Ok(&self.object()?.file)
    }
}

/// Makes a `collective` call with an `argument` that may be bad, whose error then comes first.
fn with_checked<A, T>(
    argument: Result<A>,
    collective: impl FnOnce(Option<&A>) -> io::Result<T>,
) -> Result<(A, T)> {
    let outcome = collective(argument.as_ref().ok());
    Ok((argument?, outcome?))
}

fn path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// A mode with bits that are not MPI's, or with other than one way of access, allows nothing.
fn mode_of(bits: c_int) -> Mode {
    let options = [MODE_CREATE, MODE_EXCL, MODE_APPEND, MODE_SEQUENTIAL, MODE_DELETE_ON_CLOSE];
    let way = options.iter().fold(bits & !MODE_UNIQUE_OPEN, |rest, option| rest & !option);
    let [create, exclusive, append, sequential, delete_on_close] = options.map(|it| bits & it != 0);
    let (read, write) =
        (matches!(way, MODE_RDONLY | MODE_RDWR), matches!(way, MODE_WRONLY | MODE_RDWR));
    Mode { read, write, create, exclusive, append, sequential, delete_on_close }
}

pub fn open(comm: Comm, name: &CStr, mode: c_int, info: Info, file: Out<File>) -> Result {
    let open = || {
        let comm = comm.intra()?;
        let opened = |hints: Option<&_>| io::File::open(&comm, path(name), mode_of(mode), hints);
        File::new(FileObject {
            file: with_checked(info.hints(), opened)?.1,
            name: name.to_bytes().into(),
            mode,
            handler: lock(&DEFAULT_HANDLER).clone().into(),
            view: view::Given::whole()?.into(),
            split: None.into(),
        })
    };
    file.set(FILE_NULL);
    file.give(open().map_err(|error| error.on(Scope::File(FILE_NULL)))?)
}

pub fn close(file: Out<File>) -> Result {
    let (handle, scope) = (file.get(), Scope::File(file.get()));
    let closed = handle.file().map_err(|error| error.on(scope))?.close();
    // The file's handler is called while the file exists.
    let closed =
        closed.map_err(|error| errhandler::raise_now("MPI_File_close", scope, error.into()));
    handle.remove()?;
    file.set(FILE_NULL);
    closed
}

pub fn delete(name: &CStr, info: Info) -> Result {
    let delete =
        || Ok(environment::runtime().and(info.hints()).map(|_| io::delete(path(name)))??);
    delete().map_err(|error: Error| error.on(Scope::File(FILE_NULL)))
}

pub fn get_amode(file: File, mode: Out<c_int>) -> Result {
    mode.give(file.object()?.mode)
}

pub fn get_group(file: File, group: Out<Group>) -> Result {
    group.give(Group::of(file.file()?.comm().group().clone())?)
}

pub fn get_info(file: File, info: Out<Info>) -> Result {
    let FileObject { file, name, .. } = file.object()?;
    let mut hints = file.hints();
    hints.insert("mpi_memory_alloc_kinds".into(), farside::raw::alloc_kinds());
    let hints = hints.into_iter().map(|(key, value)| (key, value.into_bytes()));
    let name = (name.len() < MAX_INFO_VAL as usize).then(|| ("filename".into(), name.clone()));
    info.give(Info::of(hints.chain(name))?)
}

pub fn set_info(file: File, info: Info) -> Result {
    let file = file.file()?;
    with_checked(info.hints(), |hints| file.set_hints(hints)).map(drop)
}

pub fn get_atomicity(file: File, flag: Out<c_int>) -> Result {
    flag.give(file.file()?.is_atomic())
}

pub fn set_atomicity(file: File, flag: c_int) -> Result {
    Ok(file.file()?.set_atomic(flag != 0)?)
}

pub fn get_size(file: File, size: Out<i64>) -> Result {
    size.give(file.file()?.size()? as i64)
}

pub fn set_size(file: File, size: i64) -> Result {
    Ok(file.file()?.set_size(size)?)
}

pub fn preallocate(file: File, size: i64) -> Result {
    Ok(file.file()?.preallocate(size)?)
}

pub fn sync(file: File) -> Result {
    Ok(file.file()?.sync()?)
}

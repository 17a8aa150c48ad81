//! Reads and writes of files. Every call is a [`Form`] of one access, and one of three ways to wait for it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, mpsc};

use farside::raw::{self, Buffer};
use farside_io::{self as io, Access, Direction, Form, Position};

use super::{FileObject, with_checked};
use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::datatype::{Definition, external32, pack};
use crate::errhandler::Scope;
use crate::error::{Result, bail, error};
use crate::request::Purpose;
use crate::request::generalized::Promise;
use crate::{lock, status};

/// The program's buffer. It keeps its type, which the program may free while an access goes on.
struct Data {
    address: usize,
    count: usize,
    definition: Arc<Definition>,
    direction: Direction,
    /// What the file has or gets, if that is external32.
    external: Option<Vec<u8>>,
}

impl Data {
    unsafe fn new(
        file: &FileObject,
        direction: Direction,
        (base, count, datatype): (*const c_void, impl Integer, Datatype),
    ) -> Result<Self> {
        let (buffer, definition) = (datatype.buffer(base, count)?, datatype.definition()?);
        let convert = || {
            let mut stream = match direction {
                Direction::Read => pack::room_for(buffer)?,
                // SAFETY: the caller's promise.
                Direction::Write => unsafe { pack::packed(buffer) }?,
            };
            if direction == Direction::Write {
                external32::encode(definition, buffer.count, &mut stream)?;
            }
            stream.truncate(buffer.count * definition.external_size());
            Result::<_>::Ok(stream)
        };
        let is_external = lock(&file.view).is_external();
        let (address, external) =
            (base.expose_provenance(), is_external.then(convert).transpose()?);
        Ok(Self {
            address,
            count: buffer.count,
            definition: definition.clone(),
            direction,
            external,
        })
    }

    /// Its bytes in the file.
    fn len(&self) -> usize {
        self.external.as_ref().map_or(self.count * self.definition.size(), Vec::len)
    }

    /// Has `run` move what is in the file's representation. Returns the bytes of the program's that have moved.
    unsafe fn transfer(self, run: impl FnOnce(Buffer) -> io::Result<usize>) -> Result<usize> {
        let Self { address, count, definition, direction, external } = self;
        let base = ptr::with_exposed_provenance_mut(address);
        let buffer = Buffer::new(base, count, definition.shape().layout());
        let Some(mut external) = external else { return Ok(run(buffer)?) };
        let moved = run(Buffer::bytes(external.as_mut_ptr(), external.len()))?;
        if direction == Direction::Write {
            return Ok(buffer.len());
        }
        let mut native = pack::room_for(buffer)?;
        let len = external32::decode(&definition, count, &external[..moved], &mut native)?;
        // SAFETY: the caller's promise, and `native` is as long as the stream.
        unsafe { raw::unpack(buffer, 0, native.as_ptr(), len) };
        Ok(len)
    }
}

impl FileObject {
    fn prepare(&self, form: Form, data: Result<Data>) -> Result<(Data, Access)> {
        with_checked(data, |data| self.file.prepare(form, data.map(Data::len)))
    }

    /// Runs the access on another thread, which gives its outcome to `end`.
    unsafe fn start(
        &self,
        (data, access): (Data, Access),
        end: impl FnOnce(Result<usize>) + Send + 'static,
    ) -> Result {
        // SAFETY: the caller's promise, which lasts until `end` has been called.
        let job = |access: Access| end(unsafe { data.transfer(|buffer| access.run(buffer)) });
        Ok(self.file.start(access, job)?)
    }
}

fn report(outcome: Result<usize>, status: Option<Out<Status>>) -> Result {
    status::report(status, raw::Status { bytes: *outcome.as_ref().unwrap_or(&0), ..status::EMPTY });
    outcome.map(drop)
}

type Arguments<N> = (*const c_void, N, Datatype);

unsafe fn blocking(
    file: File,
    form: Form,
    data: Arguments<impl Integer>,
    status: Option<Out<Status>>,
) -> Result {
    let object = file.object()?;
    // SAFETY: the caller's promise, and the access is prepared for the length of the data.
    unsafe {
        let (data, access) = object.prepare(form, Data::new(object, form.direction, data))?;
        report(data.transfer(|buffer| object.file.run(access, buffer)), status)
    }
}

unsafe fn nonblocking(
    file: File,
    form: Form,
    data: Arguments<impl Integer>,
    request: Out<Request>,
) -> Result {
    let object = file.object()?;
    // SAFETY: the caller's promise, which lasts until the request is complete.
    unsafe {
        let prepared = object.prepare(form, Data::new(object, form.direction, data))?;
        let promise = Promise::new(Purpose::File, Scope::File(file), request)?;
        object.start(prepared, |outcome| promise.keep(outcome))
    }
}

/// A split collective that has begun.
pub struct Split {
    /// The function that ends it.
    end: &'static str,
    outcome: mpsc::Receiver<Result<usize>>,
}

unsafe fn begin(
    file: File,
    form: Form,
    data: Arguments<impl Integer>,
    end: &'static str,
) -> Result {
    let object = file.object()?;
    let mut split = lock(&object.split);
    let data = match *split {
        Some(Split { end, .. }) => {
            Err(error!(ERR_IO, "a split collective awaits its MPI_File_{end}"))
        }
        // SAFETY: the caller's promise.
        None => unsafe { Data::new(object, form.direction, data) },
    };
    let (sender, outcome) = mpsc::channel();
    // SAFETY: the caller's promise, which lasts until the split collective has ended.
    unsafe {
        object.start(object.prepare(form, data)?, move |outcome| drop(sender.send(outcome)))
    }?;
    *split = Some(Split { end, outcome });
    Ok(())
}

fn end(file: File, name: &str, status: Option<Out<Status>>) -> Result {
    let object = file.object()?;
    let split = lock(&object.split).take_if(|split| split.end == name);
    let Some(split) = split else {
        bail!(ERR_IO, "no split collective that this call ends has begun")
    };
    object.file.finish_collectives()?;
    report(split.outcome.try_recv().expect("every collective access has ended"), status)
}

/// Defines one call. Its form is a direction, a position and whether it is collective.
macro_rules! call {
    ($name:ident, ($direction:ident At $collective:literal), $($rest:tt)+) => {
        call!(@ $name, [offset], $direction, Position::At(offset), $collective, $($rest)+);
    };
    ($name:ident, ($direction:ident $position:ident $collective:literal), $($rest:tt)+) => {
        call!(@ $name, [], $direction, Position::$position, $collective, $($rest)+);
    };
    (@ $name:ident, [$($offset:ident)?], $direction:ident, $position:expr, $collective:literal,
        $way:ident($last:expr) $(, $out:ident: $type:ty)?) => {
        pub unsafe fn $name(
            file: File,
            $($offset: i64,)?
            base: *const c_void,
            count: impl Integer,
            datatype: Datatype,
            $($out: $type)?
        ) -> Result {
            let form = Form { direction: Direction::$direction, position: $position, collective: $collective };
            // SAFETY: the caller's promise.
            unsafe { $way(file, form, (base, count, datatype), $last) }
        }
    };
}

/// Defines the calls of each form: `blocking [nonblocking] {begin end}`.
macro_rules! calls {
    ($($form:tt $blocking:ident $([$nonblocking:ident])? $({$begin:ident $end:ident})?;)+) => {$(
        call!($blocking, $form, blocking(status), status: Option<Out<Status>>);
        $(call!($nonblocking, $form, nonblocking(request), request: Out<Request>);)?
        $(
            call!($begin, $form, begin(stringify!($end)));

            pub fn $end(file: File, _base: *const c_void, status: Option<Out<Status>>) -> Result {
                end(file, stringify!($end), status)
            }
        )?
    )+};
}

calls! {
    (Read  At         false) read_at       [iread_at];
    (Write At         false) write_at      [iwrite_at];
    (Read  At         true)  read_at_all   [iread_at_all]  {read_at_all_begin read_at_all_end};
    (Write At         true)  write_at_all  [iwrite_at_all] {write_at_all_begin write_at_all_end};
    (Read  Individual false) read          [iread];
    (Write Individual false) write         [iwrite];
    (Read  Individual true)  read_all      [iread_all]     {read_all_begin read_all_end};
    (Write Individual true)  write_all     [iwrite_all]    {write_all_begin write_all_end};
    (Read  Shared     false) read_shared   [iread_shared];
    (Write Shared     false) write_shared  [iwrite_shared];
    (Read  Shared     true)  read_ordered                  {read_ordered_begin read_ordered_end};
    (Write Shared     true)  write_ordered                 {write_ordered_begin write_ordered_end};
}

//! File views, and the pointers that move through them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use farside_io::{View, Whence};

use super::with_checked;
use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::datatype::{Address, Definition};
use crate::error::{Result, bail, ensure, error};
use crate::lock;

/// The representations of data in a file. MPI lets the library choose the second, which is the first.
const REPRESENTATIONS: [&str; 3] = ["native", "internal", "external32"];
const EXTERNAL32: usize = 2;

/// A view, as the program gave it.
#[derive(Clone)]
pub struct Given {
    displacement: usize,
    etype: Arc<Definition>,
    filetype: Arc<Definition>,
    representation: usize,
}

impl Given {
    pub(super) fn whole() -> Result<Self> {
        let byte = BYTE.definition()?;
        Ok(Self { displacement: 0, etype: byte.clone(), filetype: byte.clone(), representation: 0 })
    }

    pub(super) fn is_external(&self) -> bool {
        self.representation == EXTERNAL32
    }

    /// What a datatype describes in the file.
    fn shape(&self, datatype: &Definition) -> Result<farside::Datatype> {
        if self.is_external() { datatype.external_shape() } else { Ok(datatype.shape().clone()) }
    }

    fn view(&self) -> Result<View> {
        let unit = if self.is_external() { self.etype.external_size() } else { self.etype.size() };
        Ok(View::new(self.displacement, unit, self.shape(&self.filetype)?.commit())?)
    }
}

fn representation(name: &CStr) -> Result<usize> {
    let is_named = |known: &&str| name.to_bytes().eq_ignore_ascii_case(known.as_bytes());
    REPRESENTATIONS.iter().position(is_named).ok_or_else(|| {
        error!(
            ERR_UNSUPPORTED_DATAREP,
            "datarep is {name:?}, but must be one of {REPRESENTATIONS:?}"
        )
    })
}

pub fn set_view(
    file: File,
    displacement: i64,
    etype: Datatype,
    filetype: Datatype,
    name: &CStr,
    info: Info,
) -> Result {
    let object = file.object()?;
    let is_sequential = object.mode & MODE_SEQUENTIAL != 0;
    let current = is_sequential.then(|| object.file.shared_offset()).transpose()?;
    let checked = || {
        ensure!(
            is_sequential == (displacement == DISPLACEMENT_CURRENT),
            ERR_ARG,
            "the displacement is {displacement}, but must be MPI_DISPLACEMENT_CURRENT \
             ({DISPLACEMENT_CURRENT}) if the file is sequential, and only then"
        );
        let committed = |it: Datatype| it.layout().and(it.definition().cloned());
        let given = Given {
            displacement: current
                .map_or_else(|| displacement.natural(ERR_ARG, "the displacement"), Ok)?,
            etype: committed(etype)?,
            filetype: committed(filetype)?,
            representation: representation(name)?,
        };
        Ok((given.view()?, info.hints()?, given))
    };
    let ((.., given), ()) = with_checked(checked(), |checked| {
        object
            .file
            .set_view(checked.map(|(view, hints, given)| (view, given.representation, hints)))
    })?;
    *lock(&object.view) = given;
    Ok(())
}

pub unsafe fn get_view(
    file: File,
    displacement: Out<i64>,
    etype: Out<Datatype>,
    filetype: Out<Datatype>,
    name: Out<c_char>,
) -> Result {
    let given = lock(&file.object()?.view).clone();
    // SAFETY: the caller's promise.
    unsafe {
        name.set_string(REPRESENTATIONS[given.representation].as_bytes(), MAX_DATAREP_STRING)
    };
    displacement.set(given.displacement as i64);
    etype.set(given.etype.handle()?);
    filetype.give(given.filetype.handle()?)
}

pub fn get_type_extent<A: Address>(file: File, datatype: Datatype, extent: Out<A>) -> Result {
    extent.give(A::of(lock(&file.object()?.view).shape(datatype.definition()?)?.extent()))
}

pub fn get_byte_offset(file: File, at: i64, offset: Out<i64>) -> Result {
    offset.give(file.file()?.offset_of(at)? as i64)
}

pub fn get_position(file: File, position: Out<i64>) -> Result {
    position.give(file.file()?.position()? as i64)
}

pub fn get_position_shared(file: File, position: Out<i64>) -> Result {
    position.give(file.file()?.shared_position()? as i64)
}

fn whence_of(whence: c_int) -> Result<Whence> {
    match whence {
        SEEK_SET => Ok(Whence::Start),
        SEEK_CUR => Ok(Whence::Current),
        SEEK_END => Ok(Whence::End),
        _ => bail!(
            ERR_ARG,
            "whence is {whence}, but must be MPI_SEEK_SET, MPI_SEEK_CUR or MPI_SEEK_END"
        ),
    }
}

pub fn seek(file: File, by: i64, whence: c_int) -> Result {
    Ok(file.file()?.seek(by, whence_of(whence)?)?)
}

pub fn seek_shared(file: File, by: i64, whence: c_int) -> Result {
    let file = file.file()?;
    with_checked(whence_of(whence), |whence| file.seek_shared(by, whence.copied())).map(drop)
}

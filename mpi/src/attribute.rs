//! What a program attaches to communicators, windows and datatypes: names, attributes and error handlers.
//!
//! No lock is held while a callback runs, so it may call MPI on the same object.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock};

use crate::abi::*;
use crate::argument::Out;
use crate::errhandler::Held;
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::lock;

type CopyFunction<H> =
    unsafe extern "C" fn(H, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;
type DeleteFunction<H> = unsafe extern "C" fn(H, c_int, *mut c_void, *mut c_void) -> c_int;

/// The address that stands for `MPI_COMM_DUP_FN` and its kin.
const DUP_FN: usize = 1;

/// A handle whose object has [`Notes`].
pub trait Annotated: Handle {
    const NULL_NAME: &str;

    fn cell(object: &Self::Object) -> &NotesCell<Self>;

    /// `Some` if MPI defines `key` for this type of object, around its value if it has one.
    fn predefined_attribute(_object: &Self::Object, _key: c_int) -> Option<Option<*mut c_void>> {
        None
    }

    fn notes<'call>(self) -> Result<MutexGuard<'call, Notes<Self>>> {
        let empty = || Notes { name: Vec::new(), attributes: Vec::new(), handler: None };
        Ok(lock(Self::cell(self.get()?).get_or_init(|| Box::new(Mutex::new(empty())))))
    }
}

/// Empty until first used, so that a short-lived datatype pays nothing for it.
pub type NotesCell<H> = OnceLock<Box<Mutex<Notes<H>>>>;

pub struct Notes<H> {
    pub name: Vec<u8>,
    /// In the order in which they were set.
    attributes: Vec<Attribute<H>>,
    pub handler: Option<Held>,
}

/// Each attribute has a copy of its key, which the program may free meanwhile.
#[derive(Clone, Copy)]
struct Attribute<H> {
    key: Key<H>,
    value: usize,
}

#[derive(Clone, Copy)]
struct Key<H> {
    id: c_int,
    copy: Option<CopyFunction<H>>,
    delete: Option<DeleteFunction<H>>,
    extra_state: usize,
}

/// Each is a [`Key`] for one type of handle.
static KEYS: Mutex<BTreeMap<c_int, Box<dyn Any + Send>>> = Mutex::new(BTreeMap::new());
/// Starts above the ABI's predefined keys.
static NEXT_KEY: AtomicI32 = AtomicI32::new(1 << 12);

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn callback_result(code: c_int, kind: &str, key: c_int) -> Result {
    match code {
        SUCCESS => Ok(()),
        _ => {
            Err(Error::new(code, format_args!("the {kind} callback of attribute key {key} failed")))
        }
    }
}

fn key<H: Annotated>(id: c_int) -> Result<Key<H>> {
    let key = lock(&KEYS).get(&id).and_then(|key| key.downcast_ref().copied());
    key.ok_or_else(|| {
        error!(
            ERR_KEYVAL,
            "{id} is not an attribute key that the program made for {}s and has not freed",
            H::NOUN
        )
    })
}

fn attribute<H: Annotated>(object: H, id: c_int) -> Result<Option<Attribute<H>>> {
    let found = object.notes()?.attributes.iter().find(|attribute| attribute.key.id == id).copied();
    if found.is_none() {
        key::<H>(id)?;
    }
    Ok(found)
}

pub fn create_keyval<H: Annotated>(
    copy: Option<CopyFunction<H>>,
    delete: Option<DeleteFunction<H>>,
    keyval: Out<c_int>,
    extra_state: *mut c_void,
) -> Result {
    let id = NEXT_KEY.fetch_add(1, Relaxed);
    lock(&KEYS).insert(
        id,
        Box::new(Key { id, copy, delete, extra_state: extra_state.expose_provenance() }),
    );
    keyval.give(id)
}

pub fn free_keyval<H: Annotated>(keyval: Out<c_int>) -> Result {
    let id = key::<H>(keyval.get())?.id;
    lock(&KEYS).remove(&id);
    keyval.give(KEYVAL_INVALID)
}

pub fn set<H: Annotated>(object: H, id: c_int, value: *mut c_void) -> Result {
    object.get()?;
    let key = key(id)?;
    delete(object, id)?;
    object.notes()?.attributes.push(Attribute { key, value: value.expose_provenance() });
    Ok(())
}

pub fn get<H: Annotated>(
    object: H,
    id: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    let found = match H::predefined_attribute(object.get()?, id) {
        Some(found) => found,
        None => attribute(object, id)?.map(|attribute| pointer(attribute.value)),
    };
    if let Some(found) = found {
        value.set(found);
    }
    flag.give(found.is_some())
}

pub fn delete<H: Annotated>(object: H, id: c_int) -> Result {
    if let Some(Attribute { key, value }) = attribute(object, id)? {
        if let Some(delete) = key.delete {
            callback_result(
                // SAFETY: the program registered the callback for this key and type of object.
                unsafe { delete(object, id, pointer(value), pointer(key.extra_state)) },
                "delete",
                id,
            )?;
        }
        object.notes()?.attributes.retain(|attribute| attribute.key.id != id);
    }
    Ok(())
}

/// Deletes the attributes of an object that is about to be freed, the newest first.
#[inline]
pub fn delete_all<H: Annotated>(object: H) -> Result {
    if let Some(notes) = H::cell(object.get()?).get() {
        let newest = || lock(notes).attributes.last().map(|attribute| attribute.key.id);
        while let Some(id) = newest() {
            delete(object, id)?;
        }
    }
    Ok(())
}

/// Gives the duplicate `new` what the copy callbacks pass on from `old`. If one fails, frees `new`.
pub fn inherit<H: Annotated>(old: H, new: H) -> Result<H> {
    let attributes = old.notes()?.attributes.clone();
    for Attribute { key, value } in attributes {
        match copy(old, key, value) {
            Ok(value) => {
                new.notes()?.attributes.extend(value.map(|value| Attribute { key, value }))
            }
            Err(error) => {
                drop((delete_all(new), new.remove()));
                return Err(error);
            }
        }
    }
    Ok(new)
}

fn copy<H: Annotated>(old: H, key: Key<H>, value: usize) -> Result<Option<usize>> {
    let Some(copy) = key.copy else { return Ok(None) };
    if copy as usize == DUP_FN {
        return Ok(Some(value));
    }
    let (mut copied, mut flag) = (ptr::null_mut::<c_void>(), 0);
    // SAFETY: the program registered the callback for this key and type of object.
    let code = unsafe {
        copy(
            old,
            key.id,
            pointer(key.extra_state),
            pointer(value),
            (&raw mut copied).cast(),
            &mut flag,
        )
    };
    callback_result(code, "copy", key.id)?;
    Ok((flag != 0).then(|| copied.expose_provenance()))
}

pub fn set_name(object: impl Annotated, name: &CStr) -> Result {
    object.notes()?.name = name.to_bytes().trim_ascii_end().into();
    Ok(())
}

pub unsafe fn get_name<H: Annotated>(object: H, name: Out<c_char>, length: Out<c_int>) -> Result {
    let text = if object == H::NULL { H::NULL_NAME.into() } else { object.notes()?.name.clone() };
    // SAFETY: the caller's promise.
    length.give(unsafe { name.set_string(&text, MAX_OBJECT_NAME) })
}

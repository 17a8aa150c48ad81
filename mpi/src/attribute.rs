//! What a program attaches to communicators, windows and datatypes: names, attributes and error handlers.
//!
//! No lock is held while a callback runs, so it may call MPI on the same object.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicIsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use crate::abi::*;
use crate::argument::Out;
use crate::errhandler::{Held, Scope};
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::{environment, lock};

type CopyFunction<H> =
    unsafe extern "C" fn(H, c_int, *mut c_void, *mut c_void, *mut c_void, *mut c_int) -> c_int;
type DeleteFunction<H> = unsafe extern "C" fn(H, c_int, *mut c_void, *mut c_void) -> c_int;

/// The address that stands for `MPI_COMM_DUP_FN` and its kin in the standard ABI.
const DUP_FN: usize = 1;

/// A handle whose object has [`Notes`].
pub trait Annotated: Handle {
    const NULL_NAME: &str;

    fn cell(object: &Self::Object) -> &NotesCell<Self>;

    /// `Some` if MPI defines `key` for this type of object, around its value if it has one.
    fn predefined_attribute(_object: &Self::Object, _key: c_int) -> Option<Option<*mut c_void>> {
        None
    }

    /// The scope of its errors, if they and the reports use its name.
    fn scope(self) -> Scope {
        Scope::Process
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

/// Each attribute keeps its key, which the program may free meanwhile.
#[derive(Clone)]
struct Attribute<H> {
    key: Arc<Key<H>>,
    value: Value,
}

/// Its callbacks are in any language, and return an error code.
struct Key<H> {
    id: c_int,
    copy: Box<Copier<H>>,
    delete: Box<Deleter<H>>,
}

type Copier<H> = dyn Fn(H, c_int, &Value) -> (c_int, Option<Value>) + Send + Sync;
type Deleter<H> = dyn Fn(H, c_int, &Value) -> c_int + Send + Sync;

/// What C sets is an address, which Fortran reads as an integer. What Fortran sets is an integer, whose
/// address C reads.
#[derive(Clone)]
pub enum Value {
    Address(usize),
    Integer(Arc<AtomicIsize>),
}

const _: () = assert!(cfg!(target_endian = "little"), "C reads MPI_ATTR_PUT's integer as an int");

impl Value {
    pub fn integer(value: Aint) -> Self {
        Self::Integer(Arc::new(value.into()))
    }

    fn in_c(&self) -> *mut c_void {
        match self {
            Self::Address(address) => pointer(*address),
            Self::Integer(integer) => integer.as_ptr().cast(),
        }
    }

    pub fn in_fortran(&self) -> Aint {
        match self {
            Self::Address(address) => *address as Aint,
            Self::Integer(integer) => integer.load(Relaxed),
        }
    }
}

/// Each is a [`Key`] for one type of handle.
static KEYS: Mutex<BTreeMap<c_int, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());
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

fn key<H: Annotated>(id: c_int) -> Result<Arc<Key<H>>> {
    let key = lock(&KEYS).get(&id).and_then(|key| Arc::clone(key).downcast().ok());
    key.ok_or_else(|| {
        error!(
            ERR_KEYVAL,
            "{id} is not an attribute key that the program made for {}s and has not freed",
            H::NOUN
        )
    })
}

fn attribute<H: Annotated>(object: H, id: c_int) -> Result<Option<Attribute<H>>> {
    let found = object.notes()?.attributes.iter().find(|attribute| attribute.key.id == id).cloned();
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
    let state = extra_state.expose_provenance();
    let copy = move |old, key, value: &Value| match copy {
        None => (SUCCESS, None),
        Some(copy) if copy as usize == DUP_FN => (SUCCESS, Some(value.clone())),
        Some(copy) => {
            let (mut new, mut flag) = (ptr::null_mut::<c_void>(), 0);
            // SAFETY: the program registered the callback for this key and type of object.
            let code = unsafe {
                copy(old, key, pointer(state), value.in_c(), (&raw mut new).cast(), &mut flag)
            };
            // The address of Fortran's integer must not outlive it.
            let copy = || {
                if new == value.in_c() {
                    value.clone()
                } else {
                    Value::Address(new.expose_provenance())
                }
            };
            (code, (flag != 0).then(copy))
        }
    };
    let delete = move |object, key, value: &Value| {
        // SAFETY: the program registered the callback for this key and type of object.
        delete
            .map_or(SUCCESS, |delete| unsafe { delete(object, key, value.in_c(), pointer(state)) })
    };
    keyval.give(new_key(copy, delete))
}

pub fn new_key<H: Annotated>(
    copy: impl Fn(H, c_int, &Value) -> (c_int, Option<Value>) + Send + Sync + 'static,
    delete: impl Fn(H, c_int, &Value) -> c_int + Send + Sync + 'static,
) -> c_int {
    let id = NEXT_KEY.fetch_add(1, Relaxed);
    lock(&KEYS).insert(id, Arc::new(Key { id, copy: Box::new(copy), delete: Box::new(delete) }));
    id
}

pub fn free_keyval<H: Annotated>(keyval: Out<c_int>) -> Result {
    let id = key::<H>(keyval.get())?.id;
    lock(&KEYS).remove(&id);
    keyval.give(KEYVAL_INVALID)
}

pub fn set<H: Annotated>(object: H, id: c_int, value: *mut c_void) -> Result {
    store(object, id, Value::Address(value.expose_provenance()))
}

pub fn store<H: Annotated>(object: H, id: c_int, value: Value) -> Result {
    object.get()?;
    let key = key(id)?;
    delete(object, id)?;
    object.notes()?.attributes.push(Attribute { key, value });
    Ok(())
}

/// The value under a key that the program made.
pub fn value(object: impl Annotated, id: c_int) -> Result<Option<Value>> {
    Ok(attribute(object, id)?.map(|attribute| attribute.value))
}

pub fn get<H: Annotated>(
    object: H,
    id: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    let found = match H::predefined_attribute(object.get()?, id) {
        Some(found) => found,
        None => attribute(object, id)?.map(|attribute| attribute.value.in_c()),
    };
    if let Some(found) = found {
        value.set(found);
    }
    flag.give(found.is_some())
}

pub fn delete<H: Annotated>(object: H, id: c_int) -> Result {
    if let Some(Attribute { key, value }) = attribute(object, id)? {
        callback_result((key.delete)(object, id, &value), "delete", id)?;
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
        let (code, value) = (key.copy)(old, key.id, &value);
        match callback_result(code, "copy", key.id) {
            Ok(()) => new.notes()?.attributes.extend(value.map(|value| Attribute { key, value })),
            Err(error) => {
                drop((delete_all(new), new.remove()));
                return Err(error);
            }
        }
    }
    Ok(new)
}

pub fn set_name(object: impl Annotated, name: &CStr) -> Result {
    let name = name.to_bytes().trim_ascii_end();
    object.notes()?.name = name.into();
    if let Some(named) = object.scope().object() {
        environment::runtime()?.set_name(named, &String::from_utf8_lossy(name));
    }
    Ok(())
}

pub unsafe fn get_name<H: Annotated>(object: H, name: Out<c_char>, length: Out<c_int>) -> Result {
    let text = if object == H::NULL { H::NULL_NAME.into() } else { object.notes()?.name.clone() };
    // SAFETY: the caller's promise.
    length.give(unsafe { name.set_string(&text, MAX_OBJECT_NAME) })
}

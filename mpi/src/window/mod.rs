//! Window handles: making, freeing and describing windows.
#![allow(unsafe_code)]

pub mod notify;
pub mod shortcut;
pub mod storage;
pub mod sync;
pub mod transfer;

use std::ffi::{c_int, c_void};
use std::ptr;

use farside::raw::{self, Flavor, Hints, Window};

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::attribute::{self, Annotated, NotesCell};
use crate::errhandler::Scope;
use crate::error::Result;
use crate::handle::{Handle, handle};

/// With its handle it takes a power of two of bytes, which makes it quick to find.
pub struct WindowObject {
    pub window: Window,
    predefined: Box<Predefined>,
    notes: NotesCell<Win>,
}

/// The predefined attributes, whose addresses the program keeps.
struct Predefined {
    size: Aint,
    unit: c_int,
    flavor: c_int,
}

handle!(Win => WindowObject, WIN_NULL, ERR_WIN, "window");

impl Annotated for Win {
    const NULL_NAME: &str = "MPI_WIN_NULL";

    fn cell(object: &WindowObject) -> &NotesCell<Self> {
        &object.notes
    }

    fn scope(self) -> Scope {
        Scope::Win(self)
    }

    fn predefined_attribute(object: &WindowObject, key: c_int) -> Option<Option<*mut c_void>> {
        let value: *const c_void = match key {
            WIN_BASE => object.window.base().cast(),
            WIN_SIZE => ptr::from_ref(&object.predefined.size).cast(),
            WIN_DISP_UNIT => ptr::from_ref(&object.predefined.unit).cast(),
            WIN_CREATE_FLAVOR => ptr::from_ref(&object.predefined.flavor).cast(),
            WIN_MODEL => ptr::from_ref::<c_int>(&WIN_UNIFIED).cast(),
            _ => return None,
        };
        Some(Some(value.cast_mut()))
    }
}

impl Win {
    /// The window itself.
    #[inline(always)]
    pub fn window<'call>(self) -> Result<&'call Window> {
        Ok(&self.get()?.window)
    }

    fn of(window: Window) -> Result<Self> {
        let flavor = match window.flavor() {
            Flavor::Allocate => WIN_FLAVOR_ALLOCATE,
            Flavor::Create => WIN_FLAVOR_CREATE,
            Flavor::Shared => WIN_FLAVOR_SHARED,
            Flavor::Dynamic => WIN_FLAVOR_DYNAMIC,
        };
        let (size, unit) = (window.size() as Aint, c_int::or_undefined(window.unit()));
        Self::new(WindowObject {
            window,
            predefined: Box::new(Predefined { size, unit, flavor }),
            notes: NotesCell::new(),
        })
    }
}

/// Checks what all flavours but the dynamic one take, and calls the flavour's constructor.
fn make(
    size: Aint,
    unit: impl Integer,
    info: Info,
    comm: Comm,
    constructor: impl FnOnce(&raw::Comm, usize, usize, &Hints) -> farside::Result<Window>,
) -> Result<Win> {
    // The constructor refuses a negative value too, and tells the other ranks, so none is left waiting.
    let window = constructor(&comm.intra()?, size as usize, unit.wide() as usize, &info.hints()?);
    size.natural(ERR_SIZE, "size").and(unit.natural(ERR_DISP, "disp_unit"))?;
    Win::of(window?)
}

fn give_with_base(made: Win, base: Out<*mut c_void>, win: Out<Win>) -> Result {
    base.set(made.window()?.base().cast());
    win.give(made)
}

pub fn allocate(
    size: Aint,
    unit: impl Integer,
    info: Info,
    comm: Comm,
    base: Out<*mut c_void>,
    win: Out<Win>,
) -> Result {
    give_with_base(make(size, unit, info, comm, Window::allocate)?, base, win)
}

pub fn allocate_shared(
    size: Aint,
    unit: impl Integer,
    info: Info,
    comm: Comm,
    base: Out<*mut c_void>,
    win: Out<Win>,
) -> Result {
    give_with_base(make(size, unit, info, comm, Window::allocate_shared)?, base, win)
}

pub unsafe fn create(
    base: *mut c_void,
    size: Aint,
    unit: impl Integer,
    info: Info,
    comm: Comm,
    win: Out<Win>,
) -> Result {
    // SAFETY: the caller's promise, which for a window lasts until it is freed.
    win.give(make(size, unit, info, comm, |comm, size, unit, hints| unsafe {
        Window::create(comm, base.cast(), size, unit, hints)
    })?)
}

pub fn create_dynamic(info: Info, comm: Comm, win: Out<Win>) -> Result {
    win.give(Win::of(Window::create_dynamic(&comm.intra()?, &info.hints()?)?)?)
}

pub fn free(win: Out<Win>) -> Result {
    let handle = win.get();
    let release = || {
        let window = handle.window()?;
        // Delete callbacks may use the window, but must not run if it cannot be freed.
        window.check_no_epoch()?;
        attribute::delete_all(handle)?;
        window.free()?;
        handle.remove()
    };
    release().map_err(|error| error.on(Scope::Win(handle)))?;
    win.give(WIN_NULL)
}

pub unsafe fn attach(win: Win, base: *mut c_void, size: Aint) -> Result {
    // SAFETY: the caller's promise, which lasts until the memory is detached.
    Ok(unsafe { win.window()?.attach(base.cast(), size.natural(ERR_SIZE, "size")?) }?)
}

pub fn detach(win: Win, base: *const c_void) -> Result {
    Ok(win.window()?.detach(base.cast_mut().cast())?)
}

pub fn shared_query<U: Integer>(
    win: Win,
    rank: c_int,
    size: Out<Aint>,
    unit: Out<U>,
    base: Out<*mut c_void>,
) -> Result {
    let window = win.window()?;
    let (address, bytes, step) = window.shared_query(argument::peer(rank)?)?;
    unit.set(U::exactly(step, "disp_unit")?);
    size.set(bytes as Aint);
    base.give(address.cast())
}

pub fn get_group(win: Win, group: Out<Group>) -> Result {
    group.give(Group::of(win.window()?.comm().group().clone())?)
}

pub fn get_info(win: Win, info: Out<Info>) -> Result {
    info.give(Info::of(win.window()?.hints())?)
}

pub fn set_info(win: Win, info: Info) -> Result {
    Ok(win.window()?.set_hints(&info.hints()?)?)
}

//! Error handlers, and the choice of the one that hears of a failure.
//!
//! A handler lives for as long as the program holds its handle or an object uses it. No lock is
//! held while it runs, so it may call MPI.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use farside::raw::Object;

use crate::abi::*;
use crate::argument::{self, Out};
use crate::attribute::Annotated;
use crate::error::{Error, Result, ensure};
use crate::handle::{Handle, handle};
use crate::{environment, error_code};

/// The object that a call works on.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    Comm(Comm),
    Win(Win),
    /// A file, or else `MPI_FILE_NULL`.
    File(File),
    /// None, or one whose handle is bad.
    Process,
    /// The tool interface, whose functions only return their errors, or a call that has told a handler itself.
    Tool,
}

impl Scope {
    /// The communicator or window, if it is one that exists.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Comm(comm) => comm.peek(|it| it.comm.object()),
            Self::Win(win) => win.peek(|it| it.window.object()),
            Self::File(_) | Self::Process | Self::Tool => None,
        }
    }

    /// What messages call that, if the program has named it.
    pub fn given_name(self) -> Option<String> {
        environment::runtime().ok()?.given_name(self.object()?)
    }
}

type Function<H> = unsafe extern "C" fn(*mut H, *mut c_int, ...);
type Call<H> = Box<dyn Fn(H, c_int) + Send + Sync>;

pub struct UserHandler {
    /// A [`Call`] for one type of handle.
    function: Box<dyn Any + Send + Sync>,
    references: AtomicUsize,
    /// How many of the references are the program's, so that freeing twice cannot take an object's.
    handed_out: AtomicUsize,
}

handle!(Errhandler => UserHandler, ERRHANDLER_NULL, ERR_ERRHANDLER, "error handler");

/// One counted reference to an error handler.
pub struct Held(Errhandler);

impl Held {
    fn new(handler: Errhandler) -> Self {
        if let Some(user) = handler.find() {
            user.references.fetch_add(1, AcqRel);
        }
        Self(handler)
    }
}

impl Clone for Held {
    fn clone(&self) -> Self {
        Self::new(self.0)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.0.find().is_some_and(|user| user.references.fetch_sub(1, AcqRel) == 1) {
            drop(self.0.remove());
        }
    }
}

/// A handle whose object has an error handler.
pub trait Handled: Handle {
    /// The handler of an object that was given none.
    const UNSET: Errhandler;

    /// Calls `access` with the handler that the object was given or inherited, locked.
    fn with_handler<T>(self, access: impl FnOnce(&mut Option<Held>) -> T) -> Result<T>;
}

impl<H: Annotated> Handled for H {
    const UNSET: Errhandler = ERRORS_ARE_FATAL;

    fn with_handler<T>(self, access: impl FnOnce(&mut Option<Held>) -> T) -> Result<T> {
        Ok(access(&mut self.notes()?.handler))
    }
}

fn is_built_in(handler: Errhandler) -> bool {
    matches!(handler, ERRORS_ARE_FATAL | ERRORS_ABORT | ERRORS_RETURN)
}

/// Reports a failure of `function`. Returns its code, if the handler returns.
#[cold]
#[inline(never)]
pub fn raise(function: &str, scope: Scope, error: Error) -> c_int {
    let scope = error.0.scope.unwrap_or(scope);
    let call = scope.given_name().map_or(function.into(), |name| format!("{function} on {name}"));
    let text = error.0.describe(&call);
    let code = error_code::record(error.0.class, text.clone());
    match scope {
        Scope::Comm(comm) if comm.find().is_some() => invoke(comm, code, &text),
        Scope::Win(win) if win.find().is_some() => invoke(win, code, &text),
        Scope::File(file) => {
            invoke(if file.find().is_some() { file } else { FILE_NULL }, code, &text)
        }
        Scope::Tool => {}
        // Before MPI 4.0 such errors went to MPI_COMM_WORLD, and many programs still set only its handler.
        _ if handler_of(COMM_SELF).is_none() => invoke(COMM_WORLD, code, &text),
        _ => invoke(COMM_SELF, code, &text),
    }
    code
}

/// As [`raise`], for a call that goes on to free the object. It then returns the result.
pub fn raise_now(function: &str, scope: Scope, error: Error) -> Error {
    let returned = Error::new(error.0.class, format_args!("{}", error.0.message));
    raise(function, scope, error);
    returned.on(Scope::Tool)
}

fn handler_of(object: impl Handled) -> Option<Held> {
    object.with_handler(|handler| handler.clone()).ok()?
}

fn invoke<H: Handled>(object: H, code: c_int, text: &str) {
    let handler = handler_of(object).unwrap_or(Held(H::UNSET));
    if let Some(function) =
        handler.0.find().and_then(|user| user.function.downcast_ref::<Call<H>>())
    {
        function(object, code)
    } else if handler.0 != ERRORS_RETURN {
        let class =
            error_code::class_of(code).ok().filter(|class| (ERR_BUFFER..=ERR_ABI).contains(class));
        environment::fail(class.unwrap_or(ERR_OTHER), text);
    }
}

pub fn create<H: Handled>(function: Option<Function<H>>, handler: Out<Errhandler>) -> Result {
    let function = function.ok_or_else(|| argument::null("the function"))?;
    // SAFETY: the program registered the function as a handler for this type of object.
    handler.give(calling(move |mut object, mut code| unsafe { function(&mut object, &mut code) })?)
}

/// A handler for objects of one type, in any language.
pub fn calling<H: Handle>(call: impl Fn(H, c_int) + Send + Sync + 'static) -> Result<Errhandler> {
    let function = Box::<Call<H>>::new(Box::new(call));
    Errhandler::new(UserHandler { function, references: 1.into(), handed_out: 1.into() })
}

pub fn set<H: Handled>(object: H, handler: Errhandler) -> Result {
    object.with_handler(|_| ())?;
    let fits = is_built_in(handler) || handler.get()?.function.is::<Call<H>>();
    ensure!(fits, ERR_ERRHANDLER, "the error handler was not made for a {}", H::NOUN);
    object.with_handler(|held| *held = Some(Held::new(handler)))
}

pub fn get<H: Handled>(object: H, handler: Out<Errhandler>) -> Result {
    let held = object.with_handler(|held| held.clone())?.unwrap_or(Held(H::UNSET));
    handler.set(held.0);
    // The reference is now the program's, until MPI_Errhandler_free.
    if let Some(user) = held.0.find() {
        user.handed_out.fetch_add(1, AcqRel);
    }
    std::mem::forget(held);
    Ok(())
}

pub fn call<H: Handled>(object: H, code: c_int) -> Result {
    object.with_handler(|_| ())?;
    let text = error_code::text_of(code).unwrap_or_default();
    invoke(
        object,
        code,
        &format!(
            "the program raised error code {code} on a {}: {}",
            H::NOUN,
            String::from_utf8_lossy(&text)
        ),
    );
    Ok(())
}

pub fn free(handler: Out<Errhandler>) -> Result {
    if !is_built_in(handler.get()) {
        let handed_out = &handler.get().get()?.handed_out;
        let owned = handed_out.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1)).is_ok();
        ensure!(
            owned,
            ERR_ERRHANDLER,
            "the error handler {:#x} has been freed",
            handler.get().bits()
        );
        drop(Held(handler.get()));
    }
    handler.give(ERRHANDLER_NULL)
}

//! Shortcuts to the window's fast paths, for the commonest calls: elements of one predefined type.
//!
//! An attempt starts the whole operation or moves no byte, and raises no error; whatever they all turn
//! down takes the `general` way, which has all the checks. A negative rank becomes one that no fast
//! path takes, and a negative count one that no `LEAF` attempt does. None takes 0 bytes.
//!
//! Each is a function of its own, so that one that calls nothing needs no stack frame. Their arguments
//! fit the registers, so that one jumps to the next.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use farside::Primitive;
use farside::raw::{self, BlockOp, Update, Verb, Window};

use crate::abi::*;
use crate::argument::{Integer, Out};
use crate::datatype::is_memory;
use crate::errhandler::Scope;
use crate::exports::{attempt, shortcut};
use crate::handle::Handle;
use crate::request::{Purpose, Started};

/// A C function that has shortcuts.
trait Function {
    const NAME: &str;
    fn verb(primitive: Primitive) -> Verb;
}

/// A rank and a predefined datatype, in one register.
#[derive(Clone, Copy)]
#[repr(C)]
struct Small(c_int, u32);

/// The operation, if its datatype is predefined.
#[inline(always)]
unsafe fn block<F: Function>(
    address: *mut u8,
    count: impl Integer,
    datatype: Datatype,
    displacement: Aint,
) -> Option<BlockOp> {
    let ((primitive, size), count) = (datatype.unpadded()?, count.unsigned()?);
    let (verb, len) = (F::verb(primitive), usize::from(size) * count as usize);
    // SAFETY: the caller's promise.
    Some(unsafe { BlockOp::new(verb, address, address, displacement, len) })
}

/// The attempts after the first: to join a record, to store from another thread, and then both fast paths in full.
#[inline(never)]
unsafe extern "C" fn next<const LEAF: bool, F: Function, N: Integer>(
    address: *mut u8,
    count: N,
    window: &Window,
    small @ Small(rank, datatype): Small,
    displacement: Aint,
    win: Win,
    general: impl Fn(*mut u8, N, Datatype, c_int, Aint, Win) -> c_int,
) -> c_int {
    let datatype = Datatype::from(datatype as usize);
    // SAFETY: the caller's promise.
    let op = unsafe { block::<F>(address, count, datatype, displacement) };
    let done = attempt(
        F::NAME,
        Scope::Win(win),
        #[inline(always)]
        || match op {
            Some(op) if matches!(op.verb(), Verb::Accumulate(how) if !how.op.fits(how.primitive)) => {
                false
            }
            Some(op) if LEAF => {
                window.try_unmapped::<true>(rank as u32, op)
                    || window.try_mapped_as_guest(rank as u32, op)
            }
            Some(op) => count.wide() > 0 && window.try_block(rank as u32, op),
            None => false,
        },
    );
    match done {
        Some(code) => code,
        // SAFETY: the caller's promise.
        None if LEAF => unsafe {
            next::<false, F, N>(address, count, window, small, displacement, win, general)
        },
        None => general(address, count, datatype, rank, displacement, win),
    }
}

/// The attempt that comes before those, for a put over an RDMA NIC.
#[inline(never)]
unsafe extern "C" fn inject<F: Function, N: Integer>(
    address: *mut u8,
    count: N,
    window: &Window,
    small @ Small(rank, datatype): Small,
    displacement: Aint,
    win: Win,
    general: impl Fn(*mut u8, N, Datatype, c_int, Aint, Win) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise, and it has made the same operation of these.
    let op = unsafe {
        block::<F>(address, count, Datatype::from(datatype as usize), displacement)
            .unwrap_unchecked()
    };
    let done = attempt(
        F::NAME,
        Scope::Win(win),
        #[inline(always)]
        || window.try_inject(rank as u32, op),
    );
    // SAFETY: the caller's promise.
    done.unwrap_or_else(|| unsafe {
        next::<true, F, N>(address, count, window, small, displacement, win, general)
    })
}

macro_rules! shortcuts {
    ($($name:ident $function:literal ($address:ty $(, $op:ident: $op_type:ty = $sum:ident)?) $verb:expr;)+) => {$(
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "those of MPI")]
        pub unsafe fn $name<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            $($op: $op_type,)? win: Win,
            general: impl Fn($address, N, Datatype, c_int, Aint, N, Datatype, $($op_type,)? Win) -> c_int,
        ) -> c_int {
            struct This;

            impl Function for This {
                const NAME: &str = $function;

                #[inline(always)]
                fn verb(primitive: Primitive) -> Verb {
                    $verb(primitive)
                }
            }

            if $($op == $sum &&)? datatype == target_type
                && count.wide() == target_count.wide()
                && is_memory(address)
                // SAFETY: the caller's promise.
                && let Some(op) = unsafe { block::<This>(address as _, count, datatype, displacement) }
                && let Some(super::WindowObject { window, .. }) = win.find()
            {
                // It takes only the sums of a few common numbers, so it needs no check of the operation.
                if let Some(code) = attempt($function, Scope::Win(win), || window.try_mapped::<true>(rank as u32, op)) {
                    return code;
                }
                let general = move |address: *mut u8, count, datatype, rank, displacement, win| {
                    general(address.cast(), count, datatype, rank, displacement, count, datatype, $($sum,)? win)
                };
                let small = Small(rank, datatype.bits() as u32);
                // SAFETY: the caller's promise.
                return unsafe {
                    if window.may_inject(op) {
                        inject::<This, N>(address as _, count, window, small, displacement, win, general)
                    } else {
                        next::<true, This, N>(address as _, count, window, small, displacement, win, general)
                    }
                };
            }
            general(address, count, datatype, rank, displacement, target_count, target_type, $($op,)? win)
        }
    )+};
}

shortcuts! {
    put "MPI_Put" (*const c_void) |_| Verb::Put;
    get "MPI_Get" (*mut c_void) |_| Verb::Get;
    accumulate "MPI_Accumulate" (*const c_void, op: Op = SUM) |primitive| Verb::Accumulate(Update { op: farside::Op::Sum, primitive });
}

/// Defines the shortcuts of the calls with a request, for a mapped target.
macro_rules! with_requests {
    ($($name:ident $function:literal $address:ty, $verb:expr;)+) => {$(
        #[inline(always)]
        #[allow(clippy::too_many_arguments, reason = "those of MPI")]
        pub unsafe fn $name<N: Integer>(
            address: $address, count: N, datatype: Datatype,
            rank: c_int, displacement: Aint, target_count: N, target_type: Datatype,
            win: Win, request: *mut Request,
            general: impl Fn($address, N, Datatype, c_int, Aint, N, Datatype, Win, *mut Request) -> c_int,
        ) -> c_int {
            let done = shortcut($function, Scope::Win(win), #[inline(always)] || {
                let agree = datatype == target_type && count.wide() == target_count.wide();
                let (len, window) = (datatype.block(address, count).filter(|_| agree)?, &win.find()?.window);
                // SAFETY: the caller's promise.
                let (op, request) = unsafe {
                    (BlockOp::new($verb, address as _, address as _, displacement, len), Out::optional(request)?)
                };
                window.try_mapped::<false>(rank as u32, op).then_some(())?;
                Some(Started::new(raw::Request::DONE, Purpose::OneSided, Scope::Win(win)).hand_over(request))
            });
            done.unwrap_or_else(|| {
                general(address, count, datatype, rank, displacement, target_count, target_type, win, request)
            })
        }
    )+};
}

with_requests! {
    rput "MPI_Rput" *const c_void, Verb::Put;
    rget "MPI_Rget" *mut c_void, Verb::Get;
}

#[inline(always)]
pub unsafe fn flush(rank: c_int, win: Win, general: impl Fn(c_int, Win) -> c_int) -> c_int {
    let is_flushed = !crate::op::is_in_use()
        && win.find().is_some_and(|object| object.window.try_flush(rank as u32));
    if is_flushed { SUCCESS } else { general(rank, win) }
}

/// Global Arrays calls it on each of its windows for every transfer, so most calls find no work.
#[inline(always)]
pub unsafe fn flush_all<const REMOTE: bool>(win: Win, general: impl Fn(Win) -> c_int) -> c_int {
    let is_flushed = !crate::op::is_in_use()
        && win.find().is_some_and(|object| object.window.try_flush_all(REMOTE));
    if is_flushed { SUCCESS } else { general(win) }
}

//! Reduction operations: MPI's own, and those that the program defines.
//!
//! The program's run only on its own threads, inside calls that wait, test or synchronise.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farside::raw::Reduction;

use crate::abi::*;
use crate::argument::{self, Integer, Out};
use crate::datatype::TypeObject;
use crate::environment;
use crate::error::{Error, Result, ensure, error};
use crate::handle::{Handle, handle};

/// `D` is the datatype's handle, or in Fortran its integer.
type Function<N, D> = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut N, *mut D);

impl From<Datatype> for c_int {
    fn from(datatype: Datatype) -> Self {
        crate::handle::to_int(datatype)
    }
}

pub struct UserOp {
    /// Combines at most `longest` elements.
    function: Arc<dyn Fn(*const u8, *mut u8, usize, Datatype) + Send + Sync>,
    longest: usize,
    commutes: bool,
}

handle!(Op => UserOp, OP_NULL, ERR_OP, "operation");

/// How many collectives are using an operation of the program's.
static USES: AtomicUsize = AtomicUsize::new(0);

/// One of [`USES`], until it is dropped.
struct Use;

impl Use {
    fn begin() -> Self {
        USES.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        USES.fetch_sub(1, Relaxed);
    }
}

/// Whether some collective may be waiting for a thread of the program to apply its operation.
#[inline(always)]
pub fn is_in_use() -> bool {
    USES.load(Relaxed) != 0
}

/// Lets such collectives go on. It is for the calls that complete one-sided operations: a program
/// may poll a window with them, and on a mapped target they never wait.
#[inline(always)]
pub fn advance_collectives() -> Result {
    #[cold]
    #[inline(never)]
    fn progress() -> Result {
        Ok(environment::runtime()?.progress()?)
    }

    if is_in_use() { progress() } else { Ok(()) }
}

/// The handles of the predefined operations lie between this and `MPI_NO_OP`.
const FIRST: usize = NO_OP.bits() & !0x1f;

/// The predefined operations, by their distance from [`FIRST`].
const BUILT_IN: [Option<farside::Op>; NO_OP.bits() - FIRST + 1] = {
    use farside::Op::*;
    let known = [
        (SUM, Sum),
        (PROD, Prod),
        (MIN, Min),
        (MAX, Max),
        (LAND, LogicalAnd),
        (LOR, LogicalOr),
        (LXOR, LogicalXor),
        (BAND, BitAnd),
        (BOR, BitOr),
        (BXOR, BitXor),
        (MINLOC, MinLoc),
        (MAXLOC, MaxLoc),
        (REPLACE, Replace),
        (NO_OP, NoOp),
    ];
    let (mut table, mut next) = ([None; _], 0);
    while next < known.len() {
        table[known[next].0.bits() - FIRST] = Some(known[next].1);
        next += 1;
    }
    table
};

impl Op {
    #[inline(always)]
    fn predefined(self) -> Option<farside::Op> {
        *BUILT_IN.get(self.bits().wrapping_sub(FIRST))?
    }

    /// The operation of an accumulate, which must be predefined.
    #[inline(always)]
    pub fn built_in(self) -> Result<farside::Op> {
        self.predefined().ok_or_else(|| self.not_built_in())
    }

    #[cold]
    #[inline(never)]
    fn not_built_in(self) -> Error {
        self.get().map_or_else(
            |refusal| refusal,
            |_| error!(ERR_OP, "an accumulate cannot take an operation that the program defined"),
        )
    }

    /// The operation of a collective on `datatype`. The program may free both while it runs.
    pub fn on(self, datatype: Datatype) -> Result<Reduction> {
        if let Some(op) = self.predefined() {
            return Ok(Reduction::Predefined(op));
        }
        let (function, longest) = (Arc::clone(&self.get()?.function), self.get()?.longest);
        let (definition, extent) = (datatype.definition()?.clone(), datatype.layout()?.extent());
        let counted = Use::begin();
        Ok(Reduction::User(Arc::new(move |left, right, count| {
            let _for_as_long_as_the_closure = &counted;
            // The function may ask about its datatype, so a freed one gets a stand-in. By then a
            // handle of 32 bits may be another type's.
            let freed = !datatype.find().is_some_and(|it| it.has(&definition));
            let stand_in = freed
                .then(|| Datatype::new(TypeObject::new(definition.clone(), true)).ok())
                .flatten();
            for first in (0..count).step_by(longest) {
                let offset = first as isize * extent;
                function(
                    left.wrapping_offset(offset),
                    right.wrapping_offset(offset),
                    longest.min(count - first),
                    stand_in.unwrap_or(datatype),
                );
            }
            drop(stand_in.map(Datatype::remove));
        })))
    }
}

pub fn create<N: Integer, D: From<Datatype> + 'static>(
    function: Option<Function<N, D>>,
    commute: c_int,
    op: Out<Op>,
) -> Result {
    let function = function.ok_or_else(|| argument::null("user_fn"))?;
    let call = move |left: *const u8, right: *mut u8, count, datatype: Datatype| {
        // SAFETY: the program registered the function for such buffers.
        unsafe {
            function(
                left.cast_mut().cast(),
                right.cast(),
                &mut N::or_undefined(count),
                &mut datatype.into(),
            )
        }
    };
    let longest = (1 << (8 * size_of::<N>() - 1)) - 1;
    op.give(Op::new(UserOp { function: Arc::new(call), longest, commutes: commute != 0 })?)
}

pub fn commutative(op: Op, commute: Out<c_int>) -> Result {
    commute.give(if op.predefined().is_some() {
        !matches!(op, REPLACE | NO_OP)
    } else {
        op.get()?.commutes
    })
}

pub fn free(op: Out<Op>) -> Result {
    ensure!(op.get().predefined().is_none(), ERR_OP, "a predefined operation cannot be freed");
    op.get().remove()?;
    op.give(OP_NULL)
}

//! Farside's datatype engine: which bytes of a buffer an operation touches, and the loops that
//! move them.
//!
//! A [`Datatype`] is built with MPI's constructors. Committing it gives a [`Layout`], the canonical
//! form of its blocks. The data of some copies of a layout, laid end to end, is their *packed
//! stream*. A [`Cursor`] names the blocks of any part of that stream, and the kernels ([`pack`],
//! [`unpack`], [`copy`], [`reduce`]) move any part of it without touching the gaps.
//!
//! Only what the crate `farside` re-exports stays the same from one release to the next.
//!
//! ```
//! use farside_datatype::{Cursor, Datatype, Primitive};
//!
//! // One column of a 4 x 10 matrix.
//! let column = Datatype::vector(4, 1, 10, &Datatype::of(Primitive::F64))?.commit();
//! assert_eq!((column.size(), column.max_contig_blocks()), (32, 4));
//!
//! let mut cursor = Cursor::at(&column, 1, 12);
//! assert_eq!(cursor.next_block(usize::MAX), Some((84, 4)));
//! assert_eq!(cursor.next_block(usize::MAX), Some((160, 8)));
//! # Ok::<(), farside_datatype::Error>(())
//! ```

#[cfg(not(target_pointer_width = "64"))]
compile_error!("Farside needs a 64-bit target");

mod cursor;
mod datatype;
mod error;
mod kernel;
mod layout;
mod mpi_names;
mod op;
mod primitive;
mod record;
mod shape;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod wire;

pub use cursor::Cursor;
pub use datatype::{Datatype, Distribution, Integer, Order};
pub use error::Error;
pub use kernel::{
    Buffer, copy, copy_bytes, copy_in, copy_out, pack, prefetch, reduce, reduce_block,
    reduce_packed, unpack,
};
pub use layout::{Dimension, Layout, Strides};
pub use mpi_names::WIDE_CHAR;
pub use op::Op;
pub use primitive::{Element, Primitive};
pub use record::{Member, Record, fields_of, type_of_field, uniform};
pub use shape::Spelling;

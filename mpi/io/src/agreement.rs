//! Ends a step of a collective call alike on all ranks, with one reduction.

use std::path::Path;

use farside::Op;
use farside::raw::Comm;

use crate::error::{Error, Result, ensure, error};

/// Gives every rank an error if the `outcome` of any is one, or if they differ in one of the `same` values.
/// Otherwise it tells whether `any` is true on some rank. A rank that has failed was trying to do `what`.
pub fn agree<T>(
    comm: &Comm,
    (what, path): (&str, &Path),
    outcome: Result<T>,
    same: &[(&str, usize)],
    any: bool,
) -> Result<(T, bool)> {
    let failure = outcome.as_ref().err().map_or(0, |error| {
        u64::from(error.number().cast_unsigned()) << 32 | u64::from(!comm.rank())
    });
    let mut largest = vec![failure, any.into()];
    largest.extend(same.iter().flat_map(|&(_, value)| [value as u64, !value as u64]));
    comm.allreduce_pod(&mut largest, Op::Max)?;
    let (value, path) = (outcome?, path.display());
    match ((largest[0] >> 32) as i32, !(largest[0] as u32)) {
        (0, _) => {}
        (errno @ 1.., rank) => {
            return Err(Error::system(errno, format_args!("rank {rank} cannot {what} {path}")));
        }
        (_, rank) => {
            return Err(error!(General(Argument), "the call on {path} was refused on rank {rank}"));
        }
    }
    for (&(name, _), bounds) in same.iter().zip(largest[2..].chunks(2)) {
        ensure!(bounds[0] == !bounds[1], NotSame, "the ranks differ in {name}, but must agree");
    }
    Ok((value, largest[1] != 0))
}

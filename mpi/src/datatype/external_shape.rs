//! What a datatype describes in a file of external32: the same calls of the constructors, on
//! elements that have their external sizes and no alignment. Displacements in bytes stay as given.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr;

use farside::{Datatype as Shape, Primitive};

use super::construct::{Constructor, distribution, storage_order};
use super::{Definition, Origin};
use crate::abi::*;
use crate::argument::Integer;
use crate::error::Result;

/// The arguments of a call that have not been read, in its lists.
struct Arguments<'a> {
    is_large: bool,
    integers: &'a [c_int],
    addresses: &'a [Aint],
    counts: &'a [Count],
}

fn take<T: Integer>(list: &mut &[T], len: usize) -> Vec<Count> {
    list.split_off(..len).expect("a call keeps its arguments").iter().map(|it| it.wide()).collect()
}

impl Arguments<'_> {
    /// The next that are an `int` in every form of the call.
    fn integers(&mut self, len: usize) -> Vec<Count> {
        take(&mut self.integers, len)
    }

    fn counts(&mut self, len: usize) -> Vec<Count> {
        if self.is_large { take(&mut self.counts, len) } else { self.integers(len) }
    }

    fn bytes(&mut self, len: usize) -> Vec<Count> {
        if self.is_large { take(&mut self.counts, len) } else { take(&mut self.addresses, len) }
    }

    fn count(&mut self) -> usize {
        self.counts(1)[0] as usize
    }
}

/// Makes `call` again, on other `types`.
fn replay(call: &Constructor, types: &[Shape]) -> Result<Shape> {
    let Constructor { integers, addresses, counts, .. } = call;
    let it = &mut Arguments { is_large: !counts.is_empty(), integers, addresses, counts };
    let order = || storage_order(integers[integers.len() - 1]);
    let built = match (call.combiner, types) {
        (COMBINER_DUP, [old]) => Ok(old.dup()),
        (COMBINER_RESIZED, [old]) => Shape::resized(it.bytes(1)[0], it.bytes(1)[0], old),
        (COMBINER_CONTIGUOUS, [old]) => Shape::contiguous(it.count(), old),
        (COMBINER_VECTOR, [old]) => Shape::vector(it.count(), it.count(), it.counts(1)[0], old),
        (COMBINER_HVECTOR, [old]) => Shape::hvector(it.count(), it.count(), it.bytes(1)[0], old),
        (COMBINER_SUBARRAY, [old]) => {
            let axes = it.integers(1)[0] as usize;
            Shape::subarray(&it.counts(axes), &it.counts(axes), &it.counts(axes), order()?, old)
        }
        (COMBINER_DARRAY, [old]) => {
            let head = it.integers(3);
            let (sizes, axes) = (it.counts(head[2] as usize), head[2] as usize);
            let (kinds, rest) = it.integers.split_at(axes);
            let kinds = kinds.iter().zip(rest).map(distribution).collect::<Result<Vec<_>>>()?;
            Shape::darray(head[0], head[1], &sizes, &kinds, &rest[axes..2 * axes], order()?, old)
        }
        (combiner, types) => match (combiner, it.count(), types) {
            (COMBINER_INDEXED, n, [old]) => Shape::indexed(&it.counts(n), &it.counts(n), old),
            (COMBINER_HINDEXED, n, [old]) => Shape::hindexed(&it.counts(n), &it.bytes(n), old),
            (COMBINER_INDEXED_BLOCK, n, [old]) => {
                Shape::indexed_block(it.count(), &it.counts(n), old)
            }
            (COMBINER_HINDEXED_BLOCK, n, [old]) => {
                Shape::hindexed_block(it.count(), &it.bytes(n), old)
            }
            (_, n, fields) => return call.structure(&it.counts(n), &it.bytes(n), fields),
        },
    };
    Ok(built.map_err(farside::Error::from)?)
}

impl Definition {
    /// Its shape in a file of external32. Types may be nested deeply and shared, so this does not recurse.
    pub fn external_shape(&self) -> Result<Shape> {
        let (mut known, mut pending) = (HashMap::<_, Shape>::new(), vec![(self, false)]);
        while let Some((next, is_ready)) = pending.pop() {
            let shape = match &next.origin {
                _ if known.contains_key(&ptr::from_ref(next)) => continue,
                Origin::Built(call) if is_ready => {
                    let types = call.types.iter().map(|old| known[&ptr::from_ref(&**old)].clone());
                    replay(call, &types.collect::<Vec<_>>())?
                }
                Origin::Built(call) if !next.is_predefined() => {
                    pending.push((next, true));
                    pending.extend(call.types.iter().map(|old| (&**old, false)));
                    continue;
                }
                _ => Shape::contiguous(next.external_size(), &Shape::of(Primitive::Byte))
                    .expect("an element has a few bytes"),
            };
            known.insert(ptr::from_ref(next), shape);
        }
        Ok(known.remove(&ptr::from_ref(self)).expect("it is the last to be built"))
    }
}

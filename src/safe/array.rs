//! Datatypes from `ndarray` views.

use farside_datatype::{Datatype, Element};
use ndarray::{ArrayView, Dimension};

use crate::error::{Result, ensure};

/// The datatype that selects the elements of `view`, in its logical order, from `memory`: the
/// slice that the whole array is stored in.
///
/// Offsets count from the start of `memory`, so the type also describes the same part of any array
/// of that shape, in a peer's window for example. The view may be sliced, stepped, reversed or
/// transposed. This needs the `ndarray` feature.
///
/// ```
/// use farside::{Active, View, Window};
/// use ndarray::{array, s};
///
/// farside::run(|world| {
///     let matrix = array![[1, 2, 3], [4, 5, 6]];
///     let memory = matrix.as_slice().unwrap();
///     let corner = farside::datatype_of_view(matrix.slice(s![..;-1, 1..]), memory)?.commit();
///
///     let mut window = Window::<i32, Active>::allocate(world, 4)?;
///     window.fence(|epoch| epoch.put(View::new(memory, 1, &corner), (world.rank(), 0)))?;
///     assert_eq!(window.local()?, [5, 6, 2, 3]);
///     Ok(())
/// });
/// ```
pub fn datatype_of_view<T: Element, D: Dimension>(
    view: ArrayView<T, D>,
    memory: &[T],
) -> Result<Datatype> {
    let mut datatype = Datatype::of(T::PRIMITIVE);
    if view.is_empty() {
        return Ok(Datatype::contiguous(0, &datatype)?);
    }
    for (&len, &stride) in view.shape().iter().zip(view.strides()).rev() {
        // An axis of one element may have any stride.
        let stride = if len == 1 { 0 } else { stride * size_of::<T>() as isize };
        datatype = Datatype::hvector(len, 1, stride, &datatype)?;
    }
    let offset = view.as_ptr().addr().wrapping_sub(memory.as_ptr().addr()) as isize;
    let datatype = Datatype::hindexed_block(1, &[offset], &datatype)?;
    let (start, len) = (datatype.true_lower_bound(), size_of_val(memory));
    let end = start + datatype.true_extent();
    ensure!(
        start >= 0 && end as usize <= len,
        Buffer,
        "the array view covers bytes {start}..{end} from the start of a slice of {len} bytes; \
         give the slice that its array is stored in"
    );
    Ok(datatype)
}

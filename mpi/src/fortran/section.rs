//! An array section of `mpi_f08` as a buffer.
//!
//! MPI applies the count and the datatype to the section's elements as if they lay side by side. Those
//! are the *packed* offsets here. Composed with the section's strides they give a datatype for the
//! memory itself, which the C function is passed in place of the program's. A thread keeps its latest ones.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::slice;

use farside::raw::Cursor;
use farside::{Datatype as Shape, Layout, Primitive};
use smallvec::SmallVec;

use super::stage::Stage;
use crate::abi::*;
use crate::datatype::construct::Constructor;
use crate::errhandler::{Scope, raise};
use crate::error::{Result, ensure, error};
use crate::handle::{self, Handle};

/// The arguments that describe a buffer to a C function.
#[repr(C)]
struct Buffer {
    address: *mut u8,
    count: Count,
    datatype: Datatype,
    /// The copy that `address` lies in, if it does.
    stage: Option<Box<Stage>>,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes the values")]
enum Role {
    /// The call uses `count` copies of the datatype.
    Block,
    /// It uses any number of such blocks, each one extent after the last.
    Blocks,
    /// It cannot be given another datatype. Unless that is null, it uses `count` copies.
    Staged,
}

/// The first of a section's dimensions is the bytes of an element.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
struct Dimension {
    count: usize,
    stride: isize,
}

struct Section {
    /// The bytes that lie side by side.
    run: usize,
    /// Each has two steps or more, and does not continue the one before.
    dimensions: SmallVec<[Dimension; 4]>,
}

impl Section {
    fn new(given: &[Dimension]) -> Self {
        let mut merged = SmallVec::<[_; 4]>::from_slice(&given[..1]);
        for &next in given[1..].iter().filter(|dimension| dimension.count != 1) {
            let last = merged.last_mut().expect("the element is there");
            if next.stride == last.stride * last.count as isize {
                last.count *= next.count;
            } else {
                merged.push(next);
            }
        }
        Self { run: merged.remove(0).count, dimensions: merged }
    }

    fn size(&self) -> usize {
        self.dimensions.iter().map(|dimension| dimension.count).product::<usize>() * self.run
    }

    /// The bytes at the packed offsets `blocks`, as elements of `primitive`. No element is cut in two.
    fn select(
        &self,
        blocks: impl Iterator<Item = Range<usize>>,
        primitive: Primitive,
    ) -> Result<Shape> {
        // For each level: one step along it, the packed bytes of that step, and its dimension.
        let mut levels = Vec::new();
        let (mut step, mut size) = (Shape::of(primitive), primitive.size());
        let mut along = Dimension { count: self.run / size, stride: size as isize };
        for &next in &self.dimensions {
            let whole = Shape::contiguous(along.count, &step)
                .and_then(|it| Shape::resized(0, next.stride, &it));
            levels.push((
                std::mem::replace(&mut step, whole.map_err(farside::Error::from)?),
                size,
                along,
            ));
            (size, along) = (size * along.count, next);
        }
        levels.push((step, size, along));

        let (mut counts, mut offsets, mut steps) = (Vec::new(), Vec::new(), Vec::new());
        for Range { mut start, end } in blocks {
            while start < end {
                let fits =
                    |&&(_, size, _): &&(Shape, usize, _)| start % size == 0 && size <= end - start;
                let (step, size, along) = levels.iter().rfind(fits).expect("an element fits");
                let count = (along.count - start / size % along.count).min((end - start) / size);
                let offset = |&(_, size, along): &(_, usize, Dimension)| {
                    (start / size % along.count) as isize * along.stride
                };
                counts.push(count);
                offsets.push(levels.iter().map(offset).sum::<isize>());
                steps.push(step.clone());
                start += count * size;
            }
        }
        Ok(Shape::structure(&counts, &offsets, &steps).map_err(farside::Error::from)?)
    }

    /// The packed offset at which `count` copies of `layout` end, unless they leave the section.
    fn reach(&self, layout: &Layout, count: usize) -> Result<usize> {
        let (span, size) = (layout.span(count).unwrap_or(0..isize::MAX), self.size());
        ensure!(
            span.start >= 0 && span.end as usize <= size,
            ERR_BUFFER,
            "{count} copies of the datatype cover bytes {span:?}, but the array section has {size}"
        );
        Ok(span.end as usize)
    }

    /// Where `count` copies of `layout` lie in memory.
    fn compose(&self, layout: &Layout, count: usize) -> Result<Shape> {
        self.reach(layout, count)?;
        let blocks = || {
            let mut cursor = Cursor::new(layout, count);
            let blocks = std::iter::from_fn(move || cursor.next_block(usize::MAX));
            blocks.map(|(offset, len)| offset as usize..offset as usize + len)
        };
        let is_whole = |primitive: &Primitive| {
            let size = primitive.size();
            size == primitive.extent()
                && self.run.is_multiple_of(size)
                && blocks().all(|it| it.start % size == 0)
        };
        self.select(blocks(), layout.primitive().filter(is_whole).unwrap_or(Primitive::Byte))
    }

    /// The stride in memory of blocks that are `extent` packed bytes apart, if it is the same for all.
    fn stride(&self, extent: isize) -> Option<isize> {
        let outermost = self.dimensions.last()?;
        let step = self.size().checked_div(outermost.count)? as isize;
        (extent.checked_rem(step)? == 0).then(|| (extent / step).checked_mul(outermost.stride))?
    }

    /// The datatype of which one copy stands for `count` of `datatype`. `None` if it would take several.
    fn datatype(&self, datatype: Datatype, count: usize, role: Role) -> Result<Option<Datatype>> {
        let layout = datatype.layout()?;
        let shape = if role == Role::Block {
            self.compose(layout, count)?
        } else {
            let stride = layout.extent().checked_mul(count as isize).and_then(|it| self.stride(it));
            let Some((stride, Ok(first))) = stride.map(|it| (it, self.compose(layout, count)))
            else {
                return Ok(None);
            };
            Shape::resized(0, stride, &first).map_err(farside::Error::from)?
        };
        Constructor::of(COMBINER_DUP, datatype.definition()?).handle(shape, true).map(Some)
    }
}

/// The answer of [`Section::datatype`] to a call's arguments.
struct Known {
    arguments: (Datatype, usize, Role),
    dimensions: SmallVec<[Dimension; 4]>,
    answer: Option<Datatype>,
}

impl Drop for Known {
    /// An operation keeps the layout that it uses, as when the program frees a datatype.
    fn drop(&mut self) {
        drop(self.answer.map(Datatype::remove));
    }
}

/// A stencil has a few shapes of face, wherever they begin.
const REMEMBERED: usize = 32;

thread_local! {
    /// The most recently used first.
    static KNOWN: RefCell<Vec<Known>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
fn look_up(
    known: &mut Vec<Known>,
    arguments: (Datatype, usize, Role),
    dimensions: &[Dimension],
) -> Result<Option<Datatype>> {
    match known.iter().position(|it| it.arguments == arguments && *it.dimensions == *dimensions) {
        Some(0) => {}
        Some(place) => known[..=place].rotate_right(1),
        None => learn(known, arguments, dimensions)?,
    }
    Ok(known[0].answer)
}

#[cold]
#[inline(never)]
fn learn(
    known: &mut Vec<Known>,
    arguments: (Datatype, usize, Role),
    dimensions: &[Dimension],
) -> Result {
    let answer = Section::new(dimensions).datatype(arguments.0, arguments.1, arguments.2)?;
    known.truncate(REMEMBERED - 1);
    known.insert(0, Known { arguments, dimensions: dimensions.into(), answer });
    Ok(())
}

/// Makes `buffer` describe the section that begins at its address.
///
/// It raises no error, since a call may ignore the buffer on this rank. Instead it leaves a count or a
/// datatype that the C function refuses.
#[unsafe(no_mangle)]
unsafe extern "C" fn farside_fortran_section(
    buffer: &mut Buffer,
    role: Role,
    dimensions: *const Dimension,
    rank: usize,
) {
    // SAFETY: the Fortran library passes an array and its length.
    let dimensions = unsafe { slice::from_raw_parts(dimensions, rank) };
    let data = buffer.datatype.layout().ok().zip(usize::try_from(buffer.count).ok());
    let is_first_element = |layout: &Layout| {
        layout.is_gapless()
            && layout.size() <= dimensions[0].count
            && dimensions.iter().all(|it| it.count > 0)
    };
    let outcome = match data {
        Some((layout, count)) if count == 0 || layout.size() == 0 => return,
        // The first element alone keeps its datatype, which for an atomic has to be predefined.
        Some((layout, 1)) if role == Role::Block && is_first_element(layout) => return,
        None if role != Role::Staged => return,
        Some((_, count)) if role != Role::Staged => KNOWN
            .try_with(|it| {
                look_up(&mut it.borrow_mut(), (buffer.datatype, count, role), dimensions)
            })
            .unwrap_or_else(|_| {
                Err(error!(ERR_BUFFER, "a thread that is exiting cannot pass an array section"))
            }),
        _ => Ok(None),
    };
    let outcome = outcome.and_then(|answer| match answer {
        Some(datatype) => {
            (buffer.count, buffer.datatype) = (1, datatype);
            Ok(())
        }
        // SAFETY: the caller's promise covers the section.
        None => unsafe { stage(buffer, dimensions, data.filter(|_| role == Role::Staged)) },
    });
    if let Err(error) = outcome {
        (buffer.address, buffer.datatype) = (std::ptr::null_mut(), handle::refused(error));
    }
}

/// Points `buffer` at a copy of the section: of as much as `data` reaches, if that is known.
#[inline(never)]
unsafe fn stage(
    buffer: &mut Buffer,
    dimensions: &[Dimension],
    data: Option<(&Layout, usize)>,
) -> Result {
    let section = Section::new(dimensions);
    let size = data.map_or(Ok(section.size()), |(layout, count)| section.reach(layout, count))?;
    let layout = section.select(std::iter::once(0..size), Primitive::Byte)?.commit();
    let is_dense = data.is_some_and(|(layout, _)| layout.is_gapless());
    // SAFETY: the caller's promise covers the section, and this is a part of it.
    let stage = buffer.stage.insert(unsafe { Stage::new(buffer.address, layout, is_dense) }.into());
    buffer.address = stage.address();
    Ok(())
}

/// Raises the error of a `function` that needs contiguous memory. A handle that it does not take is 0.
#[unsafe(no_mangle)]
unsafe extern "C" fn farside_fortran_refuse(
    function: *const c_char,
    comm: Comm,
    win: Win,
) -> c_int {
    // SAFETY: the Fortran library passes a literal.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy();
    let error =
        error!(ERR_BUFFER, "the memory must be contiguous, but this array section has gaps");
    raise(&function, if win.bits() == 0 { Scope::Comm(comm) } else { Scope::Win(win) }, error)
}

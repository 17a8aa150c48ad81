#![allow(unsafe_code)]

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;

use farside_datatype::{Buffer, Cursor, Datatype, Layout, Primitive, copy};

/// Counts the bytes that each thread asks for.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: alloc::Layout) {
        // SAFETY: the caller's promise is passed on unchanged.
        unsafe { System.dealloc(block, layout) }
    }
}

fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

#[test]
fn ten_million_blocks_are_described_and_moved_in_a_few_kilobytes() {
    let blocks = 10_000_000;
    let (mut source, mut memory) = ([7_u8, 8].repeat(blocks), vec![0_u8; 3 * blocks]);
    let allocated = allocated_by(|| {
        let vector = |stride| {
            Datatype::vector(blocks, 1, stride, &Datatype::of(Primitive::Byte)).unwrap().commit()
        };
        let mut wire = Vec::new();
        vector(3).encode(&mut wire);
        let (to, from) = (Layout::decode(&wire).unwrap(), vector(2));
        let (dst, src) =
            (Buffer::new(memory.as_mut_ptr(), 1, &to), Buffer::new(source.as_mut_ptr(), 1, &from));
        // SAFETY: each vector spans less than its memory.
        unsafe { copy(dst, src, 0..blocks) };
    });
    assert!((1..4096).contains(&allocated), "{allocated} bytes");
    assert!(memory == [7, 0, 0].repeat(blocks));
}

#[test]
fn primitives_and_cursors_allocate_nothing() {
    let face = crate::commit("subarray([6, 6, 6, 6], [4, 4, 4, 1], [1, 1, 1, 1], c, f64)");
    let allocated = allocated_by(|| {
        assert_eq!(Datatype::of(Primitive::ShortInt).commit().size(), 6);
        assert_eq!(Cursor::at(&face, 2, 8).next_block(8), Some((2120, 8)));
    });
    assert_eq!(allocated, 0);
}

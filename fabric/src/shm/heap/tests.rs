use super::*;
use crate::shm::{Mappings, Process};

const MIB: usize = 1 << 20;

fn heap() -> Arc<Heap> {
    Heap::new(OnFork::Share).unwrap()
}

fn filled(heap: &Arc<Heap>, len: usize, byte: u8) -> Block {
    let mut block = heap.allocate(len, 1, Contents::Any).unwrap();
    bytes_of(&mut block).fill(byte);
    block
}

fn bytes_of(block: &mut Block) -> &mut [u8] {
    // SAFETY: the block has these bytes, and nobody else maps them.
    unsafe { std::slice::from_raw_parts_mut(block.base(), block.size()) }
}

/// The bytes of the heap's file that are in memory, and its length.
fn footprint(heap: &Heap) -> (usize, usize) {
    let status = rustix::fs::fstat(&heap.state().file).unwrap();
    (status.st_blocks as usize * 512, status.st_size as usize)
}

#[test]
fn random_blocks_are_aligned_apart_and_zeroed_on_request() {
    for seed in 0..4 {
        let (heap, mut rng) = (heap(), fastrand::Rng::with_seed(seed));
        let mut live = Vec::<(Block, u8)>::new();
        for step in 0..1500 {
            if rng.usize(..40) < live.len() {
                let (mut block, byte) = live.swap_remove(rng.usize(..live.len()));
                let expected = vec![byte; block.size()];
                assert!(*bytes_of(&mut block) == expected, "seed {seed}, step {step}");
                continue;
            }
            let (bits, align) = (rng.u32(1..23), 1 << rng.u32(..22).saturating_sub(rng.u32(..16)));
            let (len, zeros) = (rng.usize(..1 << bits), rng.bool());
            let contents = if zeros { Contents::Zeros } else { Contents::Any };
            let mut block = heap.allocate(len, align, contents).unwrap();
            assert!(block.size() >= len && block.base().addr().is_multiple_of(align.max(64)));
            let blank = vec![0; block.size()];
            assert!(!zeros || *bytes_of(&mut block) == blank, "seed {seed}, step {step}");
            let byte = rng.u8(1..);
            bytes_of(&mut block).fill(byte);
            live.push((block, byte));
        }
        live.clear();
        // A block that no spare can serve sends them all back.
        drop(heap.zeroed(MIB).unwrap());
        heap.state().release_dirty();
        assert!(heap.state().segments.is_empty() && heap.state().dirty_bytes == 0);
        assert_eq!(footprint(&heap).0, 0, "seed {seed}");
    }
}

#[test]
fn a_loop_gets_its_pages_again() {
    for len in [100, 256 << 10, MIB, 20 * MIB] {
        let heap = heap();
        drop(filled(&heap, len, 7));
        drop(filled(&heap, 64, 7));
        let mut again = heap.allocate(len, 1, Contents::Any).unwrap();
        assert_eq!(bytes_of(&mut again)[len - 1], 7, "{len} bytes");
    }
}

#[test]
fn freed_memory_goes_back_but_for_a_bounded_part() {
    for len in [1000, 300_000, 5 * MIB, 40 * MIB] {
        let heap = heap();
        let mut blocks: Vec<_> = (0..80 * MIB / len).map(|_| filled(&heap, len, 1)).collect();
        // A block that stays pins its own pages, and not its segment's.
        let survivors: Vec<_> = (0..8).map(|_| filled(&heap, 64, 1)).collect();
        blocks.clear();
        assert!(
            footprint(&heap).0 <= KEPT + SPARES * LARGEST_SPARE + MIB,
            "{:?} after {len} each",
            footprint(&heap)
        );
        drop(survivors);
    }
}

#[test]
fn untouched_memory_stays_untouched() {
    let heap = heap();
    for _ in 0..3 {
        drop((0..200).map(|index| heap.zeroed(PAGED << (index % 10)).unwrap()).collect::<Vec<_>>());
    }
    assert_eq!(footprint(&heap).0, 0);
}

#[test]
fn the_file_grows_with_what_is_held_at_once() {
    let heap = heap();
    for step in 1..2000 {
        drop(heap.zeroed(step * 50_000).unwrap());
    }
    assert!(footprint(&heap).1 < 200 * MIB, "{:?}", footprint(&heap));
}

#[test]
fn a_neighbour_sees_a_block_aligned_as_its_owner_does() {
    let (heap, mappings) = (heap(), Mappings::default());
    for align in [64, 8192, 2 * MIB, 1 << 30, 16384] {
        let mut block = heap.allocate(1000, align, Contents::Zeros).unwrap();
        bytes_of(&mut block)[999] = 5;
        let view = mappings.view(Process::this(), block.share()).unwrap();
        assert!([block.base(), view.base()].iter().all(|base| base.addr().is_multiple_of(align)));
        // SAFETY: the view has the block's bytes.
        assert_eq!(unsafe { view.base().add(999).read() }, 5);
    }
}

/// The flags of each mapping of the heap's file in this process.
fn mappings_of(heap: &Heap) -> Vec<String> {
    let inode = rustix::fs::fstat(&heap.state().file).unwrap().st_ino.to_string();
    let all = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = all.lines();
    let is_ours = |line: &str| {
        line.contains("/memfd:farside") && line.split_whitespace().nth(4) == Some(&inode)
    };
    std::iter::from_fn(|| {
        lines.find(|line| is_ours(line))?;
        lines.find(|line| line.starts_with("VmFlags:")).map(String::from)
    })
    .collect()
}

#[test]
fn a_neighbours_mappings_grow_with_the_logarithm_of_the_heap() {
    let kinds = [(300_000, 64), (3 * MIB, 64), (64 * MIB, 64), (MIB, 1 << 16), (MIB, 8 * MIB)];
    for (len, align) in kinds {
        let (heap, mappings) = (heap(), Mappings::default());
        let allocate =
            |index: usize| heap.allocate(len, [64, align][index % 2], Contents::Any).unwrap();
        let mut blocks: Vec<_> = (0..1024).map(allocate).collect();
        let (own, mut views) = (mappings_of(&heap).len(), Vec::new());
        for count in [16, 128, 1024] {
            let view = |block: &Block| mappings.view(Process::this(), block.share()).unwrap();
            views.extend(blocks[views.len()..count].iter().map(view));
            let added = mappings_of(&heap).len().saturating_sub(own);
            assert!(added <= 3 * count.ilog2() as usize, "{added} for {count} of {len} bytes");
        }
        for (index, (block, view)) in blocks.iter_mut().zip(&views).enumerate() {
            assert!(view.base().addr().is_multiple_of(block.align));
            bytes_of(block)[len - 8..len].copy_from_slice(&index.to_ne_bytes());
            // SAFETY: the view has the block's bytes.
            assert_eq!(unsafe { view.base().add(len - 8).cast::<usize>().read() }, index);
        }
    }
}

#[test]
fn a_span_holds_no_freed_memory_and_is_in_no_core_dump() {
    let (heap, mappings) = (heap(), Mappings::default());
    let blocks = [130, 40, 40].map(|mib| heap.zeroed(mib * MIB).unwrap());
    let [freed, _kept] =
        [1, 2].map(|at| mappings.view(Process::this(), blocks[at].share()).unwrap());
    // SAFETY: the view has the block's bytes.
    unsafe { freed.base().write_bytes(1, 40 * MIB) };
    drop((freed, blocks));
    assert_eq!(footprint(&heap).0, 0);
    assert!(matches!(&mappings_of(&heap)[..], [flags] if flags.contains(" dd")));
}

#[test]
fn a_neighbour_maps_a_loops_blocks_once() {
    let (heap, mappings) = (heap(), Mappings::default());
    let view =
        || mappings.view(Process::this(), heap.zeroed(4096).unwrap().share()).unwrap().base();
    let first = view();
    // This would take the address if that had been unmapped.
    let _other = filled(&self::heap(), 1, 1);
    assert_eq!(view(), first);
}

#[test]
fn impossible_requests_are_refused_and_leave_the_heap_usable() {
    let heap = heap();
    for (len, align) in [(usize::MAX, 1), (1 << 50, 1), (1, 1 << 63)] {
        let error = heap.allocate(len, align, Contents::Any).unwrap_err().to_string();
        assert!(error.contains(&format!("cannot allocate {len} bytes")), "{error}");
    }
    filled(&heap, 1, 1);
}

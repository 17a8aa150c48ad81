//! Copies counted, memory that runs out, pages, files, collectives and the safe API.

use std::sync::Arc;

use farside::raw::collective::{Allreduce, Terms};
use farside::raw::{self, Buffer, Comm, Hints, Need, Reduction, SendMode, Target, Window};
use farside::{
    Active, Datatype, ErrorClass, FileRoute, GpuBuffer, GpuMemory, Layout, Op, Primitive, Staging,
};
use farside_fabric::device::{self, pretend as test_device};
use fastrand::Rng;

use super::{DEVICE, MANAGED, has_real_gpu, like_hardware, on_any_gpu, pretend};
use crate::cases::mistakes::refused;
use crate::memory::{Host, Kind, Memory, noise};
use crate::support::{Job, all_gather};
use crate::window::PLAIN;

const CAPACITY: usize = 64 << 20;

fn alone(test: impl Fn(&Comm) + Sync) {
    on_any_gpu(Job::on_hosts(&[1]), test);
}

fn bytes(rank: u32, displacement: usize, count: usize) -> Target<'static> {
    Target { rank, displacement: displacement as isize, count, layout: Layout::bytes() }
}

fn part_of(window: &Window) -> Memory {
    // SAFETY: the tests use it only while they have the window.
    unsafe { Memory::borrowed(DEVICE, window.base(), window.size()) }
}

#[test]
fn regular_layouts_take_few_copies_and_leave_their_gaps() {
    const SIZE: usize = 1 << 20;
    let byte = Datatype::of(Primitive::Byte);
    let rows = |count, len, pitch, of: &Datatype| Datatype::hvector(count, len, pitch, of).unwrap();
    let fields = Datatype::hindexed(&[3, 8, 8], &[0, 8, 40], &byte).unwrap();
    // Each with the offset of its first byte, and the offsets of its bytes by a plain loop.
    let grid = |counts: [isize; 3], steps: [isize; 2]| -> Vec<isize> {
        let offset = |n: isize| {
            let row = n / counts[0];
            n % counts[0] + row % counts[1] * steps[0] + row / counts[1] * steps[1]
        };
        (0..counts.iter().product()).map(offset).collect()
    };
    let in_struct =
        |n: isize| [0..3, 8..16, 40..48].into_iter().flatten().map(move |at| 64 * n + at);
    let shapes = [
        ("face", rows(200, 1024, 4096, &byte), 0, grid([1024, 200, 1], [4096, 0])),
        ("column", rows(4000, 8, 200, &byte), 0, grid([8, 4000, 1], [200, 0])),
        ("box", rows(50, 1, 8192, &rows(60, 16, 64, &byte)), 0, grid([16, 60, 50], [64, 8192])),
        ("backwards", rows(4000, 8, -24, &byte), SIZE / 2, grid([8, 4000, 1], [-24, 0])),
        ("transpose", rows(60, 1, 8, &rows(60, 8, 480, &byte)), 0, grid([8, 60, 60], [480, 8])),
        ("structs", rows(1300, 1, 64, &fields), 0, (0..1300).flat_map(in_struct).collect()),
    ]
    .map(|(name, datatype, first, offsets)| (name, datatype.commit(), first, offsets));
    alone(|world| {
        let window = Window::allocate(world, SIZE, 1, &DEVICE.hints()).unwrap();
        let (part, rng) = (part_of(&window), &mut Rng::with_seed(1));
        let copies = || world.runtime().stats().device.copies;
        window.lock_all(PLAIN).unwrap();
        for (name, layout, first, offsets) in &shapes {
            for kind in [&Host as &dyn Kind, DEVICE] {
                let (mut expected, data) = (noise(rng, SIZE), noise(rng, offsets.len()));
                part.write(0, &expected);
                for (&offset, &value) in offsets.iter().zip(&data) {
                    expected[first.wrapping_add_signed(offset)] = value;
                }
                let (source, sink) =
                    (Memory::holding(kind, &data), Memory::holding(kind, &noise(rng, data.len())));
                let (target, before) =
                    (Target { count: 1, layout, ..bytes(0, *first, 0) }, copies());
                // SAFETY: both buffers outlast the flushes.
                unsafe {
                    window.put(Buffer::bytes(source.address(0), data.len()), target).unwrap();
                    window.flush_all().unwrap();
                    window.get(Buffer::bytes(sink.address(0), data.len()), target).unwrap();
                    window.flush_all().unwrap();
                }
                part.expect(&expected, |_| format!("a put of a {name}"));
                sink.expect(&data, |_| format!("a get of a {name}"));
                let taken = copies() - before;
                assert!(
                    (2..=8).contains(&taken),
                    "a put and a get of a {name} took {taken} copies"
                );
            }
        }
        window.unlock_all().unwrap();
        window.free().unwrap();
    });
}

/// A neighbour reads the part through its handle, so its owner must have waited.
#[test]
fn a_copy_of_the_programs_lands_before_a_peer_may_read_it() {
    pretend(Job::on_hosts(&[2]), "", |world| {
        let window = Window::allocate(world, 1, 1, &DEVICE.hints()).unwrap();
        let (rank, sink) = (world.rank(), Memory::holding(&Host, &[0]));
        // SAFETY: the sink outlasts the epochs.
        let get = || unsafe { window.get(Buffer::bytes(sink.address(0), 1), bytes(0, 0, 1)) };
        for value in 1..=3 {
            let copy = || test_device::copy_late(window.base().addr(), &[value]);
            window.lock_all(PLAIN).unwrap();
            (rank == 0).then(copy);
            match value {
                1 => window.sync(),
                2 => window.unlock_all().and_then(|()| window.lock_all(PLAIN)),
                _ => window.unlock_all().and_then(|()| window.fence(PLAIN)),
            }
            .unwrap();
            world.barrier().unwrap();
            (rank == 1).then(get).transpose().unwrap();
            if value < 3 { window.unlock_all() } else { window.fence(PLAIN) }.unwrap();
            assert!(rank == 0 || sink.read(0, 1) == [value]);
            world.barrier().unwrap();
        }
        window.free().unwrap();
    });
}

/// Returns how many copies this rank's driver made while 1 MiB went to the peer and came back.
fn copies_for_a_round_trip(world: &Comm, size: usize) -> u64 {
    const LEN: usize = 1 << 20;
    let window = Window::allocate(world, size, 1, &DEVICE.hints()).unwrap();
    let data = noise(&mut Rng::with_seed(4), LEN);
    let (source, sink) = (Memory::holding(DEVICE, &data), Memory::holding(DEVICE, &vec![0; LEN]));
    let (target, before) = (bytes(1 - world.rank(), 3, LEN), world.runtime().stats().device.copies);
    window.fence(PLAIN).unwrap();
    // SAFETY: both buffers outlast the fences.
    unsafe {
        window.put(Buffer::bytes(source.address(0), LEN), target).unwrap();
        window.fence(PLAIN).unwrap();
        window.get(Buffer::bytes(sink.address(0), LEN), target).unwrap();
    }
    window.fence(PLAIN).unwrap();
    let copies = world.runtime().stats().device.copies - before;
    sink.expect(&data, |_| "the get".into());
    assert!(part_of(&window).read(3, LEN) == data);
    window.free().unwrap();
    copies
}

#[test]
fn rdma_between_devices_takes_no_copy_unless_a_part_cannot_be_registered() {
    let config = raw::sim::Config { emulated: false, max_region: 2 << 20, ..Default::default() };
    pretend(Job::simulated(&[1, 1], config), ",rdma", |world| {
        let size_of_last = |size| if world.rank() == 1 { size } else { 2 << 20 };
        assert!(copies_for_a_round_trip(world, size_of_last(3 << 20)) > 0);
        assert_eq!(copies_for_a_round_trip(world, size_of_last(2 << 20)), 0);
    });
}

/// Passes 1 MiB between devices by a send, and then by a get from a dynamic window. Returns the copies that
/// this rank's driver made for each, and checks who used RDMA.
fn copies_for_a_send_and_a_lease(world: &Comm, by_rdma: bool) -> [u64; 2] {
    const LEN: usize = 1 << 20;
    let (data, runtime, peer) =
        (noise(&mut Rng::with_seed(5), LEN), world.runtime(), 1 - world.rank());
    let source = Memory::holding(DEVICE, &data);
    let copies_of = |transfer: &dyn Fn(Buffer<'_>)| {
        let sink = Memory::holding(DEVICE, &vec![0; LEN]);
        world.barrier().unwrap();
        let before = runtime.stats();
        world.barrier().unwrap();
        transfer(Buffer::bytes(sink.address(0), LEN));
        let after = runtime.stats();
        sink.expect(&data, |_| "the transfer".into());
        assert_eq!(after.rdma_out > before.rdma_out, by_rdma);
        after.device.copies - before.device.copies
    };
    let window = Window::create_dynamic(world, &Hints::new()).unwrap();
    let address = all_gather(world, source.address(0) as u64)[peer as usize] as isize;
    // SAFETY: the source outlasts the window, and each sink its transfer.
    let copies = unsafe {
        window.attach(source.address(0), LEN).unwrap();
        let send = |sink: Buffer<'_>| {
            let sent =
                world.send(Buffer::bytes(source.address(0), LEN), peer, 0, SendMode::Standard);
            for request in [world.recv(sink, Some(peer), Some(0)), sent] {
                runtime.wait(&"the exchange", &request.unwrap()).unwrap();
            }
        };
        let get = |sink: Buffer<'_>| {
            window.fence(PLAIN).unwrap();
            window.get(sink, Target { displacement: address, ..bytes(peer, 0, LEN) }).unwrap();
            window.fence(PLAIN).unwrap();
        };
        [copies_of(&send), copies_of(&get)]
    };
    window.detach(source.address(0)).and_then(|()| window.free()).unwrap();
    copies
}

#[test]
fn long_sends_and_dynamic_windows_between_devices_take_no_copy() {
    pretend(like_hardware(&[1, 1]), ",rdma", |world| {
        assert_eq!(copies_for_a_send_and_a_lease(world, true), [0, 0]);
    });
}

#[test]
fn long_sends_and_dynamic_windows_on_devices_that_no_nic_reaches_go_by_message() {
    pretend(like_hardware(&[1, 1]), "", |world| {
        assert!(!copies_for_a_send_and_a_lease(world, false).contains(&0));
    });
}

#[test]
fn one_datatype_may_name_host_and_device_memory() {
    alone(|_| {
        let parts =
            [DEVICE, &Host as &dyn Kind, MANAGED].map(|kind| Memory::holding(kind, &[0; 4]));
        let addresses = parts.each_ref().map(|memory| memory.address(1) as isize);
        let layout = Datatype::hindexed_block(2, &addresses, &Datatype::of(Primitive::Byte));
        let (layout, mut back) = (layout.unwrap().commit(), [0; 6]);
        let all = Buffer::new(std::ptr::null_mut(), 1, &layout);
        // SAFETY: the layout names two bytes of each part.
        unsafe {
            raw::unpack(all, 0, [1, 2, 3, 4, 5, 6].as_ptr(), 6);
            raw::pack(all, 0, back.as_mut_ptr(), 6);
        }
        assert_eq!(parts.map(|part| part.read(0, 4)), [[0, 1, 2, 0], [0, 3, 4, 0], [0, 5, 6, 0]]);
        assert_eq!(back, [1, 2, 3, 4, 5, 6]);
    });
}

#[test]
fn running_out_is_an_error_on_every_rank_and_leaks_nothing() {
    pretend(Job::on_hosts(&[2]), ",no-oversubscription", |world| {
        let (size, runtime) = (if world.rank() == 1 { CAPACITY + 1 } else { 8 }, world.runtime());
        let words = |reason: &str| [(CAPACITY + 1).to_string(), reason.into()];
        let make = |kind: &dyn Kind| Window::allocate(world, size, 1, &kind.hints());
        refused(make(DEVICE), ErrorClass::NoMemory, &words("bytes free"));
        refused(make(MANAGED), ErrorClass::NoMemory, &words("cannot be oversubscribed"));
        let all = runtime.alloc_mem_with(CAPACITY, &DEVICE.hints()).unwrap();
        refused(runtime.alloc_mem_with(1, &DEVICE.hints()), ErrorClass::NoMemory, &[]);
        // SAFETY: nothing has used it.
        unsafe { runtime.free_mem(all) }.unwrap();
        runtime.alloc_mem_with(1, &DEVICE.hints()).unwrap();
        let shared = Window::allocate_shared(world, 8, 1, &DEVICE.hints());
        refused(shared, ErrorClass::InfoValue, &["shared".into()]);
    });
}

#[test]
fn an_oversubscribed_window_follows_declarations() {
    let job = Job::on_hosts(&[2]).setting("FARSIDE_TEST_DEVICE", 1 << 20);
    job.run(|world| {
        const STEP: usize = 512 << 10;
        let mut hints = MANAGED.hints();
        let window = Window::allocate(world, 8 * STEP, 1, &hints).unwrap();
        let resident = |at| test_device::is_resident(window.base().addr() + at);
        assert!(test_device::is_mapped_remotely(window.base().addr()));
        let (peer, data) = (1 - world.rank(), noise(&mut Rng::with_seed(2), 8 * STEP));
        window.fence(PLAIN).unwrap();
        for at in (0..8 * STEP).step_by(STEP) {
            let step = bytes(peer, at, STEP);
            window.declare(step, Need::Soon).unwrap();
            // SAFETY: the data outlasts the fence.
            unsafe { window.put(Buffer::bytes(data[at..].as_ptr().cast_mut(), STEP), step) }
                .unwrap();
            window.fence(PLAIN).unwrap();
            assert!(resident(at) && resident(at + STEP - 1) && !resident((at + STEP) % (8 * STEP)));
            window.declare(bytes(world.rank(), at, STEP), Need::Done).unwrap();
            assert!(!resident(at));
            window.fence(PLAIN).unwrap();
        }
        part_of(&window).expect(&data, |_| "the window".into());
        let stats = world.runtime().stats();
        assert_eq!(stats.bytes_prefetched, 8 * STEP as u64);
        assert_eq!(stats.device.bytes_in, 8 * STEP as u64);
        assert_eq!(stats.device.estimated_bytes_migrated, 16 * STEP as u64);
        window.free().unwrap();

        hints.insert("farside_access".into(), "migrate".into());
        let window = Window::allocate(world, STEP, 1, &hints).unwrap();
        assert!(!test_device::is_mapped_remotely(window.base().addr()));
        window.free().unwrap();
    });
}

/// Reads a file into the peer's window and writes it back, and expects one of `routes` each time.
fn moves_files(world: &Comm, routes: &[FileRoute]) {
    const LEN: usize = (9 << 20) + 5;
    let folder = if has_real_gpu() { "." } else { env!("CARGO_TARGET_TMPDIR") };
    let folder = tempfile::tempdir_in(folder).unwrap();
    let (input, output) = (folder.path().join("in"), folder.path().join("out"));
    let data = noise(&mut Rng::with_seed(3), 3 + LEN);
    std::fs::write(&input, &data).unwrap();
    let window = Window::allocate(world, LEN + 2, 1, &DEVICE.hints()).unwrap();
    let target = bytes(1 - world.rank(), 1, LEN);
    window.fence(PLAIN).unwrap();
    let read = window.read_file(&input, 3, target).unwrap();
    window.fence(PLAIN).unwrap();
    let written = window.write_file(&output, 0, target).unwrap();
    window.fence(PLAIN).unwrap();
    for done in [read, written] {
        assert!(done.bytes == LEN && routes.contains(&done.route), "{done:?}");
    }
    part_of(&window).expect(&[&[0], &data[3..], &[0]].concat(), |_| "the window".into());
    assert!(std::fs::read(&output).unwrap() == data[3..]);
    window.free().unwrap();
}

#[test]
fn files_are_staged_without_a_library_for_storage() {
    let routes = [FileRoute::Staged(Staging::NoGpuLibrary)];
    pretend(Job::on_hosts(&[2]), "", |world| moves_files(world, &routes));
}

#[test]
fn a_library_for_storage_is_not_taken_to_be_direct() {
    let routes = [FileRoute::Unknown, FileRoute::Staged(Staging::NoDirectIo)];
    pretend(Job::on_hosts(&[2]), ",storage", |world| moves_files(world, &routes));
}

#[test]
fn files_arrive_whatever_library_is_installed() {
    let staged = [Staging::NoGpuLibrary, Staging::NoDirectIo, Staging::GpuLibraryRefused];
    let routes = [&staged.map(FileRoute::Staged)[..], &[FileRoute::Unknown]].concat();
    on_any_gpu(Job::on_hosts(&[2]), |world| moves_files(world, &routes));
}

#[test]
fn collectives_reduce_device_memory() {
    on_any_gpu(Job::on_hosts(&[3]), |world| {
        const COUNT: usize = 5000;
        let add = |left: *const u8, right: *mut u8, count: usize| {
            let (left, right) = (left.cast::<u64>(), right.cast::<u64>());
            // SAFETY: a reduction gives its function so many elements on each side.
            (0..count).for_each(|at| unsafe { *right.add(at) += *left.add(at) });
        };
        let times = |factor: u64| Vec::from_iter((0..COUNT as u64).map(|at| factor * at));
        for op in [Reduction::Predefined(Op::Sum), Reduction::User(Arc::new(add))] {
            let mine = Memory::holding_words(DEVICE, &times(1 + u64::from(world.rank())));
            let sum = Memory::holding_words(DEVICE, &times(0));
            let terms = Buffer::new(mine.address(0), COUNT, Layout::of(Primitive::U64));
            // SAFETY: both have so many words.
            let terms = unsafe { Terms::new(terms, sum.address(0), op) };
            world.run(&Allreduce(terms.unwrap())).unwrap();
            assert!(sum.read_words(0, COUNT) == times(6));
        }
    });
}

#[test]
fn the_safe_api_gives_no_slice_of_a_device() {
    alone(|world| {
        raw::run_on(world.runtime(), |world| {
            let mine = GpuBuffer::from_slice(GpuMemory::Device, &[1_u32, 2, 3])?;
            let mut fetched = GpuBuffer::zeroed(GpuMemory::Managed, 2)?;
            let builder = farside::Window::<u32, Active>::builder(world);
            let mut window = builder.on_gpu(GpuMemory::Device, 4)?;
            window.fence(|epoch| epoch.put(&mine, (0, 1)))?;
            window.fence(|epoch| epoch.accumulate(&mine, (0, 0), Op::Sum))?;
            window.fence(|epoch| epoch.get(&mut fetched, (0, 1)))?;
            assert_eq!(fetched.to_vec()?, [3, 5]);
            refused(fetched.copy_from_slice(&[1]), ErrorClass::Count, &[]);
            refused(window.local(), ErrorClass::RmaFlavor, &["gpu_part".into()]);
            assert!(device::locate(window.gpu_part()?.addr()).is_some());
            assert_eq!(window.into_vec()?, [1, 3, 5, 3]);
            Ok(())
        });
    });
}

#[test]
fn a_missing_driver_is_named() {
    Job::on_hosts(&[1]).run(|world| {
        for (vendor, library) in [("cuda", "libcuda.so.1"), ("rocm", "libamdhip64.so")] {
            let hints = Hints::from([("farside_memory".into(), format!("{vendor}:device"))]);
            let word = match device::vendors().find(|built| built.name == vendor) {
                Some(built) if built.driver().is_ok() => continue,
                Some(_) => library,
                None => "feature",
            };
            refused(Window::allocate(world, 8, 1, &hints), ErrorClass::Unsupported, &[word.into()]);
        }
    });
}

/// A library under the driver's name, which says that the page at 4096 is on device 3.
#[cfg(feature = "cuda")]
#[test]
fn a_driver_is_noticed_only_once_the_program_has_loaded_it() {
    use std::process::Command;

    const SOURCE: &str = "int cuPointerGetAttributes(int n, int *names, void **values, long at) {
        for (int i = 0; i < n && at >> 12 == 1; i++) switch (names[i]) {
            case 2: *(int *)values[i] = 2; break;
            case 9: *(int *)values[i] = 3; break;
            case 11: case 12: *(long *)values[i] = 4096;
        }
        return 0;
    }";
    if !crate::support::require(
        Command::new("cc").arg("--version").output().is_ok(),
        "a C compiler",
    ) {
        return;
    }
    let folder = format!("{}/pretend-cuda", env!("CARGO_TARGET_TMPDIR"));
    if !Job::is_running() {
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(format!("{folder}/cuda.c"), SOURCE).unwrap();
        let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so", "cuda.c"];
        assert!(Command::new("cc").args(flags).current_dir(&folder).status().unwrap().success());
    }
    Job::on_hosts(&[1]).setting("LD_LIBRARY_PATH", &folder).run(|world| {
        Window::allocate(world, 8, 1, &Hints::new()).unwrap().free().unwrap();
        assert!(!device::in_use() && device::locate(4100).is_none());
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
        // SAFETY: the library has no constructor.
        assert!(!unsafe { libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW) }.is_null());
        let found = device::locate(4100).unwrap();
        assert_eq!((found.device.index, found.allocation), (3, 4096..8192));
        assert!(device::locate(8192).is_none());
    });
}

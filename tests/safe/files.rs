//! File windows, and the declarations that page them.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use farside::raw::Simulation;
use farside::{Active, Comm, ErrorClass, FileRoute, Op, Passive, Staging, Target, Window};
use farside::{Datatype, Primitive};
use tempfile::TempDir;

use crate::support::require;
use crate::{Outcome, in_jobs, refused, ring};

const MIB: usize = 1 << 20;

/// A folder on the disk that has the build, since the system's own may be in memory.
pub fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn on_hosts(hosts: &[u32], test: impl Fn(&Comm) -> Outcome + Sync) {
    Simulation::new(hosts.to_vec()).run(|runtime, _| farside::raw::run_on(&runtime, &test));
}

#[test]
fn a_file_is_created_grown_and_kept_as_raw_bytes() {
    in_jobs(|world| {
        let ((previous, next), rank) = (ring(world), world.rank());
        let (folder, mine) = (folder(), [rank + 1]);
        let path = folder.path().join("part");
        let make = |len| Window::<u32, Active>::builder(world).file(&path, len);
        let stored = || bytemuck::pod_collect_to_vec::<u8, u32>(&fs::read(&path).unwrap());

        let mut window = make(2)?;
        window.fence(|epoch| epoch.put(&mine, (next, 1)))?;
        window.persist()?;
        assert_eq!(stored(), [0, previous + 1]);
        drop(window);

        let mut window = make(3)?;
        window.fence(|epoch| epoch.accumulate(&[10, 20], (next, 1), Op::Sum))?;
        window.free()?;
        assert_eq!(stored(), [0, previous + 11, 20]);

        for len in [0, 2] {
            assert_eq!(make(len)?.into_vec()?, [0, previous + 11][..len]);
        }
        assert_eq!(stored().len(), 3, "a longer file keeps its tail");
        Ok(())
    });
}

#[test]
fn only_the_rank_with_a_file_is_refused_a_slice() {
    in_jobs(|world| {
        let (folder, builder) = (folder(), Window::<u8, Active>::builder(world));
        let has_file = world.rank() == 0;
        let mut window = if has_file {
            builder.file(folder.path().join("part"), 1)
        } else {
            builder.allocate(1)
        }?;
        window.fence(|epoch| epoch.put(&[7], (ring(world).1, 0)))?;
        assert_eq!((window.local().is_err(), window.file_part().is_ok()), (has_file, has_file));
        assert_eq!(window.into_vec()?, [7]);
        Ok(())
    });
}

#[test]
fn a_bad_path_fails_on_all_ranks_and_leaves_the_other_files_as_they_were() {
    let folder = folder();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("short"), "kept").unwrap();
    fs::write(path("twice"), "kept").unwrap();
    let cases = [
        ([path("no/such"), path("new")], ErrorClass::Io, "No such file"),
        ([path("new"), path("")], ErrorClass::Io, "directory"),
        ([path("new"), "/dev/null".into()], ErrorClass::Io, "not a regular file"),
        ([path("twice"), path("./twice")], ErrorClass::Io, "backs another part"),
        ([path("new"), "".into()], ErrorClass::InfoValue, "farside_file"),
    ];
    for ([first, second], class, words) in cases {
        on_hosts(&[0, 0, 1], |world| {
            let path = [&path("short"), &first, &second][world.rank() as usize].clone();
            let error = Window::<u8, Active>::builder(world).file(path, 9000).unwrap_err();
            assert!(error.class() == class && error.to_string().contains(words), "{error}");
            Ok(())
        });
        assert_eq!(["short", "twice"].map(|name| fs::read(path(name)).unwrap()), [b"kept"; 2]);
        assert!(!path("new").exists());
    }
}

/// Runs `test` on a new file system of this kind and 1 MiB, which no other process can see.
fn on_small(kind: &str, test: impl Fn(&Path)) {
    const MOUNTED: &str = "TEST_MOUNTED_AT";
    if let Some(folder) = env::var_os(MOUNTED) {
        return test(folder.as_ref());
    }
    let folder = folder();
    let mounted = || {
        let script = format!("mount -t {kind} -o size=1m none \"${MOUNTED}\" && exec \"$@\"");
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &script, "sh"]).env(MOUNTED, folder.path());
        command
    };
    if require(mounted().arg("true").output().is_ok_and(|o| o.status.success()), "root to mount") {
        let (binary, this) = (env::current_exe().unwrap(), thread::current());
        let output =
            mounted().arg(binary).args(["--exact", this.name().unwrap()]).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}

#[test]
fn a_full_disk_is_an_error_when_the_window_is_made() {
    on_small("tmpfs", |folder| {
        let path = |rank: u32| folder.join(rank.to_string());
        let make =
            |world: &Comm, len| Window::<u8, Active>::builder(world).file(path(world.rank()), len);
        fs::write(path(0), "kept").unwrap();
        // Neither file fits, and then only one of them.
        for len in [2 * MIB, 600 << 10] {
            on_hosts(&[0, 0], |world| {
                assert_eq!(refused(make(world, len)), ErrorClass::NoSpace);
                Ok(())
            });
            assert!(fs::read(path(0)).unwrap() == b"kept" && !path(1).exists());
        }
        on_hosts(&[0], |world| {
            // A file of holes is long enough already, and still needs its blocks.
            fs::File::options().write(true).open(path(0))?.set_len(MIB as u64 / 2)?;
            let (mut window, ones) = (make(world, MIB / 2)?, vec![1; MIB / 2]);
            assert!(fs::write(path(1), vec![0; MIB]).is_err());
            window.fence(|epoch| epoch.put(&ones, (0, 0)))?;
            let write = window.fence(|epoch| epoch.write_file(path(2), 0, (0, 0), 9000));
            assert_eq!(refused(write), ErrorClass::NoSpace);
            assert!(window.into_vec()? == ones);
            Ok(())
        });
    });
}

#[test]
fn a_file_system_without_fallocate_or_direct_io_serves_too() {
    on_small("ramfs", |folder| {
        let path = folder.join("part");
        fs::write(&path, "kept").unwrap();
        on_hosts(&[0], |world| {
            let expected = Window::<u8, Active>::builder(world).file(&path, 9000)?.into_vec()?;
            assert!(expected.starts_with(b"kept\0") && fs::read(&path)? == expected);
            let mut window = Window::<u8, Active>::allocate(world, 9000)?;
            let read = window.fence(|epoch| epoch.read_file(&path, 0, (0, 0), 9000))?;
            assert_eq!(read.route, FileRoute::Staged(Staging::NoDirectIo));
            assert!(window.local()? == expected);
            Ok(())
        });
    });
}

/// Waits until exactly the quarters of `part` that are `wanted` are in memory.
fn await_residence(part: *mut [u8], wanted: [bool; 4]) {
    let (page, start) = (rustix::param::page_size(), Instant::now());
    let mut flags = vec![0; part.len() / page];
    loop {
        // SAFETY: the part is mapped, and there is a flag for each of its pages.
        assert_eq!(unsafe { libc::mincore(part.cast(), part.len(), flags.as_mut_ptr()) }, 0);
        let mut quarters = flags.chunks(flags.len() / 4).zip(wanted);
        if quarters.all(|(flags, wanted)| flags.iter().all(|flag| (flag & 1 == 1) == wanted)) {
            return;
        }
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "{wanted:?} never came about: {flags:?}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn declarations_from_any_rank_move_the_pages_and_keep_the_bytes() {
    const QUARTER: usize = 2 * MIB;
    let folder = folder();
    let is_on_disk = rustix::fs::statfs(folder.path()).unwrap().f_type != libc::TMPFS_MAGIC;
    if !require(is_on_disk, "a build folder on a disk") {
        return;
    }
    on_hosts(&[0, 0, 1], |world| {
        let (rank, path) = (world.rank(), folder.path().join(world.rank().to_string()));
        let len = if rank == 0 { 4 * QUARTER } else { 1 };
        let window = Window::<u8, Passive>::builder(world).file(&path, len)?;
        assert!(fs::metadata(&path)?.blocks() * 512 >= len as u64);
        let byte = Datatype::of(Primitive::Byte);
        let odd_quarters = Datatype::vector(2, QUARTER, 2 * QUARTER, &byte)?.commit();
        for declarer in 0..world.size() {
            let data = vec![declarer as u8 + 1; 4 * QUARTER];
            let expect = |wanted| {
                if rank == 0 {
                    await_residence(window.file_part()?, wanted);
                }
                world.barrier()
            };
            if rank == declarer {
                window.lock_shared(0, |epoch| epoch.put(&data, (0, 0)))?;
                window.done_with((0, 0), 4 * QUARTER)?;
            }
            world.barrier()?;
            expect([false; 4])?;
            if rank == declarer {
                window.will_need(Target::new(0, QUARTER).layout(1, &odd_quarters), 1)?;
            }
            expect([false, true, false, true])?;
            assert!(rank != 0 || fs::read(&path)? == data);
            world.barrier()?;
        }
        assert_eq!(window.stats().bytes_prefetched, if rank == 0 { 6 * QUARTER as u64 } else { 0 });
        Ok(())
    });
}

#[test]
fn a_declaration_on_any_window_is_checked_and_needs_no_epoch() {
    in_jobs(|world| {
        let (next, len) = (ring(world).1, |rank| 10 + rank as usize);
        let window =
            Window::<u16, Passive>::builder(world).migrate(4096).allocate(len(world.rank()))?;
        window.will_need((next, 0), len(next))?;
        window.done_with((next, 0), len(next))?;
        assert_eq!(refused(window.will_need((next, 1), len(next))), ErrorClass::RmaRange);
        assert_eq!(refused(window.done_with((next, 0), usize::MAX)), ErrorClass::Count);
        assert_eq!(refused(window.will_need((world.size(), 0), 1)), ErrorClass::Rank);
        assert_eq!(window.stats().bytes_prefetched, 0);
        let tiny = Window::<u16, Passive>::builder(world).migrate(4095).allocate(1);
        assert_eq!(refused(tiny), ErrorClass::InfoValue);
        Ok(())
    });
}

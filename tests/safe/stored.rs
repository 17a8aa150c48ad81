//! Transfers between files and windows, against plain reads and writes.

use std::fs;

use farside::{
    Active, Datatype, ErrorClass, FileRoute, Passive, Primitive, Staging, Target, Window,
};

use crate::files::folder;
use crate::{in_jobs, refused, ring};

/// More than the buffers of a staged transfer hold together.
const LONG: usize = (13 << 20) + 77;
const BLANK: u8 = 0xee;

/// Bytes that repeat only after a prime number of them.
fn noise(len: usize) -> Vec<u8> {
    let mut period = vec![0; 65_521];
    fastrand::Rng::with_seed(1).fill(&mut period);
    period.repeat(len.div_ceil(period.len()))[..len].to_vec()
}

#[test]
fn any_range_of_a_file_reaches_any_rank_and_comes_back() {
    let (folder, bytes) = (folder(), noise(LONG));
    let (source, copy) = (folder.path().join("source"), folder.path().join("copy"));
    fs::write(&source, &bytes).unwrap();
    // The offset in the file, that in the window, the length asked for, and whether blocks align.
    let cases = [
        (0, 0, LONG, true),
        (4099, 3, LONG, true),
        (1, 0, 5 << 20, false),
        (5, 5, 100, false),
        (LONG - 9, 64, 100, false),
        (LONG + 9, 0, 100, false),
    ];
    in_jobs(|world| {
        let (rank, last) = (world.rank(), world.size() - 1);
        // In the job of five, rank 1 is on the other host.
        let holder = if last == 4 { 1 } else { last };
        let len = if rank == holder { LONG + 64 } else { 0 };
        let mut window = Window::<u8, Active>::allocate(world, len)?;
        let mut total = 0;
        for (offset, start, asked, aligns) in cases {
            let found = &bytes[offset.min(LONG)..LONG.min(offset + asked)];
            window.local()?.fill(BLANK);
            let (at, target) = (offset as u64, (holder, start));
            let read = window.fence(|epoch| {
                (rank == 0).then(|| epoch.read_file(&source, at, target, asked)).transpose()
            })?;
            if rank == holder {
                let mut expected = vec![BLANK; len];
                expected[start..][..found.len()].copy_from_slice(found);
                assert!(window.local()? == expected, "from {offset}");
            }
            window.fence(|epoch| {
                let Some(read) = read else { return Ok(()) };
                assert_eq!(read.bytes, found.len());
                match read.route {
                    route if last == 4 => assert_eq!(route, FileRoute::Staged(Staging::Unmapped)),
                    FileRoute::Staged(Staging::NoDirectIo) => {}
                    FileRoute::Staged(why) => {
                        assert_eq!((why, aligns), (Staging::Misaligned, false))
                    }
                    _ => assert!(aligns),
                }
                let mut expected = vec![1; offset + found.len() + 3];
                fs::write(&copy, &expected).unwrap();
                let written = epoch.write_file(&copy, at, target, found.len())?;
                expected[offset..][..found.len()].copy_from_slice(found);
                assert!(written == read && fs::read(&copy).unwrap() == expected, "to {offset}");
                total += found.len() as u64;
                Ok(())
            })?;
        }
        assert_eq!(
            [window.stats().bytes_from_storage, window.stats().bytes_to_storage],
            [total; 2]
        );
        Ok(())
    });
}

#[test]
fn a_layout_spreads_a_short_file_and_gathers_it_again() {
    let (bytes, rows, row, pitch) = (noise((4 << 20) + 2500), 4300, 1000, 1003);
    let layout =
        Datatype::vector(rows, row, pitch, &Datatype::of(Primitive::Byte)).unwrap().commit();
    in_jobs(|world| {
        let (folder, next) = (folder(), ring(world).1);
        let path = |name| folder.path().join(name);
        fs::write(path("source"), &bytes)?;
        let window = Window::<u8, Passive>::builder(world).file(path("part"), 7 + rows * pitch)?;
        window.lock_shared(next, |epoch| {
            let target = Target::new(next, 7).layout(1, &layout);
            let read = epoch.read_file(path("source"), 0, target, 1)?;
            assert!(matches!(read.route, FileRoute::Staged(Staging::Gaps | Staging::Unmapped)));
            epoch.flush(next)?;
            let written = epoch.write_file(path("copy"), 0, target, 1)?;
            assert_eq!([read.bytes, written.bytes], [bytes.len(), rows * row]);
            Ok(())
        })?;
        let mut spread = vec![0; 7 + rows * pitch];
        for (index, row) in bytes.chunks(row).enumerate() {
            spread[7 + index * pitch..][..row.len()].copy_from_slice(row);
        }
        assert!(window.into_vec()? == spread && fs::read(path("copy"))?.starts_with(&bytes));
        Ok(())
    });
}

#[test]
fn a_refused_transfer_changes_neither_the_window_nor_the_file() {
    let (folder, bytes) = (folder(), noise(5 << 20));
    let path = |name| folder.path().join(name);
    fs::write(path("source"), &bytes).unwrap();
    in_jobs(|world| {
        let (next, len) = (ring(world).1, bytes.len());
        let fixed = Window::<u8, Passive>::allocate(world, len - 1)?;
        let dynamic = Window::<u8, Passive>::builder(world).dynamic()?;
        let mine = dynamic.attach(vec![0; len - 1])?;
        let mut addresses = Window::<usize, Active>::builder(world).over_vec(vec![mine])?;
        let mut address = [0];
        addresses.fence(|epoch| epoch.get(&mut address, (next, 0)))?;
        for (window, target) in [(&fixed, (next, 0)), (&dynamic, (next, address[0]))] {
            window.lock_shared(next, |epoch| {
                let read = |name, offset, len| epoch.read_file(path(name), offset, target, len);
                assert_eq!(refused(read("source", 0, len)), ErrorClass::RmaRange);
                assert_eq!(
                    refused(epoch.write_file(path("new"), 0, target, len)),
                    ErrorClass::RmaRange
                );
                assert_eq!(refused(read("new", 0, 1)), ErrorClass::Io);
                assert_eq!(refused(read("", 0, 1)), ErrorClass::Io);
                assert_eq!(refused(read("source", u64::MAX, 1)), ErrorClass::Argument);
                read("source", 0, 3)?;
                epoch.flush(next)?;
                let mut got = [9; 5];
                epoch.get_now(&mut got, target)?;
                assert_eq!(got, [bytes[0], bytes[1], bytes[2], 0, 0]);
                Ok(())
            })?;
        }
        Ok(())
    });
}

//! Random views and buffers on simulated hosts, against a vector that gets one byte at a time.
#![allow(unsafe_code)]

use std::path::Path;
use std::sync::mpsc;

use farside::raw::{Buffer, Comm, Hints, Simulation};
use farside::{Datatype, Primitive};
use farside_datatype::testing::{Generator, Sample};
use farside_io::{Direction, File, Form, Mode, Position, View, Whence};
use fastrand::Rng;

const UNTOUCHED: u8 = 0xEE;

/// One rank's side of one access.
struct Part {
    view: View,
    start: usize,
    /// The byte of the file that each byte of the stream has.
    offsets: Vec<usize>,
    memory: Sample,
}

/// A filetype that ascends, with the offsets of its bytes.
fn ascending(rng: &mut Rng) -> (Datatype, Vec<isize>) {
    let (longest, widest) = (1 << rng.usize(..8), 1 << rng.usize(..9));
    let (mut lens, mut starts, mut end) = (Vec::new(), Vec::new(), 0);
    for _ in 0..rng.usize(1..12) {
        starts.push(end + rng.isize(0..widest));
        lens.push(rng.isize(1..=longest));
        end = starts[starts.len() - 1] + lens[lens.len() - 1];
    }
    let blocks = Datatype::hindexed(&lens, &starts, &Datatype::of(Primitive::Byte)).unwrap();
    let offsets = starts.iter().zip(&lens).flat_map(|(&start, &len)| start..start + len);
    (Datatype::resized(0, end + rng.isize(0..widest), &blocks).unwrap(), offsets.collect())
}

/// Any filetype, even one that goes backwards or covers a byte twice.
fn disorderly(rng: &mut Rng) -> (Datatype, Vec<isize>) {
    let sample = Generator::new(rng.u64(..)).sample_of_len(rng.usize(1..100));
    let shift = -sample.span().start;
    let shifted = Datatype::hindexed(&[sample.count], &[shift], &sample.datatype).unwrap();
    let offsets = sample.offsets().into_iter().map(|offset| offset + shift).collect();
    (Datatype::resized(0, rng.isize(1..300), &shifted).unwrap(), offsets)
}

/// Where byte `at` of the stream lies among copies of a `filetype` whose bytes are at `tile`.
fn offset_in(filetype: &Datatype, tile: &[isize], at: usize) -> usize {
    at / tile.len() * filetype.extent() as usize + tile[at % tile.len()] as usize
}

impl Part {
    fn random(rng: &mut Rng) -> Self {
        let (filetype, tile) = if rng.usize(..5) == 0 { disorderly(rng) } else { ascending(rng) };
        let (displacement, start) = (rng.usize(..3000), rng.usize(..200));
        let memory = Generator::new(rng.u64(..)).max_len(2000).disjoint(true).sample();
        let offset = |at| displacement + offset_in(&filetype, &tile, at);
        let offsets = (start..start + memory.len()).map(offset).collect();
        Self {
            view: View::new(displacement, 1, filetype.commit()).unwrap(),
            start,
            offsets,
            memory,
        }
    }

    /// Its buffer, with the first of `bytes` as the start of its stream.
    fn buffer_with(&self, bytes: impl Iterator<Item = u8>) -> Vec<u8> {
        let mut buffer = vec![UNTOUCHED; self.memory.room()];
        self.memory.indices().into_iter().zip(bytes).for_each(|(at, byte)| buffer[at] = byte);
        buffer
    }

    fn transfer(&self, file: &File, form: Form, in_background: bool, buffer: &mut [u8]) -> usize {
        let access = file.prepare(form, Some(self.memory.len())).unwrap();
        let base = buffer.as_mut_ptr().wrapping_add(self.memory.base());
        let (layout, count) = (self.memory.layout.clone(), self.memory.count);
        if !in_background {
            // SAFETY: the buffer has room for the sample.
            return unsafe { file.run(access, Buffer::new(base, count, &layout)) }.unwrap();
        }
        let (address, (sender, outcome)) = (base.expose_provenance(), mpsc::channel());
        let job = move |access: farside_io::Access| {
            let base = std::ptr::with_exposed_provenance_mut(address);
            // SAFETY: as above, and this function waits for the outcome.
            sender.send(unsafe { access.run(Buffer::new(base, count, &layout)) }).unwrap();
        };
        file.start(access, job).unwrap();
        outcome.recv().unwrap().unwrap()
    }
}

/// Every rank draws the same numbers, and so keeps the same oracle.
fn play(comm: &Comm, path: &Path, seed: u64) {
    let mode = Mode { read: true, write: true, create: true, ..Mode::default() };
    let file = File::open(comm, path, mode, Some(&Hints::new())).unwrap();
    let (rng, mut oracle) = (&mut Rng::with_seed(seed), Vec::new());
    for step in 0..60 {
        let parts: Vec<_> = (0..comm.size()).map(|_| Part::random(rng)).collect();
        let mine = &parts[comm.rank() as usize];
        let hints = [("cb_buffer_size", 64 << rng.usize(..10)), ("cb_nodes", rng.usize(1..6))];
        let hints = hints.into_iter().map(|(key, value)| (key.into(), value.to_string())).collect();
        file.set_view(Some((&mine.view, 0, &hints))).unwrap();
        let direction = if rng.bool() { Direction::Read } else { Direction::Write };
        let (collective, in_background) = (rng.usize(..4) > 0, rng.bool());
        let form = Form { direction, position: Position::At(mine.start as i64), collective };
        let context = format!("seed {seed}, step {step}, rank {}, {form:?}", comm.rank());

        if direction == Direction::Write {
            // Ranks that cover one byte give it the same value.
            let value = |offset: usize| (offset % 251 + step) as u8 | 1;
            let mut buffer = mine.buffer_with(mine.offsets.iter().map(|&offset| value(offset)));
            assert_eq!(mine.transfer(&file, form, in_background, &mut buffer), mine.offsets.len());
            for &offset in parts.iter().flat_map(|part| &part.offsets) {
                oracle.resize(oracle.len().max(offset + 1), 0);
                oracle[offset] = value(offset);
            }
            comm.barrier().unwrap();
            assert!(std::fs::read(path).unwrap() == oracle, "{context}");
        } else {
            let found = || mine.offsets.iter().map_while(|&offset| oracle.get(offset).copied());
            let mut buffer = vec![UNTOUCHED; mine.memory.room()];
            assert_eq!(
                mine.transfer(&file, form, in_background, &mut buffer),
                found().count(),
                "{context}"
            );
            assert!(buffer == mine.buffer_with(found()), "{context}");
        }
        if rng.usize(..3) == 0 {
            oracle.truncate(rng.usize(..6000));
            file.set_size(oracle.len() as i64).unwrap();
        }
    }
    file.close().unwrap();
}

#[test]
fn every_access_moves_its_own_bytes_and_no_others() {
    let seeds = std::env::var("SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for (seed, hosts) in
        (0..seeds).zip([&[0][..], &[0, 0, 0], &[0, 1], &[0, 0, 1, 1, 2]].iter().cycle())
    {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        Simulation::new(hosts.to_vec()).run(|runtime, _| play(&Comm::world(&runtime), &path, seed));
    }
}

#[test]
fn the_end_of_a_file_is_the_first_unit_of_the_view_beyond_it() {
    let folder = tempfile::tempdir().unwrap();
    let mode = Mode { write: true, create: true, ..Mode::default() };
    Simulation::new(vec![0]).run(|runtime, _| {
        let (path, hints) = (folder.path().join("file"), Hints::new());
        let file = File::open(&Comm::world(&runtime), &path, mode, Some(&hints)).unwrap();
        let rng = &mut Rng::with_seed(1);
        for _ in 0..200 {
            let ((filetype, tile), displacement, size) =
                (ascending(rng), rng.usize(..500), rng.usize(..3000));
            let offset = |at| displacement + offset_in(&filetype, &tile, at);
            let view = View::new(displacement, 1, filetype.commit()).unwrap();
            file.set_view(Some((&view, 0, &hints))).unwrap();
            file.set_size(size as i64).unwrap();
            file.seek(0, Whence::End).unwrap();
            let end = (0..).find(|&at| offset(at) >= size).unwrap();
            assert_eq!((file.position(), file.offset_of(end as i64)), (Ok(end), Ok(offset(end))));
        }
        file.close().unwrap();
    });
}

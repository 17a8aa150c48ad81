//! The transfers, from the first rank. Each has its data checked after it is timed.
//!
//! A rank never holds more than a quarter of its share of the device's free memory, managed
//! memory included.
#![allow(unsafe_code)]

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use farside::raw::{self, Assert, Buffer, Comm, Hints, Target, Window};
use farside::{Datatype, Layout, Op, Primitive};
use farside_fabric::device::{self, Device, End, Grid};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const REPEATS: usize = 9;
const MAX_BYTES: usize = 256 << 20;
/// A halo face has rows of so many bytes, at twice that pitch.
const ROW: usize = 1 << 10;

/// One transfer, and the median rates in GB/s.
pub struct Row {
    pub name: String,
    pub farside: f64,
    pub driver: f64,
}

fn rate(len: usize, mut transfer: impl FnMut() -> Result<()>) -> Result<f64> {
    let time = |_| {
        let start = Instant::now();
        transfer().map(|()| start.elapsed())
    };
    let mut times = (0..REPEATS).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(len as f64 / times[REPEATS / 2].as_nanos() as f64)
}

struct Bench<'a> {
    world: &'a Comm,
    device: Device,
    len: usize,
    data: Vec<u8>,
}

fn memory_hint(kind: &str) -> Hints {
    Hints::from([("farside_memory".into(), kind.into())])
}

impl Bench<'_> {
    /// Lends `work` twice the data's length of a kind of memory.
    fn with_memory<T>(&self, kind: &str, work: impl FnOnce(*mut u8) -> Result<T>) -> Result<T> {
        let base = self.world.runtime().alloc_mem_with(2 * self.len, &memory_hint(kind))?;
        let result = work(base);
        // SAFETY: `work` has finished with it.
        unsafe { self.world.runtime().free_mem(base)? };
        result
    }

    /// The rate of the driver's own copy between new memory of two kinds.
    fn plain_copy(&self, to: &str, from: &str) -> Result<f64> {
        let (Device { driver, index }, len) = (self.device, self.len);
        let end = |base: *mut u8, kind| End {
            address: base.expose_provenance(),
            pitch: len,
            rows: 1,
            on_host: kind == "pinned",
        };
        self.with_memory(to, |sink| {
            self.with_memory(from, |source| {
                let (to, from) = (end(sink, to), end(source, from));
                let grid = Grid { to, from, width: len, height: 1, depth: 1 };
                // SAFETY: both have these bytes, and outlast the wait.
                rate(len, || Ok(unsafe { driver.copy(index, &grid) }.and(driver.wait(index))?))
            })
        })
    }

    /// Collective: the first rank times `transfer` to `target`, in a window of a kind of memory.
    fn row(
        &self,
        (to, from): (&str, &str),
        target: Target<'_>,
        transfer: impl Fn(&Window, Buffer<'_>) -> Result<String>,
    ) -> Result<Option<Row>> {
        let window = Window::allocate(self.world, 2 * self.len, 1, &memory_hint(to))?;
        let measure = |base| {
            let (origin, mut name) = (Buffer { base, ..as_buffer(target) }, String::new());
            // SAFETY: the memory has room for the target's layout.
            unsafe { raw::unpack(origin, 0, self.data.as_ptr(), self.len) };
            window.lock_all(Assert::default())?;
            let farside = rate(self.len, || {
                name = transfer(&window, origin)?;
                Ok(window.flush_all()?)
            })?;
            let mut found = vec![0; self.len];
            // SAFETY: the vector outlasts the epoch.
            unsafe { window.get(Buffer::bytes(found.as_mut_ptr(), self.len), target)? };
            window.unlock_all()?;
            assert!(found == self.data, "{name}: the data is wrong");
            Ok(Row { name, farside, driver: self.plain_copy(to, from)? })
        };
        let row = (self.world.rank() == 0).then(|| self.with_memory(from, measure)).transpose()?;
        window.free()?;
        Ok(row)
    }

    fn put(&self, shape: &str, kinds: (&str, &str), target: Target<'_>) -> Result<Option<Row>> {
        self.row(kinds, target, |window, origin| {
            // SAFETY: `row` flushes before it frees the origin.
            unsafe { window.put(origin, target)? };
            Ok(format!("{shape} put, {} to {} of rank {}", kinds.1, kinds.0, target.rank))
        })
    }
}

fn as_buffer(target: Target<'_>) -> Buffer<'_> {
    Buffer::new(std::ptr::null_mut(), target.count, target.layout)
}

/// Collective. Only the first rank gets rows.
pub fn all(world: &Comm, folder: &Path) -> Result<Vec<Row>> {
    let device = device::choose(None, None)?;
    let mut free = [device.driver.available(device.index)? as u64];
    world.allreduce_pod(&mut free, Op::Min)?;
    let len = MAX_BYTES.min(free[0] as usize / world.size() as usize / 32) / ROW * ROW;
    let can = device.driver.abilities(device.index)?;
    if world.rank() == 0 {
        println!("{device} ({}), {len} bytes in a transfer", can.name);
    }
    let data = (0..len).map(|at| (at % 251) as u8).collect();
    let bench = Bench { world, device, len, data };

    let face = Datatype::vector(len / ROW, ROW, 2 * ROW, &Datatype::of(Primitive::Byte))?.commit();
    let own = Target { rank: 0, displacement: 0, count: len, layout: Layout::bytes() };
    let block = Target { rank: world.size() - 1, ..own };
    let mut rows = vec![
        bench.put("contiguous", ("device", "device"), block)?,
        bench.put("contiguous", ("device", "pinned"), block)?,
        bench.put(
            "halo face",
            ("device", "device"),
            Target { count: 1, layout: &face, ..block },
        )?,
    ];
    if can.managed {
        rows.push(bench.put("contiguous", ("managed", "device"), own)?);
        rows.push(bench.put("contiguous", ("managed", "device"), block)?);
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    if world.rank() == 0 {
        file.write_all(&bench.data)?;
        file.as_file().sync_all()?;
    }
    rows.push(bench.row(("device", "pinned"), own, |window, _| {
        Ok(format!("file to device ({})", window.read_file(file.path(), 0, own)?.route))
    })?);
    Ok(rows.into_iter().flatten().collect())
}

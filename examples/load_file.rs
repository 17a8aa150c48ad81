//! Reads a file straight into a window: `load_file FILE`. Each rank takes an equal share of it.

use std::time::Instant;
use std::{env, fs};

use farside::{Active, Window};

/// Shares that start on a block of the file can be read with no copy.
const BLOCK: usize = 4096;

fn main() {
    farside::run(|world| {
        let path = env::args_os().nth(1).map_or_else(env::current_exe, |path| Ok(path.into()))?;
        let (rank, size) = (world.rank(), fs::metadata(&path)?.len() as usize);
        let share = size.div_ceil(world.size() as usize).next_multiple_of(BLOCK);
        let offset = rank as u64 * share as u64;
        let mut window = Window::<u8, Active>::allocate(world, share)?;

        // The first read also pays for the window's pages, which are allocated when first touched.
        for memory in ["new", "used"] {
            let start = Instant::now();
            let read = window.fence(|epoch| epoch.read_file(&path, offset, (rank, 0), share))?;
            let rate = read.bytes as f64 / start.elapsed().as_secs_f64() / 1e6;
            if rank == 0 {
                let (ranks, bytes, route) = (world.size(), read.bytes, read.route);
                println!(
                    "load_file: {ranks} ranks; rank 0 read {bytes} bytes into {memory} memory at \
                     {rate:.0} MB/s, {route}"
                );
            }
        }
        Ok(())
    });
}

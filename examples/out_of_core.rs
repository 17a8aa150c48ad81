//! Sweeps a window that lies in a file and may be far larger than memory.
//!
//! `out_of_core [MIB [declared|plain [FOLDER]]]` gives each rank a file of that size. Three sweeps
//! fill it, update it and check it, tile by tile in a scattered order. With declared access, the
//! next tile is read while this one is worked on, and a finished tile leaves memory at once.

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;
use std::{env, fs, process};

use farside::{Passive, Window};

const WORDS_PER_MIB: usize = (1 << 20) / size_of::<u64>();
const TILE: usize = 8 * WORDS_PER_MIB;
/// The words that are copied out of the window at a time.
const ROW: usize = 8192;
/// A prime, so that stepping by it visits every tile.
const STRIDE: usize = 2_147_483_647;

fn main() {
    farside::run(|world| {
        let mut arguments = env::args().skip(1);
        let mebibytes: usize = arguments.next().map_or(Ok(16), |size| size.parse())?;
        let declared = match arguments.next().as_deref() {
            None | Some("declared") => true,
            Some("plain") => false,
            Some(other) => return Err(format!("say declared or plain, not {other}").into()),
        };
        let folder = arguments.next().map_or_else(env::temp_dir, PathBuf::from);
        let path = folder.join(format!("out_of_core.{}.{}", process::id(), world.rank()));

        let tiles = (mebibytes * WORDS_PER_MIB).div_ceil(TILE);
        let window = Window::<u64, Passive>::builder(world).file(&path, tiles * TILE)?;
        // The window keeps the file for as long as it needs it.
        fs::remove_file(&path)?;

        let (start, array) =
            (Instant::now(), Array { window, rank: world.rank(), tiles, declared });
        array.sweep(|index, _| Some(first_value(index)))?;
        array.sweep(|_, word| Some(next_value(word)))?;
        let mut wrong = 0;
        array.sweep(|index, word| {
            wrong += usize::from(word != next_value(first_value(index)));
            None
        })?;
        let prefetched = array.window.stats().bytes_prefetched >> 20;
        array.window.free()?;
        assert_eq!(wrong, 0, "wrong words");

        if world.rank() == 0 {
            let (seconds, (faults, resident)) = (start.elapsed().as_secs_f64(), usage()?);
            println!(
                "out_of_core: {} ranks swept {} MiB each 3 times in {seconds:.2} s, 0 wrong; rank 0 \
                 had {faults} major faults, at most {resident} MiB resident, {prefetched} MiB prefetched",
                world.size(),
                tiles * TILE / WORDS_PER_MIB,
            );
        }
        Ok(())
    });
}

struct Array {
    window: Window<u64, Passive>,
    rank: u32,
    tiles: usize,
    declared: bool,
}

impl Array {
    /// Shows `visit` every word of this rank with its index, and stores what it returns.
    fn sweep(&self, mut visit: impl FnMut(usize, u64) -> Option<u64>) -> farside::Result<()> {
        let (rank, first_of) = (self.rank, |step| step * STRIDE % self.tiles * TILE);
        self.window.lock_shared(rank, |epoch| {
            let mut row = vec![0; ROW];
            for step in 0..self.tiles {
                if self.declared {
                    epoch.will_need((rank, first_of(step + 1)), TILE)?;
                }
                for start in (first_of(step)..).step_by(ROW).take(TILE / ROW) {
                    epoch.get_now(&mut row, (rank, start))?;
                    let mut changed = false;
                    for (index, word) in (start..).zip(&mut row) {
                        if let Some(new) = visit(index, *word) {
                            (*word, changed) = (new, true);
                        }
                    }
                    if changed {
                        epoch.put_now(&row, (rank, start))?;
                    }
                }
                if self.declared {
                    epoch.done_with((rank, first_of(step)), TILE)?;
                }
            }
            Ok(())
        })
    }
}

fn first_value(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn next_value(word: u64) -> u64 {
    word.rotate_left(17) ^ 0x5bd1_e995
}

/// This process's major faults, and the most MiB that it has had resident.
fn usage() -> Result<(u64, u64), Box<dyn Error>> {
    let (stat, status) =
        (fs::read_to_string("/proc/self/stat")?, fs::read_to_string("/proc/self/status")?);
    let word_after = |text: &str, mark, skip| -> Option<u64> {
        text.rsplit_once(mark)?.1.split_whitespace().nth(skip)?.parse().ok()
    };
    let both = word_after(&stat, ")", 9).zip(word_after(&status, "VmHWM:", 0).map(|kib| kib >> 10));
    Ok(both.ok_or("/proc has an unknown format")?)
}

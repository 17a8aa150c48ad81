//! A pipeline on notified puts: frames pass through the ranks in order, and each rank changes them.
//!
//! A rank's window is a ring of slots for its predecessor to fill. One counter says how many frames
//! have arrived in each slot, and another how many frames the successor has taken, so that no slot
//! is overwritten too soon. There is no barrier and no message to receive.

use farside::{Passive, Window};

const FRAME: usize = 1024;
const FRAMES: u64 = 100;
const SLOTS: u64 = 4;
/// The counters before this one belong to the slots. Puts may overtake each other, so one counter
/// for all slots would not say which had been filled.
const TAKEN: u32 = SLOTS as u32;

fn main() {
    farside::run(|world| {
        let (rank, last) = (world.rank(), world.size() - 1);
        let window = Window::<u64, Passive>::allocate(world, SLOTS as usize * FRAME)?;

        window.lock_all(|epoch| {
            for number in 0..FRAMES {
                let (slot, lap) = (number % SLOTS, number / SLOTS);
                let (counter, start) = (slot as u32, slot as usize * FRAME);

                let mut frame = [0; FRAME];
                if rank == 0 {
                    frame = source(number);
                } else {
                    window.notify_wait(counter, lap + 1)?;
                    epoch.get_now(&mut frame, (rank, start))?;
                    epoch.put_notify(&[], (rank - 1, 0), TAKEN)?;
                }

                frame = stage(frame, rank);

                if rank == last {
                    assert_eq!(frame, (0..=last).fold(source(number), stage), "in frame {number}");
                } else {
                    window.notify_wait(TAKEN, (number + 1).saturating_sub(SLOTS))?;
                    epoch.put_notify_now(&frame, (rank + 1, start), counter)?;
                }
            }
            Ok(())
        })?;

        if rank == last {
            println!("pipeline: {} ranks passed on {FRAMES} frames intact", world.size());
        }
        Ok(())
    });
}

fn source(number: u64) -> [u64; FRAME] {
    std::array::from_fn(|i| number << 32 | i as u64)
}

/// The work of one rank. No two stages commute.
fn stage(frame: [u64; FRAME], rank: u32) -> [u64; FRAME] {
    frame.map(|word| word.wrapping_mul(31).wrapping_add(rank.into()))
}

//! Repeats one 8-byte operation of the safe API, for `check` and `check-injected` to count its instructions.

use std::hint::black_box;

use farside::{Op, Passive, Result, Window};

/// The function that callgrind counts. Each turn of the loop costs a few instructions of its own.
#[inline(never)]
fn repeat(mut operation: impl FnMut(u32, usize) -> Result<()>) -> Result<()> {
    (0..10_000).try_for_each(|_| operation(black_box(0), black_box(1)))
}

/// The same for one operation.
#[inline(never)]
fn counted(operation: impl FnOnce() -> Result<()>) -> Result<()> {
    operation()
}

fn main() {
    let name = std::env::args().nth(1).expect("the name of an operation");
    farside::run(|world| {
        let window = Window::<f64, Passive>::allocate(world, 2)?;
        let (value, mut fetched) = ([1.0], vec![[0.0]; 10_000]);
        let mut sinks = fetched.iter_mut();
        window.lock_all(|epoch| match name.as_str() {
            "put" => repeat(|rank, at| epoch.put(black_box(&value), (rank, at))),
            "get" => repeat(|rank, at| epoch.get(sinks.next().expect("one each"), (rank, at))),
            "accumulate" => {
                repeat(|rank, at| epoch.accumulate(black_box(&value), (rank, at), Op::Sum))
            }
            "flush" => repeat(|rank, _| epoch.flush(rank)),
            "put+flush" => repeat(|rank, at| {
                epoch.put(black_box(&value), (rank, at))?;
                epoch.flush(rank)
            }),
            "injected" => (0..500).filter(|_| world.rank() == 0).try_for_each(|turn| {
                let put = || epoch.put(black_box(&value), (black_box(1), black_box(1)));
                if turn < 200 { put() } else { counted(put) }?;
                epoch.flush(1)?;
                // Under valgrind, the progress thread would otherwise get its turn inside the next put.
                std::thread::sleep(std::time::Duration::from_micros(50));
                Ok(())
            }),
            _ => panic!("there is no operation {name}"),
        })?;
        Ok(())
    });
}

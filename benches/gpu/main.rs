//! Times transfers in a GPU's memory beside the driver's plain copy of as many bytes.
//!
//! `farside run -n 2 PROGRAM [FOLDER]` runs it, with the file of the storage transfer in `FOLDER`.

mod measure;

use farside::raw::{Comm, Runtime};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let runtime = Runtime::start()?;
    let rows = measure::all(&Comm::world(&runtime), folder.as_deref().unwrap_or(".").as_ref())?;
    if runtime.rank() == 0 {
        println!("{:>12} {:>12} {:>6}  transfer", "Farside GB/s", "driver GB/s", "ratio");
    }
    for measure::Row { name, farside, driver } in rows {
        println!("{farside:12.2} {driver:12.2} {:5.0}%  {name}", 100.0 * farside / driver);
    }
    Ok(runtime.finish()?)
}

//! Reads a file that the user names, which may be a pipe or a device that never ends.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};

use super::os;
use super::pipe::Interest;

const MAX_BYTES: u64 = 64 << 20;

/// How long the writer of a pipe may take.
const PATIENCE: Duration = Duration::from_secs(3);

pub fn read(path: &Path) -> Result<Vec<u8>> {
    // Otherwise the opening of a FIFO waits for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(|error| anyhow!(os::describe(&error)))?;
    let (mut rest, mut bytes) = ((&file).take(MAX_BYTES + 1), Vec::new());
    let end = Instant::now() + PATIENCE;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        let mut interest = Interest::default();
        interest.readable(&file);
        if !interest.wait(left)?.has(&file) {
            continue;
        }
        match rest.read_to_end(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            Err(error) => bail!(os::describe(&error)),
            Ok(_) => ensure!(rest.limit() > 0, "it has more than {} MiB", MAX_BYTES >> 20),
        }
        return Ok(bytes);
    }
    bail!("it has not ended within {} s", PATIENCE.as_secs())
}

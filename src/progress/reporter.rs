//! The thread that gives the launcher this rank's counters and trace, once.
//!
//! It sleeps on their socket until the rank or the launcher ends that stream. So it also answers while the program
//! hangs or computes, and needs nothing that an aborting thread may hold but the engine's lock.

use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use farside_fabric::bootstrap::{Report, pmi};
use serde::Serialize;

use super::Runtime;
use crate::error::error;
use crate::memory::COUNTERS;
use crate::profile::times::Times;
use crate::{Result, Stats, background};

/// How long an aborting rank waits for its reports to be written.
const ABORT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize)]
struct RankStats<'a> {
    rank: u32,
    host: &'a str,
    #[serde(flatten)]
    stats: Stats,
    /// The NICs that are only for peers that no other reaches.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    spare_nics: Vec<String>,
    time: Times,
}

pub struct Reporter {
    socket: Arc<UnixStream>,
    is_finishing: Arc<AtomicBool>,
    thread: JoinHandle<io::Result<()>>,
}

impl Reporter {
    pub fn start(runtime: Runtime, socket: UnixStream) -> Result<Self> {
        let (socket, thread) = (Arc::new(socket), Builder::new().name("farside-reports".into()));
        let (stream, is_finishing) = (Stream(Arc::clone(&socket)), Arc::<AtomicBool>::default());
        let has_finished = Arc::clone(&is_finishing);
        let thread = background::spawn(thread, move || {
            io::copy(&mut &*stream.0, &mut io::sink())?;
            write(
                &runtime,
                has_finished.load(SeqCst),
                &mut BufWriter::with_capacity(64 << 10, &*stream.0),
            )
        });
        let thread = thread.map_err(|cause| error!(Other, "cannot start to report: {cause}"))?;
        Ok(Self { socket, is_finishing, thread })
    }

    /// Returns once the reports are written, in which the rank's last call has ended.
    pub fn deliver(self) -> Result<()> {
        self.is_finishing.store(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Read);
        let written = self.thread.join().unwrap_or_else(|_| Err(io::Error::other("a panic")));
        written.map_err(|cause| error!(Other, "cannot report to the launcher: {cause}"))
    }

    /// Has them written for a thread that may have the engine, and so may wait in vain.
    pub fn deliver_before_abort(self) {
        let _ = self.socket.shutdown(Shutdown::Read);
        let deadline = Instant::now() + ABORT_PATIENCE;
        while !self.thread.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Ends the stream however the thread ends. A forked child may have the socket open too.
struct Stream(Arc<UnixStream>);

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

fn write(runtime: &Runtime, has_finished: bool, out: &mut impl Write) -> io::Result<()> {
    let (rank, held) = (runtime.rank(), runtime.hold_engine());
    let stats = Stats { device: COUNTERS.read(), ..held.engine.stats() };
    let nics = |spare| {
        held.engine.rail_infos().iter().filter(move |it| it.spare == spare).map(|it| &it.nic)
    };
    let spare_nics = nics(true).filter(|&nic| nics(false).all(|it| it != nic)).cloned().collect();
    drop(held);
    let (time, timeline) =
        runtime.profile().expect("a rank that reports has a profile").report(has_finished);
    line(out, Report::Stats, &RankStats { rank, host: runtime.host(), stats, spare_nics, time })?;
    for event in timeline.iter().flat_map(|timeline| timeline.events(rank)) {
        line(out, Report::Trace, &event)?;
    }
    out.flush()
}

fn line(out: &mut impl Write, kind: Report, object: &impl Serialize) -> io::Result<()> {
    write!(out, "{} ", pmi::report_name(kind))?;
    serde_json::to_writer(&mut *out, object)?;
    out.write_all(b"\n")
}

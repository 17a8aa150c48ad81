//! What a rank knows about itself and its host. Any thread reads it without a lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use farside_fabric::bootstrap::Bootstrap;
use farside_fabric::shm::{Heap, Mailbox, Mappings, OnFork};

use super::alarm::Alarm;
use super::burst::Burst;
use super::deferred::OpenEpochs;
use super::lending::Lending;
use super::lock;
use crate::error::error;
use crate::settings::Settings;
use crate::{Error, Result};

const MAILBOX_KEY: &str = "mailbox";

/// A millisecond, unless so many `ranks` share so few `cpus` that timers alone would fill them.
pub fn tick(ranks: usize, cpus: usize) -> Duration {
    Duration::from_millis((ranks / (8 * cpus.max(1))).clamp(1, 500) as u64)
}

pub struct Node {
    pub rank: u32,
    pub size: u32,
    pub application: u32,
    pub host: String,
    /// The ranks on this host, ascending. A position in this list is a *seat*.
    pub neighbours: Vec<u32>,
    pub seat: usize,
    /// Whether the host has fewer cores than ranks.
    pub crowded: bool,
    /// How long a batch or an acknowledgement may be put off.
    pub tick: Duration,
    /// Whether the other ranks are threads of this process.
    pub simulated: bool,
    pub settings: Settings,
    /// For Farside's own use and for shared windows, and for what the program treats as malloc's.
    pub heap: Arc<Heap>,
    pub program_heap: Arc<Heap>,
    pub mappings: Mappings,
    pub lending: Mutex<Option<Lending>>,
    pub inbox: Arc<Mailbox>,
    mailboxes: Vec<OnceLock<Arc<Mailbox>>>,
    pub bootstrap: Mutex<Box<dyn Bootstrap>>,
    contexts: AtomicU64,
    failure: OnceLock<Error>,
    /// The core has work that no incoming message will trigger.
    pub busy: AtomicBool,
    /// The progress thread sleeps without a timer.
    pub dozing: AtomicBool,
    pub alarm: Alarm,
    /// The progress thread has left the timed work to whoever is polling.
    pub tick_due: AtomicBool,
    pub stopping: AtomicBool,
    /// The ranks on other hosts to which this one has no link, and which may yet connect to it.
    pub strangers: AtomicUsize,
    pub burst: Burst,
    pub epochs: OpenEpochs,
}

impl Node {
    /// Makes this rank's mailbox and publishes it. Neighbours find it after the next fence.
    pub fn new(mut bootstrap: Box<dyn Bootstrap>, settings: Settings) -> Result<Self> {
        let (rank, neighbours) = (bootstrap.rank(), bootstrap.neighbours().to_vec());
        let seat = neighbours.binary_search(&rank);
        let seat = seat.map_err(|_| error!(Other, "the launcher did not place rank {rank}"))?;
        let heap = Heap::new(OnFork::Share)?;
        let inbox = Arc::new(Mailbox::create(&heap, neighbours.len())?);
        bootstrap.put(MAILBOX_KEY, bytemuck::bytes_of(&inbox.address()))?;
        let mut mailboxes = vec![OnceLock::new(); neighbours.len()];
        mailboxes[seat] = OnceLock::from(Arc::clone(&inbox));
        let host = std::env::var("FARSIDE_JOB_HOST")
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned());
        let (size, cpus) = (bootstrap.size(), super::thread::job_cpus().count() as usize);
        Ok(Self {
            rank,
            size,
            application: bootstrap.application(),
            host,
            crowded: neighbours.len() > cpus,
            tick: tick(neighbours.len(), cpus),
            simulated: false,
            strangers: AtomicUsize::new(size as usize - neighbours.len()),
            epochs: OpenEpochs::new(neighbours.len() < size as usize),
            neighbours,
            seat,
            settings,
            heap,
            program_heap: Heap::new(OnFork::Copy)?,
            mappings: Mappings::default(),
            lending: Mutex::default(),
            inbox,
            mailboxes,
            bootstrap: Mutex::new(bootstrap),
            contexts: AtomicU64::new(0),
            failure: OnceLock::new(),
            busy: AtomicBool::new(false),
            dozing: AtomicBool::new(false),
            alarm: Alarm::new()?,
            tick_due: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            burst: Burst::default(),
        })
    }

    /// Whether some ranks of the job are on other hosts.
    #[inline]
    pub fn spans_hosts(&self) -> bool {
        self.neighbours.len() != self.size as usize
    }

    /// The seat of `rank`, if it is on this host.
    pub fn seat_of(&self, rank: u32) -> Option<usize> {
        self.neighbours.binary_search(&rank).ok()
    }

    /// The mailbox of the neighbour at `seat`, which is opened on first use.
    pub fn mailbox(&self, seat: usize) -> Result<&Arc<Mailbox>> {
        if let Some(mailbox) = self.mailboxes[seat].get() {
            return Ok(mailbox);
        }
        let rank = self.neighbours[seat];
        let address = lock(&self.bootstrap).get(rank, MAILBOX_KEY)?;
        let address = bytemuck::try_pod_read_unaligned(&address)
            .map_err(|_| error!(Other, "rank {rank} runs another version of Farside"))?;
        let mailbox = Mailbox::open(&self.mappings, address, self.neighbours.len())?;
        Ok(self.mailboxes[seat].get_or_init(|| Arc::new(mailbox)))
    }

    /// The rank above the low bits that count, so no agreement is needed.
    pub fn new_context(&self) -> u64 {
        let rank_bits = u32::BITS - self.size.leading_zeros();
        (u64::from(self.rank) << (u64::BITS - rank_bits))
            + 16
            + 4 * self.contexts.fetch_add(1, Relaxed)
    }

    /// Makes sure that the progress thread gets up within a tick.
    #[inline]
    pub fn rouse(&self) {
        if self.dozing.load(Relaxed) && self.dozing.swap(false, Relaxed) {
            // With rails, that thread must look at them soon anyway, and a late waking was seen to
            // leave it queued behind a computing thread.
            if self.spans_hosts() {
                self.inbox.wake_progress_thread()
            } else {
                self.alarm.set(self.tick)
            }
        }
    }

    /// The error that has stopped this rank's engine, if any.
    #[inline]
    pub fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Ends every wait, now and later, with `error`. The core must have been stopped first.
    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| error);
        self.inbox.wake_sleepers();
    }

    /// Tells the user of something that does not stop the job.
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let line = format!("farside: rank {} on {}: {message}\n", self.rank, self.host);
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
}

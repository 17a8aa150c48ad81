//! What a rank knows about itself and its host. Any thread reads it without a lock.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use farside_fabric::bootstrap::Bootstrap;
use farside_fabric::descriptors;
use farside_fabric::shm::{Bell, Boards, Heap, Mailbox, Mappings, OnFork};
use farside_fabric::stdio::{self, Listeners};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::lending::Lending;
use super::reporter::Reporter;
use super::wakeups::{Signals, Wakeups};
use crate::engine::{Contact, Surroundings};
use crate::error::{ensure, error};
use crate::link::Seat;
use crate::mutex::lock;
use crate::names::Names;
use crate::path::Card;
use crate::profile::Profile;
use crate::settings::Settings;
use crate::{Error, Result};

const MAILBOX_KEY: &str = "mailbox";
const CARDS_KEY: &str = "rails";
const SECRET_KEY: &str = "secret";
/// The ticks for which the progress thread's timer runs on after the last use.
const LINGER: u32 = 8;
/// A program may have taken every descriptor for a moment, so only so many checks in a row count.
const STARVED: u32 = 3;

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
    pub boards: Arc<Boards>,
    pub(super) hosts: OnceLock<Option<Arc<[u32]>>>,
    pub(super) lending: Mutex<Option<Lending>>,
    pub names: Arc<Names>,
    /// It has both or neither, as the launcher wants.
    pub profile: Option<Box<Profile>>,
    pub(super) reporter: Mutex<Option<Reporter>>,
    pub inbox: Arc<Mailbox>,
    mailboxes: Vec<OnceLock<Arc<Mailbox>>>,
    pub bootstrap: Mutex<Box<dyn Bootstrap>>,
    contexts: AtomicU64,
    failure: OnceLock<Error>,
    pub(super) wakeups: Wakeups,
    /// A timer that gets the progress thread up later, for less than it costs to wake it now.
    pub(super) alarm: OwnedFd,
    started: Instant,
    /// The ranks on other hosts to which this one has no link, and which may yet connect to it.
    strangers: AtomicUsize,
    /// Those of its rails. A simulated rank has none.
    pub(super) listeners: Option<Listeners>,
    /// The checks in a row at which a connection has lacked a descriptor.
    starved: AtomicU32,
}

impl Node {
    /// Makes this rank's mailbox and publishes it. Neighbours find it after the next fence. So many
    /// ranks are `sharing` the CPUs.
    pub fn new(
        mut bootstrap: Box<dyn Bootstrap>,
        settings: Settings,
        sharing: usize,
    ) -> Result<Self> {
        let (rank, neighbours) = (bootstrap.rank(), bootstrap.neighbours().to_vec());
        let seat = neighbours.binary_search(&rank);
        let seat = seat.map_err(|_| error!(Other, "the launcher did not place rank {rank}"))?;
        let heap = Heap::new(OnFork::Share)?;
        let inbox = Arc::new(Mailbox::create(&heap, neighbours.len())?);
        bootstrap.put(MAILBOX_KEY, bytemuck::bytes_of(&inbox.address()))?;
        let mut mailboxes = vec![OnceLock::new(); neighbours.len()];
        mailboxes[seat] = OnceLock::from(Arc::clone(&inbox));
        let (size, cpus) = (bootstrap.size(), super::thread::job_cpus().count() as usize);
        // A millisecond, unless timers alone would fill the CPUs. Their threads preempt those that do the work.
        let tick = Duration::from_millis((sharing / (4 * cpus.max(1))).clamp(1, 500) as u64);
        let alarm = time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        );
        Ok(Self {
            rank,
            size,
            application: bootstrap.application(),
            host: host_name(),
            crowded: neighbours.len() > cpus,
            tick,
            simulated: false,
            strangers: AtomicUsize::new(size as usize - neighbours.len()),
            listeners: None,
            starved: AtomicU32::new(0),
            neighbours,
            seat,
            settings,
            heap,
            program_heap: Heap::new(OnFork::Copy)?,
            mappings: Mappings::default(),
            boards: Arc::default(),
            hosts: OnceLock::new(),
            lending: Mutex::default(),
            names: Arc::default(),
            profile: None,
            reporter: Mutex::default(),
            inbox,
            mailboxes,
            bootstrap: Mutex::new(bootstrap),
            contexts: AtomicU64::new(0),
            failure: OnceLock::new(),
            wakeups: Wakeups::new(tick, LINGER),
            alarm: alarm.map_err(|cause| error!(Other, "cannot make a timer: {cause}"))?,
            started: Instant::now(),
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
        let address =
            bytemuck::try_pod_read_unaligned(&address).map_err(|_| other_version(rank))?;
        let mailbox = Mailbox::open(&self.mappings, address, self.neighbours.len())?;
        Ok(self.mailboxes[seat].get_or_init(|| Arc::new(mailbox)))
    }

    /// Publishes this rank's rails, waits for every rank to have done so, and returns the job's secret.
    pub(super) fn join_job(&self, cards: &[Card]) -> Result<u64> {
        let mut bootstrap = lock(&self.bootstrap);
        if !self.spans_hosts() {
            return Ok(bootstrap.fence().map(|()| 0)?);
        }
        bootstrap.put(CARDS_KEY, &serde_json::to_vec(cards).expect("cards are plain data"))?;
        if self.rank == 0 {
            let mut secret = [0; 8];
            rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())
                .map_err(|cause| error!(Other, "cannot draw the job's secret: {cause}"))?;
            bootstrap.put(SECRET_KEY, &secret)?;
        }
        bootstrap.fence()?;
        bootstrap
            .get(0, SECRET_KEY)?
            .try_into()
            .map(u64::from_ne_bytes)
            .map_err(|_| other_version(0))
    }

    /// Fetches what `rank` has published about its rails.
    pub fn cards(&self, rank: u32) -> Result<Vec<Card>> {
        serde_json::from_slice(&lock(&self.bootstrap).get(rank, CARDS_KEY)?)
            .map_err(|_| other_version(rank))
    }

    /// The rank above the low bits that count, so no agreement is needed.
    pub fn new_context(&self) -> u64 {
        let rank_bits = u32::BITS - self.size.leading_zeros();
        (u64::from(self.rank) << (u64::BITS - rank_bits))
            + 16
            + 4 * self.contexts.fetch_add(1, Relaxed)
    }

    /// The communicator or window with this `context` is gone.
    pub fn forget(&self, context: u64) {
        self.profile.iter().for_each(|profile| profile.retire(context));
        self.names.forget(context);
    }

    /// The time on a steady clock.
    #[inline]
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Any poll of a rail may accept a connection, which must not get a standard stream's number.
    #[inline(always)]
    pub(super) fn prepare_for_connections(&self) {
        if self.strangers.load(Relaxed) > 0 {
            stdio::occupy_closed();
        }
    }

    /// The error that has stopped this rank's engine, if any.
    #[inline]
    pub fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Ends every wait, now and later, with the engine's `failure`. The caller wakes the sleepers.
    pub(super) fn fail(&self, failure: &Error) {
        self.failure.get_or_init(|| failure.clone());
    }
}

/// The launcher's name for this host, or else its own.
pub(super) fn host_name() -> String {
    std::env::var("FARSIDE_JOB_HOST")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned())
}

fn other_version(rank: u32) -> Error {
    error!(Other, "rank {rank} runs another version of Farside")
}

impl Surroundings for Node {
    fn wall_clock(&self) -> Duration {
        crate::part::wall_clock()
    }

    fn look_up(&self, rank: u32) -> Result<Contact> {
        let seat =
            |index| self.mailbox(index).map(|mailbox| Seat { mailbox: Arc::clone(mailbox), index });
        let contact = match self.seat_of(rank) {
            Some(theirs) => Contact::Neighbour(seat(self.seat)?, seat(theirs)?),
            None => Contact::Remote(self.cards(rank)?),
        };
        self.prepare_for_connections();
        Ok(contact)
    }

    fn met_remote(&self) {
        self.strangers.fetch_sub(1, Relaxed);
    }

    fn lock_was_taken(&self, window: u64, rank: u32) {
        self.profile.iter().for_each(|profile| profile.note_queued(window, rank));
    }

    fn check_descriptors(&self, is_unanswered: bool) -> Result<()> {
        let Some(listeners) = &self.listeners else { return Ok(()) };
        match descriptors::keep_some_free() {
            Err(cause) if is_unanswered || listeners.has_connection_waiting() => {
                let is_starved = self.starved.fetch_add(1, Relaxed) + 1 >= STARVED;
                ensure!(
                    !is_starved,
                    Other,
                    "rank {} cannot connect to its peers: {cause}",
                    self.rank
                );
            }
            _ => self.starved.store(0, Relaxed),
        }
        Ok(())
    }

    fn warn(&self, message: std::fmt::Arguments<'_>) {
        let line = format!("farside: rank {} on {}: {message}\n", self.rank, self.host);
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
}

impl Signals for Node {
    #[inline(always)]
    fn bell(&self) -> &Bell {
        self.inbox.bell()
    }

    #[inline(always)]
    fn has_letter(&self) -> bool {
        self.inbox.has_letter()
    }

    #[inline(always)]
    fn has_rails(&self) -> bool {
        self.spans_hosts()
    }

    fn summon(&self) {
        self.inbox.summon();
    }

    fn wake_thread(&self) {
        self.inbox.wake_progress_thread();
    }

    #[cold]
    fn set_alarm(&self) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: self.tick.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once)
            .expect("it is a timer");
    }

    fn sleep(&self, announced: u32, limit: Duration) {
        self.inbox.sleep(announced, limit);
    }
}

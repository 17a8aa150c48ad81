//! The launcher's connections to the agents, one for each host.
//!
//! Each has a [`Carrier`] of its own, except that the hosts of a [step](super::step) share one.

use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::carrier::{self, Carrier};
use super::job::Job;
use super::pipe::{CHUNK, Inbox, Interest, Ready};
use super::protocol::{self, Event, GREETING, Order, Seat, VERSION};
use super::step;

/// An agent is told of its written output once there is this much, since every host of a step hears it.
const RECEIPT: usize = 64 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Connecting,
    Running,
    /// The agent has said that no process of the job is left.
    Done,
    Closed,
}

/// How the way to a host has ended.
pub struct Hangup {
    pub status: u8,
    pub why: String,
    /// How many other hosts went with it.
    pub others: usize,
}

#[derive(Default)]
struct Connection {
    route: usize,
    phase: Phase,
    /// For how long the launcher has listened in vain.
    silence: Duration,
    events: Inbox,
    /// The bytes of output that have been written, and that the agent has not been told of.
    printed: usize,
    hangup: Option<Hangup>,
}

/// A carrier, and the hosts behind it.
struct Route {
    carrier: Carrier,
    seats: Vec<Seat>,
    is_step: bool,
    is_open: bool,
    ended: Option<ExitStatus>,
}

pub struct Connections {
    /// In the order of the job's hosts.
    hosts: Vec<Connection>,
    routes: Vec<Route>,
}

impl Connections {
    /// Starts the agents, and through them the ranks.
    pub fn open(job: &Job) -> Result<Self> {
        let rsh = job.rsh.as_deref();
        let hosts = job.hosts.iter().map(|_| Connection::default()).collect();
        let mut all = Self { hosts, routes: Vec::new() };
        let members = if rsh.is_none() { step::members(&job.hosts) } else { Vec::new() };
        for (index, host) in job.hosts.iter().enumerate() {
            if members.binary_search_by_key(&index, |(index, _)| *index).is_err() {
                let carrier = Carrier::start(carrier::command(host, rsh)?, host.local);
                let carrier = carrier.with_context(|| format!("cannot reach {}", host.name))?;
                all.add(job, carrier, vec![job.seat(index, host.name.clone())], false);
            }
        }
        if !members.is_empty() {
            let seats: Vec<_> = members.into_iter().map(|(at, node)| job.seat(at, node)).collect();
            let carrier = Carrier::start(step::command(&seats)?, false);
            all.add(job, carrier.context("cannot start a step of the allocation")?, seats, true);
        }
        Ok(all)
    }

    fn add(&mut self, job: &Job, mut carrier: Carrier, seats: Vec<Seat>, is_step: bool) {
        seats.iter().for_each(|seat| self.hosts[seat.index].route = self.routes.len());
        protocol::send(&mut carrier.orders, &Order::Start(Box::new(job.setup()), seats.clone()));
        carrier.orders.flush();
        self.routes.push(Route { carrier, seats, is_step, is_open: true, ended: None });
    }

    pub fn phase(&self, host: usize) -> Phase {
        self.hosts[host].phase
    }

    pub fn any_in(&self, phases: &[Phase]) -> bool {
        self.hosts.iter().any(|host| phases.contains(&host.phase))
    }

    pub fn silence(&self, host: usize) -> Duration {
        self.hosts[host].silence
    }

    /// The other hosts of a step get the order too.
    pub fn send(&mut self, host: usize, order: &Order) {
        protocol::send(&mut self.routes[self.hosts[host].route].carrier.orders, order);
    }

    pub fn broadcast(&mut self, order: &Order) {
        let frame = protocol::frame(order);
        self.routes.iter_mut().for_each(|route| route.carrier.orders.push(&frame));
    }

    /// Notes that `length` bytes of a host's output have been written.
    pub fn printed(&mut self, host: usize, length: usize) {
        self.hosts[host].printed += length;
        if self.hosts[host].printed >= RECEIPT {
            let length = std::mem::take(&mut self.hosts[host].printed);
            self.send(host, &Order::Printed { host, length });
        }
    }

    pub fn watch<'a>(&'a self, interest: &mut Interest<'a>) {
        self.routes.iter().for_each(|route| route.carrier.watch(interest));
    }

    /// Takes in what has arrived while the launcher `listened`.
    pub fn read(&mut self, ready: &Ready, listened: Duration, child_ended: bool) {
        self.hosts.iter_mut().for_each(|host| host.silence += listened);
        for route in self.routes.iter_mut().filter(|route| route.is_open) {
            route.carrier.read(ready);
            if child_ended {
                route.ended = route.carrier.reap();
            }
            route.deal_errors(&mut self.hosts);
            route.deal_output(&mut self.hosts);
        }
    }

    pub fn next_event(&mut self, host: usize) -> Result<Option<Event>> {
        let Connection { route, phase, events, .. } = &mut self.hosts[host];
        while *phase == Phase::Connecting {
            let Some(line) = events.take_line() else {
                ensure!(events.bytes().len() < CHUNK, "the login shell prints without end");
                return Ok(None);
            };
            let line = String::from_utf8_lossy(line).into_owned();
            if let Some(version) = line.strip_prefix(GREETING) {
                let version = version.trim_end_matches('\n');
                ensure!(version == VERSION, "it runs Farside {version:?}, not {VERSION:?}");
                *phase = Phase::Running;
            } else if !line.trim().is_empty() {
                self.routes[*route].carrier.remark(line.as_bytes());
            }
        }
        if *phase != Phase::Running {
            return Ok(None);
        }
        let event = protocol::receive(events).context("its messages are garbled")?;
        if let Some(Event::Done) = event {
            *phase = Phase::Done;
        }
        Ok(event)
    }

    /// How the way to `host` has ended, if it has. Its last events come first.
    pub fn hangup(&mut self, host: usize) -> Option<Hangup> {
        let Connection { route, phase, hangup, .. } = &mut self.hosts[host];
        let Route { carrier, seats, ended, .. } = &mut self.routes[*route];
        hangup.take().or_else(|| {
            let status = (*ended)?;
            // An explanation uses up the carrier's last line.
            let (status, why) =
                if *phase == Phase::Done { Default::default() } else { carrier.explain(status) };
            Some(Hangup { status, why, others: seats.len() - 1 })
        })
    }

    /// Stops listening to `host`.
    pub fn close(&mut self, host: usize) {
        self.hosts[host].phase = Phase::Closed;
    }

    /// Sends the orders, hangs up on carriers that are of no more use, and returns what the carriers
    /// have said. That is held back until their agents have started, since it may turn out to be
    /// the cause of a failure.
    pub fn flush(&mut self) -> Vec<Vec<u8>> {
        let mut remarks = Vec::new();
        for Route { carrier, seats, is_open, .. } in &mut self.routes {
            let any_in = |phases: &[Phase]| {
                seats.iter().any(|seat| phases.contains(&self.hosts[seat.index].phase))
            };
            carrier.orders.flush();
            if !any_in(&[Phase::Connecting]) {
                remarks.push(carrier.take_remarks());
            }
            if !any_in(&[Phase::Connecting, Phase::Running]) {
                // `srun` ends only after its input.
                carrier.orders.close();
                if !any_in(&[Phase::Done]) && std::mem::take(is_open) {
                    carrier.close();
                }
            }
        }
        remarks
    }
}

impl Route {
    fn deal_output(&mut self, hosts: &mut [Connection]) {
        let mut give = |host: usize, bytes: &[u8]| {
            let listens = |host: &&mut Connection| host.phase != Phase::Closed;
            if let Some(host) = hosts.get_mut(host).filter(listens) {
                host.silence = Duration::ZERO;
                host.events.feed(bytes);
            }
        };
        if self.is_step {
            while let Some(line) = self.carrier.output.take_line().map(<[u8]>::to_vec) {
                match step::unwrap(&line) {
                    Some((host, bytes)) => give(host, &bytes),
                    None => self.carrier.remark(&line),
                }
            }
        } else if let length @ 1.. = self.carrier.output.bytes().len() {
            give(self.seats[0].index, self.carrier.output.take(length));
        }
    }

    /// `srun` outlives a task that fails, and only tells of it.
    fn deal_errors(&mut self, hosts: &mut [Connection]) {
        while let Some(line) = self.carrier.next_error() {
            let text = String::from_utf8_lossy(&line);
            let failed = step::failed_tasks(&text).filter(|_| self.is_step);
            let (nodes, how) = failed.unwrap_or_default();
            let seats: Vec<_> = self.seats.iter().filter(|it| nodes.contains(&it.node)).collect();
            for seat in &seats {
                let why = format!("srun says of its agent: {how}");
                hosts[seat.index].hangup = Some(Hangup { status: 1, why, others: seats.len() - 1 });
            }
            if seats.is_empty() {
                self.carrier.remark(&line);
            }
        }
    }
}

//! The launcher's agent on one host: it starts the ranks, serves them PMI and forwards their output.
//!
//! However it returns, it first kills every process that descends from it. It never gives up on a
//! launcher that is merely silent, since that one may be suspended.

mod cores;
mod family;
mod link;
mod output;
mod pmi;
mod rank;
mod reports;

use std::process::ExitCode;
use std::time::Instant;
use std::{env, io};

use anyhow::{Result, ensure};
use libc::SIGTERM;
use rustix::process::Signal;

use self::family::Family;
use self::link::Link;
use self::output::Window;
use self::rank::Rank;
use self::reports::Collection;
use super::os::{self, Signals};
use super::pipe::{Interest, Outbox, Ready};
use super::protocol::{self, Ending, Event, GRACE, Order, Setup, VERSION};
use crate::table;

/// With this many bytes waiting for the launcher, the agent takes no more requests from its ranks.
const MAX_BACKLOG: usize = 4 << 20;

/// Serves the launcher at the other end of standard input and output.
pub fn alone() -> Result<ExitCode> {
    serve(false)
}

/// The same, through streams that all agents of a [step](super::step) share.
pub fn in_step() -> Result<ExitCode> {
    let theirs = env::args().nth(2).unwrap_or_default();
    ensure!(theirs == VERSION, "this host runs Farside {VERSION:?}, not {theirs:?}");
    serve(true)
}

fn serve(in_step: bool) -> Result<ExitCode> {
    let family = Family::found()?;
    let (signals, _) = os::catch_signals()?;
    let mut link = Link::open(in_step)?;
    let Some(setup) = link.await_setup()? else {
        return Ok(ExitCode::FAILURE);
    };
    let mut agent = Agent {
        pmi: pmi::Server::new(&setup),
        setup: &setup,
        link,
        signals,
        family,
        ranks: Vec::new(),
        input: None,
        window: Window::default(),
        collection: None,
        kill_at: None,
        next_heartbeat: Instant::now(),
    };
    if let Err(failure) = agent.start() {
        agent.fail(failure);
    }
    agent.obey_orders()?;
    while agent.link.is_up() && !agent.is_over() {
        agent.turn()?;
    }
    agent.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// Why the agent cannot go on: the job's status, and a message.
type Failure = (u8, String);

struct Agent<'a> {
    setup: &'a Setup,
    link: Link,
    signals: Signals,
    family: Family,
    ranks: Vec<Rank>,
    pmi: pmi::Server<'a>,
    /// The standard input of rank 0, if it runs here.
    input: Option<Outbox>,
    window: Window,
    collection: Option<Collection>,
    /// When the processes that are left will be killed.
    kill_at: Option<Instant>,
    next_heartbeat: Instant,
}

impl Agent<'_> {
    fn start(&mut self) -> Result<(), Failure> {
        let setup = self.setup;
        os::make_room_for_descriptors(6 * setup.ranks.len());
        let job_cpus: Vec<_> = os::allowed_cpus().iter().map(usize::to_string).collect();
        let job_cpus = job_cpus.join(",");
        let shares = cores::shares(&setup.policy, setup.ranks.len());
        let shares = shares.map_err(|why| (1, format!("{} {why}", setup.host)))?;
        for (index, number) in setup.ranks.iter().enumerate() {
            let cpus = shares.as_ref().map(|shares| &shares[index][..]);
            if setup.report_bindings {
                let bound = |cpus| format!("is bound to CPUs {}", table::ranges(cpus));
                let binding = cpus.map_or("is not bound".into(), bound);
                self.link.send(Event::Note(format!("rank {number} on {} {binding}", setup.host)));
            }
            let (rank, socket, input) = Rank::start(setup, index, cpus, &job_cpus)?;
            self.ranks.push(rank);
            self.pmi.admit(socket);
            self.input = self.input.take().or(input);
            // Loading a program from a busy file server can take long.
            self.heartbeat();
        }
        Ok(())
    }

    /// Whether the ranks have ended and all their output has, or time is up.
    fn is_over(&self) -> bool {
        let is_gone =
            |rank: &Rank| !rank.is_running() && rank.outputs.iter().all(|o| o.has_ended());
        self.ranks.iter().all(is_gone) || self.kill_at.is_some_and(|at| Instant::now() >= at)
    }

    fn turn(&mut self) -> Result<()> {
        self.flush();
        let ready = self.wait()?;
        self.link.orders.fill(&ready);
        self.obey_orders()?;
        for output in self.ranks.iter_mut().flat_map(|rank| &mut rank.outputs) {
            output.forward(&ready, &mut self.window, &mut self.link);
        }
        if let Err(failure) = self.pmi.serve(&ready, &mut self.link) {
            self.fail(failure);
        }
        self.collect(&ready);
        for signal in self.signals.pending().filter(|signal| os::ENDING.contains(signal)) {
            let (host, name) = (&self.setup.host, os::signal_name(signal));
            self.fail((os::signal_status(signal), format!("lost {host}: its agent got {name}")));
        }
        self.reap();
        self.end_collection_if_due();
        Ok(())
    }

    fn flush(&mut self) {
        if let Some(input) = self.input.as_mut().filter(|input| input.backlog() > 0) {
            input.flush();
            if input.is_open() && input.backlog() == 0 {
                self.link.send(Event::InputTaken);
            }
        }
        self.pmi.flush();
        self.heartbeat();
    }

    fn heartbeat(&mut self) {
        let now = Instant::now();
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + self.setup.heartbeat;
            if self.link.events.backlog() == 0 {
                self.link.send(Event::Alive);
            }
        }
        self.link.events.flush();
    }

    fn wait(&self) -> io::Result<Ready> {
        let mut interest = Interest::default();
        interest.readable(self.signals.get_read());
        interest.inbox(&self.link.orders);
        interest.outbox(&self.link.events);
        self.input.iter().for_each(|input| interest.outbox(input));
        self.pmi.watch(&mut interest, self.link.events.backlog() < MAX_BACKLOG);
        let deadlines =
            self.kill_at.into_iter().chain(self.collection.as_ref().map(Collection::deadline));
        let mut wake = deadlines.fold(self.next_heartbeat, Instant::min);
        if self.window.has_room() {
            for output in self.ranks.iter().flat_map(|rank| &rank.outputs) {
                output.watch(&mut interest, &mut wake);
            }
        }
        interest.wait(wake.saturating_duration_since(Instant::now()))
    }

    fn obey_orders(&mut self) -> Result<()> {
        while let Some(order) = protocol::receive(&mut self.link.orders)? {
            self.obey(order);
        }
        Ok(())
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Start(..) => {}
            Order::Input(bytes) if bytes.is_empty() => self.input = None,
            Order::Input(bytes) => self.input.iter_mut().for_each(|input| input.push(&bytes)),
            Order::Printed { host, length } if host == self.link.host => {
                self.window.printed(length)
            }
            Order::Printed { .. } => {}
            Order::Release(pairs) => self.pmi.release(pairs),
            Order::Inquire => {
                for (index, rank) in self.ranks.iter().enumerate() {
                    let text = match rank.is_running() {
                        true => self.pmi.status(index),
                        false => "has exited".into(),
                    };
                    self.link.send(Event::Status { rank: rank.number, text });
                }
            }
            Order::Signal(signal) => self.signal(signal),
            Order::Stop(signal) => self.stop(signal),
            Order::Hurry => self.collection.iter_mut().for_each(Collection::hurry),
        }
    }

    fn signal(&self, signal: i32) {
        if let Some(signal) = Signal::from_named_raw(signal) {
            self.ranks.iter().for_each(|rank| rank.signal(signal));
        }
    }

    /// Asks the ranks for their reports, and gives them `signal` once they have answered.
    fn stop(&mut self, signal: i32) {
        if self.kill_at.is_none() && self.collection.is_none() {
            self.pmi.open_channels().for_each(|channel| channel.ask());
            // A rank that is suspended could neither answer nor take the signal.
            self.signal(libc::SIGCONT);
            self.collection = Some(Collection::new(signal));
            self.end_collection_if_due();
        }
    }

    fn collect(&mut self, ready: &Ready) {
        // While the launcher is behind, the ranks are not read.
        let mut has_news = self.link.events.backlog() >= MAX_BACKLOG;
        self.pmi
            .open_channels()
            .for_each(|channel| has_news |= channel.forward(ready, &mut self.link));
        self.collection.iter_mut().filter(|_| has_news).for_each(Collection::note_news);
    }

    fn end_collection_if_due(&mut self) {
        let is_due = |it: &mut Collection| {
            self.pmi.open_channels().next().is_none() || Instant::now() >= it.deadline()
        };
        if let Some(Collection { signal, .. }) = self.collection.take_if(is_due) {
            self.kill_at.get_or_insert(Instant::now() + GRACE);
            self.signal(signal);
        }
    }

    fn fail(&mut self, (status, message): Failure) {
        self.link.send(Event::Failed { status, message });
        self.stop(SIGTERM);
    }

    fn reap(&mut self) {
        while let Some((pid, ending)) = self.family.reap() {
            if let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) {
                self.bury(index, ending);
            }
        }
        // What the ranks leave behind, such as a `tee`, gets a moment to finish.
        if !self.ranks.iter().any(Rank::is_running) {
            self.kill_at.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Passes on a rank's last words, and then its end.
    fn bury(&mut self, index: usize, ending: Ending) {
        let rank = &mut self.ranks[index];
        rank.pid = None;
        for output in &mut rank.outputs {
            output.drain(&mut self.window, &mut self.link);
        }
        match self.pmi.dismiss(index, ending, &mut self.link) {
            Ok(exit) => self.link.send(Event::Exited(exit)),
            Err(failure) => self.fail(failure),
        }
    }

    fn finish(mut self) -> io::Result<()> {
        self.reap();
        self.link.events.flush();
        self.ranks.iter().for_each(|rank| rank.signal(Signal::KILL));
        self.family.kill();
        for index in 0..self.ranks.len() {
            if self.ranks[index].is_running() {
                self.bury(index, Ending::Stopped);
            }
            for output in &mut self.ranks[index].outputs {
                output.end(&mut self.window, &mut self.link);
            }
        }
        self.link.send(Event::Done);
        self.link.leave()
    }
}

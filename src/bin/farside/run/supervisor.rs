//! The launcher's event loop.
//!
//! It ends when every connection has closed. A host that is silent for too long, or that outstays
//! the end of the job, is closed from this side.

use std::collections::BTreeMap;
use std::io::{self, Stdin};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use libc::{SIGALRM, SIGCHLD, SIGPIPE, SIGTERM};
use rustix::io::Errno;

use super::Options;
use super::abi::{self, Abi};
use super::connection::{Connections, Hangup, Phase};
use super::debuggers::Debuggers;
use super::job::Job;
use super::os::{self, Signals};
use super::pipe::{CHUNK, Interest, Ready};
use super::printer::{Author, Printer, Receipt};
use super::protocol::{Event, GRACE, Order, Pairs, REPORT_PATIENCE, Stream};
use super::reports::Reports;
use super::verdict::{Cause, Verdict};

/// How long the launcher listens for agents that have been told to stop, or have said they did.
const FAREWELL: Duration = GRACE.saturating_mul(2);

/// The status of a job that ran out of time, as with `timeout`.
const TIMED_OUT: u8 = 124;

/// Runs the job to its end, and returns its exit status.
pub fn supervise(job: &Job, options: &Options, reports: Reports, stdout: OwnedFd) -> Result<u8> {
    let (signals, waker) = os::catch_signals()?;
    os::make_room_for_descriptors(3 * job.hosts.len());
    let connections = Connections::open(job)?;
    let mut supervisor = Supervisor {
        job,
        connections,
        signals,
        printer: Printer::start(stdout, options.tag_output, waker)?,
        reports,
        verdict: Verdict::default(),
        debuggers: Debuggers::default(),
        abi: options.abi,
        hint: None,
        stdin: (!options.dry_run).then(io::stdin),
        input_in_flight: false,
        fence: (0, Pairs::new()),
        time_limit: options.timeout.map(|limit| (limit, Instant::now() + limit)),
        stopping: false,
        interrupted: false,
        farewell: None,
        statuses: BTreeMap::new(),
    };
    while supervisor.connections.any_in(&[Phase::Connecting, Phase::Running, Phase::Done]) {
        supervisor.turn()?;
    }
    supervisor.conclude()
}

struct Supervisor<'a> {
    job: &'a Job,
    connections: Connections,
    signals: Signals,
    printer: Printer,
    reports: Reports,
    verdict: Verdict,
    debuggers: Debuggers,
    abi: Abi,
    /// Why a rank could not load its MPI library, in case the job fails.
    hint: Option<String>,
    /// `None` once it has ended.
    stdin: Option<Stdin>,
    input_in_flight: bool,
    /// How many hosts have entered the fence, and what they brought.
    fence: (usize, Pairs),
    time_limit: Option<(Duration, Instant)>,
    stopping: bool,
    interrupted: bool,
    /// How much longer to listen, once the job is over.
    farewell: Option<Duration>,
    statuses: BTreeMap<u32, String>,
}

impl Supervisor<'_> {
    fn turn(&mut self) -> Result<()> {
        let (ready, listened) = self.wait()?;
        // Signals come first: one that is sent to the whole process group also ends remote shells.
        let mut child_ended = false;
        for signal in self.signals.pending() {
            child_ended |= signal == SIGCHLD;
            self.on_signal(signal);
        }
        while let Some(receipt) = self.printer.receipt() {
            self.on_receipt(receipt);
        }
        self.connections.read(&ready, listened, child_ended);
        for host in 0..self.job.hosts.len() {
            self.listen(host);
        }
        self.forward_input(&ready);
        self.check_time_limit();
        if self.verdict.fatal && !self.debuggers.hold_job(Instant::now()) {
            self.stop(SIGTERM);
        }
        if self.stopping || !self.connections.any_in(&[Phase::Connecting, Phase::Running]) {
            let whole =
                FAREWELL + if self.reports.are_wanted() { REPORT_PATIENCE } else { Duration::ZERO };
            let left = self.farewell.map_or(whole, |left| left.saturating_sub(listened));
            self.farewell = Some(left);
        }
        if self.farewell == Some(Duration::ZERO) {
            (0..self.job.hosts.len()).for_each(|host| self.connections.close(host));
        }
        for remarks in self.connections.flush() {
            self.printer.print(Author::Launcher, Stream::Err, remarks);
        }
        Ok(())
    }

    /// Also returns how long the launcher listened. Time for which it was suspended does not
    /// count, since no host could be heard.
    fn wait(&self) -> io::Result<(Ready, Duration)> {
        let mut interest = Interest::default();
        interest.readable(self.signals.get_read());
        self.connections.watch(&mut interest);
        if let Some(stdin) = self.stdin.as_ref().filter(|stdin| self.wants_input(stdin)) {
            interest.readable(stdin);
        }
        let start = Instant::now();
        let time_left = self.time_limit.map(|(_, end)| end.saturating_duration_since(start));
        let limits = [self.farewell, time_left].into_iter().flatten();
        let timeout = limits.fold(self.job.heartbeat(), Duration::min);
        let ready = interest.wait(timeout)?;
        Ok((ready, start.elapsed().min(timeout)))
    }

    fn on_signal(&mut self, signal: i32) {
        if os::PASSING.contains(&signal) {
            self.connections.broadcast(&Order::Signal(signal));
        } else if let (SIGALRM, Some((limit, end))) = (signal, &mut self.time_limit) {
            let early = end.saturating_duration_since(Instant::now());
            (*limit, *end) = (Duration::from_secs((*limit - early).as_secs()), *end - early);
        } else if signal == SIGALRM || os::ENDING.contains(&signal) {
            let message = format!("the job was ended by {}", os::signal_name(signal));
            self.verdict.fail(os::signal_status(signal), message);
            if std::mem::replace(&mut self.interrupted, true) {
                self.connections.broadcast(&Order::Hurry);
            }
            self.stop(signal);
        }
    }

    fn on_receipt(&mut self, receipt: Receipt) {
        if let Author::Rank { host, .. } = receipt.author {
            self.connections.printed(host, receipt.length);
        }
        match receipt.outcome {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.verdict.fail(os::signal_status(SIGPIPE), String::new());
            }
            Err(error) => {
                let why = os::describe(&error);
                self.verdict.fail(1, format!("cannot write the job's output: {why}"));
            }
        }
    }

    fn listen(&mut self, host: usize) {
        if self.connections.phase(host) == Phase::Closed {
            return;
        }
        let alone = |why| Hangup { status: 1, why, others: 0 };
        loop {
            match self.connections.next_event(host) {
                Ok(Some(event)) => self.on_event(host, event),
                Ok(None) => break,
                Err(error) => return self.lose(host, alone(format!("{error:#}"))),
            }
        }
        let patience = self.job.patience;
        // The next turn may be a heartbeat away, which would be too late.
        let is_silent = self.connections.silence(host) + self.job.heartbeat() > patience;
        match self.connections.hangup(host) {
            Some(hangup) => self.lose(host, hangup),
            // One that is done says no more, and waits for the others of its step.
            None if is_silent && self.connections.phase(host) != Phase::Done => {
                let seconds = patience.as_secs_f64();
                let why = format!("no answer within {seconds} s (FARSIDE_PEER_TIMEOUT)");
                self.lose(host, alone(why));
            }
            None => {}
        }
    }

    fn lose(&mut self, host: usize, Hangup { status, why, others }: Hangup) {
        let mut name = self.job.hosts[host].name.clone();
        if others > 0 {
            name += &format!(" and {others} more");
        }
        match self.connections.phase(host) {
            Phase::Connecting => self.verdict.fail(status, format!("cannot reach {name}: {why}")),
            Phase::Running => self.verdict.fail(status, format!("lost {name}: {why}")),
            Phase::Done | Phase::Closed => {}
        }
        self.connections.close(host);
    }

    fn on_event(&mut self, host: usize, event: Event) {
        let name = &self.job.hosts[host].name;
        match event {
            Event::Alive | Event::Done => {}
            Event::Output { rank, stream, bytes } => {
                if stream == Stream::Err && self.hint.is_none() {
                    self.hint = abi::explain_loader(self.abi, &bytes);
                }
                self.printer.print(Author::Rank { host, rank }, stream, bytes);
            }
            Event::InputTaken => self.input_in_flight = false,
            Event::Note(text) => self.printer.say(&text),
            Event::Initialised(sessions) => self.verdict.initialised(sessions),
            Event::Fence(pairs) => {
                self.fence.0 += 1;
                self.fence.1.extend(pairs);
                if self.fence.0 == self.job.hosts.len() {
                    let (_, pairs) = std::mem::take(&mut self.fence);
                    self.connections.broadcast(&Order::Release(pairs));
                }
            }
            Event::Report { rank, bytes } => {
                self.reports.receive(rank, &bytes);
                // Its agent has a limit on how long it passes them on.
                self.farewell = None;
            }
            Event::Status { rank, text } => {
                self.statuses.insert(rank, format!("rank {rank} on {name} {text}"));
            }
            Event::Aborted { rank, abort } => {
                self.debuggers.remove(rank);
                self.verdict.aborted(rank, name, abort);
            }
            Event::Debugger { rank, stop } => {
                self.debuggers.add(rank, stop.is_some());
                stop.into_iter().for_each(|abort| self.verdict.aborted(rank, name, abort));
            }
            Event::Exited(exit) => {
                self.debuggers.remove(exit.rank);
                self.verdict.exited(exit, name);
            }
            Event::Failed { status, message } => self.verdict.fail(status, message),
        }
    }

    /// The terminal is left to remote shells until they have their passwords, and to the shell
    /// while the job is in the background, where a read would suspend it.
    fn wants_input(&self, stdin: &Stdin) -> bool {
        let in_background = || {
            rustix::termios::tcgetpgrp(stdin).is_ok_and(|owner| owner != rustix::process::getpgrp())
        };
        !self.input_in_flight && !self.connections.any_in(&[Phase::Connecting]) && !in_background()
    }

    fn forward_input(&mut self, ready: &Ready) {
        // The job may have been moved to the background during the wait.
        let is_ready = |&stdin: &&Stdin| ready.has(stdin) && self.wants_input(stdin);
        let Some(stdin) = self.stdin.as_ref().filter(is_ready) else {
            return;
        };
        let mut bytes = Vec::with_capacity(CHUNK);
        match rustix::io::read(stdin, rustix::buffer::spare_capacity(&mut bytes)) {
            Err(Errno::AGAIN | Errno::INTR) => return,
            Ok(0) | Err(_) => self.stdin = None,
            Ok(_) => self.input_in_flight = true,
        }
        self.connections.send(0, &Order::Input(bytes));
    }

    fn check_time_limit(&mut self) {
        let Some((limit, _)) = self.time_limit.take_if(|(_, end)| Instant::now() >= *end) else {
            return;
        };
        if self.stopping || !self.connections.any_in(&[Phase::Connecting, Phase::Running]) {
            return;
        }
        for (index, host) in self.job.hosts.iter().enumerate() {
            let until_it_answers = match self.connections.phase(index) {
                Phase::Connecting => "has not been started",
                Phase::Running => "is on a host that does not answer",
                Phase::Done | Phase::Closed => "has exited",
            };
            let status = |rank| (rank, format!("rank {rank} on {} {until_it_answers}", host.name));
            self.statuses.extend(host.ranks.iter().copied().map(status));
        }
        self.connections.broadcast(&Order::Inquire);
        let message = format!("the job was ended after {} s (--timeout)", limit.as_secs_f64());
        self.verdict.fail(TIMED_OUT, message);
        self.stop(SIGTERM);
    }

    fn stop(&mut self, signal: i32) {
        if !std::mem::replace(&mut self.stopping, true) {
            self.connections.broadcast(&Order::Stop(signal));
            for host in 0..self.job.hosts.len() {
                if self.connections.phase(host) == Phase::Connecting {
                    self.connections.close(host);
                }
            }
        }
    }

    /// Prints the launcher's own last words, and returns the job's status.
    fn conclude(mut self) -> Result<u8> {
        self.statuses.values().for_each(|status| self.printer.say(status));
        if let Err(error) = self.reports.finish(self.job.size(), &mut self.printer) {
            self.printer.say(&format!("{error:#}"));
            self.verdict.fail(1, String::new());
        }
        // Even the last write can fail, and so become the cause.
        self.wait_for_printer()?;
        let Some(Cause { status, message, .. }) = self.verdict.cause.take() else {
            return Ok(0);
        };
        if !message.is_empty() {
            self.printer.say(&message);
            self.hint.iter().for_each(|hint| self.printer.say(hint));
            self.wait_for_printer()?;
        }
        Ok(status)
    }

    /// Waits until the output is written. After an interruption, a stuck reader gets only a moment.
    fn wait_for_printer(&mut self) -> io::Result<()> {
        let mut give_up = None;
        loop {
            self.signals.pending().for_each(|signal| self.on_signal(signal));
            while let Some(receipt) = self.printer.receipt() {
                self.on_receipt(receipt);
            }
            let mut timeout = Duration::MAX;
            if self.interrupted {
                let end = *give_up.get_or_insert(Instant::now() + GRACE / 2);
                timeout = end.saturating_duration_since(Instant::now());
            }
            if self.printer.is_idle() || timeout.is_zero() {
                return Ok(());
            }
            let mut interest = Interest::default();
            interest.readable(self.signals.get_read());
            interest.wait(timeout)?;
        }
    }
}

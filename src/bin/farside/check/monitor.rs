//! Watches one job from outside, and turns its hang or its crash into the failure of an item.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::event::Event;
use super::report::Journal;
use crate::run::os;

/// How long a job that has been told to end is waited for.
const FAREWELL: Duration = Duration::from_secs(10);
/// How often the monitor looks for the end of its child.
const TICK: Duration = Duration::from_millis(50);

pub struct Monitor {
    child: Child,
    /// The rank that the child is, unless it is the launcher.
    rank: Option<u32>,
    patience: Duration,
    lines: Receiver<String>,
}

impl Monitor {
    pub fn start(mut command: Command, rank: Option<u32>, patience: Duration) -> Result<Self> {
        os::end_with_parent(&mut command);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start the job")?;
        let (sender, lines) = mpsc::channel();
        forward(child.stdout.take().expect("it is piped"), sender.clone());
        forward(child.stderr.take().expect("it is piped"), sender);
        Ok(Self { child, rank, patience, lines })
    }

    /// Enters all that the job does in `journal`, and returns whether it got as far as its first item.
    pub fn watch(mut self, journal: &mut Journal) -> Result<bool> {
        let (mut has_joined, mut causes) = (false, Vec::new());
        let (mut deadline, mut is_ending) = (Instant::now() + self.patience, false);
        journal.step("starting the job".into())?;
        let status = loop {
            match self.lines.recv_timeout(TICK) {
                Ok(line) => match serde_json::from_str(&line) {
                    Ok(Event::GaveUp(cause)) => causes.push(cause),
                    // A rank that wakes up now is too late.
                    Ok(_) if is_ending => {}
                    Ok(event) => {
                        has_joined |= matches!(event, Event::Joined);
                        deadline = Instant::now() + self.patience;
                        journal.enter(event)?;
                    }
                    Err(_) => journal.log(line),
                },
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => match self.child.try_wait()? {
                    Some(status) => break Some(status),
                    None => thread::sleep(TICK),
                },
            }
            if Instant::now() >= deadline {
                if std::mem::replace(&mut is_ending, true) {
                    // It may be stuck in the kernel, where no signal ends it.
                    self.child.kill()?;
                    break None;
                }
                let seconds = self.patience.as_secs_f64();
                causes.push(format!("it hung: the step took over {seconds} s (--timeout)"));
                // The launcher first asks each rank what it is waiting for.
                let signal = if self.rank.is_some() { Signal::KILL } else { Signal::ALARM };
                kill_process(Pid::from_child(&self.child), signal)?;
                deadline = Instant::now() + FAREWELL;
            }
        };
        if causes.is_empty() && status.is_some_and(|status| status.success()) {
            journal.finished()?;
        } else {
            let ending = status.map(|status| self.describe(status));
            journal.broke(causes.into_iter().next().or(ending).unwrap_or_default())?;
        }
        Ok(has_joined)
    }

    fn describe(&self, status: ExitStatus) -> String {
        let who = self.rank.map_or("the job".into(), |rank| format!("rank {rank}"));
        match status.signal() {
            Some(signal) => format!("{who} was killed by {}", os::signal_name(signal)),
            None => format!("{who} ended with status {}", status.code().unwrap_or(1)),
        }
    }
}

fn forward(stream: impl Read + Send + 'static, lines: Sender<String>) {
    thread::spawn(move || {
        let texts = BufReader::new(stream).split(b'\n').map_while(Result::ok);
        for text in texts.filter(|text| !text.trim_ascii().is_empty()) {
            let _ = lines.send(String::from_utf8_lossy(&text).into_owned());
        }
    });
}

//! Decides whether the job goes on, and which failure was the first cause. It does no I/O.

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV};

use super::os::{signal_name, signal_status};
use super::protocol::{Abort, Ending, Exit};

/// Signals that no rank gets merely because a peer has failed.
const CRASHES: [i32; 5] = [SIGKILL, SIGSEGV, SIGBUS, SIGILL, SIGFPE];

#[derive(Debug, PartialEq, Eq)]
pub struct Cause {
    pub status: u8,
    /// Empty if the user needs no word about it.
    pub message: String,
    /// The rank, if it or a library of its chose to give up, which it may have done because a peer crashed.
    gave_up: Option<u32>,
}

#[derive(Default)]
pub struct Verdict {
    pub cause: Option<Cause>,
    /// Whether the job must be ended.
    pub fatal: bool,
    /// The most times that any rank has initialised.
    sessions: u32,
    /// Of the ranks that have exited, the one that initialised the fewest times, and its name.
    earliest: Option<(u32, String)>,
}

impl Verdict {
    /// Ends the job.
    pub fn fail(&mut self, status: u8, message: String) {
        self.fatal = true;
        self.blame(status, message, None);
    }

    pub fn aborted(&mut self, rank: u32, host: &str, Abort { status, reason, stack }: Abort) {
        let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ");
        let colon = if reason.is_empty() { "" } else { ": " };
        let message = format!(
            "rank {rank} on {host} aborted the job with status {status}{colon}{reason}{stack}"
        );
        // Only the low byte reaches the shell, and 256 must not read as success.
        let status = (status as u8).max(u8::from(status != 0));
        self.fatal = true;
        self.blame(status, message, Some(rank));
    }

    pub fn initialised(&mut self, sessions: u32) {
        self.sessions = self.sessions.max(sessions);
        if let Some((_, name)) = self.earliest.take_if(|(fewest, _)| *fewest < self.sessions) {
            self.fail(1, format!("{name} exited before initialising"));
        }
    }

    pub fn exited(&mut self, exit: Exit, host: &str) {
        let name = format!("rank {} on {host}", exit.rank);
        match exit.ending {
            Ending::Stopped => {}
            Ending::Signal(signal) => {
                // The news of a crash can be overtaken by that of a peer that noticed it.
                let noticed = |cause: &mut Cause| cause.gave_up.is_some_and(|r| r != exit.rank);
                if CRASHES.contains(&signal) {
                    self.cause.take_if(noticed);
                }
                let message = format!("{name} was killed by {}", signal_name(signal));
                self.fatal = true;
                self.blame(
                    signal_status(signal),
                    message,
                    (signal == SIGABRT).then_some(exit.rank),
                );
            }
            Ending::Status(0) if exit.in_session => {
                self.fail(1, format!("{name} exited without finalising"));
            }
            Ending::Status(status) => {
                if status != 0 {
                    let when = match exit {
                        Exit { in_session: true, .. } => " without finalising",
                        _ if exit.sessions < self.sessions => " before initialising",
                        _ => "",
                    };
                    // Nobody waits for a rank that has finalised, so the others may finish.
                    self.fatal |= exit.in_session || exit.sessions == 0;
                    let message = format!("{name} exited with status {status}{when}");
                    self.blame(status, message, exit.in_session.then_some(exit.rank));
                }
                if self.earliest.as_ref().is_none_or(|(fewest, _)| exit.sessions < *fewest) {
                    self.earliest = Some((exit.sessions, name));
                }
                self.initialised(self.sessions);
            }
        }
    }

    fn blame(&mut self, status: u8, message: String, gave_up: Option<u32>) {
        self.cause.get_or_insert(Cause { status, message, gave_up });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(rank: u32, ending: Ending, sessions: u32, in_session: bool) -> Exit {
        Exit { rank, ending, sessions, in_session }
    }

    fn outcome(verdict: &Verdict) -> Option<(u8, &str)> {
        verdict.cause.as_ref().map(|cause| (cause.status, &*cause.message))
    }

    #[test]
    fn an_early_exit_is_a_failure_once_another_rank_initialises_in_either_order() {
        for exits_first in [true, false] {
            let mut verdict = Verdict::default();
            verdict.initialised(u32::from(!exits_first));
            verdict.exited(exit(1, Ending::Status(0), 0, false), "b");
            assert_eq!(verdict.fatal, !exits_first);
            verdict.initialised(1);
            assert_eq!(outcome(&verdict), Some((1, "rank 1 on b exited before initialising")));
        }
    }

    #[test]
    fn a_crash_outranks_the_abort_of_a_peer_that_noticed_it() {
        let mut verdict = Verdict::default();
        verdict.aborted(0, "a", Abort { status: 1, ..Abort::default() });
        verdict.exited(exit(0, Ending::Signal(SIGSEGV), 1, true), "a");
        verdict.exited(exit(2, Ending::Signal(libc::SIGTERM), 1, true), "b");
        verdict.exited(exit(3, Ending::Stopped, 1, true), "b");
        assert_eq!(outcome(&verdict).unwrap().0, 1);
        verdict.exited(exit(1, Ending::Signal(SIGKILL), 1, true), "b");
        verdict.exited(exit(4, Ending::Signal(SIGSEGV), 1, true), "b");
        assert_eq!(outcome(&verdict), Some((137, "rank 1 on b was killed by SIGKILL")));
    }

    #[test]
    fn a_crash_outranks_a_peer_whose_library_aborted_and_the_first_abort_stands() {
        for (signal, status) in [(SIGKILL, 137), (SIGABRT, 134)] {
            let mut verdict = Verdict::default();
            verdict.exited(exit(0, Ending::Signal(SIGABRT), 1, true), "a");
            verdict.exited(exit(1, Ending::Signal(signal), 1, true), "b");
            let (blamed, message) = outcome(&verdict).unwrap();
            assert_eq!((blamed, message.starts_with("rank 1")), (status, signal == SIGKILL));
        }
    }

    #[test]
    fn an_abort_reads_as_success_only_if_it_asks_to() {
        for (asked, status) in [(0, 0), (256, 1), (-1, 255), (3, 3)] {
            let mut verdict = Verdict::default();
            verdict.aborted(0, "a", Abort { status: asked, ..Abort::default() });
            assert_eq!(outcome(&verdict).unwrap().0, status);
        }
    }
}

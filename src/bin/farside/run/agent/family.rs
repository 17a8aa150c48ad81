//! The processes that descend from the agent.
//!
//! The agent adopts their orphans, so not even a daemon in a session of its own gets away.

use std::{fs, io};

use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::run::protocol::Ending;

/// Kills every descendant when dropped.
pub struct Family(());

impl Family {
    pub fn found() -> io::Result<Self> {
        // Out of the launcher's process group, the agent outlives a SIGKILL to all of that group.
        // Under sshd it leads a session already, and the call fails.
        let _ = process::setsid();
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Self(()))
    }

    /// A child that has ended, if there is one.
    pub fn reap(&self) -> Option<(Pid, Ending)> {
        let (pid, status) = process::wait(WaitOptions::NOHANG).ok()??;
        let ending = match status.terminating_signal() {
            Some(signal) => Ending::Signal(signal),
            None => Ending::Status(status.exit_status().unwrap_or(1) as u8),
        };
        Some((pid, ending))
    }

    /// Kills generation after generation, until none is left that the agent may kill.
    pub fn kill(&self) {
        while process::wait(WaitOptions::NOHANG).is_ok() {
            let mut killed = children();
            killed.retain(|&child| process::kill_process(child, Signal::KILL).is_ok());
            if killed.is_empty() {
                return;
            }
            for child in killed {
                let _ = retry_on_intr(|| process::waitpid(Some(child), WaitOptions::empty()));
            }
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The id of a child is not reused before the agent reaps it, so these are safe to signal.
fn children() -> Vec<Pid> {
    let me = std::process::id().to_string();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name before the state and the parent may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        (parent == me).then_some(pid)
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(child).collect()
}

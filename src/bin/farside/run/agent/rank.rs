//! The process of one rank. It leads a process group, so signals reach what a wrapper script starts.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use farside_fabric::shm::Lender;
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::thread::CpuSet;

use super::Failure;
use super::output::Output;
use super::pmi::Socket;
use crate::run::abi::{self, Abi};
use crate::run::os;
use crate::run::pipe::{Inbox, Outbox};
use crate::run::protocol::{Setup, Stream};

pub struct Rank {
    pub number: u32,
    /// `None` once it has been reaped, and the id may be another process's.
    pub pid: Option<Pid>,
    pub outputs: [Output; 2],
}

/// A rank, its PMI socket, and for rank 0 its standard input.
type Started = (Rank, Socket, Option<Outbox>);

impl Rank {
    pub fn start(
        setup: &Setup,
        index: usize,
        cpus: Option<&[usize]>,
        job_cpus: &str,
    ) -> Result<Started, Failure> {
        let number = setup.ranks[index];
        let (_, program) = setup.program(number);
        std::env::set_current_dir(&program.directory).map_err(|error| {
            let (folder, why) = (program.directory.display(), os::describe(&error));
            (1, format!("cannot enter {folder} on {}: {why}", setup.host))
        })?;
        let name = Path::new(&program.command[0]);
        let found = program.path.iter().map(|it| Path::new(it).join(name)).find(|it| it.is_file());
        let spawn = |path: &Path| Self::spawn(setup, index, path, cpus, job_cpus);
        let started = match spawn(found.as_deref().unwrap_or(name)) {
            // Other launchers find a bare name in the working folder too.
            Err(error) if error.kind() == ErrorKind::NotFound && name.is_file() => {
                spawn(&Path::new(".").join(name))
            }
            started => started,
        };
        started.map_err(|error| {
            let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            let (name, why) = (name.display(), os::describe(&error));
            (status, format!("cannot start {name} as rank {number} on {}: {why}", setup.host))
        })
    }

    fn spawn(
        setup: &Setup,
        index: usize,
        path: &Path,
        cpus: Option<&[usize]>,
        job_cpus: &str,
    ) -> io::Result<Started> {
        let number = setup.ranks[index];
        let (_, program) = setup.program(number);
        let (ours, theirs) = UnixStream::pair()?;
        let (socket, socket_name) = Lender::new_socket()?;
        let sent = setup.environment.iter().filter(|(name, _)| program.inherits(name));
        let inherited = std::env::vars_os().chain(sent.cloned());
        let variables = inherited.filter(|(name, _)| !is_from_another_launcher(name));
        let mut command = Command::new(path);
        command
            .args(&program.command[1..])
            .env_clear()
            .envs(variables.chain(program.exports.iter().cloned()))
            .env("PMI_FD", theirs.as_raw_fd().to_string())
            .env("PMI_RANK", number.to_string())
            .env("PMI_SIZE", setup.size.to_string())
            .env(Lender::VARIABLE, socket_name)
            .env("FARSIDE_JOB_HOST", &setup.host)
            .env("FARSIDE_JOB_CPUS", job_cpus)
            .env("FARSIDE_JOB_LOCAL_RANK", index.to_string())
            .stdin(if number == 0 { Stdio::piped() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        if setup.abi == Abi::Mpich {
            abi::offer_mpich(&mut command).map_err(io::Error::other)?;
        }
        let mask = cpus.map(|cpus| {
            let mut mask = CpuSet::new();
            cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU).for_each(|&cpu| mask.set(cpu));
            mask
        });
        os::prepare_rank(&mut command, [theirs.as_raw_fd(), socket.as_raw_fd()], mask);
        let mut child = command.spawn()?;

        let output = |stream, pipe| Output::new(number, stream, pipe, setup.prompts && number == 0);
        let outputs = [
            output(Stream::Out, Inbox::new(child.stdout.take().expect("it is piped"))?),
            output(Stream::Err, Inbox::new(child.stderr.take().expect("it is piped"))?),
        ];
        let input = child.stdin.take().map(Outbox::new).transpose()?;
        let pid = Some(Pid::from_child(&child));
        Ok((Self { number, pid, outputs }, Socket::new(ours)?, input))
    }

    pub fn is_running(&self) -> bool {
        self.pid.is_some()
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid {
            let _ = kill_process_group(pid, signal);
        }
    }
}

/// `farside run` may itself have been started by `srun`, whose PMI is not for the ranks. Nor is the
/// size of the agents' step, which would make a rank's children take themselves for tasks.
fn is_from_another_launcher(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| {
        name.starts_with("PMI_") || name.starts_with("PMIX_") || name == "SLURM_STEP_NUM_TASKS"
    })
}

//! The command line of `farside run`, `mpiexec` and `mpirun`, once it is [translated](super::translate).

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{Args, Parser};

use super::Placement;
use super::abi::Abi;
use super::placement::Demand;

/// Start the ranks of a job, on this host or on several
#[derive(Args, Clone, Debug, Default)]
#[command(after_help = "\
Several programs form one job: farside run -n 1 ./manager : -n 8 ./worker

Long options also work with one dash. So do the usual ones of Hydra, Open MPI and Intel MPI, such as
-machinefile, -genv, -npernode, -l and -configfile. Those that only tune another MPI are ignored.")]
pub struct Options {
    #[command(flatten)]
    pub placement: Placement,

    #[command(flatten)]
    pub program: Invocation,

    /// The MPI that the programs were built for
    #[arg(long, value_enum, default_value_t)]
    pub abi: Abi,

    /// Start each line of output with its rank
    #[arg(long)]
    pub tag_output: bool,

    /// After this many seconds, print what each rank is waiting for and end the job
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,

    /// At the end, print what moved by which path, where the time went, and advice
    #[arg(long)]
    pub stats: bool,

    /// At the end, write every rank's counters and times as JSON
    #[arg(long, value_name = "FILE")]
    pub stats_json: Option<PathBuf>,

    /// Write one timeline of all ranks, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Print each rank's host, cores and NICs, and start nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Print each rank's host and CPUs as it starts
    #[arg(long)]
    pub report_bindings: bool,

    /// The options of another MPI that were given.
    #[arg(long, hide = true)]
    pub ignored: Vec<String>,
}

/// A program, and what it is started with. Of a repeated option the last counts, which is the program's own.
#[derive(Args, Clone, Debug, Default)]
pub struct Invocation {
    /// Set a variable for this program. Before the first `:`, -x sets it for all
    #[arg(short = 'x', long = "env", value_name = "NAME=VALUE")]
    pub exports: Vec<OsString>,

    /// Send only these variables to other hosts [default: all]
    #[arg(long, value_name = "LIST", overrides_with = "envlist")]
    pub envlist: Option<String>,

    /// This program's working folder [default: the launcher's]
    #[arg(long, value_name = "FOLDER", overrides_with = "wdir")]
    pub wdir: Option<PathBuf>,

    /// Look for this program here first
    #[arg(long, value_name = "FOLDERS", overrides_with = "path")]
    pub path: Option<OsString>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// What may follow a `:`.
#[derive(Parser)]
#[command(name = ":", no_binary_name = true, disable_help_flag = true)]
pub struct Section {
    #[command(flatten)]
    pub demand: Demand,

    #[command(flatten)]
    pub program: Invocation,
}

impl Options {
    /// A job of one program, with no other options.
    pub fn of(placement: Placement, command: Vec<OsString>) -> Self {
        let program = Invocation { command, ..Default::default() };
        Self { placement, program, ..Default::default() }
    }

    /// The programs of the job.
    pub(super) fn sections(&self) -> Result<Vec<Section>> {
        let mut parts = self.program.command.split(|word| word == ":");
        let command = parts.next().unwrap_or_default().to_vec();
        anyhow::ensure!(!command.is_empty(), "there is no program before `:`");
        let program = Invocation { command, ..self.program.clone() };
        let first = Section { demand: self.placement.demand.clone(), program };
        let others = parts.map(|words| {
            Section::try_parse_from(words).map_err(|error| {
                let text = error.to_string();
                let why = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
                anyhow!("after `:`: {why}")
            })
        });
        [Ok(first)].into_iter().chain(others).collect()
    }
}

/// Parses a positive number of seconds, small enough to add to any instant.
pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(1e9))),
        _ => Err("expected a number of seconds above 0".into()),
    }
}

//! The command line of `farside run`, `mpiexec` and `mpirun`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{Args, Parser};

use super::Placement;
use super::placement::rank_count;

/// Start the ranks of a job, on this host or on several
#[derive(Args, Clone, Debug, Default)]
#[command(after_help = "Several programs form one job: farside run -n 1 ./manager : -n 8 ./worker")]
pub struct Options {
    #[command(flatten)]
    pub placement: Placement,

    /// Set a variable for the ranks, which get the whole environment in any case
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub exports: Vec<OsString>,

    /// Start each line of output with its rank
    #[arg(long)]
    pub tag_output: bool,

    /// After this many seconds, print what each rank is waiting for and end the job
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,

    /// At the end, print operations and bytes by path, rank and NIC
    #[arg(long)]
    pub stats: bool,

    /// At the end, write every rank's counters as JSON
    #[arg(long, value_name = "FILE")]
    pub stats_json: Option<PathBuf>,

    /// Write one timeline of all ranks, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// Print each rank's host, cores and NICs, and start nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Both are always allowed, but scripts written for Open MPI ask.
    #[arg(long, alias = "allow-run-as-root", hide = true, action = clap::ArgAction::Count)]
    pub oversubscribe: u8,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// What may follow a `:`.
#[derive(Parser)]
#[command(name = ":", no_binary_name = true, disable_help_flag = true)]
pub struct Section {
    #[arg(short = 'n', long = "np", value_name = "N", value_parser = rank_count())]
    pub ranks: Option<u32>,

    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    pub exports: Vec<OsString>,

    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Options {
    /// The programs of the job. The first one's `-x` options are for all of them.
    pub(super) fn sections(&self) -> Result<Vec<Section>> {
        let mut parts = self.command.split(|word| word == ":");
        let mut sections = vec![Section {
            ranks: self.placement.ranks,
            exports: Vec::new(),
            command: parts.next().unwrap_or_default().to_vec(),
        }];
        for words in parts {
            let mut spelled = words.to_vec();
            spell_out(&mut spelled);
            let section = Section::try_parse_from(spelled);
            sections.push(section.map_err(|_| {
                anyhow!(
                    "expected `[-n N] [-x NAME=VALUE] PROGRAM [ARGUMENT...]` after `:`, but found `{}`",
                    words.join(" ".as_ref()).display()
                )
            })?);
        }
        anyhow::ensure!(!sections[0].command.is_empty(), "there is no program before `:`");
        Ok(sections)
    }
}

/// Gives the long options that MPI launchers spell with one dash, such as `-np`, their second.
/// The program and its arguments stay as they are.
pub fn spell_out(words: &mut [OsString]) {
    let syntax = Options::augment_args(clap::Command::new("run"));
    let mut next = 0;
    while let Some(word) = words.get(next).and_then(|word| word.to_str()) {
        let name = word.trim_start_matches('-').to_owned();
        if name == word || name.is_empty() {
            break;
        }
        let is_long = |option: &&clap::Arg| {
            let aliases = option.get_all_aliases().unwrap_or_default();
            option.get_long() == Some(&name) || aliases.contains(&name.as_str())
        };
        let is_short = |option: &&clap::Arg| name.chars().eq(option.get_short());
        let long = syntax.get_arguments().find(is_long);
        if long.is_some() {
            words[next] = format!("--{name}").into();
        }
        let option = long.or_else(|| syntax.get_arguments().find(is_short));
        next += 1 + usize::from(option.is_some_and(|option| option.get_action().takes_values()));
    }
}

/// Parses a positive number of seconds, small enough to add to any instant.
pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(seconds.min(1e9))),
        _ => Err("expected a number of seconds above 0".into()),
    }
}

//! `farside bench`: times operations between the first rank of a job and the last, and collectives
//! among all ranks, and checks their data.
//!
//! The command starts itself as the ranks. They measure the [`cells`] and write one line of JSON for
//! each, which the command turns into its table and its report.

mod cells;
mod chase;
mod exchange;
mod kernel;
mod rank;
mod report;
mod shape;
mod sweep;
mod table;
mod trial;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, thread};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::run::{self, Placement};
use cells::Group;
use report::{Event, Report};

/// Measure latency, bandwidth and message rate between the first rank and the last, and collectives among all
#[derive(Args)]
#[command(mut_arg("ranks", |ranks| ranks.help("The number of ranks [default: one for each slot given, or 2]")))]
pub struct Options {
    #[command(flatten)]
    placement: Placement,

    /// Take fewer sizes and shorter samples
    #[arg(long)]
    quick: bool,

    /// Measure only these groups
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    groups: Vec<Group>,

    /// Time the default path against forced ones over block sizes, and suggest a density threshold
    #[arg(long, conflicts_with = "groups")]
    sweep: bool,

    /// Whose memory the windows are [default: allocated, or own with --sweep]
    #[arg(long, value_enum, value_name = "KIND")]
    memory: Option<Memory>,

    /// Also write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Be one of the ranks, and follow this plan.
    #[arg(long, hide = true)]
    plan: Option<String>,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Memory {
    /// Allocated by Farside, so that ranks on one host map it
    Allocated,
    /// The program's own
    Own,
}

/// What the ranks are to measure.
#[derive(Serialize, Deserialize)]
struct Plan {
    quick: bool,
    groups: Vec<Group>,
    memory: Memory,
}

impl Options {
    fn plan(&self) -> Plan {
        let chosen = |group: &Group| self.groups.is_empty() || self.groups.contains(group);
        // A mapped window has only one path, so there would be nothing to sweep.
        let (groups, memory) = match self.sweep {
            true => (vec![Group::Sweep], Memory::Own),
            false => (
                Group::value_variants().iter().copied().filter(chosen).collect(),
                Memory::Allocated,
            ),
        };
        Plan { quick: self.quick, groups, memory: self.memory.unwrap_or(memory) }
    }
}

pub fn measure(options: Options) -> Result<ExitCode> {
    if let Some(plan) = &options.plan {
        rank::follow(&serde_json::from_str(plan)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let plan = options.plan();
    // A long run must not end with nowhere to write.
    let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
    let json = options.json.as_ref().map(create).transpose()?;

    let placement = options.placement.or_two_ranks();
    let arguments = ["bench".into(), "--plan".into(), serde_json::to_string(&plan)?];
    let command = [env::current_exe()?.into()].into_iter().chain(arguments.map(OsString::from));
    let job = run::Options::of(placement, command.collect());

    let (events, ranks_output) = io::pipe()?;
    let listener = thread::spawn(move || listen(&plan, BufReader::new(events)));
    let status = run::launch(job, ranks_output.into())?;
    let mut report = listener.join().expect("the listener does not panic")?;
    if status != ExitCode::SUCCESS {
        return Ok(status);
    }
    report.suggested_density_threshold = sweep::best_threshold(&report.results);
    write!(io::stdout(), "{}{}", table::nics(&report), sweep::advice(&report))?;
    if let Some(mut file) = json {
        writeln!(file, "{}", serde_json::to_string_pretty(&report)?)
            .context("cannot write the JSON")?;
    }
    Ok(status)
}

/// Prints each result as it comes, and gathers them all.
fn listen(plan: &Plan, events: impl BufRead) -> Result<Report> {
    let progress = ProgressBar::no_length();
    progress.set_style(ProgressStyle::with_template("{bar:40} {pos}/{len}, {eta} left")?);
    let mut report = Report::new(plan);
    for line in events.lines() {
        let line = line?;
        let text = match serde_json::from_str(&line) {
            Ok(Event::Started { ranks, hosts }) => {
                report.ranks = ranks;
                progress.set_length(cells::list(plan, ranks).len() as u64);
                table::title(plan.memory, ranks, &hosts)
            }
            Ok(Event::Measured(result)) => {
                let text = table::row(&result, report.results.last());
                report.results.push(result);
                progress.inc(1);
                text
            }
            Ok(Event::Finished(end)) => {
                let place = if end.rank == 0 { &mut report.origin } else { &mut report.target };
                *place = end;
                continue;
            }
            // A network library may have something to say.
            Err(_) => line + "\n",
        };
        progress.suspend(|| io::stdout().write_all(text.as_bytes()))?;
    }
    progress.finish_and_clear();
    Ok(report)
}

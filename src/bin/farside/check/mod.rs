//! `farside check`: proves Farside on the user's cluster, item by item.
//!
//! The command is a [`monitor`], which calls no network library and so outlives any hang or crash.
//! Its child is the launcher of a job, whose [ranks](rank) run the items and write [`event`]s. When
//! an item takes its job down, a new job runs the rest. Under another launcher each task is a
//! monitor, whose child is one rank, and there is only that one job.

mod conformance;
mod event;
mod items;
mod monitor;
mod pair;
mod rank;
mod report;
mod site;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, io};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use farside_fabric::bootstrap;
use serde::{Deserialize, Serialize};

use crate::run::{self, Placement, os};
use items::Item;
use monitor::Monitor;
use report::Journal;

/// Prove that Farside works on this cluster, and measure how fast
#[derive(Args)]
#[command(mut_arg("ranks", |ranks| ranks.help("The number of ranks [default: one for each slot, or 2 on this host]")))]
#[command(
    after_help = "It also runs as the tasks of another launcher: srun --mpi=pmix farside check"
)]
pub struct Options {
    #[command(flatten)]
    placement: Placement,

    /// Run only these items
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    items: Vec<Item>,

    /// Run only the core of the conformance suite
    #[arg(long)]
    quick: bool,

    /// Call an item hung when one of its steps takes this long
    #[arg(long, value_name = "SECONDS", value_parser = run::seconds, default_value = "60")]
    timeout: Duration,

    /// Also write a report as JSON, to attach to a bug
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Launch a job that follows this plan.
    #[arg(long, hide = true)]
    launch: Option<String>,

    /// Be one of the ranks, and follow this plan.
    #[arg(long, hide = true)]
    plan: Option<String>,
}

/// What the ranks of one job are to do.
#[derive(Serialize, Deserialize)]
struct Plan {
    items: Vec<Item>,
    quick: bool,
    /// Whether every rank has a monitor to tell of its steps, and not only the first.
    each_is_watched: bool,
}

pub fn prove(options: Options) -> Result<ExitCode> {
    if let Some(plan) = &options.plan {
        return Ok(rank::follow(&serde_json::from_str(plan)?));
    }
    if let Some(plan) = options.launch {
        return launch(options.placement, plan);
    }
    let task = bootstrap::rank_among_several();
    ensure!(
        task.is_none() || options.placement == Placement::default(),
        "a launcher has placed these tasks already; leave out the options that place ranks, or \
         start `farside check` by itself"
    );
    let is_chosen = |item: &Item| options.items.is_empty() || options.items.contains(item);
    let items = Item::value_variants().iter().copied();
    let items = items.filter(|item| is_chosen(item) || *item == Item::Finish).collect();
    let mut journal = match task {
        None | Some(0) => Journal::leading(items, options.json.as_deref())?,
        Some(_) => Journal::following(items),
    };

    while !journal.pending().is_empty() {
        let each_is_watched = task.is_some();
        let plan = Plan { items: journal.pending(), quick: options.quick, each_is_watched };
        let mut child = Command::new(os::this_program()?);
        match task {
            Some(_) => child.args(["check", "--plan"]),
            None => child.args(env::args_os().skip(1)).arg("--launch"),
        };
        child.arg(serde_json::to_string(&plan)?);
        let has_started = Monitor::start(child, task, options.timeout)?.watch(&mut journal)?;
        if !has_started {
            journal.skip_the_rest("the job does not start")?;
        } else if task.is_some() {
            journal.skip_the_rest("the job has ended; choose this item with --items")?;
        }
    }
    journal.conclude()
}

fn launch(mut placement: Placement, plan: String) -> Result<ExitCode> {
    if run::Allocation::find().is_none() {
        placement = placement.or_two_ranks();
    }
    let arguments = ["check".into(), "--plan".into(), plan].map(OsString::from);
    let command = [os::this_program()?.into()].into_iter().chain(arguments).collect();
    // With a time limit, ranks say what they wait for. The monitor brings it forward if they hang.
    let timeout = Some(Duration::from_secs(u32::MAX.into()));
    let job = run::Options { timeout, ..run::Options::of(placement, command) };
    run::launch(job, io::stdout().as_fd().try_clone_to_owned()?)
}

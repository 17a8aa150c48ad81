//! The `farside` command. Under the names `mpiexec` and `mpirun` it is `farside run`.

mod bench;
mod check;
mod explain;
mod info;
mod run;
mod table;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

/// One-sided communication with any datatype, over shared memory and every nearby NIC
#[derive(Parser)]
#[command(name = "farside", bin_name = "farside", version, propagate_version = true)]
enum Command {
    Run(Box<run::Options>),
    Bench(Box<bench::Options>),
    Check(Box<check::Options>),
    Info(info::Options),
    Explain(explain::Options),
}

fn main() -> ExitCode {
    dispatch(std::env::args_os().collect()).unwrap_or_else(|error| {
        eprintln!("farside: {error:#}");
        ExitCode::FAILURE
    })
}

fn dispatch(mut words: Vec<OsString>) -> Result<ExitCode> {
    if let Some(role) = words.get(1).and_then(|flag| run::internal_role(flag)) {
        return role();
    }
    let name = words.first().and_then(|path| Path::new(path).file_name());
    if name.is_some_and(|name| name == "mpiexec" || name == "mpirun") {
        words.insert(1, "run".into());
    }
    let mut syntax = Command::command();
    syntax.build();
    let places_ranks = |it: &&clap::Command| it.get_arguments().any(|it| it.get_id() == "ranks");
    if let Some(syntax) =
        words.get(1).and_then(|it| syntax.find_subcommand(it)).filter(places_ranks)
    {
        let translated = run::translate(syntax, words.split_off(2))?;
        words.extend(translated);
    }
    match Command::parse_from(words) {
        Command::Bench(options) => bench::measure(*options),
        Command::Check(options) => check::prove(*options),
        Command::Info(options) => info::show(options),
        Command::Explain(options) => explain::show(options),
        Command::Run(options) => {
            run::launch(*options, std::io::stdout().as_fd().try_clone_to_owned()?)
        }
    }
}

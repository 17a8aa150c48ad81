//! The program that `--dry-run` starts in place of the user's.
//!
//! It is placed, bound and given its environment like any rank, so it sees what a rank would see.

use std::env;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use farside_fabric::bootstrap::{self, Bootstrap};
use farside_fabric::rails::{self, Fabric, Netmap};

use super::os;
use crate::table::{self, ranges};

/// The argument that makes the `farside` binary this program.
pub const FLAG: &str = "--preview";

pub fn main() -> Result<ExitCode> {
    let mut job = bootstrap::detect()?;
    if let Err(error) = preview(&mut *job) {
        job.abort(bootstrap::Abort { status: 1, reason: &format!("{error:#}"), stack: "" });
        return Ok(ExitCode::FAILURE);
    }
    job.finalize()?;
    Ok(ExitCode::SUCCESS)
}

fn preview(job: &mut dyn Bootstrap) -> Result<()> {
    let size = job.size();
    let one_host = job.neighbours().len() == size as usize;
    let (fabric, netmap) = (Fabric::from_env()?, Netmap::from_env()?);
    let index = job.neighbours().partition_point(|&rank| rank < job.rank());
    let nics = match rails::preview(&fabric, netmap.as_ref(), None, index) {
        Err(_) if one_host && netmap.is_none() => "none".into(),
        nics => nics?.join(","),
    };
    let host = env::var("FARSIDE_JOB_HOST").unwrap_or_default();
    let row = [job.rank().to_string(), host, ranges(&os::allowed_cpus()), nics];
    job.put("row", &serde_json::to_vec(&row)?)?;
    job.fence()?;
    if job.rank() == 0 {
        let row = |rank| Ok(serde_json::from_slice(&job.get(rank, "row")?)?);
        let rows: Vec<_> = (0..size).map(row).collect::<Result<_>>()?;
        let mut text = table::render(["rank", "host", "cpus", "NICs"], &rows);
        if one_host {
            text += "A job on one host uses shared memory, and leaves its NICs idle.\n";
        }
        std::io::stdout().write_all(text.as_bytes())?;
    }
    Ok(())
}

//! Gathers the ranks' reports into `--stats`, `--stats-json` and `--trace`.
//!
//! Files are created before the job starts, so that a long run cannot end with nowhere to write.
//! However the job ends, they hold valid JSON with what was reported.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use farside_fabric::bootstrap::{Report, pmi};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::printer::{Author, Printer};
use super::protocol::Stream;
use super::{Options, os, stats};

const MAX_REPORT: usize = 1 << 30;

pub struct Reports {
    print_stats: bool,
    stats_file: Option<Output>,
    trace_file: Option<Output>,
    trace_has_events: bool,
    /// The start of each rank's unfinished report.
    partial: HashMap<u32, Vec<u8>>,
    stats: BTreeMap<u32, Value>,
    first_error: Option<anyhow::Error>,
}

impl Reports {
    pub fn create(options: &Options) -> Result<Self> {
        let runs = !options.dry_run;
        let create = |path: &Option<PathBuf>| path.as_deref().filter(|_| runs).map(Output::create);
        let stats_file = create(&options.stats_json).transpose()?;
        let mut trace_file = create(&options.trace).transpose()?;
        if let Some(file) = &mut trace_file {
            file.write(b"{\"traceEvents\":[\n")?;
        }
        Ok(Self {
            print_stats: options.stats && runs,
            stats_file,
            trace_file,
            trace_has_events: false,
            partial: HashMap::new(),
            stats: BTreeMap::new(),
            first_error: None,
        })
    }

    /// Takes one piece of a report. A bad report does not end the job; `finish` tells of it.
    pub fn receive(&mut self, rank: u32, kind: String, piece: Vec<u8>, more: bool) {
        let mut body = self.partial.remove(&rank).unwrap_or_default();
        if body.len() <= MAX_REPORT {
            body.extend(piece);
        }
        if more {
            self.partial.insert(rank, body);
        } else if let Err(error) = self.accept(rank, &kind, &body) {
            let error = error.context(format!("the {kind} report of rank {rank} is lost"));
            self.first_error.get_or_insert(error);
        }
    }

    fn accept(&mut self, rank: u32, kind: &str, body: &[u8]) -> Result<()> {
        ensure!(body.len() <= MAX_REPORT, "it has more than {MAX_REPORT} bytes");
        match (pmi::report_named(kind), &mut self.trace_file) {
            (Some(Report::Stats), _) => {
                self.stats.insert(rank, Value::Object(serde_json::from_slice(body)?));
            }
            (Some(Report::Trace), Some(file)) => {
                serde_json::from_slice::<Vec<IgnoredAny>>(body)?;
                let array = body.trim_ascii();
                let events = array[1..array.len() - 1].trim_ascii();
                if !events.is_empty() && std::mem::replace(&mut self.trace_has_events, true) {
                    file.write(b",\n")?;
                }
                file.write(events)?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&mut self, size: u32, printer: &mut Printer) -> Result<()> {
        let ranks: Vec<Value> = std::mem::take(&mut self.stats).into_values().collect();
        if (self.print_stats || self.stats_file.is_some()) && ranks.len() < size as usize {
            printer.say(&format!(
                "{} of {size} ranks reported counters; a rank does so when it finalises",
                ranks.len()
            ));
        }
        if let Some(file) = &mut self.trace_file {
            file.write(b"\n]}\n")?;
        }
        if let Some(file) = &mut self.stats_file {
            let lines: Vec<String> = ranks.iter().map(Value::to_string).collect();
            let lines = lines.join(",\n");
            file.write(format!("{{\"version\":1,\"ranks\":[\n{lines}\n]}}\n").as_bytes())?;
        }
        if self.print_stats && !ranks.is_empty() {
            let report = stats::report(ranks).context("cannot read the ranks' counters")?;
            printer.print(Author::Launcher, Stream::Err, report.into());
        }
        self.first_error.take().map_or(Ok(()), Err)
    }
}

struct Output {
    path: PathBuf,
    file: File,
}

impl Output {
    fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|error| cannot_write(path, &error))?;
        Ok(Self { path: path.into(), file })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, &error))
    }
}

fn cannot_write(path: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}", path.display(), os::describe(error))
}

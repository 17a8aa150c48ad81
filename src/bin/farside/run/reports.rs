//! Gathers the ranks' reports into `--stats`, `--stats-json` and `--trace`.
//!
//! Files are created before the job starts, so that a long run cannot end with nowhere to write.
//! However the job ends, they hold valid JSON with what was reported.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use farside_fabric::bootstrap::{Report, pmi};
use serde::de::IgnoredAny;
use serde_json::Value;

use super::printer::{Author, Printer};
use super::protocol::Stream;
use super::{Options, os, stats};

/// The most bytes of one line: the counters of a rank, or one event.
const MAX_LINE: usize = 1 << 30;

pub struct Reports {
    print_stats: bool,
    stats_file: Option<Output>,
    trace_file: Option<Output>,
    trace_has_events: bool,
    /// The start of each rank's unfinished line.
    partial: HashMap<u32, Vec<u8>>,
    stats: BTreeMap<u32, Value>,
    has_replaced_stats: bool,
    first_error: Option<anyhow::Error>,
}

impl Reports {
    pub fn create(options: &Options) -> Result<Self> {
        let runs = !options.dry_run;
        let create = |path: &Option<PathBuf>| path.as_deref().filter(|_| runs).map(Output::create);
        let stats_file = create(&options.stats_json).transpose()?;
        let mut trace_file = create(&options.trace).transpose()?;
        if let Some(file) = &mut trace_file {
            file.write(b"{\"traceEvents\":[\n").and_then(|()| file.flush())?;
        }
        Ok(Self {
            print_stats: options.stats && runs,
            stats_file,
            trace_file,
            trace_has_events: false,
            partial: HashMap::new(),
            stats: BTreeMap::new(),
            has_replaced_stats: false,
            first_error: None,
        })
    }

    pub fn are_wanted(&self) -> bool {
        self.print_stats || self.stats_file.is_some() || self.trace_file.is_some()
    }

    /// Takes the next `bytes` from a rank. A bad line does not end the job; `finish` tells of it.
    pub fn receive(&mut self, rank: u32, bytes: &[u8]) {
        let mut line = self.partial.remove(&rank).unwrap_or_default();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if line.len() <= MAX_LINE {
                line.extend(piece);
            }
            if piece.ends_with(b"\n") {
                if line.len() > 1
                    && let Err(error) = self.accept(rank, &line)
                {
                    self.first_error
                        .get_or_insert(error.context(format!("a report of rank {rank} is lost")));
                }
                line.clear();
            }
        }
        if !line.is_empty() {
            self.partial.insert(rank, line);
        }
    }

    fn accept(&mut self, rank: u32, line: &[u8]) -> Result<()> {
        ensure!(line.len() <= MAX_LINE, "it has more than {MAX_LINE} bytes");
        let (kind, object) =
            str::from_utf8(line)?.trim_end().split_once(' ').context("it has no kind")?;
        match (pmi::report_named(kind), &mut self.trace_file) {
            (Some(Report::Stats), _) => {
                let earlier = self.stats.insert(rank, Value::Object(serde_json::from_str(object)?));
                self.has_replaced_stats |= earlier.is_some();
            }
            (Some(Report::Trace), Some(file)) => {
                serde_json::from_str::<IgnoredAny>(object)?;
                if std::mem::replace(&mut self.trace_has_events, true) {
                    file.write(b",\n")?;
                }
                file.write(object.as_bytes())?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(&mut self, size: u32, printer: &mut Printer) -> Result<()> {
        let ranks: Vec<Value> = std::mem::take(&mut self.stats).into_values().collect();
        if self.are_wanted() && ranks.len() < size as usize {
            printer.say(&format!(
                "{} of {size} ranks reported; the others never joined the job, exited or were killed in it, or did not answer",
                ranks.len()
            ));
        }
        if self.has_replaced_stats && (self.print_stats || self.stats_file.is_some()) {
            printer
                .say("some ranks ran several programs in turn; the counters are those of the last");
        }
        if let Some(file) = &mut self.trace_file {
            file.write(b"\n]}\n").and_then(|()| file.flush())?;
        }
        if let Some(file) = &mut self.stats_file {
            let lines: Vec<String> = ranks.iter().map(Value::to_string).collect();
            let lines = lines.join(",\n");
            file.write(format!("{{\"version\":1,\"ranks\":[\n{lines}\n]}}\n").as_bytes())?;
            file.flush()?;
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
    file: BufWriter<File>,
}

impl Output {
    fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|error| cannot_write(path, &error))?;
        Ok(Self { path: path.into(), file: BufWriter::new(file) })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, &error))
    }

    fn flush(&mut self) -> Result<()> {
        self.file.flush().map_err(|error| cannot_write(&self.path, &error))
    }
}

fn cannot_write(path: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {}", path.display(), os::describe(error))
}

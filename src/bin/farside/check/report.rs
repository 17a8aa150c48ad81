//! The verdicts, as they are printed and as `--json` writes them.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use super::event::{Event, Finding};
use super::items::Item;
use super::site::{self, Site};

/// The most lines of the job's output that an item keeps, and the most lines that it prints of a kind.
const KEPT: usize = 1000;
const SHOWN: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Pass,
    Fail,
    Skipped,
}

/// The JSON file. Its fields are a public interface: see docs/check.md.
#[derive(Serialize)]
struct Document {
    version: u32,
    farside: &'static str,
    command: Vec<String>,
    passed: bool,
    ranks: u32,
    hosts: Vec<Site>,
    items: Vec<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    name: Item,
    verdict: Verdict,
    /// Why it was skipped, or what ended its job.
    reason: Option<String>,
    /// The step in which that happened.
    step: Option<String>,
    seconds: f64,
    findings: Vec<Finding>,
    /// What else the job wrote meanwhile.
    log: Vec<String>,
}

/// Keeps the report true at every moment, since another launcher may kill the monitor at any.
pub struct Journal {
    document: Document,
    /// The index of the first item that has not ended.
    current: usize,
    began: Instant,
    file: Option<File>,
    /// Whether this is the monitor that speaks for the job. Others tell only what ended their rank.
    leads: bool,
    has_head: bool,
}

impl Journal {
    pub fn leading(items: Vec<Item>, json: Option<&Path>) -> Result<Self> {
        let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
        Ok(Self { file: json.map(create).transpose()?, leads: true, ..Self::following(items) })
    }

    pub fn following(items: Vec<Item>) -> Self {
        let outcome = |name| Outcome {
            name,
            verdict: Verdict::Skipped,
            reason: Some("the check was ended before it".into()),
            step: None,
            seconds: 0.0,
            findings: Vec::new(),
            log: Vec::new(),
        };
        let document = Document {
            version: 1,
            farside: env!("CARGO_PKG_VERSION"),
            command: std::env::args_os().map(|word| word.display().to_string()).collect(),
            passed: false,
            ranks: 0,
            hosts: Vec::new(),
            items: items.into_iter().map(outcome).collect(),
        };
        let began = Instant::now();
        Self { document, current: 0, began, file: None, leads: false, has_head: false }
    }

    pub fn pending(&self) -> Vec<Item> {
        self.document.items[self.current..].iter().map(|outcome| outcome.name).collect()
    }

    fn outcome(&mut self) -> &mut Outcome {
        &mut self.document.items[self.current]
    }

    pub fn enter(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Joined => self.print_head()?,
            Event::Hosts { ranks, hosts } if hosts.len() > self.document.hosts.len() => {
                (self.document.ranks, self.document.hosts) = (ranks, hosts);
            }
            Event::Hosts { .. } | Event::GaveUp(_) => {}
            Event::Step(name) => self.step(name)?,
            Event::Found(findings) => self.outcome().findings.extend(findings),
            Event::Ended { skipped } => self.ended(skipped)?,
        }
        Ok(())
    }

    fn print_head(&mut self) -> io::Result<()> {
        let Document { ranks, hosts, .. } = &self.document;
        if hosts.is_empty() || std::mem::replace(&mut self.has_head, true) {
            return Ok(());
        }
        writeln!(io::stdout(), "{}", site::table(*ranks, hosts))
    }

    pub fn step(&mut self, name: String) -> Result<()> {
        let outcome = self.outcome();
        let reason = Some("the check was ended during this step".into());
        (outcome.verdict, outcome.reason, outcome.step) = (Verdict::Fail, reason, Some(name));
        self.save()
    }

    pub fn log(&mut self, line: String) {
        let log = &mut self.outcome().log;
        if log.len() == KEPT {
            // The first lines and the last are those that explain.
            log.remove(KEPT / 2);
        }
        log.push(line);
    }

    fn ended(&mut self, skipped: Option<String>) -> Result<()> {
        let verdict = match (self.outcome().findings.iter().any(|it| it.fault), &skipped) {
            (true, _) => Verdict::Fail,
            (false, Some(_)) => Verdict::Skipped,
            (false, None) => Verdict::Pass,
        };
        self.outcome().step = None;
        self.close(verdict, skipped)
    }

    /// The job has ended in good order, which is its last item.
    pub fn finished(&mut self) -> Result<()> {
        match self.outcome().name {
            Item::Finish => self.ended(None),
            _ => self.broke("the job ended without a word".into()),
        }
    }

    /// The job has ended in the middle of an item.
    pub fn broke(&mut self, cause: String) -> Result<()> {
        self.close(Verdict::Fail, Some(cause))
    }

    pub fn skip_the_rest(&mut self, reason: &str) -> Result<()> {
        while self.current < self.document.items.len() {
            self.close(Verdict::Skipped, Some(reason.into()))?;
        }
        Ok(())
    }

    fn close(&mut self, verdict: Verdict, reason: Option<String>) -> Result<()> {
        self.print_head()?;
        let seconds = std::mem::replace(&mut self.began, Instant::now()).elapsed().as_secs_f64();
        let outcome = &mut self.document.items[self.current];
        (outcome.verdict, outcome.reason, outcome.seconds) = (verdict, reason, seconds);
        if self.leads || verdict == Verdict::Fail {
            io::stdout().write_all(outcome.text().as_bytes())?;
        } else {
            outcome.log.iter().try_for_each(|line| writeln!(io::stderr(), "{line}"))?;
        }
        self.current += 1;
        self.save()
    }

    pub fn conclude(mut self) -> Result<ExitCode> {
        let items = &self.document.items;
        let count = |verdict| items.iter().filter(|it| it.verdict == verdict).count();
        let [passed, failed, skipped] = [Verdict::Pass, Verdict::Fail, Verdict::Skipped].map(count);
        if self.leads {
            writeln!(io::stdout(), "\n{passed} passed, {failed} failed, {skipped} skipped")?;
        }
        self.document.passed = failed == 0;
        self.save()?;
        if let Some(mut pipe) = self.file.as_ref().filter(|file| !is_regular(file)) {
            pipe.write_all(&self.json()?).context("cannot write the JSON")?;
        }
        Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn json(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string_pretty(&self.document)? + "\n").into())
    }

    fn save(&self) -> Result<()> {
        let Some(file) = self.file.as_ref().filter(|file| is_regular(file)) else {
            return Ok(());
        };
        let json = self.json()?;
        let written = file.write_all_at(&json, 0).and_then(|()| file.set_len(json.len() as u64));
        written.context("cannot write the JSON")
    }
}

fn is_regular(file: &File) -> bool {
    file.metadata().is_ok_and(|file| file.is_file())
}

impl Outcome {
    fn text(&self) -> String {
        let mut lines = Vec::new();
        if let Some(reason) = &self.reason {
            let step = self.step.as_ref().map(|step| format!("in {step}: ")).unwrap_or_default();
            lines.extend(abridged((step + reason).lines().map(String::from).collect()));
        }
        let faults = self.findings.iter().filter(|finding| finding.fault);
        lines.extend(abridged(faults.map(|finding| line(finding, "")).collect()));
        for step in self.findings.chunk_by(|a, b| a.step == b.step) {
            let sound = step.iter().filter(|finding| !finding.fault);
            let note =
                if step.len() > 1 { format!(", worst of {}", step.len()) } else { "".into() };
            let worst = sound.min_by(|a, b| a.merit.total_cmp(&b.merit));
            lines.extend(worst.map(|finding| line(finding, &note)));
        }
        lines.extend(abridged(self.log.clone()));

        let verdict = match self.verdict {
            Verdict::Pass => "pass",
            Verdict::Fail => "FAIL",
            Verdict::Skipped => "skipped",
        };
        let head = format!("{:13}{verdict:9}", self.name.name());
        let text = head + &lines.join(&format!("\n{:22}", ""));
        text.trim_end().to_owned() + "\n"
    }
}

fn line(finding: &Finding, note: &str) -> String {
    match &finding.hosts[..] {
        [origin, target] if origin != target => {
            format!("{} ({origin} to {target}{note})", finding.text)
        }
        _ => finding.text.clone(),
    }
}

fn abridged(mut lines: Vec<String>) -> Vec<String> {
    if let Some(extra @ 2..) = lines.len().checked_sub(SHOWN) {
        lines.splice(SHOWN / 2..SHOWN / 2 + extra, [format!("... and {extra} more in --json")]);
    }
    lines
}

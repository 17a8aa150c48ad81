//! Rewrites a command line with the [habits](super::habits) of other launchers as one of ours.
//!
//! Each option becomes one word, `--NAME` or `--NAME=VALUE`. Those of the whole job come first, and
//! then each program: its options, `--`, and its own words as they were.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command, CommandFactory};
use shlex::Shlex;

use super::habits::{self, Meaning};
use super::options::Section;
use super::source;

/// The most words of a command line, with its file of programs.
const MAX_WORDS: usize = 1 << 20;

/// One program's part of the line.
#[derive(Default)]
struct Part {
    options: Vec<OsString>,
    has_ranks: bool,
    command: Vec<OsString>,
}

struct Line<'a> {
    syntax: &'a Command,
    section_syntax: Command,
    unread: VecDeque<OsString>,
    for_job: BTreeSet<OsString>,
    for_each: Vec<OsString>,
    parts: Vec<Part>,
    part: Part,
    after_colon: bool,
    has_file: bool,
}

/// Translates the `words` that follow the name of a subcommand, which has this `syntax`.
pub fn translate(syntax: &Command, words: Vec<OsString>) -> Result<Vec<OsString>> {
    let mut line = Line {
        syntax,
        section_syntax: Section::command(),
        unread: words.into(),
        for_job: BTreeSet::new(),
        for_each: Vec::new(),
        parts: Vec::new(),
        part: Part::default(),
        after_colon: false,
        has_file: false,
    };
    while let Some(word) = line.unread.pop_front() {
        match word.as_bytes() {
            b":" => line.colon()?,
            _ if !line.part.command.is_empty() => line.part.command.push(word),
            b"--" => line.part.command.extend(line.unread.pop_front()),
            [b'-', _, ..] => line.option(&word)?,
            _ => line.part.command.push(word),
        }
    }
    line.finish()
}

impl Line<'_> {
    /// Options that stand alone, as on the first line of a file, go on to the next program.
    fn colon(&mut self) -> Result<()> {
        self.after_colon = true;
        if !self.part.command.is_empty() {
            self.parts.push(std::mem::take(&mut self.part));
        }
        ensure!(!self.part.has_ranks, "there is no program before `:`");
        Ok(())
    }

    fn option(&mut self, word: &OsStr) -> Result<()> {
        let (typed, mut value) = split_at_equals(word);
        let typed = typed.to_string_lossy();
        let mut name = typed.strip_prefix("--").unwrap_or(&typed[1..]);
        // As in `-n4`. A small letter would be part of a name.
        if let [b'-', b'n' | b'x' | b'f' | b'H', third, ..] = word.as_bytes()
            && matches!(third, b'0'..=b'9' | b'A'..=b'Z' | b'.' | b'/' | b'_')
        {
            (name, value) = (&name[..1], Some(OsStr::from_bytes(&word.as_bytes()[2..])));
        }
        let next = value.or(self.unread.front().map(OsString::as_os_str)).unwrap_or_default();
        let habit = match name {
            "x" if !self.after_colon => Some((1, Meaning::ForEach("--env={}"))),
            _ => habits::find(name, &next.to_string_lossy()),
        };
        let unknown = || format!("unknown option `{typed}`; --help lists the options");
        let Some((count, meaning)) = habit else {
            let own = find(self.syntax, name).with_context(unknown)?;
            let takes_value = own.get_action().takes_values();
            let value = self.value(&typed, value, takes_value.into())?;
            let equals = if takes_value { "=" } else { "" };
            let template = format!("--{}{equals}{{}}", own.get_long().unwrap_or_default());
            return self.add(&typed, fill(&template, &value));
        };
        let (template, value) = match meaning {
            Meaning::Refused(way_out) => bail!("`{typed}` is not supported; {way_out}"),
            Meaning::Is(template) | Meaning::ForEach(template) => {
                (template, self.value(&typed, value, count)?)
            }
            Meaning::Ignored => {
                let value = self.value(&typed, value, count)?;
                let key = split_at_equals(&value).0.display();
                ("--ignored={}", format!("{typed} {key}").trim_end().into())
            }
            Meaning::Granted => return self.value(&typed, value, count).map(drop),
            Meaning::Programs => {
                let path = self.value(&typed, value, count)?;
                return self.read(path.as_ref()).context(format!("{typed} {}", path.display()));
            }
        };
        let option = fill(template, &value);
        find(self.syntax, &long_name(&option)).with_context(unknown)?;
        match meaning {
            Meaning::ForEach(_) => self.for_each.push(option),
            Meaning::Ignored => _ = self.for_job.insert(option),
            _ => self.add(&typed, option)?,
        }
        Ok(())
    }

    /// The `count` words of an option, joined by `=`. The first may have been `attached` to it.
    fn value(&mut self, typed: &str, attached: Option<&OsStr>, count: usize) -> Result<OsString> {
        let mut next =
            || self.unread.pop_front().with_context(|| format!("`{typed}` needs a value"));
        let mut value = match (attached, count) {
            (None, 0) => OsString::new(),
            (Some(_), 0) => bail!("`{typed}` takes no value"),
            (None, _) => next()?,
            (Some(attached), _) => attached.into(),
        };
        if count == 2 && split_at_equals(&value).1.is_none() {
            value.extend(["=".into(), next()?]);
        }
        Ok(value)
    }

    /// Later programs may repeat a choice that holds for the whole job, but not make one.
    fn add(&mut self, typed: &str, option: OsString) -> Result<()> {
        let name = long_name(&option);
        if find(&self.section_syntax, &name).is_some() {
            self.part.has_ranks |= name == "np";
            self.part.options.push(option);
        } else if !self.for_job.contains(&option) {
            ensure!(
                self.parts.is_empty() || split_at_equals(&option).1.is_none(),
                "`{typed}` holds for the whole job; give it once, before the first program"
            );
            self.for_job.insert(option);
        }
        Ok(())
    }

    /// Adds the lines of a file as further programs.
    fn read(&mut self, path: &Path) -> Result<()> {
        ensure!(!std::mem::replace(&mut self.has_file, true), "a job has only one such file");
        let text = String::from_utf8(source::read(path)?)?.replace("\r\n", "\n");
        for line in text.trim_start_matches('\u{feff}').replace("\\\n", "").lines() {
            let mut lexer = Shlex::new(line);
            let words: Vec<_> = lexer.by_ref().take(MAX_WORDS).collect();
            ensure!(!lexer.had_error, "a quote is not closed in `{line:.80}`");
            if !words.is_empty() {
                self.unread.extend([":".into()].into_iter().chain(words).map(OsString::from));
            }
            ensure!(self.unread.len() <= MAX_WORDS, "it has more than {MAX_WORDS} words");
        }
        Ok(())
    }

    fn finish(self) -> Result<Vec<OsString>> {
        let Self { for_job, for_each, mut parts, part, .. } = self;
        let mut words = Vec::from_iter(for_job);
        if parts.is_empty() || !part.command.is_empty() {
            parts.push(part);
        } else {
            ensure!(part.options.is_empty(), "there is no program after `:`");
        }
        for (index, Part { options, command, .. }) in parts.into_iter().enumerate() {
            words.extend((index > 0).then(|| ":".into()));
            words.extend(
                for_each.iter().cloned().chain(options).chain(["--".into()]).chain(command),
            );
            ensure!(words.len() <= MAX_WORDS, "the programs have more than {MAX_WORDS} words");
        }
        Ok(words)
    }
}

fn find<'a>(syntax: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_short = |option: &Arg| option.get_short().is_some_and(|it| name.chars().eq([it]));
    syntax.get_arguments().find(|option| option.get_long() == Some(name) || is_short(option))
}

fn long_name(option: &OsStr) -> String {
    split_at_equals(option).0.to_string_lossy()[2..].into()
}

fn fill(template: &str, value: &OsStr) -> OsString {
    template.split("{}").map(OsStr::new).collect::<Vec<_>>().join(value)
}

/// The text before the first `=`, and that after it.
pub fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (halves.next().unwrap_or_default(), halves.next())
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;
    use crate::run::Options;

    fn ours(line: &str) -> String {
        let syntax = Options::augment_args(Command::new("run"));
        match translate(&syntax, line.split(' ').map(OsString::from).collect()) {
            Ok(words) => words.join(" ".as_ref()).into_string().unwrap(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn habits_become_our_options_and_the_programs_words_stay() {
        for (line, expected) in [
            (
                "-np 2 -N 1 -l a -np 3 -l -- --mca",
                "--ppn=1 --tag-output --np=2 -- a -np 3 -l -- --mca",
            ),
            ("-n4 -xA=1 -H=h -- -a", "--env=A=1 --np=4 --hosts=h -- -a"),
            ("-genv A 1 -genv B=2 -env C -n a", "--env=A=1 --env=B=2 --env=C=-n -- a"),
            ("-env A : a", "--env=A=: -- a"),
            ("-npersocket 2 --cpus-per-proc=3 a", "--map-by=:PE=3 --map-by=ppr:2:socket -- a"),
            ("--mca btl ^tcp -v --stdin 0 a", "--ignored=--mca btl --ignored=-v -- a"),
            ("--output TAG --display map a", "--report-bindings --tag-output -- a"),
            ("-x A -env B 1 a : -x C b", "--env=A --env=B=1 -- a : --env=A --env=C -- b"),
            ("-wdir w a : -gwdir g b :", "--wdir=g --wdir=w -- a : --wdir=g -- b"),
            ("-ppn 2 : -ppn 2 a : -N 2 -l b", "--ppn=2 --tag-output -- a : -- b"),
        ] {
            assert_eq!(ours(line), expected);
        }
    }

    #[test]
    fn a_bad_option_is_named_as_it_was_typed() {
        for (line, start) in [
            ("-wdri x a", "unknown option `-wdri`"),
            ("-foo=1 a", "unknown option `-foo`"),
            ("--nq 2 a", "unknown option `--nq`"),
            ("--=1 a", "unknown option `--`"),
            ("a : -né b", "unknown option `-né`"),
            ("--stdin all a", "`--stdin` is not supported"),
            ("-xml a", "`-xml` is not supported"),
            ("-genv A", "`-genv` needs a value"),
            ("-l=1 a", "`-l` takes no value"),
            ("-N 1 a : -N 2 b", "`-N` holds for the whole job"),
        ] {
            assert!(ours(line).starts_with(start), "{line}: {}", ours(line));
        }
    }
}

//! What `--map-by`, `--rank-by` and `--bind-to` ask for, in the spellings of Open MPI and Hydra.

use anyhow::{Context, Result, bail, ensure};
use farside_fabric::topology::Resource;
use serde::{Deserialize, Serialize};

use super::Placement;
use super::deal::Order;

/// Parts of a host, taken `count` at a time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    /// hwloc's name for them.
    pub kind: String,
    pub count: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Binding {
    /// An even share of the cores of the part that a rank is mapped to.
    #[default]
    Auto,
    None,
    To(Level),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    /// Whether hosts take a rank each in turn, and not all their slots at once.
    pub spreads: bool,
    /// Whether each entry of a list of hosts stands for itself, even if its name is repeated.
    pub sequential: bool,
    pub skips_local: bool,
    pub oversubscribe: Option<bool>,
    pub per_host: Option<u32>,
    /// How ranks are numbered over the hosts, and over the parts of one, if not as they are dealt.
    pub host_numbering: Option<Order>,
    pub part_numbering: Option<Order>,

    /// The parts that a host's ranks are dealt to.
    pub level: Option<Level>,
    pub per_part: Option<u32>,
    /// The cores that each rank needs.
    pub width: Option<u32>,
    /// Whether a hardware thread counts as a core.
    pub threads: bool,
    pub binding: Binding,
    /// The ranks for which the launcher has taken each host to have room, going by its own.
    pub assumed_room: Option<u64>,
}

impl Policy {
    pub fn parse(options: &Placement) -> Result<Self> {
        let mut policy = Self { per_host: options.ppn, ..Self::default() };
        let targets: Vec<_> = options.map_by.iter().filter(|it| !it.starts_with(':')).collect();
        if let [one, other, ..] = targets[..] {
            bail!("ranks cannot be mapped both by `{one}` and by `{other}`");
        }
        type Parser = fn(&mut Policy, &[&str]) -> Result<()>;
        let all: [(&str, &[String], Parser); 3] = [
            ("--map-by", &options.map_by, Self::map_by),
            ("--rank-by", options.rank_by.as_slice(), Self::rank_by),
            ("--bind-to", options.bind_to.as_slice(), Self::bind_to),
        ];
        for (option, values, parse) in all {
            for value in values {
                let lower = value.to_ascii_lowercase();
                let words: Vec<_> = lower.split([':', ',']).collect();
                parse(&mut policy, &words).with_context(|| format!("{option} {value}"))?;
            }
        }
        if !policy.spreads && !policy.sequential {
            policy.host_numbering.get_or_insert(Order::Block);
        }
        Ok(policy)
    }

    fn map_by(&mut self, mut words: &[&str]) -> Result<()> {
        match take(&mut words) {
            "" | "slot" | "none" => {}
            "node" => self.spreads = true,
            "seq" => self.sequential = true,
            "ppr" => {
                let ranks = positive(take(&mut words))?;
                let level = level(take(&mut words), &mut words, "node, ")?;
                if level.kind != "Machine" {
                    (self.level, self.per_part) = (Some(level), Some(ranks));
                } else if let Some(ppn) = self.per_host.replace(ranks) {
                    ensure!(ppn == ranks, "--ppn asks for {ppn} ranks a host");
                }
            }
            name => self.level = Some(level(name, &mut words, "slot, node, seq, ppr:N:PART, ")?),
        }
        for &word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("pe", width) => {
                    let width = positive(width)?;
                    ensure!(*self.width.get_or_insert(width) == width, "PE is given twice");
                }
                ("span", "") => (self.spreads, self.host_numbering) = (true, Some(Order::Block)),
                ("hwtcpus", "") => self.threads = true,
                ("nolocal", "") => self.skips_local = true,
                ("oversubscribe", "") => self.oversubscribe = Some(true),
                ("nooversubscribe", "") => self.oversubscribe = Some(false),
                ("corecpus" | "inherit" | "noinherit", "") => {}
                _ => bail!(
                    "`{word}` is not supported; use PE=N, SPAN, HWTCPUS, NOLOCAL or [NO]OVERSUBSCRIBE"
                ),
            }
        }
        Ok(())
    }

    fn rank_by(&mut self, words: &[&str]) -> Result<()> {
        let (hosts, parts) = match words {
            ["slot"] => (Order::Block, None),
            ["node"] => (Order::Cyclic, None),
            ["fill" | "core" | "hwthread"] | [_, "fill"] => (Order::Block, Some(Order::Block)),
            [part] if Resource::kind_named(part).is_some() => (Order::Block, Some(Order::Cyclic)),
            _ => bail!("it is not supported; use slot, node, fill, core, socket or numa"),
        };
        (self.host_numbering, self.part_numbering) = (Some(hosts), parts);
        Ok(())
    }

    fn bind_to(&mut self, mut words: &[&str]) -> Result<()> {
        self.binding = match take(&mut words) {
            "auto" => Binding::Auto,
            "none" => Binding::None,
            name => Binding::To(level(name, &mut words, "auto, none, ")?),
        };
        for &word in words {
            match word {
                "overload" | "overload-allowed" => _ = self.oversubscribe.get_or_insert(true),
                "if-supported" => {}
                _ => bail!("`{word}` is not supported; use overload-allowed or if-supported"),
            }
        }
        Ok(())
    }
}

fn take<'a>(words: &mut &[&'a str]) -> &'a str {
    words.split_off_first().copied().unwrap_or_default()
}

/// The parts called `name`, and their count if it comes next. An error offers the `others` too.
fn level(name: &str, words: &mut &[&str], others: &str) -> Result<Level> {
    let kind = Resource::kind_named(name).with_context(|| {
        format!("expected {others}socket, numa, l3cache, core or hwthread, not `{name}`")
    })?;
    let is_counted = words.first().is_some_and(|word| word.starts_with(char::is_numeric));
    let count = if is_counted { positive(take(words))? } else { 1 };
    Ok(Level { kind: kind.into(), count: count as usize })
}

fn positive(word: &str) -> Result<u32> {
    let number = word.parse().ok().filter(|&number| number > 0);
    number.with_context(|| format!("expected a whole number above 0, not `{word}`"))
}

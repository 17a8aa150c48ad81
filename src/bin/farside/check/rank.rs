//! What each rank of the check does: it joins, runs the items, and passes its findings to the first.
#![allow(unsafe_code)]

use std::process::ExitCode;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use farside::raw::{Buffer, Comm, Runtime, SendMode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Plan;
use super::event::{Event, Finding};
use super::items::Item;
use super::pair::Pair;
use super::site::{self, Site};

/// This rank in messages, once it knows its place.
static NAME: OnceLock<String> = OnceLock::new();

pub fn follow(plan: &Plan) -> ExitCode {
    std::panic::set_hook(Box::new(|panic| {
        let text = panic.payload().downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.payload().downcast_ref::<&str>().copied()).unwrap_or("a panic");
        give_up(&format!("{text}\nat {}", panic.location().expect("a panic has one")));
    }));
    match run(plan) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => give_up(&format!("{error:#}")),
    }
}

fn give_up(cause: &str) -> ! {
    Event::GaveUp(format!("{}: {cause}", NAME.get().map_or("a rank", String::as_str))).emit();
    // SAFETY: this ends the process, without exit handlers that could wait for the job.
    unsafe { libc::_exit(1) }
}

fn run(plan: &Plan) -> Result<()> {
    let settings = site::settings();
    let runtime = Runtime::start()?;
    ensure!(runtime.size() > 1, "the check needs two ranks or more; add -n 2");
    let site = Site::of(&runtime, settings)?;
    NAME.get_or_init(|| format!("rank {} on {}", runtime.rank(), site.host));
    let checker = Checker::join(plan, Comm::world(&runtime), site)?;
    for &item in plan.items.iter().filter(|&&item| item != Item::Finish) {
        checker.step("its setup");
        let before = runtime.stats();
        let skipped = item.run(&checker)?;
        checker.report(Vec::from_iter(checker.site.detour(&before, &runtime.stats())))?;
        checker.world.barrier()?;
        checker.tell(&Event::Ended { skipped });
        // No rank may fail in the next item before the monitor has been told.
        checker.world.barrier()?;
    }
    checker.step("leaving the job");
    Ok(runtime.finish()?)
}

pub struct Checker<'a> {
    pub plan: &'a Plan,
    pub world: Comm,
    pub site: Site,
    pub hosts: usize,
    /// The pair that this rank is in, if any, in each round.
    rounds: Vec<Option<Pair>>,
}

impl<'a> Checker<'a> {
    /// Collective. Hosts are paired in order, each by its first rank. An odd one out meets the first
    /// in a second round. On one host, the pair is the first rank and the last.
    fn join(plan: &'a Plan, world: Comm, site: Site) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        let leads = world.runtime().neighbours()[0] == rank;
        let mut checker = Self { plan, world, site, hosts: 0, rounds: Vec::new() };
        if rank == 0 {
            // This much is known even if no network works.
            Event::Hosts { ranks: size, hosts: vec![checker.site.clone()] }.emit();
        }
        checker.step("the first messages between the ranks");
        let flags = checker.world.allgather_pod(&[u8::from(leads)])?;
        let mut ends: Vec<u32> = (0..size).filter(|&rank| flags[rank as usize] == 1).collect();
        checker.hosts = ends.len();
        let hosts = checker.gather(Vec::from_iter(leads.then(|| checker.site.clone())))?;
        if rank == 0 {
            Event::Hosts { ranks: size, hosts }.emit();
        }

        if let [_] = ends[..] {
            ends.push(size - 1);
        }
        let (pairs, odd) = ends.as_chunks::<2>();
        let last_round = odd.first().map(|&odd| vec![[odd, ends[0]]]);
        for pairs in [pairs.to_vec()].into_iter().chain(last_round) {
            let mine = pairs.iter().find(|pair| pair.contains(&rank));
            let is_target = mine.is_some_and(|pair| pair[1] == rank);
            let comm = checker.world.split(mine.map(|pair| pair[0]), is_target.into())?;
            checker.rounds.push(comm.map(|comm| Pair::new(comm, &checker.site)).transpose()?);
        }
        checker.tell(&Event::Joined);
        Ok(checker)
    }

    fn tell(&self, event: &Event) {
        if self.plan.each_is_watched || self.world.rank() == 0 {
            event.emit();
        }
    }

    /// Names what the job does next, and so tells the monitor that it lives.
    pub fn step(&self, name: &str) {
        self.tell(&Event::Step(name.into()));
    }

    /// Reports what the first rank has found about the whole job.
    pub fn note(&self, finding: Finding) {
        if self.world.rank() == 0 {
            Event::Found(vec![finding]).emit();
        }
    }

    /// Collective: a step in which both ranks of every pair call `work`, and what they find is reported.
    pub fn in_pairs(&self, step: &str, work: impl Fn(&Pair) -> Result<Vec<Finding>>) -> Result<()> {
        let mut mine = Vec::new();
        for round in &self.rounds {
            self.world.barrier()?;
            self.step(step);
            if let Some(pair) = round {
                let hosts = Vec::from(pair.sites.each_ref().map(|site| site.host.clone()));
                let place = |it| Finding { step: step.into(), hosts: hosts.clone(), ..it };
                mine.extend(work(pair)?.into_iter().map(place));
            }
        }
        self.report(mine)
    }

    /// Collective: reports what each rank has found.
    fn report(&self, mine: Vec<Finding>) -> Result<()> {
        let all = self.gather(mine)?;
        if !all.is_empty() {
            Event::Found(all).emit();
        }
        Ok(())
    }

    /// Collective: every rank's `mine` at the first rank, and nothing elsewhere.
    fn gather<T: Serialize + DeserializeOwned>(&self, mine: Vec<T>) -> Result<Vec<T>> {
        let world = &self.world;
        let mut bytes = if mine.is_empty() { Vec::new() } else { serde_json::to_vec(&mine)? };
        let lengths = world.allgather_pod(&[bytes.len()])?;
        if world.rank() > 0 {
            if !bytes.is_empty() {
                let data = Buffer::bytes(bytes.as_mut_ptr(), bytes.len());
                // SAFETY: `bytes` outlives the wait.
                let sent = unsafe { world.send(data, 0, 0, SendMode::Standard)? };
                world.runtime().wait(&"findings to be sent", &sent)?;
            }
            return Ok(Vec::new());
        }
        let mut all = mine;
        for (rank, length) in (0..).zip(lengths).filter(|&(rank, length)| rank > 0 && length > 0) {
            bytes.resize(length, 0);
            let sink = Buffer::bytes(bytes.as_mut_ptr(), length);
            // SAFETY: `bytes` outlives the wait.
            let received = unsafe { world.recv(sink, Some(rank), Some(0))? };
            world.runtime().wait(&"findings", &received)?;
            all.extend(serde_json::from_slice::<Vec<T>>(&bytes)?);
        }
        Ok(all)
    }
}

//! Uses a buffer until it is registered, changes its pages, and uses it again. A NIC that still has
//! the old registration then reads or writes pages that the program no longer sees.
#![allow(unsafe_code)]

use std::cell::Cell;

use anyhow::Result;
use farside::Op;
use farside::raw::{Assert, Hints, Window};

use super::pages::{Change, Pages};
use crate::check::event::Finding;
use crate::check::pair::{MIB, Pair, Pattern, Stage, WORD};
use crate::check::rank::Checker;

/// The transfers before each change, besides one for each rail, which makes a registration dearer.
const WARM_UP: usize = 3;
/// How often a change is tried for the buffer to keep its address.
const TRIES: usize = 3;

/// What the origin does with its buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Put,
    Get,
    Send,
    Receive,
    /// The other rank puts into a new window over it.
    Expose,
    /// The other rank gets from it while it is attached to a dynamic window.
    Attach,
}

const USES: [(Use, &str); 6] = [
    (Use::Put, "a put from"),
    (Use::Get, "a get into"),
    (Use::Send, "a send from"),
    (Use::Receive, "a receive into"),
    (Use::Expose, "a window over"),
    (Use::Attach, "a dynamic window over"),
];

pub fn check(checker: &Checker) -> Result<()> {
    let registrations = || checker.world.runtime().stats().registrations;
    let (mut unproven, before) = (Vec::new(), registrations());
    for (change, name) in Change::ALL {
        let has_moved = Cell::new(false);
        checker.in_pairs(&format!("a buffer after {name}"), |pair| {
            let mut trial = Trial::new(pair, change)?;
            let mut faults = Vec::new();
            for (usage, what) in USES {
                has_moved.set(!trial.across_a_change(usage)? | has_moved.get());
                faults.extend(trial.fault.take().map(|(is_after, wrong)| {
                    let when = if is_after { "after" } else { "even before" };
                    Finding::fault(format!("{what} a buffer, {when} {name}: {wrong}"))
                }));
            }
            trial.free().map(|()| faults)
        })?;
        let mut moves = [u8::from(has_moved.get())];
        checker.world.allreduce_pod(&mut moves, Op::Max)?;
        unproven.extend((moves == [1]).then_some(name));
    }
    let (uses, changes) = (USES.len(), Change::ALL.len() - unproven.len());
    let mut text =
        format!("{uses} uses of a buffer, each across {changes} ways to change its pages");
    let made = registrations() - before;
    if checker.site.close_rails().any(|rail| rail.rdma) {
        text += &format!(", with {made} registrations");
    }
    if !unproven.is_empty() {
        text += &format!("; it got another address from {}", unproven.join(", "));
    }
    let finding = Finding::new(text).figure("changes", changes as f64);
    checker.note(finding.figure("registrations", made as f64));
    Ok(())
}

struct Trial<'a> {
    pair: &'a Pair,
    /// The origin's are changed. The other rank's stay as they are.
    pages: Pages<'a>,
    stage: Stage,
    dynamic: Window,
    serial: u32,
    is_changed: bool,
    /// The first wrong data that this rank has received, and whether that was after a change.
    fault: Option<(bool, String)>,
}

impl<'a> Trial<'a> {
    fn new(pair: &'a Pair, change: Change) -> Result<Self> {
        let (stage, dynamic) =
            (Stage::new(pair, MIB)?, Window::create_dynamic(&pair.comm, &Hints::new())?);
        dynamic.lock_all(Assert::default())?;
        let pages = Pages::new(pair.comm.runtime(), change)?;
        Ok(Self { pair, pages, stage, dynamic, serial: 0, is_changed: false, fault: None })
    }

    /// Collective. Returns whether the buffer kept its address.
    fn across_a_change(&mut self, usage: Use) -> Result<bool> {
        for _ in 0..TRIES {
            (0..WARM_UP + self.pair.sites[0].rails.len()).try_for_each(|_| self.transfer(usage))?;
            let has_stayed = self.pair.is_origin() && self.pages.renew()?;
            self.is_changed = true;
            self.transfer(usage)?;
            if self.pair.origins(has_stayed.into())? == 1 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Collective: moves new data, and checks it where it arrives.
    fn transfer(&mut self, usage: Use) -> Result<()> {
        self.serial += 1;
        let (pair, pattern) = (self.pair, Pattern(self.serial));
        let sends = pair.is_origin() == matches!(usage, Use::Put | Use::Send | Use::Attach);
        let on_stage = !pair.is_origin() && matches!(usage, Use::Put | Use::Get);
        let prepare = |words: &mut [u64]| if sends { pattern.fill(words) } else { words.fill(0) };
        match on_stage {
            true => self.stage.local(prepare)?,
            false => prepare(self.pages.words()),
        }
        pair.barrier()?;
        self.carry_out(usage, sends)?;
        pair.barrier()?;
        let wrong = match (sends, on_stage) {
            (true, _) => None,
            (false, true) => self.stage.local(|words| pattern.mismatch(words))?,
            (false, false) => pattern.mismatch(self.pages.words()),
        };
        self.fault = self.fault.take().or(wrong.map(|wrong| (self.is_changed, wrong)));
        Ok(())
    }

    fn carry_out(&mut self, usage: Use, sends: bool) -> Result<()> {
        let (pair, words) = (self.pair, self.pages.words());
        let base = words.as_mut_ptr().cast::<u8>();
        match (usage, pair.is_origin()) {
            (Use::Put, true) => pair.put(&self.stage.window, words, 0),
            (Use::Get, true) => pair.get(&self.stage.window, words, 0),
            (Use::Put | Use::Get, false) => Ok(()),
            (Use::Send | Use::Receive, _) if sends => pair.send(words),
            (Use::Send | Use::Receive, _) => pair.receive(words),
            (Use::Expose, is_origin) => {
                let size = if is_origin { MIB * WORD } else { 0 };
                // SAFETY: the pages outlive the window, and the origin leaves them alone meanwhile.
                let window =
                    unsafe { Window::create(&pair.comm, base, size, WORD, &Hints::new())? };
                if !is_origin {
                    window.lock_all(Assert::default())?;
                    pair.put(&window, words, 0)?;
                    window.unlock_all()?;
                }
                Ok(window.free()?)
            }
            (Use::Attach, true) => {
                // SAFETY: the pages are left alone until they are detached.
                unsafe { self.dynamic.attach(base, MIB * WORD)? };
                pair.origins(base.addr() as u64)?;
                pair.barrier()?;
                Ok(self.dynamic.detach(base)?)
            }
            (Use::Attach, false) => {
                pair.get(&self.dynamic, words, pair.origins(0)? as isize)?;
                pair.barrier()
            }
        }
    }

    fn free(self) -> Result<()> {
        self.dynamic.unlock_all()?;
        self.dynamic.free()?;
        self.stage.free()?;
        self.pages.free()
    }
}

//! Random programs of locks, messages and barriers, and what they read if a lock is held from its call.
//!
//! A program is written as one sequence of all ranks' steps, in which no lock conflicts with one that
//! is held. When it runs, a rank asks for a lock as soon as it knows that each earlier conflicting
//! one has been *called* for. It knows that from a message, a barrier or another lock, and never
//! waits to hear of the unlock. So only the locks keep the order, and every value read is the model's.

use farside::raw::LockKind;
use fastrand::Rng;

pub const WINDOWS: usize = 2;

/// What a lock covers in a window: one rank's part, or for `lock_all` every part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    pub window: usize,
    pub target: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Right after the call, a message with each tag goes to each rank.
    Lock {
        scope: Scope,
        kind: LockKind,
        then_tell: Vec<(u32, i32)>,
    },
    Unlock(Scope),
    Hear {
        from: u32,
        tag: i32,
    },
    /// Fetches a part's one word, which must be `found`, and replaces it if there is a `new` one.
    Access {
        window: usize,
        target: u32,
        found: u64,
        new: Option<u64>,
    },
    Barrier,
    /// Gives the other ranks time to do what they should not.
    Pause,
}

/// How many steps of each rank are known to have been taken.
#[derive(Clone)]
struct Clock(Vec<usize>);

impl Clock {
    fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
    }
}

/// A lock that has been taken.
struct Tenure {
    rank: usize,
    step: usize,
    scope: Scope,
    kind: LockKind,
    /// What its rank knew after the lock, and at the unlock.
    locked: Clock,
    unlocked: Option<Clock>,
}

impl Tenure {
    fn overlaps(&self, Scope { window, target }: Scope) -> bool {
        self.scope.window == window
            && self.scope.target.zip(target).is_none_or(|(one, other)| one == other)
    }

    fn excludes(&self, scope: Scope, kind: LockKind) -> bool {
        self.overlaps(scope) && [self.kind, kind].contains(&LockKind::Exclusive)
    }
}

struct Author<'a> {
    rng: &'a mut Rng,
    steps: Vec<Vec<Step>>,
    clocks: Vec<Clock>,
    tenures: Vec<Tenure>,
    words: [Vec<u64>; WINDOWS],
    /// The last tag or value that was used.
    serial: i32,
}

/// Each rank's steps. Every word starts as zero.
pub fn random(rng: &mut Rng, ranks: usize, moves: usize) -> Vec<Vec<Step>> {
    let mut author = Author {
        rng,
        steps: vec![Vec::new(); ranks],
        clocks: vec![Clock(vec![0; ranks]); ranks],
        tenures: Vec::new(),
        words: [(); WINDOWS].map(|()| vec![0; ranks]),
        serial: 0,
    };
    for _ in 0..moves {
        let rank = author.rng.usize(..ranks);
        match (author.rng.u8(..40), author.any_lock_of(rank)) {
            (0, _) => author.barrier(),
            (_, None) | (1..12, _) => author.try_lock(rank),
            (12..20, Some(tenure)) => author.access(tenure),
            (_, Some(tenure)) => author.unlock(tenure),
        }
    }
    for rank in 0..ranks {
        while let Some(tenure) = author.any_lock_of(rank) {
            author.unlock(tenure);
        }
    }
    author.steps
}

impl Author<'_> {
    fn push(&mut self, rank: usize, step: Step) {
        self.steps[rank].push(step);
        self.clocks[rank].0[rank] += 1;
    }

    fn any_lock_of(&mut self, rank: usize) -> Option<usize> {
        let is_held =
            |&at: &usize| self.tenures[at].rank == rank && self.tenures[at].unlocked.is_none();
        self.rng.choice((0..self.tenures.len()).filter(is_held).collect::<Vec<_>>())
    }

    /// Mostly the first or the last rank, so that locks meet.
    fn any_target(&mut self) -> u32 {
        let last = self.steps.len() as u32 - 1;
        [0, last, self.rng.u32(..=last)][self.rng.usize(..3)]
    }

    fn barrier(&mut self) {
        let mut all = self.clocks[0].clone();
        self.clocks.iter().for_each(|clock| all.join(clock));
        self.clocks.fill(all);
        (0..self.steps.len()).for_each(|rank| self.push(rank, Step::Barrier));
    }

    fn try_lock(&mut self, rank: usize) {
        let (target, kind) = match self.rng.u8(..6) {
            0 => (None, LockKind::Shared),
            1 => (Some(self.any_target()), LockKind::Shared),
            _ => (Some(self.any_target()), LockKind::Exclusive),
        };
        let scope = Scope { window: self.rng.usize(..WINDOWS), target };
        let mut held = self.tenures.iter().filter(|tenure| tenure.unlocked.is_none());
        if held.any(|it| it.excludes(scope, kind) || (it.rank == rank && it.overlaps(scope))) {
            return;
        }
        let earlier = (0..self.tenures.len()).rev();
        let earlier: Vec<_> =
            earlier.filter(|&at| self.tenures[at].excludes(scope, kind)).collect();
        earlier.iter().for_each(|&tenure| self.learn_of(rank, tenure));
        for tenure in earlier {
            self.clocks[rank].join(self.tenures[tenure].unlocked.as_ref().unwrap());
        }
        let step = self.steps[rank].len();
        self.push(rank, Step::Lock { scope, kind, then_tell: Vec::new() });
        let locked = self.clocks[rank].clone();
        self.tenures.push(Tenure { rank, step, scope, kind, locked, unlocked: None });
    }

    /// Has `rank` hear of the call that began a tenure, unless it knows already.
    fn learn_of(&mut self, rank: usize, tenure: usize) {
        let Tenure { rank: holder, step, ref locked, .. } = self.tenures[tenure];
        if self.clocks[rank].0[holder] <= step {
            self.serial += 1;
            let Step::Lock { then_tell, .. } = &mut self.steps[holder][step] else {
                unreachable!()
            };
            then_tell.push((rank as u32, self.serial));
            self.clocks[rank].join(locked);
            self.push(rank, Step::Hear { from: holder as u32, tag: self.serial });
        }
    }

    fn access(&mut self, tenure: usize) {
        let Tenure { rank, scope: Scope { window, target }, kind, .. } = self.tenures[tenure];
        if self.rng.u8(..3) == 0 {
            self.push(rank, Step::Pause);
        }
        self.serial += 1;
        let target = target.unwrap_or_else(|| self.any_target());
        let new = (kind == LockKind::Exclusive).then_some(self.serial as u64);
        let word = &mut self.words[window][target as usize];
        let found = std::mem::replace(word, new.unwrap_or(*word));
        self.push(rank, Step::Access { window, target, found, new });
    }

    /// Most epochs end with an access, and some stay empty.
    fn unlock(&mut self, tenure: usize) {
        if self.rng.u8(..5) > 0 {
            self.access(tenure);
        }
        let Tenure { rank, scope, .. } = self.tenures[tenure];
        self.tenures[tenure].unlocked = Some(self.clocks[rank].clone());
        self.push(rank, Step::Unlock(scope));
    }
}

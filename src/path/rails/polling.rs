//! Which rails a step of progress polls. A poll of tcp is a system call, so a spare rail that carries no
//! traffic is polled only once a tick, and when it may have woken a sleeper.

use farside_fabric::transport::RailInfo;

/// For how many ticks a spare is polled in every step after data, and after anything else.
const AFTER_DATA: u32 = 1000;
const AFTER_NOISE: u32 = 2;
const ALWAYS: u32 = u32::MAX;

pub struct Polling {
    /// For each rail, the ticks that are left of that.
    ticks: Vec<u32>,
    polls_all_once: bool,
}

impl Polling {
    pub fn new(rails: &[RailInfo]) -> Self {
        let has_close_rail = rails.iter().any(|rail| !rail.spare);
        let ticks = |rail: &RailInfo| if rail.spare && has_close_rail { 0 } else { ALWAYS };
        Self { ticks: rails.iter().map(ticks).collect(), polls_all_once: false }
    }

    /// Begins a step, and returns whether that polls even the rails that [are idle](Self::is_idle).
    #[inline(always)]
    pub fn begin_step(&mut self) -> bool {
        std::mem::take(&mut self.polls_all_once)
    }

    #[inline(always)]
    pub fn is_idle(&self, rail: u16) -> bool {
        self.ticks[usize::from(rail)] == 0
    }

    /// Something has passed over `rail`, which `is_data` unless it is a hello or an answer.
    #[inline(always)]
    pub fn note(&mut self, rail: u16, is_data: bool) {
        let ticks = &mut self.ticks[usize::from(rail)];
        *ticks = (*ticks).max(if is_data { AFTER_DATA } else { AFTER_NOISE });
    }

    pub fn poll_all_once(&mut self) {
        self.polls_all_once = true;
    }

    pub fn tick(&mut self) {
        self.ticks.iter_mut().filter(|it| (1..ALWAYS).contains(*it)).for_each(|it| *it -= 1);
        self.poll_all_once();
    }
}

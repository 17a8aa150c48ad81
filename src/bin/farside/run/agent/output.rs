//! Cuts one output stream of a rank into whole lines. A prompt or a progress bar goes out unfinished.

use std::time::{Duration, Instant};

use super::Link;
use crate::run::pipe::{Inbox, Interest, Ready};
use crate::run::protocol::{Event, Stream};

/// A longer line goes out in pieces.
const MAX_LINE: usize = 1 << 20;

/// How much of a host's output may be on its way before its ranks have to wait.
const WINDOW: usize = 512 << 10;

/// How long an unfinished line lies before it is shown, if it is a prompt or is being redrawn.
const DELAY: Duration = Duration::from_millis(100);

/// Carriage return and backspace.
const REDRAWING: [u8; 2] = *b"\r\x08";

/// The bytes that have been sent to the launcher and not yet written by it.
#[derive(Default)]
pub struct Window(usize);

impl Window {
    pub fn has_room(&self) -> bool {
        self.0 < WINDOW
    }

    pub fn printed(&mut self, length: usize) {
        self.0 = self.0.saturating_sub(length);
    }
}

pub struct Output {
    rank: u32,
    stream: Stream,
    pipe: Inbox,
    shows_prompts: bool,
    /// When the unfinished line is shown.
    due: Option<Instant>,
}

impl Output {
    pub fn new(rank: u32, stream: Stream, pipe: Inbox, shows_prompts: bool) -> Self {
        Self { rank, stream, pipe, shows_prompts, due: None }
    }

    pub fn has_ended(&self) -> bool {
        !self.pipe.is_open()
    }

    pub fn watch<'a>(&'a self, interest: &mut Interest<'a>, wake: &mut Instant) {
        interest.inbox(&self.pipe);
        *wake = self.due.map_or(*wake, |due| due.min(*wake));
    }

    pub fn forward(&mut self, ready: &Ready, window: &mut Window, link: &mut Link) {
        if self.pipe.fill(ready) || self.has_ended() {
            self.send_lines(window, link);
        }
        if window.has_room() && self.due.is_some_and(|due| Instant::now() >= due) {
            self.send(self.pipe.bytes().len(), window, link);
        }
    }

    /// Forwards the lines that have been written until now, whatever the window says.
    pub fn drain(&mut self, window: &mut Window, link: &mut Link) {
        self.pipe.drain();
        self.send_lines(window, link);
    }

    /// Forwards all that is left.
    pub fn end(&mut self, window: &mut Window, link: &mut Link) {
        self.pipe.drain();
        self.pipe.close();
        self.send_lines(window, link);
    }

    fn send_lines(&mut self, window: &mut Window, link: &mut Link) {
        let bytes = self.pipe.bytes();
        let lines = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let everything = self.has_ended() || bytes.len() - lines >= MAX_LINE;
        self.send(if everything { bytes.len() } else { lines }, window, link);
    }

    fn send(&mut self, length: usize, window: &mut Window, link: &mut Link) {
        if length > 0 {
            let bytes = self.pipe.take(length).to_vec();
            link.send(Event::Output { rank: self.rank, stream: self.stream, bytes });
            window.0 += length;
        }
        let rest = self.pipe.bytes();
        let is_urgent = || rest.iter().any(|byte| self.shows_prompts || REDRAWING.contains(byte));
        let due = self.due.filter(|_| length == 0);
        self.due = due.or_else(|| is_urgent().then(|| Instant::now() + DELAY));
    }
}

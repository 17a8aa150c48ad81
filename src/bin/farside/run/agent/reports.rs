//! The sockets on which ranks deliver their counters and traces. The agent passes the bytes on unread.
//!
//! A job that is ended early first asks its ranks for theirs, since a signal would take them with it.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::Link;
use crate::run::pipe::{Inbox, Interest, Ready};
use crate::run::protocol::{Event, REPORT_PATIENCE};

/// The longest that ranks may take, however steadily they write.
const LONGEST: Duration = Duration::from_secs(60);
/// The same after a second signal. It is not zero, because `timeout` sends each signal twice.
const HURRIED: Duration = Duration::from_secs(2);

/// The agent's end of one rank's socket.
pub struct Channel {
    rank: u32,
    socket: UnixStream,
    inbox: Inbox,
}

impl Channel {
    /// Sends the other end to `rank`, which waits for it on its `pmi` socket.
    pub fn open(rank: u32, pmi: BorrowedFd<'_>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (theirs, mut room) =
            ([theirs.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&theirs));
        sendmsg(pmi, &[IoSlice::new(b"cmd=reports_opened\n")], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self { rank, inbox: Inbox::new(socket.try_clone()?)?, socket })
    }

    pub fn is_open(&self) -> bool {
        self.inbox.is_open()
    }

    pub fn watch<'a>(&'a self, interest: &mut Interest<'a>) {
        interest.inbox(&self.inbox);
    }

    /// Asks the rank to deliver now.
    pub fn ask(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    /// Returns whether there was anything.
    pub fn forward(&mut self, ready: &Ready, link: &mut Link) -> bool {
        let has_news = self.inbox.fill(ready);
        self.pass_on(link);
        has_news
    }

    /// Passes on what is left of a rank that has finalised or ended.
    pub fn close(mut self, link: &mut Link) {
        self.inbox.drain();
        // A line that was cut short must not run into that of the rank's next program.
        self.inbox.feed(b"\n");
        self.pass_on(link);
    }

    fn pass_on(&mut self, link: &mut Link) {
        let bytes = self.inbox.take(self.inbox.bytes().len()).to_vec();
        if !bytes.is_empty() {
            link.send(Event::Report { rank: self.rank, bytes });
        }
    }
}

/// A stop that waits for the ranks' reports.
pub struct Collection {
    pub signal: i32,
    began: Instant,
    last_news: Instant,
    limit: Duration,
}

impl Collection {
    pub fn new(signal: i32) -> Self {
        Self { signal, began: Instant::now(), last_news: Instant::now(), limit: LONGEST }
    }

    pub fn hurry(&mut self) {
        self.limit = HURRIED;
    }

    pub fn note_news(&mut self) {
        self.last_news = Instant::now();
    }

    /// When it gives up on ranks that are stuck, or stopped in a debugger.
    pub fn deadline(&self) -> Instant {
        (self.last_news + REPORT_PATIENCE).min(self.began + self.limit)
    }
}

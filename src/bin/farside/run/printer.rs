//! Writes the job's output, on a thread of its own, so that a slow reader delays nothing else.
//!
//! No two writers ever share a line. The queue is bounded by the agents, each of which stops
//! reading its ranks while too much of what it sent is unwritten.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};

use super::protocol::Stream;

/// Who wrote some text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Launcher,
    Rank { host: usize, rank: u32 },
}

/// What has become of one text.
pub struct Receipt {
    pub author: Author,
    pub length: usize,
    pub outcome: io::Result<()>,
}

pub struct Printer {
    queue: Sender<(Author, Stream, Vec<u8>)>,
    receipts: Receiver<Receipt>,
    /// The number of texts whose receipts have not been taken.
    pending: usize,
}

impl Printer {
    /// Each receipt comes with a write to `waker`.
    pub fn start(stdout: OwnedFd, tagged: bool, mut waker: UnixStream) -> io::Result<Self> {
        let mut page = Page::new(stdout, tagged)?;
        let (queue, texts) = mpsc::channel::<(Author, Stream, Vec<u8>)>();
        let (sender, receipts) = mpsc::channel();
        thread::Builder::new().name("printer".into()).spawn(move || {
            for (author, stream, text) in texts {
                let outcome = page.print(author, stream, &text);
                let _ = sender.send(Receipt { author, length: text.len(), outcome });
                let _ = waker.write(&[0]);
            }
        })?;
        Ok(Self { queue, receipts, pending: 0 })
    }

    pub fn print(&mut self, author: Author, stream: Stream, text: Vec<u8>) {
        if !text.is_empty() && self.queue.send((author, stream, text)).is_ok() {
            self.pending += 1;
        }
    }

    /// Prints one line of the launcher's own.
    pub fn say(&mut self, message: &str) {
        self.print(Author::Launcher, Stream::Err, format!("farside: {message}\n").into());
    }

    pub fn receipt(&mut self) -> Option<Receipt> {
        self.receipts.try_recv().ok().inspect(|_| self.pending -= 1)
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }
}

struct Page {
    files: [File; 2],
    /// Whether both streams lead to one file or terminal.
    joined: bool,
    tagged: bool,
    /// For each file, who wrote its last byte, and that byte.
    last: [(Author, Stream, u8); 2],
}

impl Page {
    fn new(stdout: OwnedFd, tagged: bool) -> io::Result<Self> {
        let files = [stdout, io::stderr().as_fd().try_clone_to_owned()?].map(File::from);
        let identity = |file: &File| file.metadata().map(|file| (file.dev(), file.ino()));
        let joined = identity(&files[0])? == identity(&files[1])?;
        Ok(Self { files, joined, tagged, last: [(Author::Launcher, Stream::Err, b'\n'); 2] })
    }

    fn print(&mut self, author: Author, stream: Stream, text: &[u8]) -> io::Result<()> {
        let last = &mut self.last[if self.joined { 0 } else { stream as usize }];
        let mut bytes = Vec::with_capacity(text.len() + 1);
        let mut before = last.2;
        if before != b'\n' && (last.0, last.1) != (author, stream) {
            before = b'\n';
            bytes.push(before);
        }
        *last = (author, stream, text.last().copied().unwrap_or(before));
        match author {
            Author::Rank { rank, .. } if self.tagged => {
                let is_break = |byte: &u8| b"\r\n".contains(byte);
                for piece in text.split_inclusive(is_break) {
                    // What follows a carriage return is drawn over the tag.
                    if before == b'\n' || (before == b'\r' && !is_break(&piece[0])) {
                        write!(bytes, "[{rank}] ")?;
                    }
                    bytes.extend(piece);
                    before = piece[piece.len() - 1];
                }
            }
            _ => bytes.extend(text),
        }
        write_all(&self.files[stream as usize], &bytes)
    }
}

/// Also copes with a file that another program has made non-blocking.
fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(file, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

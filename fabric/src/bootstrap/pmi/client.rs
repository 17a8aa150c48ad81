//! A rank's end of PMI-1.
//!
//! Servers limit values and lines, so a value travels as hex in numbered pieces. Each piece opens
//! with `m` if more follow and with `e` at the end.

#![allow(unsafe_code)]

use std::io::{self, BufRead, BufReader, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};

use super::{MAX_LINE, Message, from_hex, mapping, report_named, to_hex};
use crate::bootstrap::{Abort, Bootstrap, Report, number_hosts};
use crate::{Error, Result};

/// Slurm reads at most this much of a line, whatever it says about values.
const MAX_REQUEST: usize = 1023;

/// How long an aborting rank leaves its launcher to act, before it exits by itself.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

/// Whether this process is in its job by PMI, perhaps through another copy of Farside. The socket came through an
/// `exec`, so only a client can have marked it to close at one.
pub fn is_taken() -> bool {
    // SAFETY: the call only reads the flags of a descriptor, or fails.
    variable("PMI_FD").is_ok_and(|fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == libc::FD_CLOEXEC)
}

pub(in crate::bootstrap) struct Client {
    server: Server,
    rank: u32,
    size: u32,
    application: u32,
    neighbours: Vec<u32>,
    hosts: Arc<[u32]>,
    space: String,
    max_value: usize,
    /// What `farside run` wants to be told; `None` under any other launcher.
    reports: Option<Vec<Report>>,
}

impl Client {
    /// Takes over the socket that `PMI_FD` names.
    pub fn inherit() -> Result<Self> {
        static TAKEN: AtomicBool = AtomicBool::new(false);

        let fd: RawFd = variable("PMI_FD")?;
        let (rank, size) = (variable("PMI_RANK")?, variable("PMI_SIZE")?);
        if TAKEN.swap(true, Ordering::Relaxed) {
            return Err(Error::Bootstrap(
                "this process has joined its job before, and can do so only once".into(),
            ));
        }
        let file = std::fs::metadata(format!("/proc/self/fd/{fd}"));
        if !file.is_ok_and(|file| file.file_type().is_socket()) {
            return Err(Error::Bootstrap(format!(
                "PMI_FD={fd} is not an open socket; a wrapper must leave it open, and a program \
                 that a rank starts needs PMI_FD and PMI_SIZE unset"
            )));
        }
        if is_taken() {
            return Err(Error::Bootstrap(
                "another copy of Farside in this process has joined the job; a Rust program that \
                 calls MPI needs the crate farside-mpi, with which there is only one"
                    .into(),
            ));
        }
        // SAFETY: `fd` is open, the launcher gave it to this process for PMI alone, and no other
        // caller has got here.
        let socket = unsafe { UnixStream::from_raw_fd(fd) };
        fcntl_setfd(&socket, FdFlags::CLOEXEC).map_err(|error| lost(error.into()))?;
        socket.set_nonblocking(false).map_err(lost)?;
        Self::connect(socket, rank, size)
    }

    fn connect(socket: UnixStream, rank: u32, size: u32) -> Result<Self> {
        if rank >= size {
            return Err(Error::Bootstrap(format!("PMI_RANK={rank} is not below PMI_SIZE={size}")));
        }
        let mut server = Server { socket: BufReader::new(socket), line: Vec::new() };
        let hello = server.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reports = hello.find("reports");
        let reports = reports.map(|list| list.split(',').filter_map(report_named).collect());
        let max_value = server.ask("get_maxes", "maxes")?.get("vallen_max")?;
        let application: i32 = server.ask("get_appnum", "appnum")?.get("appnum")?;
        let space = server.ask("get_my_kvsname", "my_kvsname")?.get("kvsname")?;
        let mut client = Self {
            server,
            rank,
            size,
            application: application.max(0) as u32,
            neighbours: Vec::new(),
            hosts: Arc::default(),
            space,
            max_value,
            reports,
        };
        let hosts = client.find_hosts()?;
        client.neighbours =
            (0..size).filter(|&it| hosts[it as usize] == hosts[rank as usize]).collect();
        client.hosts = hosts;
        Ok(client)
    }

    fn find_hosts(&mut self) -> Result<Arc<[u32]>> {
        let map = self.fetch(mapping::KEY).ok();
        if let Some(hosts) = map.and_then(|map| mapping::hosts(&map, self.size)) {
            return Ok(hosts.into());
        }
        // A launcher leaves out a map that is too long for one value.
        self.put("pmi-host", rustix::system::uname().nodename().to_bytes())?;
        self.fence()?;
        number_hosts((0..self.size).map(|rank| self.get(rank, "pmi-host")))
    }

    fn fetch(&mut self, key: &str) -> Result<String> {
        let request = format!("get kvsname={} key={key}", self.space);
        self.server.ask(&request, "get_result")?.get("value")
    }
}

impl Bootstrap for Client {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn neighbours(&self) -> &[u32] {
        &self.neighbours
    }

    fn hosts(&self) -> Result<Option<Arc<[u32]>>> {
        Ok(Some(Arc::clone(&self.hosts)))
    }

    fn application(&self) -> u32 {
        self.application
    }

    fn put(&mut self, key: &str, mut value: &[u8]) -> Result<()> {
        for piece in 0.. {
            let key = piece_key(self.rank, key, piece);
            let head = format!("put kvsname={} key={key} value=", self.space);
            let room = MAX_REQUEST.saturating_sub("cmd=\n".len() + head.len());
            // One byte goes to the mark, and one to the server's terminator.
            let room = (room.min(self.max_value).saturating_sub(2) / 2).max(1);
            let (now, later) = value.split_at(room.min(value.len()));
            let mark = if later.is_empty() { 'e' } else { 'm' };
            self.server.ask(&format!("{head}{mark}{}", to_hex(now)), "put_result")?;
            value = later;
            if value.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        self.server.ask("barrier_in", "barrier_out").map(drop)
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        for piece in 0.. {
            let text = self.fetch(&piece_key(rank, key, piece)).map_err(|error| {
                Error::Bootstrap(format!("cannot get `{key}` of rank {rank}: {error}"))
            })?;
            value.extend(from_hex(text.get(1..).unwrap_or(&text))?);
            if !text.starts_with('m') {
                break;
            }
        }
        Ok(value)
    }

    fn wants(&self, kind: Report) -> bool {
        self.reports.iter().flatten().any(|&wanted| wanted == kind)
    }

    fn report_wait(&mut self, what: &str) {
        // A launcher that has gone away is about to end this process.
        let _ = self.server.tell(&format!("waiting what={}", field(what)));
    }

    fn open_reports(&mut self) -> Result<Option<UnixStream>> {
        if !(self.wants(Report::Stats) || self.wants(Report::Trace)) {
            return Ok(None);
        }
        self.server.tell("open_reports")?;
        self.server.receive_socket().map(Some)
    }

    fn report_debugger(&mut self, stop: Option<Abort<'_>>) {
        if self.reports.is_some() {
            let _ = self.server.tell(&format!("debugger {}", stop.map(fields).unwrap_or_default()));
        }
    }

    fn finalize(&mut self) -> Result<()> {
        self.server.ask("finalize", "finalize_ack").map(drop)
    }

    fn abort(&mut self, abort: Abort<'_>) {
        if self.reports.is_some() && self.server.tell(&format!("abort {}", fields(abort))).is_ok() {
            return;
        }
        abort.announce(self.rank);
        // An exit that overtakes the request would be taken for a crash, with another status.
        let _ = self.server.socket.get_ref().set_read_timeout(Some(ABORT_PATIENCE));
        let _ = self.server.ask(&format!("abort exitcode={}", abort.status), "");
    }
}

/// As much of `text` as lets two such fields fit a line.
fn field(text: &str) -> String {
    to_hex(&text.as_bytes()[..text.len().min(MAX_LINE / 5)])
}

fn fields(Abort { status, reason, stack }: Abort<'_>) -> String {
    format!("exitcode={status} reason={} stack={}", field(reason), field(stack))
}

struct Server {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
}

impl Server {
    fn tell(&mut self, request: &str) -> Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            // A C program dies of SIGPIPE, which would hide the cause.
            let sent = retry_on_intr(|| send(self.socket.get_ref(), rest, SendFlags::NOSIGNAL));
            rest = &rest[sent.map_err(|error| lost(error.into()))?..];
        }
        Ok(())
    }

    /// Takes an answer that carries a socket. It was sent in one piece, and nothing is buffered before it.
    fn receive_socket(&mut self) -> Result<UnixStream> {
        let (mut line, mut room) =
            ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let (socket, mut control) = (self.socket.get_ref(), RecvAncillaryBuffer::new(&mut room));
        let mut line = [IoSliceMut::new(&mut line)];
        retry_on_intr(|| recvmsg(socket, &mut line, &mut control, RecvFlags::CMSG_CLOEXEC))
            .map_err(|error| lost(error.into()))?;
        let received = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let missing =
            || Error::Bootstrap("the launcher's socket for reports did not arrive".into());
        received.map(UnixStream::from).ok_or_else(missing)
    }

    fn ask(&mut self, request: &str, expected: &str) -> Result<Message<'_>> {
        self.tell(request)?;
        self.line.clear();
        let mut bounded = (&mut self.socket).take(MAX_LINE as u64 + 1);
        if bounded.read_until(b'\n', &mut self.line).map_err(lost)? == 0 {
            return Err(lost(io::ErrorKind::UnexpectedEof.into()));
        }
        let answer = Message::parse(&self.line)?;
        if answer.command() != expected || answer.find("rc").is_some_and(|rc| rc != "0") {
            return Err(Error::Bootstrap(format!(
                "the launcher answered `cmd={request:.120}` with `{:.120}`",
                String::from_utf8_lossy(&self.line).trim()
            )));
        }
        Ok(answer)
    }
}

/// Escapes what would end a word or a field, so that any key can be used.
fn piece_key(rank: u32, key: &str, piece: u32) -> String {
    let spell = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'-' | b'_' | b'.' => char::from(byte).into(),
        _ => format!("%{byte:02x}"),
    };
    format!("{rank}.{piece}.{}", key.bytes().map(spell).collect::<String>())
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    text.parse().map_err(|_| {
        Error::Bootstrap(format!("the launcher set {name} to `{text}`, which is not a number"))
    })
}

fn lost(error: io::Error) -> Error {
    Error::Bootstrap(format!("lost the connection to the launcher: {error}"))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::io::Write;

    use super::*;

    /// A launcher of one rank with small limits and no map, which leaves after `requests`.
    fn strict_server(requests: usize) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            let mut store = HashMap::<String, String>::new();
            for line in BufReader::new(&theirs).lines().take(requests) {
                let line = line.unwrap();
                let request = Message::parse(line.as_bytes()).unwrap();
                let field = |name| request.get::<String>(name).unwrap();
                let answer = match request.command() {
                    "init" => "response_to_init rc=0".into(),
                    "get_maxes" => "maxes vallen_max=16".into(),
                    "get_appnum" => "appnum appnum=-1".into(),
                    "get_my_kvsname" => "my_kvsname kvsname=job".into(),
                    "barrier_in" => "barrier_out".into(),
                    "put" if field("value").len() >= 16 => "put_result rc=-1".into(),
                    "put" => {
                        store.insert(field("key"), field("value"));
                        "put_result rc=0".into()
                    }
                    _ => match store.get(&field("key")) {
                        Some(value) => format!("get_result rc=0 value={value}"),
                        None => "get_result rc=-1 msg=no such key value=unknown".into(),
                    },
                };
                writeln!(&theirs, "cmd={answer}").unwrap();
            }
        });
        ours
    }

    #[test]
    fn values_of_every_length_fit_the_limits_of_the_server() {
        let mut client = Client::connect(strict_server(usize::MAX), 0, 1).unwrap();
        assert_eq!(client.neighbours(), [0]);
        for length in (0..30).rev() {
            let value: Vec<u8> = (0..length).collect();
            client.put("odd key=\n", &value).unwrap();
            assert_eq!(client.get(0, "odd key=\n").unwrap(), value);
        }
        let error = client.get(0, "absent").unwrap_err().to_string();
        assert!(error.starts_with("cannot get `absent` of rank 0"), "{error}");
    }

    #[test]
    fn a_launcher_that_goes_away_is_an_error() {
        let error = Client::connect(strict_server(2), 0, 1).err().unwrap();
        assert!(error.to_string().starts_with("lost the connection"), "{error}");
    }
}

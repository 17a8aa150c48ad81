//! The PMI-1 server for the ranks of one host.
//!
//! A fence brings every host a copy of all that was put, so a get is answered here at once.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use farside_fabric::bootstrap::pmi::{self, MAX_LINE, Message, from_hex};

use super::reports::Channel;
use super::{Failure, Link};
use crate::run::pipe::{Inbox, Interest, Outbox, Ready};
use crate::run::protocol::{Abort, Ending, Event, Exit, Pairs, Setup};

const MAX_VALUE: usize = 1024;

/// The most that one host's ranks may put between two fences.
const MAX_STAGED: usize = 256 << 20;

/// The agent's end of a rank's `PMI_FD`.
pub struct Socket {
    requests: Inbox,
    answers: Outbox,
}

impl Socket {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        Ok(Self { requests: Inbox::new(socket.try_clone()?)?, answers: Outbox::new(socket)? })
    }

    fn answer(&mut self, answer: &str) {
        self.answers.push(format!("cmd={answer}\n").as_bytes());
    }
}

struct Client {
    rank: u32,
    socket: Socket,
    sessions: u32,
    in_session: bool,
    in_fence: bool,
    /// What it last said that it waits for.
    waiting: String,
    reports: Option<Channel>,
}

pub struct Server<'a> {
    setup: &'a Setup,
    clients: Vec<Client>,
    staged: Pairs,
    staged_bytes: usize,
    visible: HashMap<String, String>,
}

impl<'a> Server<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self {
            setup,
            clients: Vec::new(),
            staged: Pairs::new(),
            staged_bytes: 0,
            visible: setup
                .mapping
                .iter()
                .map(|it| (pmi::mapping::KEY.into(), it.clone()))
                .collect(),
        }
    }

    /// Takes on the host's next rank.
    pub fn admit(&mut self, socket: Socket) {
        self.clients.push(Client {
            rank: self.setup.ranks[self.clients.len()],
            socket,
            sessions: 0,
            in_session: false,
            in_fence: false,
            waiting: String::new(),
            reports: None,
        });
    }

    pub fn watch<'b>(&'b self, interest: &mut Interest<'b>, takes_requests: bool) {
        for Client { socket, reports, .. } in &self.clients {
            reports.iter().filter(|_| takes_requests).for_each(|channel| channel.watch(interest));
            interest.outbox(&socket.answers);
            if takes_requests && socket.answers.backlog() == 0 {
                interest.inbox(&socket.requests);
            }
        }
    }

    pub fn flush(&mut self) {
        self.clients.iter_mut().for_each(|client| client.socket.answers.flush());
    }

    pub fn serve(&mut self, ready: &Ready, link: &mut Link) -> Result<(), Failure> {
        for index in 0..self.clients.len() {
            if self.clients[index].socket.requests.fill(ready) {
                self.serve_client(index, link)?;
            }
        }
        Ok(())
    }

    /// The sockets on which ranks have yet to deliver their reports.
    pub fn open_channels(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.clients.iter_mut().flat_map(|client| &mut client.reports).filter(|it| it.is_open())
    }

    /// Ends a fence.
    pub fn release(&mut self, pairs: Pairs) {
        self.visible.extend(pairs);
        for client in &mut self.clients {
            client.in_fence = false;
            client.socket.answer("barrier_out");
        }
    }

    /// Serves the last requests of a rank that has ended, and says how far it had come.
    pub fn dismiss(
        &mut self,
        index: usize,
        ending: Ending,
        link: &mut Link,
    ) -> Result<Exit, Failure> {
        self.clients[index].socket.requests.drain();
        let served = self.serve_client(index, link);
        self.clients[index].close_reports(link);
        served?;
        let Client { rank, sessions, in_session, .. } = self.clients[index];
        Ok(Exit { rank, ending, sessions, in_session })
    }

    /// What a running rank is doing, as the rest of a sentence.
    pub fn status(&self, index: usize) -> String {
        match &self.clients[index] {
            Client { sessions: 0, .. } => {
                "is not waiting in Farside: it has not initialised".into()
            }
            Client { in_session: false, .. } => {
                "is not waiting in Farside: it has finalised".into()
            }
            Client { in_fence: true, .. } => {
                "is waiting for the others at the launcher's fence".into()
            }
            Client { waiting, .. } if waiting.is_empty() => "is not waiting in Farside".into(),
            Client { waiting, .. } => format!("is waiting: {waiting}"),
        }
    }

    fn serve_client(&mut self, index: usize, link: &mut Link) -> Result<(), Failure> {
        self.serve_lines(index, link).map_err(|error| {
            let client = &mut self.clients[index];
            client.socket.requests.close();
            let (rank, host) = (client.rank, &self.setup.host);
            (1, format!("rank {rank} on {host} broke the PMI protocol: {error:#}"))
        })
    }

    fn serve_lines(&mut self, index: usize, link: &mut Link) -> Result<()> {
        while let Some(line) = self.clients[index].socket.requests.take_line().map(<[u8]>::to_vec) {
            self.handle(index, Message::parse(&line)?, link)?;
        }
        let unfinished = self.clients[index].socket.requests.bytes().len();
        ensure!(unfinished <= MAX_LINE, "a line has more than {MAX_LINE} bytes");
        Ok(())
    }

    fn handle(&mut self, index: usize, request: Message, link: &mut Link) -> Result<()> {
        let client = &mut self.clients[index];
        let rank = client.rank;
        let answer = match request.command() {
            "init" => {
                let version: u32 = request.get("pmi_version")?;
                ensure!(version == 1, "it speaks version {version}, not 1");
                client.sessions += 1;
                client.in_session = true;
                link.send(Event::Initialised(client.sessions));
                let reports = &self.setup.reports;
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc=0 reports={reports}")
            }
            "get_maxes" => format!("maxes kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE}"),
            "get_appnum" => format!("appnum appnum={}", self.setup.program(rank).0),
            "get_universe_size" => format!("universe_size size={}", self.setup.size),
            "get_my_kvsname" => "my_kvsname kvsname=job".into(),
            "put" => {
                let (key, value): (String, String) = (request.get("key")?, request.get("value")?);
                self.staged_bytes += size_of::<(String, String)>() + key.len() + value.len();
                ensure!(self.staged_bytes <= MAX_STAGED, "its host put over {MAX_STAGED} bytes");
                self.staged.push((key, value));
                "put_result rc=0".into()
            }
            "get" => match self.visible.get(&request.get::<String>("key")?) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "finalize" => {
                client.in_session = false;
                client.close_reports(link);
                "finalize_ack".into()
            }
            "barrier_in" => return self.enter_fence(index, link),
            "open_reports" | "waiting" | "debugger" | "abort" => {
                return client.listen(request, link);
            }
            unknown => bail!("`cmd={unknown:.40}` is not supported"),
        };
        client.socket.answer(&answer);
        Ok(())
    }

    fn enter_fence(&mut self, index: usize, link: &mut Link) -> Result<()> {
        let again = std::mem::replace(&mut self.clients[index].in_fence, true);
        ensure!(!again, "it entered a fence twice");
        if self.clients.iter().all(|client| client.in_fence) {
            self.staged_bytes = 0;
            link.send(Event::Fence(std::mem::take(&mut self.staged)));
        }
        Ok(())
    }
}

impl Client {
    /// Takes a request that has no ordinary answer.
    fn listen(&mut self, request: Message, link: &mut Link) -> Result<()> {
        let text = |name| {
            let bytes = from_hex(request.find(name).unwrap_or_default())?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let abort = || {
            anyhow::Ok(Abort {
                status: request.get("exitcode")?,
                reason: text("reason")?,
                stack: text("stack")?,
            })
        };
        let rank = self.rank;
        match request.command() {
            "open_reports" => {
                self.close_reports(link);
                let pmi = self.socket.answers.idle_fd().context("it has not read its answers")?;
                self.reports = Some(Channel::open(rank, pmi).context("cannot open its reports")?);
            }
            "waiting" => self.waiting = text("what")?,
            "debugger" => {
                let stop = request.find("exitcode").map(|_| abort()).transpose()?;
                link.send(Event::Debugger { rank, stop });
            }
            _ => link.send(Event::Aborted { rank, abort: abort()? }),
        }
        Ok(())
    }

    fn close_reports(&mut self, link: &mut Link) {
        self.reports.take().into_iter().for_each(|channel| channel.close(link));
    }
}

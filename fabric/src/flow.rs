//! Tells a path that is busy from one that is cut, by what the kernel knows of a rail's tcp sockets.
//!
//! A peer's answer may wait behind megabytes, or for a core. Its kernel's acknowledgements do not. All
//! ranks of a host share the path to its NIC, so any of their connections can vouch for it, unless
//! another is stuck: a network with many routes may lose just one.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::sockets::Socket;
use crate::transport::Flow;

/// How long the list of the sockets is kept: if connections have come or gone, and otherwise.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(4);
/// How long a verdict holds for all the ranks of its host.
const VERDICT: Duration = Duration::from_millis(4);

/// The connections to one address.
#[derive(Default)]
struct Route {
    sockets: Vec<Socket>,
    verdict: Option<(Instant, Flow)>,
}

/// The connections of the rail at one address.
pub(crate) struct Flows {
    ours: IpAddr,
    routes: BTreeMap<IpAddr, Route>,
    listed: Option<Instant>,
    pub has_changed: bool,
}

impl Flows {
    pub fn new(ours: IpAddr) -> Self {
        Self { ours, routes: BTreeMap::new(), listed: None, has_changed: false }
    }

    pub fn to(&mut self, theirs: IpAddr) -> Flow {
        let life = if self.has_changed { SHORTEST } else { LONGEST };
        if self.listed.is_none_or(|when| when.elapsed() > life) {
            self.routes.clear();
            for (ip, socket) in Socket::connected_from(self.ours) {
                self.routes.entry(ip).or_default().sockets.push(socket);
            }
            (self.listed, self.has_changed) = (Some(Instant::now()), false);
        }
        let Some(Route { sockets, verdict }) = self.routes.get_mut(&theirs) else {
            return Flow::Unknown;
        };
        verdict.take_if(|(when, _)| when.elapsed() > VERDICT);
        let (_, flow) = verdict.get_or_insert_with(|| {
            let flows: Option<Vec<_>> = sockets.iter().map(Socket::flow).collect();
            self.has_changed |= flows.is_none();
            (Instant::now(), flows.into_iter().flatten().max().unwrap_or(Flow::Unknown))
        });
        *flow
    }
}

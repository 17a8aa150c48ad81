//! The agent's end of the connection to the launcher.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::run::pipe::{Inbox, Interest, Outbox};
use crate::run::protocol::{self, AGENT_FLAG, Event, GREETING, Order, Setup, VERSION};
use crate::run::step;

pub struct Link {
    pub orders: Inbox,
    pub events: Outbox,
    /// This host's index in the job, once the agent has been told.
    pub host: usize,
    in_step: bool,
}

impl Link {
    pub fn open(in_step: bool) -> io::Result<Self> {
        let orders = Inbox::new(io::stdin().as_fd().try_clone_to_owned()?)?;
        let events = Outbox::new(io::stdout().as_fd().try_clone_to_owned()?)?;
        Ok(Self { orders, events, host: 0, in_step })
    }

    pub fn is_up(&self) -> bool {
        self.orders.is_open() && self.events.is_open()
    }

    pub fn send(&mut self, event: Event) {
        self.say(&protocol::frame(&event));
    }

    fn say(&mut self, bytes: &[u8]) {
        match self.in_step {
            true => self.events.push(&step::wrap(self.host, bytes)),
            false => self.events.push(bytes),
        }
    }

    fn greet(&mut self) {
        self.say(format!("\n{GREETING}{VERSION}\n").as_bytes());
        self.events.flush();
    }

    /// Waits until there is something to read or room to write, and does both.
    fn exchange(&mut self) -> io::Result<()> {
        let mut interest = Interest::default();
        interest.inbox(&self.orders);
        interest.outbox(&self.events);
        let ready = interest.wait(Duration::MAX)?;
        self.orders.fill(&ready);
        self.events.flush();
        Ok(())
    }

    /// Sends what is left. In a step it also waits for the launcher to hang up: `srun` never frees
    /// the input that it holds for a task that has ended, and soon has no buffer for the others.
    pub fn leave(mut self) -> io::Result<()> {
        self.events.flush();
        while self.is_up() && (self.in_step || self.events.backlog() > 0) {
            self.exchange()?;
            self.orders.take(self.orders.bytes().len());
        }
        Ok(())
    }

    /// Greets the launcher, and learns what to do. In a step, it must first learn who it is.
    pub fn await_setup(&mut self) -> Result<Option<Setup>> {
        if !self.in_step {
            self.greet();
        }
        while self.is_up() {
            self.exchange()?;
            let (mut setup, seats) = match protocol::receive(&mut self.orders)? {
                Some(Order::Start(setup, seats)) => (*setup, seats),
                Some(_) => bail!("{AGENT_FLAG} is for `farside run` alone"),
                None => continue,
            };
            let seat = match self.in_step {
                true => step::own_seat(&seats)?,
                false => seats.first().context("the launcher has named no host")?,
            };
            (self.host, setup.host, setup.ranks) =
                (seat.index, seat.host.clone(), seat.ranks.clone());
            if self.in_step {
                setup.environment.retain(|(name, _)| !step::describes_its_network(name));
                self.greet();
            }
            return Ok(Some(setup));
        }
        Ok(None)
    }
}

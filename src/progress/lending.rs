//! The thread that sends this rank's files to neighbours in other namespaces.
//!
//! The progress thread cannot do that: it borrows files itself when it meets a neighbour, and two
//! that borrowed from each other would wait for ever.

use std::io;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use farside_fabric::shm::Lender;

use crate::background;

/// The thread, which ends when this is dropped.
pub struct Lending {
    lender: Arc<Lender>,
    thread: Option<JoinHandle<()>>,
}

impl Lending {
    pub fn start() -> io::Result<Self> {
        let lender = Lender::open()?;
        let (theirs, thread) = (Arc::clone(&lender), Builder::new().name("farside-files".into()));
        Ok(Self { lender, thread: Some(background::spawn(thread, move || theirs.serve())?) })
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        self.lender.stop();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

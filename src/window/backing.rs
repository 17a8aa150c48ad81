//! The memory under a window on this rank, and all that must last as long as the window does.

use std::any::Any;
use std::sync::{Arc, Mutex};

use super::device::Imports;
use crate::path::Registration;
use crate::protocol::Declare;
use crate::storage::MappedFile;

#[derive(Default)]
pub struct Backing {
    /// Whatever keeps the parts and the control blocks mapped.
    keepers: Vec<Box<dyn Any + Send + Sync>>,
    pub file: Option<Arc<MappedFile>>,
    /// The neighbours' parts on devices.
    pub imports: Imports,
    /// Whether this rank's part is on one. A driver that has failed could no longer tell.
    pub is_on_device: bool,
    /// What moves this part's pages, and whether any rank's part has that.
    pub declare: Option<Declare>,
    pub any_is_paged: bool,
    /// The part's registration with the rails.
    pub registration: Mutex<Option<Arc<Registration>>>,
}

impl Backing {
    pub fn keep(&mut self, keeper: impl Any + Send + Sync) {
        self.keepers.push(Box::new(keeper));
    }

    /// Keeps the memory for ever, since peers may still use it.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.keepers));
    }
}

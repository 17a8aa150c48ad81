//! What messages and reports call a rank's windows and communicators.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use crate::mutex::lock;

/// The most characters of a name that are kept.
const LONGEST: usize = 128;

/// A communicator or a window, by its context. No two in a process have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    /// A communicator.
    Comm(u64),
    /// A window, which has the context of its own communicator.
    Window(u64),
}

impl Object {
    /// The communicator of all ranks.
    pub const WORLD: Self = Self::Comm(0);

    pub(crate) const fn context(self) -> u64 {
        let (Self::Comm(context) | Self::Window(context)) = self;
        context
    }

    fn noun(self) -> &'static str {
        if let Self::Comm(_) = self { "communicator" } else { "window" }
    }
}

/// The labels of the objects that the program has named.
#[derive(Default)]
pub(crate) struct Names(Mutex<FxHashMap<u64, String>>);

impl Names {
    /// An empty `name` takes the old one away. A control character cannot break the line of a report.
    pub fn set(&self, object: Object, name: &str) {
        let shown = name.chars().take(LONGEST).map(|it| if it.is_control() { ' ' } else { it });
        let label = format!("{} `{}`", object.noun(), String::from_iter(shown));
        match name {
            "" => lock(&self.0).remove(&object.context()),
            _ => lock(&self.0).insert(object.context(), label),
        };
    }

    /// The label of an object that has a name: "window `halo`".
    pub fn given(&self, object: Object) -> Option<String> {
        lock(&self.0).get(&object.context()).cloned()
    }

    /// The label of any object. Without a name, it is the same on all its ranks.
    pub fn label(&self, object: Object) -> String {
        self.given(object).unwrap_or_else(|| match object {
            Object::WORLD => "the world communicator".into(),
            _ => format!("{} {:#x}", object.noun(), object.context()),
        })
    }

    pub fn forget(&self, context: u64) {
        lock(&self.0).remove(&context);
    }
}

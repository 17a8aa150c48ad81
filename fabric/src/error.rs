//! What can go wrong below the engine.

/// The result of a call into the fabric.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the fabric. Each message gives the values and, where there is one, the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A library, provider or NIC that the job needs is not there.
    #[error("{0}")]
    Unavailable(String),
    /// A setting has a value that cannot be used.
    #[error("{0}")]
    Setting(String),
    /// The launcher broke its protocol or went away.
    #[error("{0}")]
    Bootstrap(String),
    /// Memory could not be allocated, mapped or registered.
    #[error("{0}")]
    Memory(String),
    /// A rail could not reach a peer, or lost it.
    #[error("{0}")]
    Link(String),
    /// The caller broke a limit or a rule of the transport. This is a fault in Farside.
    #[error("{0}")]
    Violation(String),
}

//! Turns `tracing` events into log lines, when `FARSIDE_LOG` asks for them.
//!
//! Nothing is installed otherwise, so a program may bring its own subscriber. That hears only of what
//! happens on the program's own threads.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::Dispatch;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;

/// Whether the global subscriber is the one from here.
static INSTALLED: AtomicBool = AtomicBool::new(false);

/// Installs the subscriber, unless the program has its own.
pub(crate) fn install(filter: Targets) {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_filter(filter);
    let subscriber = tracing_subscriber::registry().with(lines);
    INSTALLED.store(tracing::subscriber::set_global_default(subscriber).is_ok(), Relaxed);
}

/// Runs `work` out of the hearing of any subscriber that the program has, now or later.
pub(crate) fn without_foreign_subscriber<R>(work: impl FnOnce() -> R) -> R {
    if INSTALLED.load(Relaxed) {
        return work();
    }
    // Unlike `Dispatch::none`, this is registered. So `tracing` does not conclude, from a first use
    // on this thread, that nobody ever wants an event.
    static DEAF: LazyLock<Dispatch> =
        LazyLock::new(|| Dispatch::new(tracing_subscriber::registry().with(LevelFilter::OFF)));
    tracing::dispatcher::with_default(&DEAF, work)
}

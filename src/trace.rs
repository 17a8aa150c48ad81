//! Turns `tracing` output into log lines and into a timeline, when either is asked for.
//!
//! Nothing is installed otherwise, so a span costs one load, and a program may bring its own
//! subscriber. That hears only of what happens on the program's own threads.

use std::fmt::Debug;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{LazyLock, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value, json};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Dispatch, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::mutex::lock;

/// The spans that a rank keeps. Later ones are only counted.
const MAX_SPANS: usize = 200_000;

/// Whether the global subscriber is the one from here.
static INSTALLED: AtomicBool = AtomicBool::new(false);
static TRACING: AtomicBool = AtomicBool::new(false);
static TIMELINE: Mutex<Timeline> = Mutex::new(Timeline { events: Vec::new(), dropped: 0, rank: 0 });

/// Events in the Chrome trace format, each as JSON text.
struct Timeline {
    events: Vec<String>,
    dropped: u64,
    rank: u32,
}

/// Installs the subscriber, unless neither output is wanted or the program has its own.
pub(crate) fn install(log: Option<Targets>, timeline: bool, rank: u32) {
    if log.is_none() && !timeline {
        return;
    }
    lock(&TIMELINE).rank = rank;
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let spans = Recorder.with_filter(Targets::new().with_target("farside", Level::TRACE));
    let subscriber = tracing_subscriber::registry()
        .with(log.map(|filter| lines.with_filter(filter)))
        .with(timeline.then_some(spans));
    let installed = tracing::subscriber::set_global_default(subscriber).is_ok();
    INSTALLED.store(installed, Relaxed);
    TRACING.store(installed && timeline, Relaxed);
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

/// Whether every operation is to be recorded, so that none may take the fastest path.
pub(crate) fn is_on() -> bool {
    TRACING.load(Relaxed)
}

/// Takes the timeline so far, as a JSON array.
pub(crate) fn take() -> Option<String> {
    let mut timeline = lock(&TIMELINE);
    let name = match timeline.dropped {
        0 => format!("rank {}", timeline.rank),
        dropped => format!("rank {} ({dropped} later spans left out)", timeline.rank),
    };
    let title =
        json!({"ph": "M", "name": "process_name", "pid": timeline.rank, "args": {"name": name}});
    let mut events = std::mem::take(&mut timeline.events);
    events.push(title.to_string());
    Some(format!("[{}]", events.join(",")))
}

/// Microseconds on the wall clock, which is the only one that hosts share.
fn now() -> f64 {
    // Days are left out, so that a double keeps nanoseconds.
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    (since.as_nanos() % (1 << 52)) as f64 / 1e3
}

struct Recorder;

struct Open {
    start: f64,
    fields: Map<String, Value>,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Map::new();
        attributes.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name().into(), format!("{value:?}").into());
        });
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(Open { start: now(), fields });
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        static THREADS: AtomicU32 = AtomicU32::new(0);
        thread_local!(static THREAD: u32 = THREADS.fetch_add(1, Relaxed));
        let Some(span) = context.span(&id) else { return };
        let Some(Open { start, mut fields }) = span.extensions_mut().remove() else { return };
        let (end, mut timeline) = (now(), lock(&TIMELINE));
        if timeline.events.len() == MAX_SPANS {
            timeline.dropped += 1;
            return;
        }
        let name = fields.remove("name").unwrap_or_else(|| span.name().into());
        let (rank, thread) = (timeline.rank, THREAD.with(|thread| *thread));
        let event = json!({"ph": "X", "name": name, "ts": start, "dur": (end - start).max(0.0), "pid": rank, "tid": thread, "args": fields});
        timeline.events.push(event.to_string());
    }
}

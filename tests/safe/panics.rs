//! A panic inside the library ends the job, however the program tries to catch it.
//!
//! The program's `tracing` subscriber runs inside calls, so safe code can start one there.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};

use farside::{Comm, Passive, Window};
use tracing::span::{Attributes, Id};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::{Context, SubscriberExt};

use crate::Outcome;
use crate::support::Placement;

const CALLS: [&str; 6] = ["create", "write_file", "get_now", "wait", "free", "receive in a drop"];
const SURVIVED: &str = "the panic was caught";

/// Panics as soon as a call begins to wait, and so has an operation in progress.
struct Failing;

impl<S: tracing::Subscriber> Layer<S> for Failing {
    fn on_new_span(&self, span: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        assert_ne!(span.metadata().name(), "wait", "the logger failed");
    }
}

fn with_failing_logger<T>(call: impl FnOnce() -> T) {
    let logger = tracing_subscriber::registry().with(Failing);
    let call = AssertUnwindSafe(|| drop(tracing::subscriber::with_default(logger, call)));
    println!("{}", catch_unwind(call).map_or(SURVIVED, |()| "the call did not wait"));
    std::process::exit(0);
}

struct ReceivesInDrop<'a>(&'a Comm);

impl Drop for ReceivesInDrop<'_> {
    fn drop(&mut self) {
        with_failing_logger(|| self.0.recv(&mut vec![0_u8; 100], Some(1), None));
    }
}

/// Rank 1 holds its own lock and answers nothing, so each of rank 0's calls must wait.
fn play(world: &Comm, call: &str) -> Outcome {
    let window = Window::<u8, Passive>::builder(world).over_vec(vec![9; 100])?;
    if world.rank() == 1 {
        return Ok(window.lock_exclusive(1, |_| {
            world.barrier()?;
            loop {
                std::thread::park();
            }
        })?);
    }
    world.barrier()?;
    match call {
        "create" => with_failing_logger(|| Window::<u8, Passive>::builder(world).over_vec(vec![0])),
        "free" => with_failing_logger(|| window.into_vec()),
        "receive in a drop" => drop(catch_unwind(AssertUnwindSafe(|| {
            let _receives = ReceivesInDrop(world);
            panic!("the first panic");
        }))),
        _ => window.lock_shared(1, |epoch| {
            let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/never-written");
            let mut sink = vec![0; 100];
            match call {
                "write_file" => with_failing_logger(|| epoch.write_file(file, 0, (1, 0), 100)),
                "get_now" => with_failing_logger(|| epoch.get_now(&mut sink, (1, 0))),
                _ => with_failing_logger(|| epoch.rget(sink.leak(), (1, 0))?.wait().map(drop)),
            }
            Ok(())
        })?,
    }
    Ok(())
}

#[test]
fn no_panic_leaves_a_call_with_an_operation_in_progress() {
    if let Ok(call) = env::var("CALL_THAT_PANICS") {
        return farside::run(|world| play(world, &call));
    }
    for call in CALLS {
        let Some(mut job) = Placement { hosts: vec![1, 1], rails: 1 }.command("run") else {
            return;
        };
        job.args(["--timeout", "60"]).arg(env::current_exe().unwrap());
        job.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        let output = job.env("CALL_THAT_PANICS", call).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let ended = output.status.code() == Some(101) && text.contains("the logger failed");
        assert!(ended && !text.contains(SURVIVED), "{call}: {}\n{text}", output.status);
    }
}

use std::sync::Arc;
use std::time::Duration;

use farside_datatype::{Buffer, Datatype, Layout};
use serde_json::Value;

use super::ledger::Ledger;
use super::times::{ObjectTimes, Times, Usage};
use super::{Awaited, Cause, Nanos, Operation, Timeline};
use crate::Path;
use crate::names::{Names, Object};
use crate::part::Verb;

const WINDOW: Object = Object::Window(16);
const SECOND: Nanos = 1_000_000_000;

/// A ledger whose clock counts whole seconds.
struct Rig {
    ledger: Ledger,
    names: Arc<Names>,
    now: Nanos,
}

impl Rig {
    fn new() -> Self {
        let names = Arc::<Names>::default();
        Self { ledger: Ledger::new(Arc::clone(&names), None), names, now: 0 }
    }

    fn call(&mut self, name: &'static str, object: Object, body: impl FnOnce(&mut Self, usize)) {
        let call = self.ledger.begin(name, Some(object), self.now);
        body(self, call);
        self.ledger.end(call, self.now);
    }

    fn wait(&mut self, call: usize, cause: Cause, peer: Option<u32>, seconds: u64) {
        self.ledger.begin_wait(call, Awaited { cause, object: Some(WINDOW), peer }, self.now);
        self.now += seconds * SECOND;
        self.ledger.end_wait(call, None, self.now);
    }

    /// One by messages, which takes a second after waiting so many for its target's post.
    fn operate(&mut self, verb: Verb, peer: u32, layout: &Layout, count: usize, waits: u64) {
        let (side, len) = (Buffer::new(std::ptr::null_mut(), count, layout), count * layout.size());
        let (sides, path, is_unmapped) = ([side; 2], Path::ActiveMessage, peer == 1);
        let operation =
            Operation { window: 16, peer, verb, len, sides, path, is_own: peer == 0, is_unmapped };
        self.call(verb.name(), WINDOW, |rig, call| {
            rig.wait(call, Cause::Peer, Some(peer), waits);
            if let Some(pair) = rig.ledger.note_operation(call, &operation) {
                rig.ledger.pairs.describe(pair, operation.describe("why".into()));
            }
            rig.now += SECOND;
        });
    }

    fn flush(&mut self, is_remote: bool, peer: Option<u32>, seconds: u64) {
        self.call("flush", WINDOW, |rig, call| {
            rig.ledger.note_flush(call, 16, is_remote);
            rig.wait(call, Cause::Transfers, peer, seconds);
        });
    }

    fn close(self) -> Times {
        self.ledger.close(self.now, false).0
    }
}

fn usage(count: u64, seconds: u64) -> Usage {
    Usage::new(count, seconds * SECOND)
}

#[test]
fn overlapping_calls_are_inside_once_and_one_in_progress_counts() {
    let Rig { mut ledger, .. } = Rig::new();
    let first = ledger.begin("a", None, SECOND);
    let second = ledger.begin("b", None, 2 * SECOND);
    ledger.end(first, 3 * SECOND);
    ledger.end(second, 4 * SECOND);
    let hung = ledger.begin("a", None, 8 * SECOND);
    ledger.begin_wait(
        hung,
        Awaited { cause: Cause::Peer, object: None, peer: Some(5) },
        9 * SECOND,
    );
    let times = ledger.close(15 * SECOND, false).0;
    assert_eq!([times.inside, times.outside].map(f64::round), [10.0, 5.0]);
    let calls = [("a".into(), usage(2, 9)), ("b".into(), usage(1, 2))];
    assert_eq!((&times.objects[0].calls, times.waits), (&calls.into(), [(5, usage(1, 6))].into()));
}

#[test]
fn a_flush_is_shared_by_bytes_among_what_it_completes() {
    let (mut rig, sparse) =
        (Rig::new(), "vector(300,1,2,f64)".parse::<Datatype>().unwrap().commit());
    rig.operate(Verb::Put, 1, &sparse, 1, 100);
    rig.operate(Verb::Put, 1, Layout::bytes(), 800, 0);
    rig.operate(Verb::Get, 2, Layout::bytes(), 800, 0);
    rig.flush(true, Some(1), 40);
    rig.flush(true, None, 5);
    rig.flush(true, None, 1000);
    let times = rig.close();
    let pairs = times.pairs.iter().map(|it| (&*it.pair.verb, &*it.pair.origin, it.usage));
    let expected = [
        ("put", "vector(300,1,2,f64)", usage(1, 31)),
        ("put", "contiguous(800,byte)", usage(1, 11)),
        ("get", "contiguous(800,byte)", usage(1, 6)),
    ];
    assert_eq!(Vec::from_iter(pairs), expected);
    assert_eq!(times.objects[0].unmapped, usage(2, 42));
    assert_eq!(times.waits, [(1, usage(3, 140)), (2, usage(2, 5))].into());
}

#[test]
fn flushes_are_lone_if_one_after_another_waits_for_one_small_operation_that_could_have_had_company()
{
    let lone = |batches: &[&[(Verb, u32, usize)]], is_remote| {
        let mut rig = Rig::new();
        for batch in batches.repeat(3) {
            batch
                .iter()
                .for_each(|&(verb, peer, len)| rig.operate(verb, peer, Layout::bytes(), len, 0));
            rig.flush(is_remote, None, 1);
        }
        rig.close().objects[0].lone_flushes.count
    };
    let [put, get, long] = [(Verb::Put, 2, 8), (Verb::Get, 2, 8), (Verb::Put, 2, 1 << 20)];
    assert_eq!([lone(&[&[put]], true), lone(&[&[get], &[]], false)], [3, 3]);
    assert_eq!(
        [lone(&[&[put]], false), lone(&[&[put, put]], true), lone(&[&[long], &[put]], true)],
        [0; 3]
    );
    assert_eq!(
        [lone(&[&[(Verb::CompareSwap, 2, 8)]], true), lone(&[&[(Verb::Get, 0, 8)]], true)],
        [0; 2]
    );
}

#[test]
fn the_call_that_frees_an_object_is_in_its_account() {
    let mut rig = Rig::new();
    let call = rig.ledger.begin("free", None, 0);
    rig.ledger.note_object(call, WINDOW);
    rig.ledger.retire(16, Some(call));
    rig.ledger.end(call, SECOND);
    let objects = rig.close().objects;
    assert!(objects.len() == 1 && objects[0].label == "window 0x10", "{objects:?}");
}

#[test]
fn the_costliest_of_the_objects_that_are_gone_keep_their_names_and_none_loses_its_time() {
    let mut rig = Rig::new();
    for context in (16..).step_by(4).take(10_000) {
        let object = Object::Window(context);
        rig.call("fence", object, |rig, _| rig.now += if context % 4000 == 0 { SECOND } else { 1 });
        if context % 4000 == 0 {
            rig.names.set(object, "late\nname");
            rig.ledger.accounts.rename(object);
        }
        rig.ledger.retire(context, None);
        rig.names.forget(context);
    }
    let objects = rig.close().objects;
    let fences = |it: &ObjectTimes| it.calls["fence"].count;
    assert!(objects.len() <= 200 && objects.iter().map(fences).sum::<u64>() == 10_000);
    assert_eq!(objects.iter().find(|it| it.label == "window `late name`").map(fences), Some(10));
}

#[test]
fn a_long_timeline_keeps_its_end_and_its_longest_calls_but_none_that_took_no_time() {
    let mut ledger = Ledger::new(Arc::default(), Some(Timeline::new(Duration::ZERO)));
    let mut now = 0;
    for turn in 0..200_000 {
        for (name, nanos) in [("idle", 100), ("work", if turn == 5000 { SECOND } else { 3000 })] {
            let call = ledger.begin(name, None, now);
            now += nanos;
            ledger.end(call, now);
        }
    }
    ledger.begin("hung", None, now);
    let timeline = ledger.close(now + 1, false).1.unwrap();
    let events: Vec<Value> =
        timeline.events(3).map(|it| serde_json::to_value(it).unwrap()).collect();
    assert_eq!(events.len(), 50_001);
    assert!(events[0]["args"]["name"].as_str().unwrap().starts_with("rank 3 (150501 shorter"));
    assert!(events[1]["name"] == "hung" && events[1]["args"]["unfinished"] == true);
    assert_eq!(events[2]["ts"], (now - 3000) as f64 / 1e3);
    assert!(
        events.iter().any(|it| it["dur"] == 1e6) && events.iter().all(|it| it["name"] != "idle")
    );
}

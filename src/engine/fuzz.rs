//! Feeds arbitrary bytes to the handlers of a rank that has windows and operations in progress.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Arc;

use farside_datatype::{Buffer, Layout};
use farside_fabric::bootstrap::Bootstrap;
use farside_fabric::sim;

use super::link::Net;
use super::{Core, Exposure, MappedTally, Neighbour, Node, Transfer, Verb};
use crate::part::{Control, Part, Place};
use crate::settings::Settings;
use crate::{Path, Result, memory};

/// The bytes of each window, of the get's buffer, and of the guard before and after each.
const SIZE: usize = 256;
const GUARD: u8 = 0xa5;

/// Rank 0 of two, whose peer has published the same as itself.
#[derive(Default)]
struct Mirror(HashMap<String, Vec<u8>>);

impl Bootstrap for Mirror {
    fn rank(&self) -> u32 {
        0
    }

    fn size(&self) -> u32 {
        2
    }

    fn neighbours(&self) -> &[u32] {
        &[0]
    }

    fn put(&mut self, key: &str, value: &[u8]) -> farside_fabric::Result<()> {
        self.0.insert(key.into(), value.into());
        Ok(())
    }

    fn fence(&mut self) -> farside_fabric::Result<()> {
        Ok(())
    }

    fn get(&mut self, _: u32, key: &str) -> farside_fabric::Result<Vec<u8>> {
        Ok(self.0[key].clone())
    }

    fn finalize(&mut self) -> farside_fabric::Result<()> {
        Ok(())
    }

    fn abort(&mut self, _: i32, _: &str) {}
}

/// Handles `bytes` as a stranger's message, as a member's message, and as a member's records.
/// Window 1 is an ordinary one, window 2 is dynamic, and operation 0 is a get.
///
/// # Panics
/// If a byte outside the windows and the get's buffer changes, or a stranger changes any.
pub fn fuzz_message(bytes: &[u8]) {
    thread_local! {
        static NODE: Arc<Node> =
            Arc::new(Node::new(Box::<Mirror>::default(), Settings::default()).expect("a rank"));
    }
    NODE.with(|node| attack(node, bytes)).expect("the rank is set up");
}

fn attack(node: &Arc<Node>, bytes: &[u8]) -> Result<()> {
    let mut memory = vec![GUARD; 7 * SIZE];
    let base = memory.as_mut_ptr();
    let open = |index: usize| base.wrapping_add((2 * index + 1) * SIZE);
    let controls = [node.heap.zeroed(Control::size(2, 1))?, node.heap.zeroed(Control::size(2, 1))?];
    let network = sim::Network::new(sim::Config::default());
    let mut core = Core::new(Arc::clone(node), Net::new(node, vec![Box::new(network.rail(0))])?);
    for (index, control) in controls.iter().enumerate() {
        // SAFETY: the blocks and the memory outlive the core, and the get's buffer is its own.
        unsafe {
            let (control, dynamic) = (Control::new(control.base(), 2, 1), index == 1);
            let part =
                Part { base: open(index), size: if dynamic { 0 } else { SIZE }, unit: 1, control };
            let (id, tally) = (index as u64 + 1, Arc::new(MappedTally::new([].into())));
            let neighbours = vec![Neighbour { control, mailbox: Arc::clone(&node.inbox) }];
            let (leader, parent) = (0, dynamic.then_some(1));
            let exposure = Exposure { id, part, neighbours, leader, parent, tally, pager: None };
            let key = core.expose(exposure, dynamic, true)?;
            let access = core.ensure_access(key, 1, 1, None)?;
            core.pursue_descriptor(access);
            if let Some(regions) = core.regions(key) {
                regions.attach(0, SIZE)?;
                let target = Place { offset: 0, count: SIZE, layout: Layout::bytes() };
                let (source, sink) = (memory::nothing(), Buffer::bytes(open(2), SIZE));
                let get =
                    Transfer { verb: Verb::Get, source, sink, target, len: SIZE, notify: None };
                core.submit(access, &get, Path::ActiveMessage, false);
            }
        }
    }
    // SAFETY: nothing writes while the bytes are read.
    let intact = |at: usize| unsafe { std::slice::from_raw_parts(base.add(at * SIZE), SIZE) } == [GUARD; SIZE];

    core.receive(0, bytes);
    assert!((0..7).all(intact), "a stranger has changed memory");
    core.receive(0, &[&core.net.secret.to_ne_bytes(), bytes].concat());
    let peer = core.peer(1)?;
    core.apply_frame(peer, bytes);
    core.retry_lock_requests();
    core.stats();
    assert!((0..7).step_by(2).all(intact), "a member has changed memory that is not exposed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use bytemuck::bytes_of;
    use farside_datatype::{Datatype, Primitive};

    use super::*;
    use crate::wire::{BYTES, Extent, FIRST_LAYOUT, FrameHeader, Header, Kind};

    /// Mostly small, so that records get past the first checks, and sometimes extreme.
    fn number(rng: &mut fastrand::Rng) -> u64 {
        match rng.u8(..16) {
            0 => u64::MAX - rng.u64(..300),
            1 => (1 << 63) - 150 + rng.u64(..300),
            2..6 => 8 * rng.u64(..40),
            6..9 => rng.u64(..300),
            _ => rng.u64(..3),
        }
    }

    fn record(rng: &mut fastrand::Rng) -> Vec<u8> {
        let kind = if rng.bool() { rng.u8(..6) } else { rng.u8(..34) };
        let len = number(rng) as u32;
        let payload = [0, 8, 16, len % 400, 2 * (len % 20)][rng.usize(..5)];
        let header = Header {
            kind,
            op: rng.u8(..15),
            primitive: rng.u8(..36),
            slot: rng.u8(..=FIRST_LAYOUT),
            payload,
            window: rng.u64(1..3),
            offset: number(rng) as i64,
            id: number(rng) as u32,
            len,
        };
        let mut bytes = bytes_of(&header).to_vec();
        if header.slot >= BYTES && kind != Kind::Define as u8 {
            bytes.extend(bytes_of(&Extent { count: number(rng), position: number(rng) }));
        }
        // Whole numbers make offsets that a run's blocks can have.
        let words = std::iter::repeat_with(|| number(rng).to_ne_bytes());
        bytes.extend(words.flatten().take(payload as usize));
        bytes
    }

    fn definition(rng: &mut fastrand::Rng) -> Vec<u8> {
        let (inner, mut layout) = (Datatype::of(Primitive::U32), Vec::new());
        let vector = Datatype::vector(rng.i64(1..9), rng.i64(1..3), rng.i64(-9..9), &inner);
        vector.unwrap().commit().encode(&mut layout);
        let len = layout.len() as u32;
        let header =
            Header { slot: FIRST_LAYOUT, payload: len, len, ..Header::new(Kind::Define, 0, 0) };
        [bytes_of(&header), &layout].concat()
    }

    #[test]
    fn malformed_messages_harm_nothing() {
        for seed in 0..20_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut bytes = definition(rng);
            (0..rng.u8(1..4)).for_each(|_| bytes.extend(record(rng)));
            if seed % 4 == 0 {
                let (kind, sequence, ack) = (rng.u16(..6), number(rng), number(rng));
                let frame = FrameHeader {
                    secret: 0,
                    source: rng.u32(..3),
                    rail: rng.u16(..2),
                    kind,
                    sequence,
                    ack,
                };
                bytes.splice(..0, bytes_of(&frame)[8 * rng.usize(..2)..].iter().copied());
            }
            if seed % 5 == 0 {
                bytes.truncate(rng.usize(..bytes.len()));
            }
            fuzz_message(&bytes);
        }
    }
}

//! Messages on both sides of every threshold, with and without gaps, and large collectives.
#![allow(unsafe_code)]

use anyhow::Result;
use farside::raw::{Buffer, SendMode};
use farside::{Datatype, Op, Primitive};

use crate::check::event::Finding;
use crate::check::pair::{MIB, Pair, Pattern, WORD};
use crate::check::rank::Checker;

/// In words.
const LENGTHS: [usize; 8] = [1, 9, 130, 1030, 2050, 33_000, MIB + 1, 9 * MIB + 3];
/// The words in a block and in the gap after it: none, a sparse type and a dense one.
const SHAPES: [(usize, usize); 3] = [(1, 0), (1, 1), (8192, 100)];
const GAP: u64 = u64::MAX;

pub fn check(checker: &Checker) -> Result<()> {
    for words in LENGTHS {
        checker.in_pairs(&format!("messages of {} bytes", words * WORD), |pair| {
            let shapes = &SHAPES[..if words > MIB + 1 { 1 } else { SHAPES.len() }];
            let mut faults = Vec::new();
            for (serial, (sent, received)) in (1..).zip(shapes.iter().zip(shapes.iter().rev())) {
                faults.extend(exchange(pair, Pattern(serial), words, *sent, *received)?);
            }
            Ok(faults)
        })?;
    }
    collectives(checker)?;
    let largest = LENGTHS[LENGTHS.len() - 1] / MIB;
    let text = format!("8 B to {largest} MiB both ways, a broadcast and a reduction of 1 MiB");
    checker.note(Finding::new(text));
    Ok(())
}

/// Both ranks send and receive at once.
fn exchange(
    pair: &Pair,
    pattern: Pattern,
    words: usize,
    sent: (usize, usize),
    received: (usize, usize),
) -> Result<Option<Finding>> {
    let places = |(block, gap): (usize, usize)| (0..words).map(move |at| at + at / block * gap);
    let layout = |(block, gap): (usize, usize)| -> Result<_> {
        let word = Datatype::of(Primitive::U64);
        let (block, gap) = if gap == 0 { (words, 0) } else { (block, gap) };
        let firsts = (0..words).step_by(block);
        let lengths: Vec<_> = firsts.clone().map(|first| block.min(words - first)).collect();
        let starts: Vec<_> = firsts.map(|first| (first + first / block * gap) as isize).collect();
        Ok(Datatype::indexed(&lengths, &starts, &word)?.commit())
    };
    let room = |shape| vec![GAP; places(shape).next_back().unwrap_or(0) + 2];
    let (mut stream, mut source, mut sink) = (vec![0; words], room(sent), room(received));
    pattern.fill(&mut stream);
    places(sent).zip(&stream).for_each(|(at, word)| source[at] = *word);

    let (comm, layouts) = (&pair.comm, [layout(sent)?, layout(received)?]);
    let peer = 1 - comm.rank();
    let from = Buffer::new(source.as_mut_ptr().cast(), 1, &layouts[0]);
    let into = Buffer::new(sink.as_mut_ptr().cast(), 1, &layouts[1]);
    // SAFETY: both buffers outlive the waits.
    let requests = unsafe {
        [comm.send(from, peer, 0, SendMode::Standard)?, comm.recv(into, Some(peer), Some(0))?]
    };
    for request in &requests {
        comm.runtime().wait(&"an exchange of messages", request)?;
    }

    let taken = places(received).map(|at| std::mem::replace(&mut sink[at], GAP));
    let wrong = pattern.mismatch(&taken.collect::<Vec<_>>());
    let wrong = wrong.or(sink.iter().any(|&word| word != GAP).then(|| "a gap was written".into()));
    let what = format!("{words} words, from blocks and gaps of {sent:?} into {received:?}");
    Ok(wrong.map(|wrong| Finding::fault(format!("{what}: {wrong}"))))
}

fn collectives(checker: &Checker) -> Result<()> {
    let (world, pattern) = (&checker.world, Pattern(7));
    let root = world.size() - 1;
    let mut words = vec![0; MIB];
    if world.rank() == root {
        pattern.fill(&mut words);
    }
    checker.step("a broadcast");
    world.broadcast_pod(&mut words, root)?;
    if let Some(wrong) = pattern.mismatch(&words) {
        anyhow::bail!(wrong);
    }
    world.barrier()?;

    checker.step("a reduction");
    // Each word comes from one rank alone.
    let is_mine = |index: usize| index as u32 % world.size() == world.rank();
    words.iter_mut().enumerate().for_each(|(index, word)| *word *= u64::from(is_mine(index)));
    world.allreduce_pod(&mut words, Op::Sum)?;
    pattern.mismatch(&words).map_or(Ok(()), |wrong| Err(anyhow::anyhow!(wrong)))
}

use farside_datatype::{Cursor, Datatype, Error, Layout, Primitive};

use crate::{blocks_in, commit, for_each_seed};

fn encode(layout: &Layout) -> Vec<u8> {
    let mut bytes = Vec::new();
    layout.encode(&mut bytes);
    assert_eq!(bytes.len(), layout.encoded_len());
    bytes
}

#[test]
fn a_layout_survives_the_wire() {
    for_each_seed(1000, |mut generator, _| {
        let sample = generator.sample();
        let decoded = Layout::decode(&encode(&sample.layout)).unwrap();
        assert_eq!(decoded, sample.layout, "{sample:?}");
        assert_eq!(decoded.span(sample.count), Some(sample.span()), "{sample:?}");
    });
    assert_eq!(encode(&commit("vector(16, 16, 1000, f64)")).len(), 12);
}

#[test]
fn damaged_bytes_give_an_error_or_a_layout_that_keeps_to_its_span() {
    for_each_seed(500, |generator, rng| {
        let intact = encode(&generator.max_len(512).sample().layout);
        assert!(Layout::decode(&intact[..rng.usize(..intact.len())]).is_err());
        assert!(Layout::decode(&[&intact[..], &[0]].concat()).is_err());
        for _ in 0..20 {
            let mut bytes = intact.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..bytes.len());
                match rng.u8(..4) {
                    0 => bytes[at] = rng.u8(..),
                    1 => bytes[at] = rng.u8(..5),
                    2 => bytes[at] ^= 1 << rng.u8(..8),
                    _ => drop(bytes.splice(at..at, vec![0xff; rng.usize(1..10)])),
                }
            }
            let Ok(layout) = Layout::decode(&bytes) else {
                continue;
            };
            let count = rng.usize(1..3);
            let Some(span) = layout.span(count) else {
                continue;
            };
            let (start, len) = (rng.usize(..=count * layout.size()), count * layout.size());
            let mut cursor = Cursor::at(&layout, count, start);
            for (offset, len) in std::iter::from_fn(|| cursor.next_block(1000)).take(20) {
                assert!(span.start <= offset && offset + len as isize <= span.end, "{bytes:?}");
            }
            assert_eq!(layout.slice(count, start..len).size(), len - start, "{bytes:?}");
        }
    });
}

#[test]
fn claims_of_huge_lists_and_endless_depth_are_refused() {
    let (header, huge) = ([0, 2, 0], [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]);
    for body in [
        [&[0, 1][..], &huge, &[1, 4]].concat(),
        [&[0, 2][..], &huge, &[1, 4, 1]].concat(),
        [0, 0, 1, 2].repeat(10_000),
        vec![0, 3, 0],
    ] {
        assert!(matches!(
            Layout::decode(&[&header[..], &body].concat()),
            Err(Error::Malformed { .. })
        ));
    }
}

#[test]
fn shared_subtrees_travel_once() {
    let byte = Datatype::of(Primitive::Byte);
    let doubled = (0..50).fold(Datatype::vector(9, 1, 2, &byte).unwrap(), |half, _| {
        let at = [0, half.extent() + 1, half.extent() + 4];
        Datatype::structure(&[1, 1, 1], &at, &[half.clone(), byte.clone(), half]).unwrap()
    });
    let (layout, bytes) = (doubled.commit(), encode(&doubled.commit()));
    assert!(layout.max_contig_blocks() > 1 << 53 && bytes.len() < 1500);
    let decoded = Layout::decode(&bytes).unwrap();
    assert_eq!(encode(&decoded), bytes);
    assert!(decoded.to_string().len() < 1000);
    assert_eq!(decoded.bytes_in_blocks_below(1, 2), layout.size());
    let last = layout.size() - 100..layout.size();
    assert_eq!(blocks_in(&decoded.slice(1, last.clone()), 1), blocks_in(&layout.slice(1, last), 1));
}

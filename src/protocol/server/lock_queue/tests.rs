use super::*;
use crate::link::testing::Star;
use crate::part::LockKind::{Exclusive, Shared};
use crate::part::testing::{block, part};

/// A queue on a host that has the permit for `mode`.
fn queue(mode: Mode) -> (LockQueue, [PeerId; 3]) {
    let control = *part(block(&[]), false).control();
    assert!(control.gate().change_permit(Some((mode, Demand::Plain)), || false));
    (LockQueue::new(control, control), Star::new(256).1)
}

fn parked(counter: u32, len: usize) -> Parked {
    let head = ToServer::Notify { window: 0, counter, follows_data: false };
    Parked { head, payload: vec![0; len].into(), layout: Layout::bytes().clone() }
}

/// Who gets the lock now, and the records that come before each grant.
fn admitted(queue: &mut LockQueue) -> Vec<(PeerId, Option<ToServer>)> {
    queue.retry(Duration::ZERO, |_, _| ());
    std::iter::from_fn(|| queue.next_admitted())
        .map(|(peer, it)| (peer, it.map(|it| it.head)))
        .collect()
}

#[test]
fn readers_share_the_lock_and_a_writer_waits_for_all_of_them() {
    let (mut queue, [a, b, writer]) = queue(Mode::Exclusive);
    let asks = [(a, Shared), (b, Shared), (writer, Exclusive)];
    assert_eq!(
        asks.map(|(peer, kind)| queue.request(peer, 0, kind, Demand::Plain)),
        [Ok(true), Ok(true), Ok(false)]
    );
    queue.release(a).unwrap();
    assert_eq!(admitted(&mut queue), []);
    queue.release(b).unwrap();
    assert_eq!(admitted(&mut queue), [(writer, None)]);
    assert!(queue.is_empty());
}

#[test]
fn writers_get_the_lock_in_turn_and_their_parked_records_come_before_the_grant() {
    let (mut queue, peers @ [first, second, third]) = queue(Mode::Exclusive);
    peers.iter().for_each(|&peer| _ = queue.request(peer, 0, Exclusive, Demand::Plain).unwrap());
    assert_eq!(peers.map(|peer| queue.parks(peer)), [false, true, true]);
    (0..2).for_each(|counter| queue.park(second, parked(counter, 0)).unwrap());
    queue.release(first).unwrap();
    let heads = [Some(parked(0, 0).head), Some(parked(1, 0).head), None];
    assert_eq!(admitted(&mut queue), heads.map(|head| (second, head)));
    queue.release(second).unwrap();
    assert_eq!(admitted(&mut queue), [(third, None)]);
}

#[test]
fn a_long_wait_is_explained_once_by_the_holder_or_by_lock_all() {
    for (mode, cause) in [(Mode::Exclusive, Some(41)), (Mode::All, None)] {
        let ((mut queue, [reader, writer, _]), mut told) = (queue(mode), Vec::new());
        queue.request(reader, 41, Shared, Demand::Plain).unwrap();
        queue.request(writer, 42, Exclusive, Demand::Plain).unwrap();
        assert_eq!(queue.take_alerts().gate, mode == Mode::All);
        (0..5).for_each(|waits| {
            queue.retry(waits * LONG_WAIT, |peer, holder| told.push((waits, peer, holder)))
        });
        assert_eq!(told, [(2, writer, cause)]);
    }
}

#[test]
fn an_origin_that_breaks_the_protocol_is_refused() {
    let (mut queue, [holder, waiter, stranger]) = queue(Mode::Exclusive);
    for peer in [holder, waiter] {
        queue.request(peer, 0, Exclusive, Demand::Plain).unwrap();
        assert!(queue.request(peer, 0, Shared, Demand::Plain).is_err());
    }
    assert!(queue.release(stranger).is_err() && queue.release(waiter).is_err());
    assert_eq!([(); 2].map(|()| queue.park(waiter, parked(0, MAX_PARKED)).is_ok()), [true, false]);
}

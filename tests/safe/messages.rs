//! Messages in a scope, waiting for any of several requests, and awaiting them.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use farside::{Comm, ErrorClass, Passive, Pending, Window, wait_any};

use crate::support::Placement;
use crate::{Outcome, in_jobs, refused, ring};

/// Too long to be sent before its receive.
const LONG: usize = 1 << 20;

#[test]
fn a_scope_completes_the_messages_that_were_dropped_or_forgotten() {
    in_jobs(|world| {
        let ((previous, next), rank) = (ring(world), world.rank() as u8);
        let (data, mut long, mut short) = (vec![rank; LONG], vec![9; LONG], vec![[9]; 200]);
        world.scope(|scope| {
            std::mem::forget(scope.isend(&data, next, 1)?);
            std::mem::forget(scope.irecv(&mut long, None, Some(1))?);
            for slot in &mut short {
                drop(scope.irecv(slot, Some(previous), Some(2))?);
                drop(scope.isend(&rank, next, 2)?);
            }
            Ok(())
        })?;
        assert!(long.iter().chain(short.as_flattened()).all(|&it| it == previous as u8));
        Ok(())
    });
}

#[test]
fn a_scope_reports_the_error_of_a_message_unless_the_program_has_seen_it() {
    in_jobs(|world| {
        let (rank, mut small) = (world.rank(), [0_u8]);
        let (world, long) = (world.dup()?, [1_u8, 2]);
        world.set_name("copy");
        let unseen = world.scope(|scope| {
            drop(scope.irecv(&mut small, None, None)?);
            scope.isend(&long, rank, 0)?.wait().map(drop)
        });
        assert!(unseen.as_ref().unwrap_err().to_string().starts_with("on communicator `copy`: "));
        assert_eq!(refused(unseen), ErrorClass::Truncate);
        let seen = world.scope(|scope| {
            drop(scope.isend(&long, rank, 0)?);
            Ok(refused(scope.irecv(&mut small, None, None)?.wait()))
        });
        assert_eq!(seen?, ErrorClass::Truncate);
        Ok(())
    });
}

#[test]
fn a_scope_that_fails_cancels_what_nobody_has_matched() {
    in_jobs(|world| {
        let ((previous, next), data, mut never) = (ring(world), vec![1_u8; LONG], 0_u8);
        let failed: Outcome = world.try_scope(|scope| {
            drop((scope.isend(&data, next, 1)?, scope.irecv(&mut never, None, Some(2))?));
            Err("out of luck".into())
        });
        assert_eq!(failed.unwrap_err().to_string(), "out of luck");
        world.barrier()?;
        let mut later = 0_u8;
        world.send_recv(&7_u8, next, &mut later, Some(previous), 2)?;
        assert_eq!((never, later, world.try_probe(None, Some(1))?), (0, 7, None));
        Ok(())
    });
}

#[test]
fn wait_any_returns_a_request_that_is_complete_whatever_its_type() {
    in_jobs(|world| {
        let ((previous, next), window) =
            (ring(world), Window::<u8, Passive>::builder(world).over_vec([5])?);
        let (mut late, mut soon, mut fetched) = (0_u32, [0_u8], 0);
        window.lock_all(|epoch| {
            world.scope(|scope| {
                let late = scope.irecv(&mut late, Some(previous), Some(1))?;
                let soon = scope.irecv(&mut soon, Some(previous), Some(2))?;
                let get = epoch.rget(&mut fetched, (next, 0))?;
                assert_eq!(wait_any(&[&late as &dyn Pending, &get])?, 1);
                world.send(get.wait()?, next, 2)?;
                assert_eq!(wait_any(&[&late as &dyn Pending, &soon])?, 1);
                assert!(soon.test()? && !late.test()?);
                assert_eq!(soon.wait()?.0, &[5]);
                world.barrier()?;
                world.send(&1_u32, next, 1)
            })
        })?;
        assert_eq!((late, refused(wait_any(&[] as &[&dyn Pending]))), (1, ErrorClass::Argument));
        Ok(())
    });
}

struct Signal(mpsc::Sender<u8>, u8);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.send(self.1).unwrap();
    }
}

#[test]
fn the_latest_waker_is_woken_while_the_program_makes_no_call() {
    in_jobs(|world| {
        let ((previous, next), (sender, woken)) = (ring(world), mpsc::channel());
        let mut receive = pin!(world.recv_owned(vec![0_u32], Some(previous), None));
        let mut poll = |id| {
            let waker = Waker::from(Arc::new(Signal(sender.clone(), id)));
            receive.as_mut().poll(&mut Context::from_waker(&waker))
        };
        assert!(poll(1).is_pending() && poll(2).is_pending());
        world.barrier()?;
        world.send(&world.rank(), next, 4)?;
        assert_eq!(woken.recv_timeout(std::time::Duration::from_secs(120))?, 2);
        let Poll::Ready(Ok((values, message))) = poll(3) else { panic!("it was woken in vain") };
        assert_eq!((values, message.tag), (vec![previous], 4));
        Ok(())
    });
}

/// Tasks that pass long messages round on a pool of threads, and requests that borrow on one thread.
fn await_on_two_executors(world: &Comm) -> Outcome {
    let ((previous, next), rank) = (ring(world), world.rank());
    let (pool, shared) = (
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?,
        Arc::new(world.dup()?),
    );
    let task = |tag| {
        let comm = Arc::clone(&shared);
        pool.spawn(async move {
            let mut data = vec![rank; if tag == 0 { LONG / 4 } else { 1 }];
            for _ in 0..comm.size() {
                let receive = comm.recv_owned(vec![0; data.len()], Some(previous), Some(tag));
                data = futures::try_join!(receive, comm.send_owned(data, next, tag))?.0.0;
            }
            Ok::<_, farside::Error>(data)
        })
    };
    for task in Vec::from_iter((0..8).map(task)) {
        assert!(pool.block_on(task)??.iter().all(|&it| it == rank));
    }

    let (window, mut fetched) =
        (Window::<u32, Passive>::builder(world).over_vec([rank, 9])?, [0; 2]);
    window.lock_all(|epoch| {
        let [first, second] = &mut fetched;
        let (first, second) = (epoch.rget(first, (next, 0))?, epoch.rget(second, (next, 1))?);
        let (first, second) =
            futures::executor::block_on(async { futures::try_join!(first, second) })?;
        assert_eq!([*first, *second], [next, 9]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn requests_are_awaited_on_any_executor() {
    in_jobs(await_on_two_executors);
}

#[test]
fn requests_are_awaited_between_real_processes() {
    if std::env::var_os("PMI_RANK").is_some() {
        return farside::run(await_on_two_executors);
    }
    for mut job in [vec![2], vec![2, 1]]
        .into_iter()
        .filter_map(|hosts| Placement { hosts, rails: 1 }.command("run"))
    {
        job.args(["--timeout", "120"]).arg(std::env::current_exe().unwrap());
        let output =
            job.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
fn a_future_that_is_dropped_cancels_its_message() {
    in_jobs(|world| {
        let (previous, next) = ring(world);
        drop(world.recv_owned(vec![0_u8], None, None));
        drop(world.send_owned(vec![1_u8; LONG], next, 0));
        world.barrier()?;
        let mut received = 0_u8;
        world.send_recv(&2_u8, next, &mut received, Some(previous), 0)?;
        assert_eq!(received, 2);
        let nobody = futures::executor::block_on(world.send_owned(vec![0_u8], world.size(), 0));
        assert_eq!(refused(nobody), ErrorClass::Rank);
        Ok(())
    });
}

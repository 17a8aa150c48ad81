//! Operations in each kind of epoch.

use farside::{Active, Datatype, ErrorClass, Group, Op, Passive, Primitive, Target, View, Window};

use crate::{in_jobs, refused, ring};

#[test]
fn a_fence_completes_every_operation() {
    in_jobs(|world| {
        let (rank, size, (previous, next)) = (world.rank(), world.size(), ring(world));
        let mut window = Window::<u32, Active>::allocate(world, 6)?;
        window.local()?.copy_from_slice(&[0, rank, 0, 10, 20, 30]);
        let (mine, mut got, mut added, mut fetched, mut swapped) = ([rank], [9], [9], 9, 9);
        window.fence(|epoch| {
            epoch.put(&mine, (next, 0))?;
            epoch.get(&mut got, (next, 1))?;
            epoch.accumulate(&[1], (0, 2), Op::Sum)?;
            epoch.get_accumulate(&[1], &mut added, (next, 3), Op::Sum)?;
            epoch.fetch_and_op(2, &mut fetched, (next, 4), Op::Prod)?;
            epoch.compare_and_swap(30, 33, &mut swapped, (next, 5))
        })?;
        assert_eq!((got, added, fetched, swapped), ([next], [10], 20, 30));
        assert_eq!(window.local()?, [previous, rank, if rank == 0 { size } else { 0 }, 11, 40, 33]);
        Ok(())
    });
}

#[test]
fn post_start_passes_a_value_down_a_chain() {
    in_jobs(|world| {
        let (rank, (previous, next)) = (world.rank(), ring(world));
        let only = |rank| world.group().include(&[rank]);
        let mut window = Window::<u32, Active>::allocate(world, 1)?;
        if rank > 0 {
            window.post_start(&only(previous)?, &Group::empty(), |_| Ok(()))?;
        }
        window.local()?[0] += 1;
        if next > 0 {
            window.post_start(&Group::empty(), &only(next)?, |e| e.put(e.local(..)?, (next, 0)))?;
        }
        assert_eq!(window.local()?, [rank + 1]);
        Ok(())
    });
}

#[test]
fn exclusive_locks_and_local_slices_exclude_each_other() {
    in_jobs(|world| {
        let mut window = Window::<u32, Passive>::allocate(world, 1)?;
        for _ in 0..20 {
            window.lock_exclusive(0, |epoch| {
                let mut count = [0];
                epoch.get_now(&mut count, (0, 0))?;
                epoch.put_now(&[count[0] + 1], (0, 0))
            })?;
            window.lock_local(|count| {
                let before = count[0];
                std::thread::yield_now();
                count[0] = before + 1;
            })?;
        }
        let from_peers = if world.rank() == 0 { 20 * world.size() } else { 0 };
        assert_eq!(window.into_vec()?, [20 + from_peers]);
        Ok(())
    });
}

/// The closures make no call, and what they guard is not in the window.
#[test]
fn lock_exclusive_excludes_for_its_whole_closure() {
    let guarded = std::sync::Mutex::new(());
    in_jobs(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        for _ in 0..5 {
            window.lock_exclusive(0, |_| {
                let _alone = guarded.try_lock().expect("no other closure runs");
                std::thread::sleep(std::time::Duration::from_millis(2));
                Ok(())
            })?;
        }
        Ok(window.free()?)
    });
}

#[test]
fn threads_share_one_epoch() {
    in_jobs(|world| {
        let window = Window::<u32, Passive>::allocate(world, 1)?;
        let mine: Vec<u32> = window.lock_all(|epoch| {
            std::thread::scope(|threads| {
                let take = || [(); 10].map(|()| epoch.fetch_and_op_now(1, (0, 0), Op::Sum));
                let takers = [(); 3].map(|()| threads.spawn(take));
                takers.into_iter().flat_map(|taker| taker.join().unwrap()).collect()
            })
        })?;
        let mut tickets = world.allgather(&mine)?;
        tickets.sort_unstable();
        assert!(tickets.into_iter().eq(0..30 * world.size()));
        Ok(())
    });
}

#[test]
fn requests_give_their_buffers_back_for_reuse() {
    in_jobs(|world| {
        let (_, next) = ring(world);
        let window = Window::<i64, Passive>::allocate(world, 2)?;
        let (mut data, mut before) = ([1, 2], vec![0; 2]);
        window.lock_shared(next, |epoch| {
            let data = epoch.rput(&mut data, (next, 0))?.wait()?;
            epoch.flush(next)?;
            *data = [10, 20];
            let data = epoch.raccumulate(data, (next, 0), Op::Sum)?.wait()?;
            let (data, before) =
                epoch.rget_accumulate(data, &mut before, (next, 0), Op::Max)?.wait()?;
            assert_eq!(*before, [11, 22]);
            let request = epoch.rget(data, (next, 0))?;
            while !request.test()? {
                std::thread::yield_now();
            }
            assert_eq!(*request.wait()?, [11, 22]);
            Ok(())
        })?;
        Ok(())
    });
}

#[test]
fn views_and_layouts_select_either_side() {
    in_jobs(|world| {
        let (_, next) = ring(world);
        let every = |step| Datatype::vector(3, 1, step, &Datatype::of(Primitive::F32));
        let (second, backwards) = (every(2)?.commit(), every(-1)?.commit());
        let window = Window::<f32, Passive>::allocate(world, 4)?;
        let (data, mut before) = ([1.0, 0.0, 2.0, 0.0, 3.0], [0.0; 3]);
        window.lock_all(|epoch| {
            epoch.put_now(
                View::new(&data, 1, &second),
                Target::new(next, 3).layout(1, &backwards),
            )?;
            epoch.accumulate_now(View::new(&data, 1, &second), (next, 0), Op::Sum)?;
            epoch.get_accumulate_now(&[], &mut before, (next, 1), Op::NoOp)
        })?;
        assert_eq!(before, [5.0, 5.0, 1.0]);
        assert_eq!(window.into_vec()?, [1.0, 5.0, 5.0, 1.0]);
        Ok(())
    });
}

#[test]
fn notifications_count_puts_and_gets() {
    in_jobs(|world| {
        let (rank, (previous, next)) = (world.rank(), ring(world));
        let window =
            Window::<u32, Passive>::builder(world).notify_counters(2).over_vec([0, rank])?;
        let (mut received, mut got, mut again) = ([0], [0], [0]);
        window.lock_all(|epoch| {
            assert_eq!(refused(epoch.put_notify(&[1], (next, 0), 2)), ErrorClass::Argument);
            epoch.put_notify_now(&[rank + 1], (next, 0), 0)?;
            epoch.get_notify(&mut got, (next, 1), 1)?;
            epoch.get_notify_now(&mut again, (next, 1), 1)?;
            assert_eq!((window.notify_wait(0, 1)?, window.notify_wait(1, 2)?), (1, 2));
            epoch.get_now(&mut received, (rank, 0))
        })?;
        assert_eq!((received, got, again), ([previous + 1], [next], [next]));
        assert_eq!((window.notify_reset(1)?, window.notify_test(1)?), (2, 0));
        Ok(())
    });
}

#[test]
fn what_reaches_out_of_bounds_is_refused_and_changes_nothing() {
    in_jobs(|world| {
        let (_, next) = ring(world);
        let every = |step| Datatype::vector(2, 1, step, &Datatype::of(Primitive::U16));
        let (wide, backwards) = (every(2)?.commit(), every(-1)?.commit());
        let mut window = Window::<u16, Active>::allocate(world, 2)?;
        let (data, mut into) = ([1, 2], [7; 2]);
        window.fence(|epoch| {
            for index in [1, usize::MAX, usize::MAX / 2, usize::MAX / 2 + 1] {
                assert_eq!(refused(epoch.put(&data, (next, index))), ErrorClass::RmaRange);
            }
            for layout in [&wide, &backwards] {
                let (view, target) = (View::new(&data, 1, layout), Target::new(next, 0));
                assert_eq!(refused(epoch.put(view, target)), ErrorClass::Buffer);
                assert_eq!(
                    refused(epoch.put(&data, target.layout(1, layout))),
                    ErrorClass::RmaRange
                );
            }
            let endless = View::new(&data, usize::MAX, &wide);
            assert_eq!(refused(epoch.put(endless, (next, 0))), ErrorClass::Count);
            assert!(epoch.put(&data, Target::new(next, 0).layout(usize::MAX, &wide)).is_err());
            assert_eq!(
                refused(epoch.get(View::new(&mut into, 1, &wide), (next, 0))),
                ErrorClass::Buffer
            );
            assert_eq!(refused(epoch.put(&data, (world.size(), 0))), ErrorClass::Rank);
            assert_eq!(refused(epoch.local(1..=2)), ErrorClass::RmaRange);
            Ok(())
        })?;
        assert_eq!((window.into_vec()?, into), (vec![0; 2], [7; 2]));
        Ok(())
    });
}

#[test]
fn an_epoch_cannot_borrow_the_lock_of_another() {
    in_jobs(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        if world.size() > 1 {
            let inner = || window.lock_shared(1, |epoch| epoch.put(&[1], (0, 0)));
            assert_eq!(refused(window.lock_shared(0, |_| inner())), ErrorClass::RmaSync);
        }
        assert_eq!(window.into_vec()?, [0]);
        Ok(())
    });
}

#[test]
fn an_epoch_whose_closure_fails_still_completes_its_operations() {
    in_jobs(|world| {
        let (_, next) = ring(world);
        let mut window = Window::<u8, Active>::builder(world).over_vec([5])?;
        let mut got = [0];
        let failed = window.fence(|epoch| {
            epoch.get(&mut got, (next, 0))?;
            epoch.put(&[1], (next, 1))
        });
        assert_eq!((refused(failed), got), (ErrorClass::RmaRange, [5]));
        window.fence(|epoch| epoch.put(&[6], (next, 0)))?;
        assert_eq!(window.local()?, [6]);
        Ok(())
    });
}

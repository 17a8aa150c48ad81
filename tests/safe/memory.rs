//! The flavours of window, and the life of their memory.

use farside::raw::Simulation;
use farside::{Active, ErrorClass, Passive, Path, Shareable, Window};

use crate::{in_jobs, refused, ring};

#[test]
fn a_vector_comes_back_in_place_with_the_peers_data() {
    in_jobs(|world| {
        let (previous, next) = ring(world);
        let elements = vec![[7u8; 3]; 2 + world.rank() as usize];
        let address = elements.as_ptr();
        let window = Window::<_, Passive>::builder(world).over_vec(elements)?;
        window.lock_all(|epoch| epoch.put_now(&[[world.rank() as u8; 3]], (next, 1)))?;
        let elements = window.into_vec()?;
        assert_eq!(
            (elements.as_ptr(), &elements[..2]),
            (address, &[[7; 3], [previous as u8; 3]][..])
        );
        Ok(())
    });
}

#[test]
fn shareable_memory_is_mapped_by_neighbours() {
    in_jobs(|world| {
        let host = world.split_shared()?;
        let (_, next) = ring(&host);
        let mut elements = Shareable::zeroed(world, 2)?;
        elements[1] = host.rank();
        let mut window = Window::<u32, Active>::builder(&host).over_shareable(elements)?;
        let mut got = [9; 2];
        window.fence(|epoch| epoch.get(&mut got, (next, 0)))?;
        assert_eq!((got, window.stats().path(Path::Mapped).bytes), ([0, next], 8));
        Ok(())
    });
}

#[test]
fn a_shared_window_gives_pointers_and_no_slices() {
    in_jobs(|world| {
        let host = world.split_shared()?;
        let mut window = Window::<u64, Active>::builder(&host).shared(1 + host.rank() as usize)?;
        assert_eq!(refused(window.local()), ErrorClass::RmaFlavor);
        let mut next = window.shared_part(0)?.cast::<u64>();
        for rank in 0..host.size() {
            let part = window.shared_part(rank)?;
            assert_eq!((part.cast(), part.len()), (next, 1 + rank as usize));
            next = next.wrapping_add(part.len());
        }
        let private = Window::<u64, Active>::allocate(&host, 1)?;
        assert_eq!(refused(private.shared_part(0)), ErrorClass::RmaFlavor);
        Ok(())
    });
}

#[test]
fn attached_memory_is_reached_by_address_until_it_is_detached() {
    in_jobs(|world| {
        let (previous, next) = ring(world);
        let mut window = Window::<u32, Passive>::builder(world).dynamic()?;
        let address = window.attach(vec![0; 2])?;
        let theirs = world.allgather(&[address])?[next as usize];
        window.lock_all(|epoch| epoch.put_now(&[world.rank()], (next, theirs + 4)))?;
        world.barrier()?;
        let elements = window.detach(address)?;
        world.barrier()?;
        assert_eq!(
            refused(window.lock_all(|epoch| epoch.put(&[9], (next, theirs)))),
            ErrorClass::RmaRange
        );
        assert_eq!(refused(window.detach(address)), ErrorClass::Base);
        world.barrier()?;
        assert_eq!(elements, [0, previous]);
        Ok(())
    });
}

#[test]
fn empty_windows_have_empty_slices() {
    in_jobs(|world| {
        let builder = || Window::<u64, Active>::builder(world);
        for window in [builder().allocate(0), builder().over_vec([]), builder().dynamic()] {
            let mut window = window?;
            assert_eq!(window.local()?, [0; 0]);
            assert_eq!(window.into_vec()?, [0; 0]);
        }
        Ok(())
    });
}

#[test]
fn ranks_that_disagree_on_a_window_all_get_an_error() {
    Simulation::new(vec![0, 0, 1]).run(|runtime, _| {
        farside::raw::run_on(&runtime, |world| {
            let usual = || refused(Window::<u32, Active>::allocate(world, 1));
            let classes = match world.rank() {
                1 => [
                    refused(Window::<u32, Passive>::allocate(world, 1)),
                    refused(Window::<u64, Active>::allocate(world, 1)),
                    refused(Window::<u32, Active>::builder(world).over_vec([0])),
                ],
                _ => [usual(), usual(), usual()],
            };
            assert_eq!(classes, [ErrorClass::Argument; 3]);
            Ok(())
        });
    });
}

#[test]
fn a_dropped_window_stays_open_to_the_peers_that_keep_theirs() {
    in_jobs(|world| {
        let window = Window::<u64, Passive>::builder(world).over_vec(vec![7; 100])?;
        let kept = (world.rank() > 0).then_some(window);
        world.barrier()?;
        // The allocator would give this the dropped vector's place, had that been freed.
        let _reuser = std::hint::black_box(vec![1u64; 100]);
        if let Some(window) = kept {
            let mut got = [0; 100];
            window.lock_shared(0, |epoch| epoch.get(&mut got, (0, 0)))?;
            assert_eq!(got, [7; 100]);
        }
        Ok(world.barrier()?)
    });
}

#[test]
fn the_job_ends_though_one_rank_leaks_a_window() {
    in_jobs(|world| {
        let window = Window::<u8, Active>::allocate(world, 1)?;
        assert_eq!(window.len(), 1);
        if world.rank() == 0 {
            std::mem::forget(window);
        }
        Ok(())
    });
}

#[test]
fn a_shared_window_keeps_every_part_until_all_ranks_have_read_theirs() {
    Simulation::new(vec![0; 2]).run(|runtime, _| {
        farside::raw::run_on(&runtime, |world| {
            let len = if world.rank() == 0 { 1 } else { 1 << 22 };
            let mut window = Window::<u64, Active>::builder(world).shared(len)?;
            let (rank, sevens) = (world.rank(), vec![7; len]);
            window.fence(|epoch| epoch.put(&sevens, (rank, 0)))?;
            assert!(window.into_vec()? == sevens);
            Ok(())
        });
    });
}

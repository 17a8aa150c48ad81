//! Each rank puts its number into the window of the next.

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let (rank, size) = (world.rank(), world.size());
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

        let mut window = Window::<u32, Active>::allocate(world, 1)?;
        let mine = [rank];
        window.fence(|epoch| epoch.put(&mine, (next, 0)))?;
        assert_eq!(window.local()?, [previous]);

        world.barrier()?;
        if rank == 0 {
            println!("ring: {size} ranks each heard from the one before");
        }
        Ok(())
    });
}

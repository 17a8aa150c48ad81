// error[E0499]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        let local = window.fence(|epoch| epoch.local(..))?;
        let slice = window.local()?;
        world.broadcast(local, 0)?;
        slice[0] = 1;
        Ok(())
    });
}

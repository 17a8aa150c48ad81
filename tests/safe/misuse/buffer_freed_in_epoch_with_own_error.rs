// error[E0597]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        window.try_fence(|epoch| {
            let value = world.rank() as u8;
            epoch.put(&value, (0, 0))
        })?;
        Ok(())
    });
}

// error[E0505]

use farside::{Passive, Window};

fn main() {
    farside::run(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        window.lock_all(|_| window.free())?;
        Ok(())
    });
}

// error[E0597]

use farside::{Passive, Window};

fn main() {
    farside::run(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        window.lock_shared(0, |outer| {
            let data = [1];
            window.lock_shared(1, |_| outer.put(&data, (0, 0)))
        })?;
        Ok(())
    });
}

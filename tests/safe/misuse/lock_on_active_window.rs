// error[E0308]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let window = Window::<u8, Active>::allocate(world, 1)?;
        Window::<u8, farside::Passive>::lock_all(&window, |_| Ok(()))?;
        Ok(())
    });
}

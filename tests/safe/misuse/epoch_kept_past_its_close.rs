// error[E0521]

use farside::{Passive, Window};

fn main() {
    farside::run(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        let mut kept = None;
        window.lock_all(|epoch| Ok(kept = Some(epoch)))?;
        Ok(())
    });
}

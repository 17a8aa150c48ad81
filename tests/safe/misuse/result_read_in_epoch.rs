// error[E0503]

use farside::{Passive, Window};

fn main() {
    farside::run(|world| {
        let window = Window::<u8, Passive>::allocate(world, 1)?;
        let mut result = [0];
        window.lock_all(|epoch| {
            epoch.get(&mut result, (0, 0))?;
            Ok(result[0])
        })?;
        Ok(())
    });
}

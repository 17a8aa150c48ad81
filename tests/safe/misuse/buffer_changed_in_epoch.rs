// error[E0506]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        let mut data = [1];
        window.fence(|epoch| {
            epoch.put(&data, (0, 0))?;
            data[0] = 2;
            Ok(())
        })?;
        Ok(())
    });
}

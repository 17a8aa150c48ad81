// error[E0597]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        window.fence(|epoch| {
            let data = vec![1];
            epoch.put(&data, (0, 0))
        })?;
        Ok(())
    });
}

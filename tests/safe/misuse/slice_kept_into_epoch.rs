// error[E0499]

use farside::{Active, Window};

fn main() {
    farside::run(|world| {
        let mut window = Window::<u8, Active>::allocate(world, 1)?;
        let slice = window.local()?;
        window.fence(|_| Ok(()))?;
        slice[0] = 1;
        Ok(())
    });
}

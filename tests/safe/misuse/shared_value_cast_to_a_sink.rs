// error[E0277]

fn main() {
    farside::run(|world| {
        world.recv::<u8>(farside::cast(&1_u32), None, None)?;
        Ok(())
    });
}

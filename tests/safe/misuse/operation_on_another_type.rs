// error[E0631]

fn main() {
    farside::run(|world| {
        world.allreduce_with(&mut [1_u8; 8], |a: u64, b: u64| a + b)?;
        Ok(())
    });
}

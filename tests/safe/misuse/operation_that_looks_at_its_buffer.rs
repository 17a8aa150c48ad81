// error[E0502]

fn main() {
    farside::run(|world| {
        let mut values = [1, 2];
        world.allreduce_with(&mut values, |a: i32, b: i32| a + b + values[0])?;
        Ok(())
    });
}

// error[E0597]

fn main() {
    farside::run(|world| {
        world.scope(|outer| {
            let mut message = [0];
            world.scope(|_| outer.irecv(&mut message, None, None).map(drop))
        })?;
        Ok(())
    });
}

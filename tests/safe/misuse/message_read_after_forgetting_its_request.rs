// error[E0503]

fn main() {
    farside::run(|world| {
        let mut message = 0;
        world.scope(|scope| {
            std::mem::forget(scope.irecv(&mut message, None, None)?);
            Ok(message + 1)
        })?;
        Ok(())
    });
}

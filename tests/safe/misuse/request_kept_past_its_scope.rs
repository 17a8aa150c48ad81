// error[E0521]

fn main() {
    farside::run(|world| {
        let (mut message, mut kept) = ([0], None);
        world.scope(|scope| {
            kept = Some(scope.irecv(&mut message, None, None)?);
            Ok(())
        })?;
        Ok(())
    });
}

// error[E0597]

fn main() {
    farside::run(|world| {
        world.scope(|scope| {
            let data = vec![1];
            scope.isend(&data, 0, 0).map(drop)
        })?;
        Ok(())
    });
}

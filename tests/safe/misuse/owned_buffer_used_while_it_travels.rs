// error[E0382]

fn main() {
    farside::run(|world| {
        let mut message = vec![0];
        let receive = world.recv_owned(message, None, None);
        message.clear();
        drop(receive);
        Ok(())
    });
}

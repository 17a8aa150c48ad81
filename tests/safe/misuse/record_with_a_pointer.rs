// error[E0277]

#[derive(Clone, Copy)]
struct Node {
    next: &'static u8,
}

fn main() {
    farside::fields!(Node { next });
}

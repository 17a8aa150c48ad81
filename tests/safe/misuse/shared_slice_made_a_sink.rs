// error[E0277]

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Mine(u32);

impl<'a> farside::Sink<'a, Mine> for &'a [Mine] {}

fn main() {}

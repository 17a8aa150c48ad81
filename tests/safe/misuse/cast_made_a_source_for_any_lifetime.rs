// error[E0277]

struct Mine;

impl<'a> farside::Source<'a, Mine> for farside::Cast<&[u8], u8> {}

fn main() {}

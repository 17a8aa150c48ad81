// error[E0277]

#[derive(Clone, Copy, farside::Record)]
#[repr(C)]
struct Particle {
    mass: f64,
    id: u32,
}

fn main() {}

//! Uses `library.c`. The argument says who initialises MPI, and when.

use std::error::Error;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use farside::{Active, Comm, Op, Path, Window};
use farside_mpi::{MpiComm, comm_from_raw};

unsafe extern "C" {
    safe fn MPI_Init(argc: *mut c_int, argv: *mut c_void) -> c_int;
    safe fn MPI_Finalize() -> c_int;
    safe fn sum_of_ranks(comm: *mut c_void) -> u32;
    safe fn reversed_world() -> *mut c_void;
    safe fn send_rank(comm: *mut c_void, to: u32);
    safe fn counter(name: *const c_char) -> u64;
}

fn mix(world: &Comm) -> Result<(), Box<dyn Error>> {
    let (rank, size) = (world.rank(), world.size());
    for comm in [world, &world.split(rank % 2, 0)?] {
        let mut sum = comm.rank();
        comm.allreduce(&mut sum, Op::Sum)?;
        assert_eq!(sum_of_ranks(MpiComm::new(comm)?.as_raw()), sum);
    }

    // What C sends, Rust receives.
    let handle = reversed_world();
    let (reversed, mut heard) = (unsafe { comm_from_raw(world, handle) }?, 0_u32);
    assert_eq!(reversed.rank(), size - 1 - rank);
    send_rank(handle, (reversed.rank() + 1) % size);
    reversed.recv(&mut heard, None, Some(9))?;
    assert_eq!((heard + 1) % size, reversed.rank());
    assert!(unsafe { comm_from_raw(world, null_mut()) }.is_err());

    // What Rust puts, C counts.
    let before = counter(c"paths.mapped.bytes".as_ptr());
    Window::<u8, Active>::allocate(world, 1000)?.fence(|epoch| epoch.put(&[1; 1000], (rank, 0)))?;
    assert_eq!(counter(c"paths.mapped.bytes".as_ptr()), before + 1000);
    assert_eq!(world.stats().path(Path::Mapped).bytes, before + 1000);
    Ok(())
}

fn main() {
    let init = || assert_eq!(MPI_Init(null_mut(), null_mut()), 0);
    let finalize = || assert_eq!(MPI_Finalize(), 0);
    match std::env::args().nth(1).as_deref() {
        Some("around") => {
            init();
            farside::run(mix);
            farside::run(mix);
            finalize();
        }
        Some("inside") => farside::run(|world| {
            assert!(MpiComm::new(world).is_err());
            init();
            mix(world)?;
            finalize();
            Ok(world.barrier()?)
        }),
        Some("across") => {
            farside::run(|world| mix((init(), world).1));
            finalize();
        }
        _ => farside_mpi::run(mix),
    }
    println!("ok");
}

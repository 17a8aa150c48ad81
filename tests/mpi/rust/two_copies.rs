//! Lacks `farside-mpi`, so its MPI is that of the shared library.

unsafe extern "C" {
    safe fn MPI_Init(argc: usize, argv: usize) -> i32;
}

fn main() {
    MPI_Init(0, 0);
    farside::run(|_| Ok(()));
}

//! `libmpi_abi.so.1`, which exports the C functions of `farside-mpi`.

use farside_mpi as _;

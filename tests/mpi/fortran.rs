//! The Fortran bindings.

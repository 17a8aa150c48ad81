//! Bindings to libfabric.

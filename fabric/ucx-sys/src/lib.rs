//! Bindings to UCX.

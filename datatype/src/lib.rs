//! The datatype engine.

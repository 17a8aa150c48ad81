//! What solvers call: persistent, buffered and generalized requests, graphs, and splits by hardware.

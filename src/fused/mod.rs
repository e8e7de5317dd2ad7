//! The composites' reference kernels: plain loops over tensors that accumulate in f64.
//!
//! They know nothing of graphs and share no code with the decompositions, which is what makes comparing them worthwhile.

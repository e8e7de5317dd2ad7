//! The fast executor of primitive graphs.

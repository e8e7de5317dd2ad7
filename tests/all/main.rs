//! Every test of the public API, in one binary so that it links once.

mod common;
mod random_graphs;
mod registry;

//! Every test of the public API, in one binary so that it links once.

mod common;
mod exports;
mod network;
mod paddle;
mod random_graphs;
mod registry;

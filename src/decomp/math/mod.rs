//! Elementwise mathematics that is no activation.

pub mod elementary;

//! Floats that are stored as small integers.

pub mod packed;
pub mod products;
pub mod quantize;
pub mod round;

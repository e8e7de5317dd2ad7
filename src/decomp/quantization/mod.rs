//! Floats that are stored as small integers.

pub mod centred;
pub mod narrow;
pub mod packed;
pub mod products;
pub mod quantize;
pub mod round;
pub mod sum;

//! Layers and transforms along an axis of time.

pub mod attention;
pub mod cache;
pub mod fourier;
pub mod linear_attention;
pub mod recurrent;

//! Elementwise mathematics that is no activation.

pub mod arithmetic;
pub mod elementary;
pub mod special;

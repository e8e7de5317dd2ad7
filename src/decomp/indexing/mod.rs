//! Ops that select or move elements.

pub mod crop;
pub mod index;
pub mod layout;
pub mod range;

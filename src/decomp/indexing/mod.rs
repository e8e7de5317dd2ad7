//! Ops that select or move elements.

pub mod bounds;
pub mod crop;
pub mod diagonal;
pub mod index;
pub mod layout;
pub mod pad;
pub mod range;
pub mod roll;
pub mod tables;

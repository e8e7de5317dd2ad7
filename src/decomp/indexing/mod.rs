//! Ops that select or rearrange elements.

pub mod advanced;
pub mod bounds;
pub mod crop;
pub mod diagonal;
pub mod index;
pub mod pad;
pub mod range;
pub mod reshape;
pub mod roll;
pub mod selection;
pub mod slice;
pub mod tables;
pub mod unique;
pub mod views;

//! The rules, by family. Each says what a runtime must lack, or get wrong, for a target to list it.

pub mod arithmetic;
pub mod bits;
pub mod bytes;
pub mod contraction;
pub mod dtypes;
pub mod elementary;
pub mod empty;
pub mod indexing;
pub mod integers;
pub mod logic;
pub mod movement;
pub mod nan;
pub mod products;
pub mod ranks;
pub mod reductions;
pub mod scans;
pub mod series;
pub mod sums;

//! The rules, by family. Each says what a runtime must lack, or get wrong, for a target to list it.

pub mod contraction;
pub mod dtypes;
pub mod elementary;
pub mod empty;
pub mod indexing;
pub mod integers;
pub mod nan;
pub mod scans;
pub mod sums;

//! The executor on hostile sizes, offsets and indices.

//! What the library shares with the process around it: its forks, its threads' float mode, and its memory.

mod float_mode;
pub mod fork;
mod memory;

pub use float_mode::StandardFloatMode;
pub use memory::{can_allocate, fits_in_memory};

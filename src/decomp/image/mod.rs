//! Sliding windows and resampling over spatial axes.

pub mod conv;
pub mod pool;
pub mod region;
pub mod resize;
pub mod sample;
pub mod shuffle;
pub mod suppression;
pub mod unpool;
pub mod window;
pub mod yolo;

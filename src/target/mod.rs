//! Fitting a graph to what a runtime has, so that a writer only spells its nodes.
//!
//! A target is a list of [rules](rule::Rule). Each replaces one primitive by others with the same value and the same
//! derivatives. What a rule builds is offered to the rules after it and to none before, so fitting ends, and a rule may
//! build the very primitive that it works around.

mod description;
mod fit;
pub mod guards;
mod indices;
pub mod onnx;
mod poison;
mod random;
mod ranges;
mod rule;
mod rules;
pub mod sizes;
#[cfg(test)]
mod tests;
pub mod vocabulary;
pub mod xla;

pub use description::Target;

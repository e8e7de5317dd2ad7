//! Fitting a graph to what a back end has, so that a writer only spells its nodes.
//!
//! A [rule](rule::Rule) replaces one primitive by others with the same value. A [`Target`] says what there is, and
//! [`fit_to`] takes the cheapest route of rules to that.
//!
//! ONNX Runtime, XLA and Paddle each have a list of rules instead, which keep the derivatives too. What a rule builds there is
//! offered to the rules after it and to none before, so fitting ends, and a rule may build the very primitive that it works around.

mod descend;
mod description;
pub mod extremes;
mod fit;
pub mod guards;
mod indices;
mod misfits;
mod narrow;
pub mod onnx;
pub mod paddle;
mod poison;
mod random;
mod ranges;
mod replacement;
mod retype;
mod route;
mod routes;
mod rule;
mod rules;
pub mod sizes;
mod squares;
mod support;
#[cfg(test)]
mod tests;
mod unroll;
pub mod vocabulary;
pub mod xla;

pub use descend::{changed, fit_to};
pub use description::Target;
pub use unroll::{lacks_flow, unroll};

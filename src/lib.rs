//! Lowers tensor programs to 50 primitives, derives their gradients, checks them and runs them.

mod check;
#[cfg(feature = "cli")]
pub mod cli;
pub mod decomp;
pub mod error;
pub mod exec;
pub mod format;
pub mod fused;
pub mod ir;
mod program;
pub mod shape;
mod simplify;
pub mod tensor;
mod vjp;

pub use check::{CheckOptions, CheckReport, Trial};
pub use error::{Error, Result};
pub use format::ReadOptions;
pub use format::tensors::{load_npy, load_tensors, save_tensors};
pub use ir::{Sizes, Type};
pub use program::{Pass, Program, RunOptions};
pub use tensor::{DType, Element, Scalar, Tensor, Tensors};
pub use vjp::GradOptions;

/// Building programs, and adding composites of your own.
pub mod build {
    pub use crate::decomp::{composites, register};
    pub use crate::ir::{Args, Attr, AttrValue, Builder, Composite, Declaration, Expr, Gradient, Operand, Pullback};
    pub use crate::ir::{Values, concat, select, stack};
    pub use crate::shape::{Dim, Guard, Shape};
}

/// Runs the manual's Rust examples.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/composites.md"))]
struct Manual;

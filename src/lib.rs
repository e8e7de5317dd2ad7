//! Lowers tensor programs to 50 primitives, derives their gradients, checks them and runs them.

pub mod decomp;
pub mod error;
pub mod exec;
pub mod format;
pub mod fused;
pub mod ir;
pub mod shape;
pub mod tensor;

pub use error::{Error, Result};
pub use ir::{Sizes, Type};
pub use tensor::{DType, Element, Scalar, Tensor};

/// Building programs, and adding composites of your own.
pub mod build {
    pub use crate::decomp::register;
    pub use crate::ir::{Args, Attr, AttrValue, Builder, Composite, Declaration, Expr, Gradient, Operand, Pullback};
    pub use crate::ir::{Values, concat, select, stack};
    pub use crate::shape::{Dim, Guard, Shape};
}

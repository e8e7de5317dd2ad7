//! Takes tensor programs apart: lowers ONNX, PyTorch, Paddle and text to 50 primitives, derives their gradients, checks them
//! against fused kernels, runs them, and writes ONNX, StableHLO, Paddle and pictures.
//!
//! [`Program`] is the whole pipeline. [`build`] is for making programs in Rust, and composites of your own.
//!
//! ```
//! use unfuse::{Program, Tensor, Tensors};
//!
//! let program = Program::parse("fn main(x: f32[n, 2]) { y = softmax(x) return y }")?;
//! let lowered = program.lower()?;
//! assert!(lowered.op_counts().contains_key("exp"));
//!
//! let outputs = lowered.run(&Tensors::from([("x".into(), Tensor::new(&[1, 2], vec![7f32, 7.0]))]))?;
//! assert_eq!(outputs["y"].as_slice::<f32>(), [0.5, 0.5]);
//! # Ok::<(), unfuse::Error>(())
//! ```
#![warn(missing_docs)]
// A few items serve the command alone. The build with it finds what is really unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod check;
#[cfg(feature = "cli")]
pub mod cli;
mod decomp;
mod error;
mod exec;
mod find;
mod format;
mod freeze;
mod fused;
mod ir;
mod process;
mod program;
mod shape;
mod simplify;
mod target;
mod tensor;
mod vjp;

pub use check::{AgainstOptions, CheckOptions, CheckReport, Trial};
pub use error::{Error, Result};
pub use exec::{Crew, with_crew};
pub use format::ReadOptions;
pub use format::aten::reads_aten_op;
pub use format::tensors::{load_npy, load_tensors, save_tensors};
pub use ir::{Sizes, Type};
pub use program::{Pass, Program, RunOptions};
pub use target::Target;
pub use tensor::{DType, Element, Scalar, Tensor, Tensors};
pub use vjp::GradOptions;

/// Building programs, and adding composites of your own.
pub mod build {
    pub use crate::decomp::{composites, register};
    pub use crate::ir::{Args, Attr, AttrValue, Builder, Composite, Declaration, Expr, Gradient, Operand, Pullback};
    pub use crate::ir::{
        Conv, ConvRole, OperandKey, Reduce, Repeat, Scan, Step, Values, concat, einsum, select, stack,
    };
    pub use crate::shape::{Axes, Dim, Guard, Poly, Shape, resolve_axes, resolve_axis};
}

/// Reading a program's graph: its nodes, their primitives, and the terms of its sizes.
///
/// [`Program::graph`] gives the graph, [`Program::interpret`] runs it on kernels of your own, and [`Program::rewrite`]
/// makes a new program from it.
pub mod graph {
    pub use crate::ir::{Binary, Bitwise, Compare, Conv, ConvRole, Dot, Prim, Reduce, Scan, Unary};
    pub use crate::ir::{
        BoundNode, Call, Graph, If, Loop, Metadata, Node, Op, Origin, Readable, Role, Source, Value, Weight,
    };
    pub use crate::shape::{Atom, Dim, Guard, Shape, Symbol, Term};
}

/// Runs the manual's Rust examples.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/composites.md"), include_str!("../docs/backend.md"))]
struct Manual;

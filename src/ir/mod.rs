//! The graph, the builder that makes it, and the meaning of its primitives.
//!
//! A graph is an arena in topological order, and only the builder makes one. So every node has been typed, equal
//! primitives are one node, and whatever must hold between sizes is either proved or among the graph's guards.

mod attr;
mod bind;
mod builder;
mod composite;
pub(crate) mod eval;
mod expr;
mod fold;
mod fractions;
mod graph;
mod infer;
mod manual;
mod placeholder;
mod prim;
mod replay;
mod sizes;
mod spelling;
mod trace;
mod verify;
mod walk;

pub(crate) use attr::keywords;
pub use attr::{Attr, AttrValue};
pub use bind::Sizes;
pub use builder::{Builder, Keep};
pub use composite::{Args, Composite, Declaration, Gradient, OperandKey, Pullback, Values};
pub use eval::eval;
pub use expr::{Expr, Operand, concat, einsum, select, stack};
pub use graph::{Call, Graph, Metadata, Node, Op, Origin, Role, Source, Type, Value, Weight};
pub use manual::{Entry, PRIMITIVES};
pub use prim::{Binary, Bitwise, Compare, Conv, ConvRole, Dot, Prim, Reduce, Scan, Unary};
pub use walk::BoundNode;
pub(crate) use walk::Run;
pub(crate) use {
    fold::{does_nothing, joined_move, reshapes_only_ones},
    infer::infer,
};

//! The graph, the builder that makes it, and the meaning of its primitives.
//!
//! A graph is an arena in topological order, and only the builder makes one. So every node has been typed, equal
//! primitives are one node, and whatever must hold between sizes is either proved or among the graph's guards.

mod attr;
mod bind;
mod bound;
mod branch;
mod builder;
mod composite;
mod computed;
pub(crate) mod eval;
mod excerpt;
mod expr;
mod flow;
mod fold;
mod graph;
mod infer;
mod join_loop;
mod manual;
mod needs;
mod placeholder;
mod prim;
mod prune;
mod region;
mod repeat;
mod replay;
mod sizes;
mod spelling;
mod symbols;
mod trace;
mod verify;
mod verify_flow;
mod walk;

pub(crate) use attr::keywords;
pub use attr::{Attr, AttrValue};
pub use bind::Sizes;
pub use bound::BoundNode;
pub use builder::{Builder, Keep};
pub use composite::{Args, Composite, Declaration, Gradient, OperandKey, Pullback, Values};
pub use eval::eval;
pub(crate) use excerpt::Excerpt;
pub use expr::{Expr, Operand, concat, einsum, select, stack};
pub(crate) use flow::MAX_NESTING;
pub use flow::{If, Loop};
pub use graph::{Call, Graph, Metadata, Node, Op, Origin, Role, Source, Type, Value, Weight};
pub use manual::{Entry, PRIMITIVES};
pub use prim::{Binary, Bitwise, Compare, Conv, ConvRole, Dot, Prim, Reduce, Scan, Unary};
pub(crate) use repeat::Changing;
pub use repeat::{Repeat, Step};
pub(crate) use replay::Site;
pub(crate) use sizes::MAX_FOLLOWED;
pub(crate) use symbols::Symbols;
pub use walk::Readable;
pub(crate) use walk::{BeforeStep, Run};
pub(crate) use {
    fold::{abutting, does_nothing, joined_layout, reshapes_only_ones},
    infer::infer,
};

//! Sizes as ONNX computes them: i64 vectors, derived from the shapes and the elements of the inputs. Each is built once.

use std::cell::RefCell;

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::net::{Handle, Net, Producer, binary_op};
use crate::ir::{Binary, Graph, Type};
use crate::shape::{Atom, Dim, Shape, Symbol};
use crate::target::sizes::{SizeArithmetic, compute};
use crate::tensor::{DType, Tensor};

pub struct SizeVectors<'n> {
    pub net: &'n Net<'n>,
    graph: &'n Graph,
    built: RefCell<IndexMap<Shape, Handle, FxBuildHasher>>,
}

/// The type of a vector of sizes.
pub fn vector(length: usize) -> Type {
    Type::new(DType::I64, [length])
}

/// Whether a size is a number or a name, and no formula.
pub fn is_plain(size: Dim) -> bool {
    size.known().is_some() || matches!(size.atom(), Some(Atom::Symbol(Symbol::Size(_))))
}

impl<'n> SizeVectors<'n> {
    pub fn new(net: &'n Net, graph: &'n Graph) -> Self {
        Self { net, graph, built: RefCell::default() }
    }

    /// Lets the symbols in a tensor's shape be read from it, unless they are known already.
    pub fn read_from(&self, x: Handle) {
        let mut built = self.built.borrow_mut();
        let shape = x.ty.shape;
        // A cotangent's sizes may be formulas. Those are computed, so that they do not depend on what is fed.
        if !shape.is_static() && shape.iter().copied().all(is_plain) {
            built.entry(shape).or_insert_with(|| self.measured(x));
        }
        for (axis, size) in shape.iter().enumerate().filter(|&(_, &size)| size.known().is_none() && is_plain(size)) {
            built.entry([size].into()).or_insert_with(|| self.measured_axis(x, axis));
        }
    }

    /// Lets these symbols alone be read from a tensor's shape.
    pub fn read_symbols(&self, x: Handle, symbols: &[&'static Symbol]) {
        for (axis, &size) in x.ty.shape.iter().enumerate() {
            if size.symbol().is_some_and(|symbol| symbols.contains(&symbol)) {
                self.built.borrow_mut().entry([size].into()).or_insert_with(|| self.measured_axis(x, axis));
            }
        }
    }

    /// Makes a 0-D i64 the value of a symbol.
    pub fn define(&self, symbol: &Symbol, number: Handle) {
        let defined = self.reshape(number, [1].into());
        self.built.borrow_mut().insert([symbol].into(), defined);
    }

    /// Forgets afterwards the sizes that were built meanwhile, as those of a subgraph end with it.
    pub fn scoped<T>(&self, write: impl FnOnce() -> T) -> T {
        let known = self.built.borrow().len();
        let written = write();
        self.built.borrow_mut().truncate(known);
        written
    }

    /// The sizes that a tensor has when the model runs.
    pub fn measured(&self, x: Handle) -> Handle {
        self.net.op("Shape", &[x], &[], vector(x.ty.shape.rank()))
    }

    /// One of those, as a vector.
    pub fn measured_axis(&self, x: Handle, axis: usize) -> Handle {
        match x.ty.shape.rank() {
            1 => self.measured(x),
            _ if self.net.opset < 15 => {
                let [start, end] =
                    [axis, axis + 1].map(|bound| self.net.constant(Tensor::new(&[1], vec![bound as i64])));
                self.net.op("Slice", &[self.measured(x), start, end], &[], vector(1))
            }
            _ => self.net.op("Shape", &[x], &[("start", axis.into()), ("end", (axis + 1).into())], vector(1)),
        }
    }

    /// The sizes as a vector.
    pub fn of(&self, sizes: impl Into<Shape>) -> Handle {
        let sizes = sizes.into();
        if let Some(&built) = self.built.borrow().get(&sizes) {
            return built;
        }
        let known: Option<Vec<i64>> = sizes.iter().map(|size| size.known()).collect();
        let built = match (known, &sizes[..]) {
            (Some(known), _) => self.net.constant(Tensor::new(&[known.len()], known)),
            (None, &[size]) => compute(self, size),
            (None, _) => self.assembled(sizes),
        };
        self.built.borrow_mut().insert(sizes, built);
        built
    }

    /// The sizes as a vector, each dynamic one from the first axis that has it, and never a tensor's whole shape.
    pub fn assembled(&self, sizes: Shape) -> Handle {
        let runs = sizes.chunk_by(|a, b| a.known().and(b.known()).is_some());
        self.net.join(&runs.map(|run| self.of(run)).collect_vec())
    }

    /// One size with no axes.
    pub fn scalar(&self, size: Dim) -> Handle {
        match size.known() {
            Some(known) => self.net.scalar(DType::I64, known),
            None => self.reshape(self.of([size]), Shape::scalar()),
        }
    }
}

impl SizeArithmetic for SizeVectors<'_> {
    type Tensor = Handle;

    fn number(&self, value: i64) -> Handle {
        self.of([value])
    }

    fn symbol(&self, symbol: &Symbol) -> Handle {
        let &Symbol::Element(ref name, index) = symbol else { unreachable!("every named size was read from a tensor") };
        let net = self.net;
        let input = net.add(Producer::Input(name.clone()), self.graph[self.graph.inputs()[name]].ty);
        let flat = Type::new(DType::I64, [input.ty.shape.numel()]);
        let elements = net.op("Reshape", &[net.cast(input, DType::I64), self.number(-1)], &[], flat);
        net.op("Gather", &[elements, self.of([index])], &[], vector(1))
    }

    fn binary(&self, op: Binary, a: Handle, b: Handle) -> Handle {
        let net = self.net;
        let if_less = |then, otherwise| {
            let is_less = net.op("Less", &[a, b], &[], Type { dtype: DType::Bool, ..a.ty });
            net.op("Where", &[is_less, then, otherwise], &[], a.ty)
        };
        let is_had = net.has(binary_op(op));
        match op {
            // Opset 11 has them for floats alone.
            Binary::Min if !is_had || net.opset < 12 => if_less(a, b),
            Binary::Max if !is_had || net.opset < 12 => if_less(b, a),
            Binary::Sub if !is_had => net.alike("Add", &[a, net.alike("Mul", &[b, self.number(-1)])]),
            _ => net.alike(binary_op(op), &[a, b]),
        }
    }

    fn floor_mod(&self, a: Handle, b: Handle) -> Handle {
        if self.net.has("Mod") {
            return self.net.alike("Mod", &[a, b]);
        }
        // `Div` rounds toward zero, so a divisor is added in between.
        let remainder = |a| self.binary(Binary::Sub, a, self.binary(Binary::Mul, self.binary(Binary::Div, a, b), b));
        remainder(self.binary(Binary::Add, remainder(a), b))
    }

    fn replace(&self, a: Handle, value: i64, instead: Handle) -> Handle {
        let matches = self.net.op("Equal", &[a, self.number(value)], &[], Type::new(DType::Bool, [1]));
        self.net.op("Where", &[matches, instead, a], &[], a.ty)
    }

    fn size(&self, size: Dim) -> Handle {
        self.of([size])
    }
}

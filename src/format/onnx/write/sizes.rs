//! Sizes as ONNX computes them: i64 vectors, derived from the shapes and the elements of the inputs. Each is built once.

use std::cell::RefCell;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::net::{Attribute, Net, Node, Wire};
use crate::shape::{Atom, Dim, Shape, Symbol};
use crate::tensor::{DType, Tensor};

#[derive(Default)]
pub struct Sizes {
    built: RefCell<FxHashMap<Shape, usize>>,
    input_dtypes: RefCell<FxHashMap<String, DType>>,
}

impl Net {
    /// Adds an input, from which the symbols in its shape are then read.
    pub fn input(&self, name: &str, dtype: DType, shape: Shape) -> Wire<'_> {
        let input = self.add(Node::Input(name.to_owned()), dtype);
        self.sizes.input_dtypes.borrow_mut().insert(name.to_owned(), dtype);
        self.read_sizes_from(input, shape);
        input
    }

    /// Lets the symbols in a tensor's shape be read from it, unless they are known already.
    pub fn read_sizes_from(&self, input: Wire, shape: Shape) {
        let offer = |sizes: Shape, attributes: &[(&'static str, Attribute)]| {
            if !sizes.is_static() {
                self.sizes.built.borrow_mut().entry(sizes).or_insert_with(|| input.op("Shape", &[], attributes).id);
            }
        };
        // A cotangent's sizes may be expressions. Those are computed, so that they do not depend on what is fed.
        let is_plain = |dim: &Dim| dim.known().is_some() || matches!(dim.atom(), Some(Atom::Symbol(Symbol::Size(_))));
        if shape.iter().all(is_plain) {
            offer(shape, &[]);
        }
        for (axis, dim) in shape.iter().enumerate().filter(|(_, dim)| is_plain(dim)) {
            offer([dim].into(), &[("start", axis.into()), ("end", (axis + 1).into())]);
        }
    }

    /// The sizes as a vector.
    pub fn shape(&self, shape: Shape) -> Wire<'_> {
        if let Some(&id) = self.sizes.built.borrow().get(&shape) {
            return self.wire(id, DType::I64);
        }
        let wire = match (shape.iter().map(|dim| dim.known()).collect::<Option<Vec<_>>>(), &shape[..]) {
            (Some(known), _) => self.constant(Tensor::new(&[known.len()], known)),
            (None, &[dim]) => self.polynomial(dim),
            (None, _) => {
                let runs = shape.chunk_by(|a, b| a.known().and(b.known()).is_some());
                let parts = runs.map(|run| self.shape(run.into())).collect_vec();
                parts[0].op("Concat", &parts[1..], &[("axis", 0.into())])
            }
        };
        self.sizes.built.borrow_mut().insert(shape, wire.id);
        wire
    }

    /// One size as a vector.
    pub fn size(&self, dim: Dim) -> Wire<'_> {
        self.shape([dim].into())
    }

    /// One size with no axes.
    pub fn count(&self, dim: Dim) -> Wire<'_> {
        dim.known().map_or_else(|| self.size(dim).unary("Squeeze"), |known| self.scalar(DType::I64, known))
    }

    fn polynomial(&self, dim: Dim) -> Wire<'_> {
        if let Some(atom) = dim.atom() {
            return self.atom(atom);
        }
        let terms = dim.terms().into_iter().map(|term| {
            let coefficient =
                (term.coefficient != 1 || term.factors.is_empty()).then_some(Dim::Known(term.coefficient));
            let factors = term.factors.iter().map(|&atom| Dim::from(atom)).chain(coefficient);
            factors.map(|factor| self.size(factor)).reduce(|a, b| a * b).expect("a term has a factor")
        });
        terms.reduce(|a, b| a + b).expect("a symbolic size has a term")
    }

    fn atom(&self, atom: &Atom) -> Wire<'_> {
        // A runtime stops at a division by 0, even where nothing depends on the result.
        let divisor = |b: Dim| match self.size(b) {
            size if Dim::ONE.surely_at_most(b) => size,
            size => size.replace(size.equal(0), 1),
        };
        match *atom {
            Atom::Div(a, b) if Dim::ZERO.surely_at_most(a) && Dim::ZERO.surely_at_most(b) => self.size(a) / divisor(b),
            Atom::Div(a, b) => (self.size(a) - self.size(a).binary("Mod", divisor(b))) / divisor(b),
            Atom::Mod(a, b) => self.size(a).binary("Mod", divisor(b)),
            Atom::Min(a, b) => self.size(a).binary("Min", self.size(b)),
            Atom::Max(a, b) => self.size(a).binary("Max", self.size(b)),
            Atom::Broadcast(ref dims) => {
                let sizes = dims.iter().map(|&dim| self.size(dim));
                sizes.reduce(|a, b| a.replace(a.equal(1), b)).expect("a broadcast has parts")
            }
            Atom::Symbol(Symbol::Element(ref name, index)) => {
                let input = self.add(Node::Input(name.clone()), self.sizes.input_dtypes.borrow()[name]);
                input.cast(DType::I64).binary("Reshape", self.size((-1).into())).binary("Gather", self.axes(&[index]))
            }
            Atom::Symbol(Symbol::Size(_)) | Atom::Overflow => unreachable!("the inputs bind every symbol of a graph"),
        }
    }
}

//! Sizes as Paddle computes them: i64 vectors, derived from the shapes and the elements of tensors. Each is built once.

use std::cell::RefCell;

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::json::{Attribute, declared_sizes};
use super::net::{Attributes, Handle, Net, vector};
use super::primitives::binary_op;
use crate::format::paddle::{PLAIN_SIZES, SIGNED_SIZE};
use crate::ir::{Binary, Type};
use crate::shape::{Atom, Dim, Shape, Symbol, signed};
use crate::target::sizes::{SizeArithmetic, compute};
use crate::tensor::DType;

pub const PLAIN: (&str, Attribute) = (PLAIN_SIZES, Attribute::Bool(true));

pub struct Sizes<'n> {
    net: &'n Net,
    /// The program's inputs, by name.
    inputs: &'n IndexMap<&'n str, Handle>,
    built: RefCell<IndexMap<Shape, Handle, FxBuildHasher>>,
}

impl<'n> Sizes<'n> {
    pub fn new(net: &'n Net, inputs: &'n IndexMap<&'n str, Handle>) -> Self {
        Self { net, inputs, built: RefCell::default() }
    }

    /// Reads from a tensor's shape the symbols that are new and wanted. Gives the axes that they are read from.
    pub fn read_symbols(&self, x: Handle, is_wanted: impl Fn(Dim) -> bool) -> Vec<usize> {
        let mut read = Vec::new();
        for (axis, &size) in x.ty.shape.iter().enumerate() {
            if is_wanted(size) && self.is_new(size) {
                let measured = self.measured(x, axis);
                self.built.borrow_mut().insert([size].into(), measured);
                read.push(axis);
            }
        }
        read
    }

    fn is_new(&self, size: Dim) -> bool {
        !self.built.borrow().contains_key(&Shape::from([size]))
    }

    /// Reads these symbols from a vector that holds the sizes of a shape.
    pub fn define_from(&self, sizes: Handle, shape: Shape, symbols: &[&'static Symbol]) {
        for (axis, &size) in shape.iter().enumerate() {
            if let Some(symbol) = size.symbol().filter(|symbol| symbols.contains(symbol) && self.is_new(size)) {
                self.define(symbol, self.element(sizes, axis));
            }
        }
    }

    /// Makes one i64 the value of a symbol.
    pub fn define(&self, symbol: &Symbol, number: Handle) {
        let defined = self.named(number, matches!(symbol, Symbol::Signed(_)));
        self.built.borrow_mut().insert([symbol].into(), defined);
    }

    /// A number as a vector. Whoever reads the file gives it a name, and does not follow its formula.
    fn named(&self, number: Handle, is_signed: bool) -> Handle {
        self.net.op("reshape", &[number, self.of([1])], &[(SIGNED_SIZE, Attribute::Bool(is_signed))], vector(1))
    }

    /// Forgets afterwards the sizes that were built meanwhile, as those of a block end with it.
    pub fn scoped<T>(&self, write: impl FnOnce() -> T) -> T {
        let known = self.built.borrow().len();
        let written = write();
        self.built.borrow_mut().truncate(known);
        written
    }

    /// The size that an axis has when the program runs.
    pub fn measured(&self, x: Handle, axis: usize) -> Handle {
        // `shape64` has no kernel for i16.
        let x = if x.ty.dtype == DType::I16 { self.net.cast(x, DType::I32) } else { x };
        self.element(self.net.op("shape64", &[x], &[], vector(x.ty.shape.rank())), axis)
    }

    fn element(&self, list: Handle, index: usize) -> Handle {
        self.slice(list, &[0], [self.of([index]), self.of([index + 1])], vector(1))
    }

    /// The sizes as a vector.
    pub fn of(&self, sizes: impl Into<Shape>) -> Handle {
        let sizes = sizes.into();
        if sizes.is_static() {
            return self.net.integers(declared_sizes(Type::new(DType::I64, sizes)));
        }
        if let Some(&built) = self.built.borrow().get(&sizes) {
            return built;
        }
        let built = match sizes[..] {
            [size] => self.computed(size),
            _ => {
                let runs = sizes.chunk_by(|a, b| a.known().and(b.known()).is_some());
                self.net.concat(&runs.map(|run| self.of(run)).collect_vec(), 0, vector(sizes.len()))
            }
        };
        self.built.borrow_mut().insert(sizes, built);
        built
    }

    fn computed(&self, size: Dim) -> Handle {
        match size.atom() {
            Some(&Atom::Div(a, b)) if Dim::ONE.surely_at_most(b) => {
                self.net.alike("floor_divide", &[self.size(a), self.size(b)])
            }
            Some(&(Atom::Div(_, b) | Atom::Mod(_, b))) if !Dim::ZERO.surely_at_most(b) => {
                self.named(compute(self, size), true)
            }
            _ => compute(self, size),
        }
    }

    /// One size with no axes.
    pub fn scalar(&self, size: Dim) -> Handle {
        match size.known() {
            Some(known) => self.net.scalar(DType::I64, known),
            None => self.reshape(self.of([size]), Shape::scalar()),
        }
    }

    /// A size of 0 means itself, since only an empty tensor is given one.
    pub fn reshape(&self, x: Handle, shape: Shape) -> Handle {
        self.to_shape("reshape", x, shape, &[PLAIN])
    }

    pub fn expand(&self, x: Handle, shape: Shape) -> Handle {
        self.to_shape("expand", x, shape, &[])
    }

    fn to_shape(&self, op: &str, x: Handle, shape: Shape, attributes: Attributes) -> Handle {
        if x.ty.shape == shape { x } else { self.net.op(op, &[x, self.of(shape)], attributes, Type { shape, ..x.ty }) }
    }

    /// From a start to an end on each of these axes. They are dropped if the result's type lacks them.
    pub fn slice(&self, x: Handle, axes: &[usize], [starts, ends]: [Handle; 2], ty: Type) -> Handle {
        let axes = signed(axes);
        let attributes = [
            PLAIN,
            ("axes", Attribute::I64s(&axes)),
            ("infer_flags", Attribute::I64s(&vec![1; axes.len()])),
            ("decrease_axis", Attribute::I64s(if ty.shape.rank() < x.ty.shape.rank() { &axes } else { &[] })),
        ];
        self.net.op("slice", &[x, starts, ends], &attributes, ty)
    }
}

impl SizeArithmetic for Sizes<'_> {
    type Tensor = Handle;

    fn number(&self, value: i64) -> Handle {
        self.of([value])
    }

    fn symbol(&self, symbol: &Symbol) -> Handle {
        let &Symbol::Element(ref name, index) = symbol else { unreachable!("every named size was read from a tensor") };
        let input = self.net.cast(self.inputs[name.as_str()], DType::I64);
        self.element(
            self.net.op("reshape", &[input, self.number(-1)], &[], Type::new(DType::I64, [input.ty.shape.numel()])),
            index,
        )
    }

    fn binary(&self, op: Binary, a: Handle, b: Handle) -> Handle {
        self.net.alike(binary_op(op, DType::I64), &[a, b])
    }

    fn floor_mod(&self, a: Handle, b: Handle) -> Handle {
        self.net.alike("remainder", &[a, b])
    }

    fn replace(&self, a: Handle, value: i64, instead: Handle) -> Handle {
        let matches = self.net.op("equal", &[a, self.number(value)], &[], Type::new(DType::Bool, [1]));
        self.net.op("where", &[matches, instead, a], &[], a.ty)
    }

    fn size(&self, size: Dim) -> Handle {
        self.of([size])
    }
}

//! The classes `Node` and `Size`, which show a graph. Their documentation for users is in `unfuse/_native.pyi`.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use unfuse::build::Attr;
use unfuse::graph::{Atom, BoundNode, Dim, Op, Prim, Symbol, Term, Value};
use unfuse::{DType, Scalar, Type};

use crate::arrays::{name_of, to_array};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

/// A program with the names of its values, which all of its nodes share.
pub struct Named {
    pub program: unfuse::Program,
    names: Vec<Option<String>>,
}

impl Named {
    pub fn new(program: &unfuse::Program) -> Arc<Self> {
        Arc::new(Self { program: program.clone(), names: program.value_names() })
    }

    pub fn node(self: &Arc<Self>, value: Value) -> Node {
        let node = &self.program.graph()[value];
        Node { of: self.clone(), value, op: node.op.clone(), ty: node.ty }
    }

    pub fn bound(self: &Arc<Self>, node: &BoundNode) -> Node {
        Node { of: self.clone(), value: node.value, op: node.op.clone(), ty: node.types[0] }
    }
}

/// One step of a program, and the value that it defines.
#[pyclass(frozen, module = "unfuse")]
pub struct Node {
    of: Arc<Named>,
    value: Value,
    op: Op,
    ty: Type,
}

#[pymethods]
impl Node {
    #[getter]
    fn index(&self) -> usize {
        self.value.index()
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.of.names[self.value.index()].as_deref()
    }

    #[getter]
    fn op(&self) -> &str {
        self.op.name()
    }

    #[getter]
    fn is_composite(&self) -> bool {
        matches!(self.op, Op::Call(_))
    }

    #[getter]
    fn operands<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let present = self.of.program.graph()[self.value].args.iter().map(|&arg| self.of.node(arg));
        PyTuple::new(py, by_position(&self.op, present))
    }

    #[getter]
    fn attributes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        attributes(py, &self.op)
    }

    #[getter]
    fn dtype(&self) -> String {
        name_of(self.ty.dtype)
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> Object<'py> {
        tuple(py, self.ty.shape.iter().map(|&dim| size(py, dim)))
    }

    #[getter]
    fn source(&self) -> Option<(&str, &str)> {
        let graph = self.of.program.graph();
        graph.source(graph[self.value].origin).map(|source| (source.name.as_str(), source.op.as_str()))
    }

    #[getter]
    fn backward(&self) -> bool {
        self.of.program.graph()[self.value].origin.backward
    }

    #[getter]
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let tensor = match &self.op {
            Op::Prim(Prim::Const(tensor)) => tensor,
            Op::Weight(weight) => &weight.tensor,
            _ => return Ok(None),
        };
        to_array(py, tensor.clone(), false).map(Some)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.value == other.value && std::ptr::eq(self.of.program.graph(), other.of.program.graph())
    }

    fn __hash__(&self) -> usize {
        self.value.index()
    }

    fn __repr__(&self) -> String {
        format!("<unfuse.Node {}: {} = {}>", self.name().unwrap_or("_"), self.ty, self.op.name())
    }
}

/// A size that is known only when the program runs.
#[pyclass(frozen, eq, hash, module = "unfuse")]
#[derive(PartialEq, Eq, Hash)]
pub struct Size(Dim);

#[pymethods]
impl Size {
    #[getter]
    fn terms<'py>(&self, py: Python<'py>) -> Object<'py> {
        let term = |term: Term| {
            (term.coefficient, tuple(py, term.factors.iter().map(|factor| atom(py, factor)))?).into_bound_py_any(py)
        };
        tuple(py, self.0.terms().into_iter().map(term))
    }

    fn evaluate(&self, sizes: HashMap<String, i64>) -> PyResult<i64> {
        let key = |symbol: &Symbol| Dim::from(symbol.clone()).label();
        let value = self.0.substitute(&|symbol| sizes.get(&key(symbol)).copied().map(Dim::Known));
        let missing = || value.symbols().first().map_or_else(|| value.to_string(), |symbol| key(symbol));
        value.known().ok_or_else(|| PyKeyError::new_err(missing()))
    }

    fn __str__(&self) -> String {
        self.0.label()
    }

    fn __repr__(&self) -> String {
        format!("<unfuse.Size {}>", self.0)
    }
}

fn atom<'py>(py: Python<'py>, atom: &Atom) -> Object<'py> {
    let kind = match atom {
        Atom::Symbol(Symbol::Size(name)) => return ("size", name).into_bound_py_any(py),
        Atom::Symbol(Symbol::Element(name, index)) => return ("element", name, index).into_bound_py_any(py),
        Atom::Div(..) => "div",
        Atom::Mod(..) => "mod",
        Atom::Min(..) => "min",
        Atom::Max(..) => "max",
        Atom::Broadcast(_) => "broadcast",
        Atom::Overflow => "overflow",
    };
    let operands = atom.operands().into_iter().map(|operand| size(py, operand));
    tuple(py, std::iter::once(kind.into_bound_py_any(py)).chain(operands))
}

fn size(py: Python<'_>, dim: Dim) -> Object<'_> {
    dim.known().map_or_else(|| Size(dim).into_bound_py_any(py), |size| size.into_bound_py_any(py))
}

fn tuple<'py>(py: Python<'py>, items: impl Iterator<Item = Object<'py>>) -> Object<'py> {
    Ok(PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
}

/// The operands that are present, with `None` for each that a call leaves out before them.
pub fn by_position<T>(op: &Op, present: impl Iterator<Item = T>) -> Vec<Option<T>> {
    if let Op::Call(call) = op { call.spread(present) } else { present.map(Some).collect() }
}

pub fn attributes<'py>(py: Python<'py>, op: &Op) -> PyResult<Bound<'py, PyDict>> {
    let named = PyDict::new(py);
    op.attributes().iter().try_for_each(|(name, attr)| named.set_item(name, attribute(py, attr)?))?;
    Ok(named)
}

fn attribute<'py>(py: Python<'py>, attr: &Attr) -> Object<'py> {
    match attr {
        Attr::None => Ok(py.None().into_bound(py)),
        Attr::Bool(value) => value.into_bound_py_any(py),
        Attr::Number(Scalar::Int(value)) => value.into_bound_py_any(py),
        Attr::Number(Scalar::Float(value)) => value.into_bound_py_any(py),
        Attr::Size(dim) => size(py, *dim),
        Attr::Text(text) => DType::from_name(text).map_or_else(|| text.clone(), name_of).into_bound_py_any(py),
        Attr::List(items) => tuple(py, items.iter().map(|item| attribute(py, item))),
    }
}

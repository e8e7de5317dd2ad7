//! The classes `Node`, `Region` and `Size`, which show a graph. Their documentation for users is in `unfuse/_native.pyi`.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use unfuse::build::Attr;
use unfuse::graph::{Atom, BoundNode, Dim, Graph, Op, Origin, Prim, Symbol, Term, Value};
use unfuse::{DType, Scalar, Type};

use crate::arrays::{name_of, to_array};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

/// The graph of a program or of one of its regions, with the names of its values. All of its nodes share it.
pub struct Named {
    pub program: unfuse::Program,
    /// For a region, the op that has it and its position there.
    owner: Option<(Op, usize)>,
    names: Vec<Option<String>>,
    regions: HashMap<Value, Vec<Arc<Self>>>,
}

impl Named {
    pub fn new(program: &unfuse::Program) -> Arc<Self> {
        Self::part(program, None, &mut program.value_names_with_regions().into_iter())
    }

    fn part(
        program: &unfuse::Program,
        owner: Option<(Op, usize)>,
        names: &mut impl Iterator<Item = Vec<Option<String>>>,
    ) -> Arc<Self> {
        let own_names = names.next().expect("each graph has its names");
        let mut named = Self { program: program.clone(), owner, names: own_names, regions: HashMap::new() };
        let mut regions: HashMap<_, Vec<_>> = HashMap::new();
        for (value, node) in named.graph().iter() {
            for position in 0..node.op.regions().len() {
                regions.entry(value).or_default().push(Self::part(program, Some((node.op.clone(), position)), names));
            }
        }
        named.regions = regions;
        Arc::new(named)
    }

    fn graph(&self) -> &Graph {
        self.owner.as_ref().map_or(self.program.graph(), |(op, position)| &op.regions()[*position])
    }

    pub fn node(self: &Arc<Self>, value: Value) -> Node {
        let node = &self.graph()[value];
        Node { of: self.clone(), value: Some(value), op: node.op.clone(), ty: node.ty, origin: node.origin }
    }

    pub fn nodes(self: &Arc<Self>) -> Vec<Node> {
        self.graph().iter().map(|(value, _)| self.node(value)).collect()
    }

    pub fn guards(&self) -> Vec<String> {
        self.graph().guards().map(|(guard, _)| guard.to_string()).collect()
    }

    pub fn bound(self: &Arc<Self>, node: &BoundNode) -> Node {
        Node { of: self.clone(), value: node.value, op: node.op.clone(), ty: node.types[0], origin: node.origin }
    }
}

/// One step of a program, and the value that it defines.
#[pyclass(frozen, module = "unfuse")]
pub struct Node {
    of: Arc<Named>,
    /// What a run computes for a branch or a loop has no place in the graph.
    value: Option<Value>,
    op: Op,
    ty: Type,
    origin: Origin,
}

impl Node {
    /// Its place, unless it is the `reshape` through which a run passes a result of a branch or a loop.
    fn own_place(&self) -> Option<Value> {
        self.value.filter(|&value| self.of.graph()[value].op_name() == self.op.name())
    }
}

#[pymethods]
impl Node {
    #[getter]
    fn index(&self) -> Option<usize> {
        self.value.map(Value::index)
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.of.names[self.value?.index()].as_deref()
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
        let Some(value) = self.own_place() else { return Ok(PyTuple::empty(py)) };
        let present = self.of.graph()[value].args.iter().map(|&arg| self.of.node(arg));
        PyTuple::new(py, by_position(&self.op, present))
    }

    #[getter]
    fn regions<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let regions = self.own_place().and_then(|value| self.of.regions.get(&value));
        PyTuple::new(py, regions.cloned().unwrap_or_default().into_iter().map(Region))
    }

    #[getter]
    fn sizes<'py>(&self, py: Python<'py>) -> Object<'py> {
        symbols(py, self.op.sizes())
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
        self.of.program.graph().source(self.origin).map(|source| (source.name.as_str(), source.op.as_str()))
    }

    #[getter]
    fn backward(&self) -> bool {
        self.origin.backward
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
        let same_place = self.value.is_some() && self.value == other.value && Arc::ptr_eq(&self.of, &other.of);
        same_place || std::ptr::eq(self, other)
    }

    fn __hash__(&self) -> usize {
        self.index().unwrap_or_default()
    }

    fn __repr__(&self) -> String {
        format!("<unfuse.Node {}: {} = {}>", self.name().unwrap_or("_"), self.ty, self.op.name())
    }
}

/// A branch of an `if`, or the body of a `loop`.
#[pyclass(frozen, module = "unfuse")]
pub struct Region(Arc<Named>);

#[pymethods]
impl Region {
    #[getter]
    fn nodes(&self) -> Vec<Node> {
        self.0.nodes()
    }

    #[getter]
    fn inputs(&self) -> Vec<Node> {
        self.0.graph().inputs().values().map(|&input| self.0.node(input)).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<Node> {
        self.0.graph().outputs().values().map(|&output| self.0.node(output)).collect()
    }

    #[getter]
    fn guards(&self) -> Vec<String> {
        self.0.guards()
    }

    #[getter]
    fn varying<'py>(&self, py: Python<'py>) -> Object<'py> {
        symbols(py, self.0.graph().varying())
    }

    fn __repr__(&self) -> String {
        format!("<unfuse.Region of {} nodes>", self.0.names.len())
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
        Atom::Symbol(Symbol::Signed(name)) => return ("signed", name).into_bound_py_any(py),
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

fn symbols<'py>(py: Python<'py>, symbols: &[&Symbol]) -> Object<'py> {
    tuple(py, symbols.iter().map(|&symbol| size(py, symbol.into())))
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

//! Running a program on kernels that are written in Python.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;

use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyMapping, PyTuple};
use unfuse::graph::{BoundNode, Dim, Node, Op, Prim, Readable};
use unfuse::{RunOptions, Tensor, Tensors, Type};

use crate::arrays::{dtype_of, name_of, to_array, to_copy, to_tensor};
use crate::graph::{Named, attributes, by_position};
use crate::{Error, raise, released};

type Object<'py> = Bound<'py, PyAny>;

/// The user's kernels: one function for all nodes, or one for each op.
pub struct Kernels<'py> {
    pub given: Object<'py>,
    /// Whether an op without a kernel runs on the reference kernels.
    pub fallback: bool,
}

/// A value of the back end.
#[derive(Clone)]
struct Held<'a, 'py> {
    object: Object<'py>,
    /// The exception that ends the run.
    raised: &'a Cell<Option<PyErr>>,
}

impl Readable for Held<'_, '_> {
    fn to_tensor(&self) -> unfuse::Result<Tensor> {
        to_tensor("a condition or a size", &self.object).map_err(|exception| {
            self.raised.set(Some(exception));
            unfuse::Error::new("its value decides what runs next, so `numpy.asarray` must be able to read it")
        })
    }
}

impl<'py> Kernels<'py> {
    pub fn run(&self, named: &Arc<Named>, inputs: &Tensors, options: RunOptions) -> PyResult<Bound<'py, PyDict>> {
        self.check_coverage(&named.program)?;
        let py = self.given.py();
        let raised = &Cell::new(None);
        let outputs = named.program.interpret_with(inputs, options, |node, operands: &[Held]| {
            let operands: Vec<_> = operands.iter().map(|held| held.object.clone()).collect();
            let results = self.compute(named, node, &operands).map_err(|exception| {
                raised.set(Some(exception));
                unfuse::Error::new(format_args!("in the kernel of {}", node.op.name()))
            })?;
            results.iter().zip(&node.types).try_for_each(|(result, &ty)| check_type(node, result, ty))?;
            Ok(results.into_iter().map(|object| Held { object, raised }).collect())
        });
        match (outputs, raised.take()) {
            (Ok(outputs), _) => outputs.into_iter().map(|(name, held)| (name, held.object)).into_py_dict(py),
            (Err(error), None) => Err(raise(error)),
            (Err(place), Some(exception)) => {
                // Python 3.10 has no notes.
                exception.value(py).call_method1("add_note", (place.to_string(),)).ok();
                Err(exception)
            }
        }
    }

    fn check_coverage(&self, program: &unfuse::Program) -> PyResult<()> {
        let Some(table) = self.given.cast::<PyMapping>().ok().filter(|_| !self.fallback) else { return Ok(()) };
        let ops: BTreeSet<_> = program.graph().all_nodes().flat_map(kernels_of).collect();
        let missing: Vec<_> = ops.into_iter().filter(|op| !table.contains(op).unwrap_or(false)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let help = "lower() turns composites into primitives, and fallback=True runs the rest on unfuse's own kernels";
        Err(Error::new_err(format!("there is no kernel for {}\nhelp: {help}", missing.join(", "))))
    }

    fn compute(&self, named: &Arc<Named>, node: &BoundNode, operands: &[Object<'py>]) -> PyResult<Vec<Object<'py>>> {
        let py = self.given.py();
        py.check_signals()?;
        let mut arguments = by_position(&node.op, operands.iter().cloned());
        let results = match (self.given.cast::<PyMapping>(), &node.op) {
            (Err(_), _) => {
                arguments.insert(0, Some(Bound::new(py, named.bound(node))?.into_any()));
                self.given.call1(PyTuple::new(py, arguments)?)?
            }
            (Ok(table), Op::Prim(Prim::Const(tensor))) => {
                let array = to_array(py, tensor.clone(), false)?;
                if table.contains("const")? { table.get_item("const")?.call1((array,))? } else { array }
            }
            (Ok(table), op) if table.contains(op.name())? => {
                table.get_item(op.name())?.call(PyTuple::new(py, arguments)?, Some(&attributes(py, op)?))?
            }
            (Ok(_), _) => {
                let operands: Vec<_> = operands.iter().map(|x| to_tensor("operand", x)).collect::<PyResult<_>>()?;
                return released(py, || node.evaluate(&operands))?.into_iter().map(|y| to_copy(py, y)).collect();
            }
        };
        let results = if node.types.len() == 1 { vec![results] } else { results.extract()? };
        // NumPy's functions return a scalar where an array has no axes.
        let numpy = py.import("numpy")?;
        let scalar = numpy.getattr("generic")?;
        results
            .into_iter()
            .map(|y| if y.is_instance(&scalar)? { numpy.call_method1("asarray", (y,)) } else { Ok(y) })
            .collect()
    }
}

/// The kernels that a node calls, apart from `const` and those of its regions.
fn kernels_of(node: &Node) -> Vec<&str> {
    match &node.op {
        Op::Input | Op::Weight(_) | Op::Result(_) | Op::Prim(Prim::Const(_)) => vec![],
        Op::If(_) | Op::Size(_) => vec!["reshape"],
        Op::Loop(repeat) => {
            let slice = (repeat.sliced > 0).then_some("slice");
            let concat = (node.results() > repeat.carried).then_some("concat");
            ["reshape"].into_iter().chain(slice).chain(concat).collect()
        }
        _ => vec![node.op_name()],
    }
}

/// Only a NumPy array can be checked. Any other value is the back end's own.
fn check_type(node: &BoundNode, result: &Object, ty: Type) -> unfuse::Result<()> {
    let Ok(array) = result.cast::<PyUntypedArray>() else { return Ok(()) };
    // A size that the kernel itself decides may be anything.
    let fits = |(due, &size): (&Dim, &usize)| due.known().is_none_or(|due| due == size as i64);
    let has_shape = ty.shape.rank() == array.ndim() && ty.shape.iter().zip(array.shape()).all(fits);
    if dtype_of(&array.dtype()) == Some(ty.dtype) && has_shape {
        return Ok(());
    }
    let found = format!("{}{:?}", array.dtype(), array.shape());
    let due = format!("{}{}", name_of(ty.dtype), ty.shape);
    Err(unfuse::Error::new(format_args!("the kernel of {} gives {found}, and must give {due}", node.op.name())))
}

//! What `unfuse._torch` needs: reading PyTorch's graphs, and running programs on its tensors.

use std::collections::HashSet;
use std::path::PathBuf;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyMapping};
use unfuse::{ReadOptions, RunOptions, Tensor};

use crate::arrays::to_tensor;
use crate::program::{Program, interruptible, tensors};
use crate::{dlpack, openmp, raise};

/// Reads the JSON of an exported program.
#[pyfunction]
pub fn from_aten(py: Python, json: &str, tensors: &Bound<PyMapping>) -> PyResult<Program> {
    let tensors = self::tensors(tensors, to_tensor)?;
    Program::made(py, || unfuse::Program::from_aten(json.as_bytes(), &tensors, &ReadOptions::default()))
}

/// Whether there is a rule for a target of PyTorch's.
#[pyfunction]
pub fn reads_aten_op(target: &str) -> bool {
    unfuse::reads_aten_op(target)
}

/// Lets `TorchCall` work on the OpenMP threads of a loaded library, and says whether it has any.
#[pyfunction]
pub fn share_threads_with(library: PathBuf) -> bool {
    openmp::adopt(&library)
}

/// A torch tensor in row-major order. It is copied only if it lies otherwise.
pub fn borrow(name: &str, value: &Bound<PyAny>) -> PyResult<Tensor> {
    let to_capsule = value.py().import("torch.utils.dlpack")?.getattr("to_dlpack")?;
    in_order(name, &value.call_method0("detach")?.call_method0("resolve_neg")?, None, &to_capsule)
}

fn in_order(name: &str, value: &Bound<PyAny>, order: Option<&[usize]>, to_capsule: &Bound<PyAny>) -> PyResult<Tensor> {
    if let Some(tensor) = dlpack::borrow(name, to_capsule.call1((value,))?, order)? {
        return Ok(tensor);
    }
    let moved = order.map_or(Ok(value.clone()), |order| value.call_method1("permute", (order,)))?;
    let copy = moved.call_method1("new_empty", (moved.getattr("shape")?,))?.call_method1("copy_", (moved,))?;
    let tensor = dlpack::borrow(name, to_capsule.call1((copy,))?, None)?;
    tensor.ok_or_else(|| PyTypeError::new_err(format!("input {name:?} cannot be made a contiguous tensor")))
}

/// A program as a function of torch tensors. An order lists a tensor's axes from the outermost in memory.
#[pyclass(frozen, module = "unfuse._native")]
pub struct TorchCall {
    program: unfuse::Program,
    inputs: Vec<(String, Vec<usize>)>,
    output_orders: Vec<Vec<usize>>,
    to_capsule: Py<PyAny>,
    from_capsule: Py<PyAny>,
}

#[pymethods]
impl TorchCall {
    #[new]
    fn new(
        py: Python,
        program: &Program,
        input_orders: Vec<Vec<usize>>,
        output_orders: Vec<Vec<usize>>,
    ) -> PyResult<Self> {
        let program = program.program.clone();
        for (values, orders) in [(program.inputs(), &input_orders), (program.outputs(), &output_orders)] {
            let fits = |((_, ty), order): (&(_, unfuse::Type), &Vec<usize>)| {
                order.len() == ty.shape.rank() && (0..order.len()).all(|axis| order.contains(&axis))
            };
            if values.len() != orders.len() || !values.iter().zip(orders).all(fits) {
                return Err(PyValueError::new_err("each input and each output needs an order of its axes"));
            }
        }
        let inputs = program.inputs().iter().map(|(name, _)| (*name).to_owned()).zip(input_orders).collect();
        let dlpack = py.import("torch.utils.dlpack")?;
        let to_capsule = dlpack.getattr("to_dlpack")?.unbind();
        Ok(Self { program, inputs, output_orders, to_capsule, from_capsule: dlpack.getattr("from_dlpack")?.unbind() })
    }

    /// Takes tensors and numbers, and gives new tensors.
    fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
        seed: u64,
        threads: usize,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let tensor = |(value, (name, order)): (&Bound<PyAny>, &(String, Vec<usize>))| match value {
            _ if value.is_instance_of::<PyInt>() => value.extract::<i64>().map(Tensor::scalar),
            _ if value.is_instance_of::<PyFloat>() => value.extract::<f64>().map(Tensor::scalar),
            _ => in_order(name, value, Some(order), self.to_capsule.bind(py)),
        };
        let inputs = inputs.iter().zip(&self.inputs).map(tensor).collect::<PyResult<Vec<_>>>()?;
        let options = RunOptions { seed: Some(seed), threads: Some(threads), fused: false };
        let outputs = interruptible(py, |should_stop| {
            openmp::with_its_threads(|| self.program.call_interruptible(&inputs, options, should_stop))
        })?;
        // The executor gives each result fresh memory, which only equal outputs share.
        let mut seen = HashSet::with_capacity(outputs.len());
        let lent = |(output, order): (Tensor, &Vec<usize>)| {
            let own = match seen.insert(output.bytes().as_ptr()) {
                true => output,
                false => Tensor::from_bytes(output.dtype(), output.shape(), output.bytes().to_vec()).map_err(raise)?,
            };
            self.from_capsule.bind(py).call1((dlpack::lend(py, own, order)?,))
        };
        outputs.into_iter().zip(&self.output_orders).map(lent).collect()
    }
}

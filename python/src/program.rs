//! The class `Program`. Its documentation for users is in `unfuse/_native.pyi`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMapping, PyString, PyTuple};
use unfuse::build::Dim;
use unfuse::{AgainstOptions, CheckOptions, GradOptions, ReadOptions, RunOptions, Sizes, Tensor, Tensors, Type};

use crate::arrays::{borrow, name_of, to_array, to_copy, to_tensor};
use crate::graph::{Named, Node};
use crate::interpret::Kernels;
use crate::released;
use crate::signals::Signals;
use crate::target::Target;

/// A notebook draws a program of up to this many operations, and shows a larger one as text.
const MAX_DRAWN: usize = 300;

type Dims = Option<BTreeMap<String, usize>>;
type Shapes = Option<BTreeMap<String, Vec<usize>>>;
type Values<'a, 'py> = Option<&'a Bound<'py, PyMapping>>;

/// A tensor program. It never changes: each pass returns a new one.
#[pyclass(frozen, module = "unfuse")]
pub struct Program {
    pub program: unfuse::Program,
    output_names: Vec<Py<PyString>>,
    /// It is filled without letting go of the GIL, so no fork finds it locked.
    named: OnceLock<Arc<Named>>,
}

impl Program {
    pub fn made(py: Python, make: impl FnOnce() -> unfuse::Result<unfuse::Program> + Send) -> PyResult<Self> {
        let program = released(py, make)?;
        let output_names = program.outputs().iter().map(|(name, _)| PyString::new(py, name).unbind()).collect();
        Ok(Self { program, output_names, named: OnceLock::new() })
    }

    fn named(&self) -> &Arc<Named> {
        self.named.get_or_init(|| Named::new(&self.program))
    }
}

fn sizes(dims: Dims, shapes: Shapes, values: Values) -> PyResult<Sizes> {
    let values = values.map(|values| tensors(values, to_tensor)).transpose()?;
    let sizes = dims.into_iter().flatten().fold(Sizes::default(), |sizes, (name, size)| sizes.dim(name, size));
    let sizes = shapes.into_iter().flatten().fold(sizes, |sizes, (name, shape)| sizes.shape(name, &shape));
    Ok(values.into_iter().flatten().fold(sizes, |sizes, (name, value)| sizes.value(name, value)))
}

pub fn tensors(named: &Bound<PyMapping>, read: fn(&str, &Bound<PyAny>) -> PyResult<Tensor>) -> PyResult<Tensors> {
    let tensor = |item: Bound<PyAny>| {
        let (name, value): (String, Bound<PyAny>) = item.extract()?;
        read(&name, &value).map(|tensor| (name, tensor))
    };
    named.items()?.iter().map(tensor).collect()
}

fn arrays(py: Python<'_>, tensors: Tensors) -> PyResult<Bound<'_, PyDict>> {
    let arrays = PyDict::new(py);
    tensors.into_iter().try_for_each(|(name, tensor)| arrays.set_item(name, to_copy(py, tensor)?))?;
    Ok(arrays)
}

/// Reads a `.safetensors` file.
#[pyfunction]
pub fn load_tensors(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyDict>> {
    arrays(py, released(py, || unfuse::load_tensors(path))?)
}

/// Writes a `.safetensors` file.
#[pyfunction]
pub fn save_tensors(arrays: &Bound<PyMapping>, path: PathBuf) -> PyResult<()> {
    let tensors = tensors(arrays, to_tensor)?;
    released(arrays.py(), || unfuse::save_tensors(&tensors, path))
}

/// `{name: (dtype, shape)}`, with a dynamic size as a string.
fn signature<'py>(py: Python<'py>, values: Vec<(&str, Type)>) -> PyResult<Bound<'py, PyDict>> {
    let size = |dim: &Dim| match dim.known() {
        Some(size) => size.into_pyobject(py).map_or_else(|never| match never {}, Bound::into_any),
        None => PyString::new(py, &dim.label()).into_any(),
    };
    let named = PyDict::new(py);
    for (name, ty) in values {
        named.set_item(name, (name_of(ty.dtype), PyTuple::new(py, ty.shape.iter().map(size))?))?;
    }
    Ok(named)
}

fn shared(bytes: &Bound<PyBytes>) -> bytes::Bytes {
    bytes::Bytes::from_owner(pyo3::pybacked::PyBackedBytes::from(bytes.clone()))
}

/// Reads what `Program.__reduce__` gave. Pickles name this function.
#[pyfunction]
pub fn unpickle(py: Python, state: &Bound<PyBytes>) -> PyResult<Program> {
    let state = shared(state);
    Program::made(py, || unfuse::Program::from_bytes(state))
}

/// Reads a file, or the bytes of an ONNX model.
#[pyfunction]
pub fn load(
    py: Python,
    source: &Bound<PyAny>,
    keep: Vec<String>,
    dims: Dims,
    shapes: Shapes,
    values: Values,
) -> PyResult<Program> {
    let options = ReadOptions { sizes: sizes(dims, shapes, values)?, keep };
    if let Ok(model) = source.cast::<PyBytes>() {
        let model = shared(model);
        return Program::made(py, || unfuse::Program::from_onnx(model, &options));
    }
    let path: PathBuf = source.extract()?;
    Program::made(py, || unfuse::Program::load_with(path, &options))
}

/// Reads the text form.
#[pyfunction]
pub fn parse(py: Python, text: &str) -> PyResult<Program> {
    Program::made(py, || unfuse::Program::parse(text))
}

#[pymethods]
impl Program {
    /// The dtype and shape of each input.
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        signature(py, self.program.inputs())
    }

    /// The dtype and shape of each output.
    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        signature(py, self.program.outputs())
    }

    /// Its nodes, each after its operands.
    #[getter]
    fn nodes(&self) -> Vec<Node> {
        self.named().nodes()
    }

    /// The node of each output.
    #[getter]
    fn output_nodes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let outputs = self.program.graph().outputs().iter().map(|(name, &output)| (name, self.named().node(output)));
        pyo3::types::IntoPyDict::into_py_dict(outputs, py)
    }

    /// What must hold between the sizes of a run.
    #[getter]
    fn guards(&self) -> Vec<String> {
        self.named().guards()
    }

    /// Runs it as it is on kernels of your own.
    #[pyo3(signature = (inputs, kernels, *, seed = None, fallback = false))]
    fn interpret<'py>(
        &self,
        inputs: &Bound<'py, PyMapping>,
        kernels: Bound<'py, PyAny>,
        seed: Option<u64>,
        fallback: bool,
    ) -> PyResult<Bound<'py, PyDict>> {
        let options = RunOptions { seed, ..RunOptions::default() };
        Kernels { given: kernels, fallback }.run(self.named(), &tensors(inputs, to_tensor)?, options)
    }

    /// The same program, which also returns every value by its name in the text form.
    fn with_all_values(&self, py: Python) -> PyResult<Self> {
        Self::made(py, || self.program.with_all_values())
    }

    /// Names the first wrong value among those that a back end computed.
    #[pyo3(signature = (inputs, values, *, seed = None, case = None))]
    fn check_against(
        &self,
        inputs: &Bound<PyMapping>,
        values: &Bound<PyMapping>,
        seed: Option<u64>,
        case: Option<PathBuf>,
    ) -> PyResult<usize> {
        let given = tensors(inputs, to_tensor)?;
        let theirs = tensors(values, to_tensor)?;
        let options = AgainstOptions { seed, case };
        interruptible(inputs.py(), |should_stop| {
            self.program.check_against_interruptible(&given, &theirs, &options, should_stop)
        })
    }

    /// Adds the gradients of the outputs `of` for the inputs and weights `wrt`; by default, all floats.
    #[pyo3(signature = (wrt = Vec::new(), of = Vec::new()))]
    fn grad(&self, py: Python, wrt: Vec<String>, of: Vec<String>) -> PyResult<Self> {
        Self::made(py, || self.program.grad(&GradOptions { wrt, of }))
    }

    /// Fixes dynamic sizes by their names, or the shapes or the values of inputs.
    #[pyo3(signature = (dims = None, shapes = None, values = None))]
    fn specialize(&self, py: Python, dims: Dims, shapes: Shapes, values: Values) -> PyResult<Self> {
        let sizes = sizes(dims, shapes, values)?;
        Self::made(py, || self.program.specialize(&sizes))
    }

    /// Fixes sizes, turns the composites that are not kept into primitives, and simplifies.
    #[pyo3(signature = (keep = Vec::new(), dims = None, shapes = None, *, values = None, simplify = true))]
    fn lower(
        &self,
        py: Python,
        keep: Vec<String>,
        dims: Dims,
        shapes: Shapes,
        values: Values,
        simplify: bool,
    ) -> PyResult<Self> {
        let sizes = sizes(dims, shapes, values)?;
        let target = unfuse::Target::default().keeping(&keep);
        Self::made(py, || self.program.specialize(&sizes)?.lower_with(&target, simplify))
    }

    /// Lowers it to what a target has.
    #[pyo3(signature = (target, *, simplify = true))]
    fn lower_to(&self, py: Python, target: &Target, simplify: bool) -> PyResult<Self> {
        Self::made(py, || self.program.lower_with(&target.0, simplify))
    }

    /// Makes its weights constants, and folds what depends on them alone.
    fn freeze(&self, py: Python) -> PyResult<Self> {
        Self::made(py, || self.program.freeze())
    }

    /// The program with its weights as further inputs, and their values.
    fn split_weights<'py>(&self, py: Python<'py>) -> PyResult<(Self, Bound<'py, PyDict>)> {
        let (program, weights) = released(py, || self.program.split_weights())?;
        Ok((Self::made(py, || Ok(program))?, arrays(py, weights)?))
    }

    /// Runs it on arrays by name, and returns new arrays by name.
    #[pyo3(signature = (inputs, *, seed = None, threads = None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyMapping>,
        seed: Option<u64>,
        threads: Option<usize>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let inputs = tensors(inputs, borrow)?;
        let options = RunOptions { seed, threads, fused: false };
        let outputs = interruptible(py, |should_stop| {
            self.program.call_interruptible(&self.program.arrange(&inputs)?, options, should_stop)
        })?;
        // The executor gives each result fresh memory, which only equal outputs share.
        let arrays = PyDict::new(py);
        let mut seen = HashSet::with_capacity(outputs.len());
        for (name, output) in self.output_names.iter().zip(outputs) {
            let is_first = seen.insert(output.bytes().as_ptr());
            arrays.set_item(name, if is_first { to_array(py, output, true)? } else { to_copy(py, output)? })?;
        }
        Ok(arrays)
    }

    /// Compares its lowering with the fused kernels, and returns a report. A difference raises `Error`.
    #[pyo3(signature = (inputs = None, *, grad = false, seed = 0))]
    fn check(&self, py: Python, inputs: Option<&Bound<PyMapping>>, grad: bool, seed: u64) -> PyResult<String> {
        let inputs = inputs.map(|inputs| tensors(inputs, to_tensor)).transpose()?;
        let grad = grad.then(GradOptions::default);
        let options = CheckOptions { inputs, grad, seed, ..CheckOptions::default() };
        interruptible(py, |should_stop| Ok(self.program.check_interruptible(&options, should_stop)?.to_string()))
    }

    /// Writes it as it is, in the format that the suffix names.
    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        released(py, || self.program.save(path))
    }

    /// Its StableHLO module, as text.
    fn to_stablehlo(&self, py: Python) -> PyResult<String> {
        released(py, || self.program.to_stablehlo())
    }

    /// How many operations of each kind it has, most first.
    fn op_counts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        pyo3::types::IntoPyDict::into_py_dict(self.program.op_counts(), py)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyBytes>,))> {
        let state = released(py, || self.program.to_bytes())?;
        Ok((py.import("unfuse._native")?.getattr("unpickle")?, (PyBytes::new(py, &state),)))
    }

    /// It never changes, so it is its own copy.
    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(this: Py<Self>, _memo: &Bound<PyAny>) -> Py<Self> {
        this
    }

    fn __str__(&self, py: Python) -> String {
        py.detach(|| self.program.to_string())
    }

    fn __repr__(&self) -> String {
        let [inputs, outputs] = [self.program.inputs(), self.program.outputs()]
            .map(|values| values.iter().map(|(name, ty)| format!("{name}: {ty}")).collect::<Vec<_>>().join(", "));
        format!(
            "<unfuse.Program ({inputs}) -> ({outputs}), {} operations>",
            self.program.op_counts().values().sum::<usize>()
        )
    }

    fn _repr_svg_(&self, py: Python) -> Option<String> {
        (self.program.op_counts().values().sum::<usize>() <= MAX_DRAWN).then(|| py.detach(|| self.program.to_svg()))
    }
}

/// Works without the GIL, and runs Python's signal handlers whenever the work asks whether to stop.
pub fn interruptible<T: Send>(
    py: Python,
    work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> unfuse::Result<T> + Send,
) -> PyResult<T> {
    let signals = Signals::default();
    let outcome = released(py, || work(&|| signals.have_raised()));
    signals.into_result().and(outcome)
}

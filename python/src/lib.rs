//! The native half of the Python package: `unfuse::Program`, method for method. All real work runs without the GIL.

mod arrays;
mod dlpack;
mod graph;
mod interpret;
mod openmp;
mod program;
mod signals;
mod target;
mod torch;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pyo3::create_exception!(unfuse, Error, PyException, "A bad model, bad data or a failed check.");

/// Runs work with the GIL released. Its error becomes an `unfuse.Error` with the same text.
fn released<T: Send>(py: Python, work: impl FnOnce() -> unfuse::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(raise)
}

fn raise(error: unfuse::Error) -> PyErr {
    Error::new_err(error.to_string())
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::Error;
    #[pymodule_export]
    use super::graph::{Node, Region, Size};
    #[pymodule_export]
    use super::program::{Program, load, load_tensors, parse, save_tensors, unpickle};
    #[pymodule_export]
    use super::target::Target;
    #[pymodule_export]
    use super::torch::{TorchCall, from_aten, reads_aten_op, share_threads_with};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `lower` command, and returns its exit status.
    #[pyfunction]
    fn main(py: Python, args: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| unfuse::cli::main(args))
    }
}

//! The class `Target`. Its documentation for users is in `unfuse/_native.pyi`.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::released;

/// What a back end has: its ops, dtypes and ranks.
#[pyclass(frozen, module = "unfuse")]
pub struct Target(pub unfuse::Target);

#[pymethods]
impl Target {
    /// Reads a `.toml` file.
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        released(py, || unfuse::Target::load(path)).map(Self)
    }

    /// Reads the text of such a file.
    #[staticmethod]
    fn parse(py: Python, text: &str) -> PyResult<Self> {
        released(py, || unfuse::Target::parse(text)).map(Self)
    }

    /// The same target, which also has these composites.
    fn keeping(&self, composites: Vec<String>) -> Self {
        Self(self.0.clone().keeping(&composites))
    }
}

//! The fast executor of primitive graphs.

use std::sync::Arc;

use crate::{Result, Tensor, ir::Graph};

/// Runs on the plain evaluator: the fast path is not built yet.
pub struct Executable(Arc<Graph>);

impl Executable {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self(graph)
    }

    pub fn prepare(&self, inputs: &[Tensor], _threads: Option<usize>) -> Result<()> {
        self.0.bind(inputs).map(drop)
    }

    pub fn run(&self, inputs: &[Tensor], seed: u64, _threads: Option<usize>) -> Result<Vec<Tensor>> {
        crate::check::Reference { seed, ..Default::default() }.run(&self.0, inputs)
    }
}

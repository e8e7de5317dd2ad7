//! The fast executor of graphs of primitives. `docs/executor.md` describes its design.
//!
//! For each binding of the symbols, `translate` turns the graph into steps over buffers, `schedule` fuses those and
//! compiles them to `row` programs, and `placement` gives them memory. What has no row program is a `routine`.
//!
//! Results never depend on the number of threads: a plan fixes the tasks, and how their sums combine.

mod formula;
mod layout;
mod memory;
mod number;
mod placement;
mod plan;
mod precompute;
mod routine;
mod row;
mod schedule;
mod step;
#[cfg(test)]
mod tests;
mod threads;
mod translate;

use std::sync::{Arc, Mutex, PoisonError};

use pulp::Arch;

use self::memory::Pool;
use self::plan::Plan;
use self::translate::PackedWeights;
use crate::error::Result;
use crate::ir::Graph;
use crate::shape::Bindings;
use crate::tensor::Tensor;

/// How many plans an executable keeps.
const MAX_PLANS: usize = 32;

/// A graph of primitives, with the plans and the memory that its runs have needed so far.
pub struct Executable {
    graph: Arc<Graph>,
    backend: Backend,
    cache: Mutex<Cache>,
    pool: Arc<Pool>,
}

#[derive(Default)]
struct Cache {
    /// The most recently used is last.
    plans: Vec<(Bindings, Arc<Plan>)>,
    weights: PackedWeights,
}

/// How row programs run.
#[derive(Clone, Copy, Debug)]
struct Backend {
    arch: Arch,
    /// Whether they are compiled to machine code, where that is possible.
    jit: bool,
}

impl Executable {
    /// Plans nothing yet. With `UNFUSE_JIT=0` in the environment, it will never make executable pages.
    pub fn new(graph: Arc<Graph>) -> Self {
        let jit = std::env::var_os("UNFUSE_JIT").is_none_or(|value| value != "0");
        Self::on(graph, Backend { arch: Arch::new(), jit })
    }

    fn on(graph: Arc<Graph>, backend: Backend) -> Self {
        Self { graph, backend, cache: Mutex::default(), pool: Arc::default() }
    }

    /// Plans for inputs like these, so that the first run need not.
    pub fn prepare(&self, inputs: &[Tensor], threads: Option<usize>) -> Result<()> {
        self.plan(inputs, thread_count(threads)).map(drop)
    }

    /// Computes the outputs from the inputs, both in the graph's order, on every core unless `threads` says fewer.
    pub fn run(&self, inputs: &[Tensor], seed: u64, threads: Option<usize>) -> Result<Vec<Tensor>> {
        let threads = thread_count(threads);
        self.plan(inputs, threads)?.run(&self.graph, inputs, seed, threads, &self.pool)
    }

    fn plan(&self, inputs: &[Tensor], threads: usize) -> Result<Arc<Plan>> {
        let bindings = self.graph.bind(inputs)?;
        let Cache { plans, weights } = &mut *self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        match plans.iter().rposition(|(planned, _)| *planned == bindings) {
            Some(position) => plans[position..].rotate_left(1),
            None => {
                let mut steps = translate::translate(&self.graph, &bindings, self.backend.arch, weights, threads)?;
                precompute::precompute(&self.graph, &mut steps, self.backend, threads)?;
                plans.push((bindings, Arc::new(Plan::new(steps, self.backend)?)));
                plans.drain(..plans.len().saturating_sub(MAX_PLANS));
            }
        }
        Ok(plans[plans.len() - 1].1.clone())
    }
}

fn thread_count(asked: Option<usize>) -> usize {
    asked.unwrap_or(usize::MAX).clamp(1, *threads::CORES)
}

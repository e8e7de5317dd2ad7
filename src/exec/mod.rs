//! The fast executor of graphs of primitives. `docs/executor.md` describes its design.
//!
//! For each binding of the symbols, `translate` turns the graph into steps over buffers, `schedule` fuses those and
//! compiles them to `row` programs, and `placement` gives them memory. What has no row program is a `routine`.
//!
//! Results never depend on the number of threads: a plan fixes the tasks, and how their sums combine.
//!
//! It trusts nothing: it takes only a graph that it has verified, and `bounds` checks each step against its buffers.

mod bounds;
mod buffer;
mod context;
mod formula;
mod layout;
mod memory;
mod number;
mod placement;
mod plan;
mod pool;
mod precompute;
mod routine;
mod row;
mod schedule;
mod step;
#[cfg(test)]
mod tests;
mod threads;
mod translate;

use std::sync::{Arc, Mutex};

use pulp::Arch;

use self::context::Settings;
pub use self::context::ShouldStop;
use self::plan::Plan;
use self::pool::Pool;
use self::row::Backend;
use self::translate::{Situation, WeightCache};
use crate::error::{Error, Result};
use crate::ir::{Graph, Origin};
use crate::process::fork;
use crate::shape::Guard;
use crate::tensor::Tensor;

/// How many plans an executable keeps.
const MAX_PLANS: usize = 32;

/// A graph of primitives, with the plans and the memory that its runs have needed so far.
pub struct Executable {
    graph: Arc<Graph>,
    /// What its primitives need of the sizes, beyond the graph's own guards. Or else why it is malformed.
    further_guards: Result<Vec<(Guard, Origin)>>,
    backend: Backend,
    cache: Mutex<Cache>,
    pool: Arc<Pool>,
}

#[derive(Default)]
struct Cache {
    /// The most recently used is last.
    plans: Vec<(Situation, Arc<Plan>)>,
    weights: WeightCache,
}

impl Executable {
    /// Verifies the graph, and plans nothing yet: a malformed one fails its runs. With `UNFUSE_JIT=0` in the
    /// environment, it will never make executable pages.
    pub fn new(graph: Arc<Graph>) -> Self {
        let jit = std::env::var_os("UNFUSE_JIT").is_none_or(|value| value != "0");
        Self::on(graph, Backend { arch: Arch::new(), jit })
    }

    fn on(graph: Arc<Graph>, backend: Backend) -> Self {
        let further_guards = graph.verify_and_find_guards();
        Self { graph, further_guards, backend, cache: Mutex::default(), pool: Arc::default() }
    }

    /// Plans for inputs like these, so that the first run need not.
    pub fn prepare(&self, inputs: &[Tensor], threads: Option<usize>) -> Result<()> {
        self.plan(inputs, false, threads::available(threads)).map(drop)
    }

    /// Computes the outputs from the inputs, both in the graph's order, on every core unless `threads` says fewer.
    pub fn run(&self, inputs: &[Tensor], seed: u64, threads: Option<usize>) -> Result<Vec<Tensor>> {
        self.run_until(inputs, seed, threads, &|| false)
    }

    /// The same, but that it fails once `should_stop` says so.
    pub fn run_until(
        &self,
        inputs: &[Tensor],
        seed: u64,
        threads: Option<usize>,
        should_stop: ShouldStop,
    ) -> Result<Vec<Tensor>> {
        let settings = Settings { seed, threads: threads::available(threads), should_stop };
        let run = |masks_padding| {
            self.plan(inputs, masks_padding, settings.threads)?.run(&self.graph, inputs, settings, &self.pool)
        };
        let mut outputs = run(false)?;
        let sentinel = if outputs.len() > self.graph.outputs().len() { outputs.pop() } else { None };
        if sentinel.is_none_or(|sentinel| sentinel.is_finite()) {
            return Ok(outputs);
        }
        drop(outputs);
        run(true)
    }

    fn plan(&self, inputs: &[Tensor], masks_padding: bool, threads: usize) -> Result<Arc<Plan>> {
        let situation = Situation { bindings: self.graph.bind(inputs)?, masks_padding };
        fork::with_lock(&self.cache, |Cache { plans, weights }| {
            match plans.iter().rposition(|(planned, _)| *planned == situation) {
                Some(position) => plans[position..].rotate_left(1),
                None => {
                    let plan = self.make_plan(&situation, weights, threads)?;
                    plans.push((situation, Arc::new(plan)));
                    plans.drain(..plans.len().saturating_sub(MAX_PLANS));
                }
            }
            Ok(plans[plans.len() - 1].1.clone())
        })
    }

    fn make_plan(&self, situation: &Situation, weights: &mut WeightCache, threads: usize) -> Result<Plan> {
        let further_guards = self.further_guards.as_ref().map_err(Error::clone)?;
        self.graph.check_guards(further_guards.iter().copied(), &situation.bindings)?;
        let mut steps = translate::translate(&self.graph, situation, self.backend.arch, weights, threads)?;
        precompute::precompute(&self.graph, &mut steps, self.backend, threads)?;
        Plan::new(steps, self.backend)
    }
}

//! The fast executor of graphs of primitives. `docs/executor.md` describes its design.
//!
//! For each binding of the symbols, `translate` turns the graph into steps over buffers, `schedule` fuses those and
//! compiles them to `row` programs, and `placement` gives them memory. What has no row program is a `routine`.
//!
//! A graph with branches, loops or computed sizes runs as a `sequence` of such straight-line segments.
//!
//! Results never depend on the number of threads: a plan fixes the tasks, and how their sums combine.
//!
//! It trusts nothing: it takes only a graph that it has verified, and `bounds` checks each step against its buffers.

mod bounds;
mod buffer;
mod context;
mod cut;
mod fold;
mod formula;
mod layout;
mod levels;
mod memory;
mod number;
mod placement;
mod plan;
mod pool;
mod precompute;
mod repeat;
mod routine;
mod row;
mod scaled;
mod schedule;
mod segment;
mod sequence;
mod stacks;
mod step;
#[cfg(test)]
mod tests;
mod threads;
mod translate;

use std::sync::{Arc, OnceLock};

use pulp::Arch;

use self::context::Settings;
pub use self::context::ShouldStop;
use self::pool::Pool;
use self::row::{Backend, Kernels};
use self::segment::Segment;
use self::sequence::Sequence;
use self::translate::Situation;
use crate::error::{Error, Result};
use crate::ir::Graph;
use crate::process::fork;
use crate::tensor::Tensor;
pub use threads::{Crew, with_crew};

/// A graph of primitives, with the plans and the memory that its runs have needed so far.
pub struct Executable {
    graph: Arc<Graph>,
    code: Code,
    pool: Arc<Pool>,
}

enum Code {
    Straight(Segment),
    /// It is cut into segments at its first run.
    Flow(OnceLock<Result<Sequence>>, Kernels),
}

impl Executable {
    /// Plans nothing yet: a malformed graph fails its runs. With `UNFUSE_JIT=0` in the environment, it will never make
    /// executable pages.
    pub fn new(graph: Arc<Graph>) -> Self {
        let jit = std::env::var_os("UNFUSE_JIT").is_none_or(|value| value != "0");
        Self::on(graph, Backend { arch: Arch::new(), jit })
    }

    fn on(graph: Arc<Graph>, backend: Backend) -> Self {
        let graph = scaled::in_integers(graph);
        let kernels = Kernels::new(backend);
        let code = match graph.has_flow() || !cut::parities(&graph, &cut::constants(&graph)).is_empty() {
            true => Code::Flow(OnceLock::new(), kernels),
            false => Code::Straight(Segment::new(graph.clone(), None, &kernels)),
        };
        Self { graph, code, pool: Arc::default() }
    }

    /// Plans for inputs like these, so that the first run need not. What follows a branch, a loop or a computed size is
    /// planned when a run gets there.
    pub fn prepare(&self, inputs: &[Tensor], threads: Option<usize>) -> Result<()> {
        let situation = Situation { bindings: self.graph.bind(inputs)?, masks_padding: false };
        let threads = threads::available(threads);
        match &self.code {
            Code::Straight(segment) => segment.plan(&situation, threads).map(drop),
            Code::Flow(sequence, kernels) => self.sequence(sequence, kernels, threads).map(drop),
        }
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
        let settings = Settings { seed, salt: 0, threads: threads::available(threads), should_stop };
        let bindings = self.graph.bind(inputs)?;
        match &self.code {
            Code::Straight(segment) => segment.run(inputs, bindings, settings, &self.pool),
            Code::Flow(sequence, kernels) => {
                self.sequence(sequence, kernels, settings.threads)?.run(inputs.to_vec(), bindings, settings, &self.pool)
            }
        }
    }

    fn sequence<'a>(
        &self,
        sequence: &'a OnceLock<Result<Sequence>>,
        kernels: &Kernels,
        threads: usize,
    ) -> Result<&'a Sequence> {
        let cut = || {
            self.graph.verify()?;
            Sequence::new(self.graph.clone(), kernels).inspect(|sequence| sequence.fold_largest(threads))
        };
        fork::get_or_init(sequence, cut).as_ref().map_err(Error::clone)
    }
}

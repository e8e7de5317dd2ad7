//! Running a program. It is lowered at its first run, and planned once for each set of sizes.

use std::sync::{Arc, Mutex, OnceLock};

use super::Program;
use crate::check::Reference;
use crate::error::{Result, ensure};
use crate::exec::{Executable, ShouldStop};
use crate::ir::{Graph, Op};
use crate::process::{StandardFloatMode, fork};
use crate::shape::Bindings;
use crate::tensor::{Tensor, Tensors};
use crate::{decomp, simplify};

/// How to run a program.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunOptions {
    /// One seed always gives the same random numbers. Without one, each run draws afresh.
    pub seed: Option<u64>,
    /// How many threads to use; by default, one for each core. Results do not depend on it.
    pub threads: Option<usize>,
    /// Run composites on their slow and exact reference kernels, and do not lower them. One of your own without a
    /// kernel runs as its decomposition.
    pub fused: bool,
}

impl RunOptions {
    pub(super) fn seed_of_run(self) -> u64 {
        // Forked children all inherit the generator's state.
        self.seed.unwrap_or_else(|| fastrand::u64(..) ^ fork::lineage())
    }
}

#[derive(Default)]
pub struct Runner {
    general: OnceLock<Result<Executable>>,
    /// For an op that must be unrolled: the program at the sizes of the last run.
    unrolled: Mutex<Option<(Bindings, Arc<Executable>)>>,
}

impl Program {
    /// Runs it on inputs given by name, and returns the outputs by name.
    ///
    /// ```
    /// use unfuse::{Program, Tensor, Tensors};
    ///
    /// let program = Program::parse("fn main(x: f32[n]) { y = relu6(x) return y }")?;
    /// let outputs = program.run(&Tensors::from([("x".into(), Tensor::new(&[3], vec![-1f32, 2.0, 9.0]))]))?;
    /// assert_eq!(outputs["y"].as_slice::<f32>(), [0.0, 2.0, 6.0]);
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn run(&self, inputs: &Tensors) -> Result<Tensors> {
        self.run_with(inputs, RunOptions::default())
    }

    /// Runs it with a seed, a number of threads, or on the fused kernels.
    pub fn run_with(&self, inputs: &Tensors, options: RunOptions) -> Result<Tensors> {
        let outputs = self.call(&self.arrange(inputs)?, options)?;
        Ok(self.graph.outputs().keys().cloned().zip(outputs).collect())
    }

    /// Runs it on inputs in the order of [`Self::inputs`], and returns those of [`Self::outputs`].
    pub fn call(&self, inputs: &[Tensor], options: RunOptions) -> Result<Vec<Tensor>> {
        self.call_interruptible(inputs, options, &|| false)
    }

    /// As [`Self::call`], but fails with "the run was interrupted" once `should_stop` says so.
    ///
    /// The calling thread asks before each of its tasks, which may be every microsecond. It does not ask while it
    /// lowers and plans, and on the fused kernels only between the steps of a loop. The program can be run again afterwards.
    ///
    /// ```
    /// use std::time::{Duration, Instant};
    /// use unfuse::{Program, RunOptions, Tensor};
    ///
    /// let program = Program::parse("fn main(x: f32[]) { y = exp(x) return y }")?;
    /// let deadline = Instant::now() + Duration::from_secs(3600);
    /// program.call_interruptible(&[Tensor::scalar(0f32)], RunOptions::default(), &|| Instant::now() > deadline)?;
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn call_interruptible(
        &self,
        inputs: &[Tensor],
        options: RunOptions,
        should_stop: ShouldStop,
    ) -> Result<Vec<Tensor>> {
        let _mode = StandardFloatMode::enter();
        let seed = options.seed_of_run();
        match options.fused {
            true => Reference { seed, ..Reference::default() }.run_until(&self.graph, inputs, &unless(should_stop)),
            false => self
                .with_executable(inputs, |executable| executable.run_until(inputs, seed, options.threads, should_stop)),
        }
        .map_err(|error| self.blame(error))
    }

    /// Does ahead of time all that a first run on inputs like these would do before it computes.
    pub fn prepare(&self, inputs: &[Tensor], options: RunOptions) -> Result<()> {
        let _mode = StandardFloatMode::enter();
        self.with_executable(inputs, |executable| executable.prepare(inputs, options.threads))
            .map_err(|error| self.blame(error))
    }

    /// Named inputs in the order that [`Self::call`] takes.
    pub fn arrange(&self, inputs: &Tensors) -> Result<Vec<Tensor>> {
        self.graph.arrange(inputs).map_err(|error| self.blame(error))
    }

    fn with_executable<T>(&self, inputs: &[Tensor], action: impl FnOnce(&Executable) -> Result<T>) -> Result<T> {
        match fork::get_or_init(&self.runner.general, || compile(self.graph.clone())) {
            Ok(executable) => action(executable),
            Err(error) if error.needs().is_empty() => Err(error.clone()),
            Err(_) => action(&*self.unrolled(self.graph.bind(inputs)?)?),
        }
    }

    fn unrolled(&self, bindings: Bindings) -> Result<Arc<Executable>> {
        fork::with_lock(&self.runner.unrolled, |last| {
            if let Some((_, executable)) = last.as_ref().filter(|(sizes, _)| *sizes == bindings) {
                return Ok(executable.clone());
            }
            let executable = Arc::new(compile(Arc::new(self.graph.specialize(&bindings)?))?);
            *last = Some((bindings, executable.clone()));
            Ok(executable)
        })
    }
}

/// Fails once `should_stop` says so.
pub(super) fn unless(should_stop: ShouldStop) -> impl Fn() -> Result<()> {
    move || {
        ensure!(!should_stop(), "the run was interrupted");
        Ok(())
    }
}

fn compile(graph: Arc<Graph>) -> Result<Executable> {
    let lowered = graph.all_nodes().all(|node| !matches!(node.op, Op::Call(_)));
    Ok(Executable::new(if lowered { graph } else { Arc::new(simplify::simplify(&decomp::decompose(&graph, &[])?)?) }))
}

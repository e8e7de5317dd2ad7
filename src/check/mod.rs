//! Checking a lowering: its values against the fused kernels, and its gradients against their central differences.

mod against;
mod allowance;
pub mod cases;
mod difference;
mod gradient;
mod inputs;
mod reference;
mod straight_through;
mod values;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

pub use against::{AgainstOptions, against};
pub use reference::{Precision, Reference};

use crate::error::{Result, error};
use crate::exec::Executable;
use crate::ir::{BeforeStep, Graph, Op};
use crate::target::{Target, changed, fit_to};
use crate::tensor::{Tensor, Tensors};
use crate::vjp::GradOptions;
use crate::{decomp, simplify};

/// What to check, and on what.
#[derive(Clone, Debug)]
pub struct CheckOptions {
    /// The inputs. Without them, random ones are drawn, at several sizes for a dynamic program.
    pub inputs: Option<Tensors>,
    /// The values to draw an input from, where the usual `-2..2` for floats and `0..2` for integers will not do.
    pub ranges: IndexMap<String, Range<f64>>,
    /// Also check these gradients.
    pub grad: Option<GradOptions>,
    /// Whether the lowering that is checked includes [`simplify`](crate::Program::simplify).
    pub simplify: bool,
    /// The target whose routes are checked too. Every composite is decomposed.
    pub target: Target,
    /// The seed of the inputs and of the program's random ops.
    pub seed: u64,
    /// How many threads run the lowered program; by default, one for each core.
    pub threads: Option<usize>,
}

/// What a check that passed has covered.
#[derive(Clone, Debug, Default)]
pub struct CheckReport {
    /// One for each set of inputs.
    pub trials: Vec<Trial>,
    /// How many calls were compared with a fused kernel.
    pub compared: usize,
    /// The nodes that have no fused kernel. Their primitives were compared with the plain evaluator.
    pub without_kernel: IndexSet<String>,
}

/// One set of inputs that agreed.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The values of the dynamic sizes, such as `n = 1, h = 5`; empty for a static program.
    pub sizes: String,
    /// The largest error of any value, as a share of its tensor's scale.
    pub error: f64,
    /// The largest error of a gradient, as a share of its norm, if gradients were asked for and the outputs are finite.
    pub gradient_error: Option<f64>,
}

impl Default for CheckOptions {
    fn default() -> Self {
        Self {
            inputs: None,
            ranges: IndexMap::new(),
            grad: None,
            simplify: true,
            target: Target::default(),
            seed: 0,
            threads: None,
        }
    }
}

/// Passes, or names the first source node that differs.
pub fn check(graph: &Graph, options: &CheckOptions, before_step: BeforeStep) -> Result<CheckReport> {
    let values = values::ValueCheck::new(graph, options)?;
    let gradients = options.grad.as_ref().map(|grad| gradient::GradientCheck::new(graph, grad, options)).transpose()?;
    let trials = match &options.inputs {
        Some(given) => vec![graph.arrange(given)?],
        None => inputs::trials(graph, options, |inputs| {
            Reference::default().run_until(graph, inputs, &inputs::step_limit()).map(drop)
        })?,
    };
    let mut report = CheckReport::default();
    for inputs in trials {
        let bindings = graph.bind(&inputs)?;
        let sizes = if bindings == Default::default() { String::new() } else { bindings.to_string() };
        let with_sizes =
            |cause: crate::Error| if sizes.is_empty() { cause } else { cause.context(format!("with {sizes}")) };
        let error = values.run(&inputs, &mut report.without_kernel, before_step).map_err(with_sizes)?;
        let gradient_error =
            gradients.as_ref().map(|check| check.run(&inputs)).transpose().map_err(with_sizes)?.flatten();
        report.trials.push(Trial { sizes, error, gradient_error });
    }
    if gradients.is_some() && report.trials.iter().all(|trial| trial.gradient_error.is_none()) {
        return Err(error!("the outputs are not finite, so the gradients cannot be checked")
            .help("give other inputs")
            .command_help("give other inputs with -i"));
    }
    let calls = graph.all_nodes().filter(|node| matches!(node.op, Op::Call(_)));
    report.compared = calls
        .filter(|node| !report.without_kernel.contains(&reference::describe(graph, &node.op, node.origin)))
        .count();
    Ok(report)
}

/// A graph lowered as the options say, ready to run.
struct Lowered<'a> {
    graph: Arc<Graph>,
    executable: Executable,
    options: &'a CheckOptions,
}

impl<'a> Lowered<'a> {
    fn new(graph: &Graph, options: &'a CheckOptions) -> Result<Self> {
        let primitives = decomp::decompose(graph, &[])?;
        let lowered = if options.simplify { simplify::simplify(&primitives)? } else { primitives };
        let lowered = changed(fit_to(&lowered, &options.target)?).unwrap_or(lowered);
        lowered.verify().map_err(|cause| error!("the lowered graph is malformed: {cause}"))?;
        let graph = Arc::new(lowered);
        Ok(Self { executable: Executable::new(graph.clone()), graph, options })
    }

    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.executable.run(inputs, self.options.seed, self.options.threads)
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Trial { sizes, error, gradient_error } in &self.trials {
            write!(f, "ok{}{sizes}: largest error {error:.1e}", if sizes.is_empty() { "" } else { " with " })?;
            gradient_error.iter().try_for_each(|error| write!(f, ", of gradients {error:.1e}"))?;
            writeln!(f)?;
        }
        write!(f, "composites compared with their fused kernels: {}", self.compared)?;
        self.without_kernel.iter().try_for_each(|node| write!(f, "\nno fused kernel to compare with: {node}"))
    }
}

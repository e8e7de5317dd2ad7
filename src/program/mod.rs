//! [`Program`]: the whole pipeline, as methods that each return a new program.

mod composites;
mod files;
mod lower;
mod open;
mod run;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

pub use run::RunOptions;

use crate::check::{self, CheckOptions, CheckReport};
use crate::error::{Error, Result};
use crate::format::text::{self, Listing};
use crate::ir::{Builder, Expr, Graph, Role, Sizes, Type};
use crate::process::StandardFloatMode;
use crate::target::Target;
use crate::tensor::Tensors;
use crate::vjp::{self, GradOptions, Selection};
use crate::{decomp, simplify};

/// A tensor program: named inputs and outputs, and a graph of composites and primitives between them.
///
/// It never changes, and cloning it is cheap. It prints as its text form.
#[derive(Clone)]
pub struct Program {
    graph: Arc<Graph>,
    /// The graph as it was read, for the report.
    source: Arc<Graph>,
    /// Where it was read from, for errors.
    file: Option<PathBuf>,
    /// What it was lowered to.
    target: Arc<Target>,
    /// What that lowering started from, if it was the last step and the target had a say in it. For the report.
    unlowered: Option<lower::Unlowered>,
    /// Whether later passes fold what depends on constants alone.
    is_frozen: bool,
    passes: Vec<Pass>,
    runner: Arc<run::Runner>,
}

/// One step that a program has been through.
#[derive(Clone, Debug)]
pub struct Pass {
    /// `import`, `grad`, `decompose` and so on.
    pub name: &'static str,
    /// The operations that it left, without constants and size arithmetic.
    pub nodes: usize,
    /// How long it took.
    pub time: Duration,
}

impl Program {
    /// Builds a program in Rust. The function adds the inputs, and returns the outputs with their names.
    ///
    /// ```
    /// use unfuse::build::Dim;
    /// use unfuse::{DType, Program, Type};
    ///
    /// let program = Program::build(|graph| {
    ///     let x = graph.input("x", Type::new(DType::F32, [Dim::named("n")]));
    ///     Ok(vec![("norm", x.square().sum(&[0]).sqrt())])
    /// })?;
    /// assert_eq!(program.outputs()[0].1.to_string(), "f32[]");
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn build(body: impl for<'g> FnOnce(&'g Builder) -> Result<Vec<(&'g str, Expr<'g>)>>) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        let builder = Builder::new();
        let graph = builder.finish(body(&builder)?)?;
        graph.verify_names()?;
        Ok(Self::new(graph, None, start.elapsed()))
    }

    /// One of a composite's [`samples`](crate::build::Composite::samples), with options that check it.
    pub fn sample(op: &dyn crate::ir::Composite, sample: &str) -> Result<(Self, CheckOptions)> {
        let text::Sample { graph, ranges } = text::sample(op, sample)?;
        graph.verify_names()?;
        Ok((Self::new(graph, None, Duration::ZERO), CheckOptions { ranges, ..CheckOptions::default() }))
    }

    fn new(graph: Graph, file: Option<PathBuf>, time: Duration) -> Self {
        let passes = vec![Pass { name: "import", nodes: graph.operation_count(), time }];
        let graph = Arc::new(graph);
        Self {
            source: graph.clone(),
            graph,
            file,
            target: Arc::default(),
            unlowered: None,
            is_frozen: false,
            passes,
            runner: Arc::default(),
        }
    }

    /// Fixes some of its dynamic sizes, or the values of some inputs.
    pub fn specialize(&self, sizes: &Sizes) -> Result<Self> {
        if sizes.is_empty() {
            return Ok(self.clone());
        }
        self.pass("specialize", |graph| graph.fixed(sizes))
    }

    /// Adds gradients. The result also takes `grad_<output>` for each differentiated output, and also returns
    /// `grad_<name>` for each name in `wrt`. A name that is taken gets `_2`, then `_3`.
    ///
    /// ```
    /// use unfuse::{GradOptions, Program, Tensor, Tensors};
    ///
    /// let square = Program::parse("fn main(x: f32[]) { y = mul(x, x) return y }")?;
    /// let inputs = Tensors::from([("x".into(), Tensor::scalar(3f32)), ("grad_y".into(), Tensor::scalar(1f32))]);
    /// assert_eq!(square.grad(&GradOptions::default())?.run(&inputs)?["grad_x"], Tensor::scalar(6f32));
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn grad(&self, options: &GradOptions) -> Result<Self> {
        self.pass("grad", |graph| vjp::differentiate(graph, &Selection::new(graph, options)?))
    }

    /// Turns its weights into further inputs, as training needs, and returns their values.
    pub fn split_weights(&self) -> Result<(Self, Tensors)> {
        let trainable = self.graph.weights().filter(|(_, weight)| weight.role == Role::Trainable);
        let weights = trainable.map(|(_, weight)| (weight.name.clone(), weight.tensor.clone())).collect();
        Ok((self.pass("weights", Graph::with_weights_as_inputs)?, weights))
    }

    /// Makes its weights constants, and folds what depends on them alone, such as a batch norm into its convolution.
    /// What its composites hide is folded when it is lowered.
    pub fn freeze(&self) -> Result<Self> {
        Ok(Self { is_frozen: true, ..self.pass("freeze", crate::freeze::freeze)? })
    }

    /// Turns composites into primitives, but for those in `keep`: by our name (`layer_norm`) or the source's
    /// (`LayerNormalization`).
    pub fn decompose(&self, keep: &[impl AsRef<str>]) -> Result<Self> {
        let keep: Vec<String> = keep.iter().map(|name| name.as_ref().into()).collect();
        self.pass("decompose", |graph| decomp::decompose(graph, &keep))
    }

    /// Cleans it up by equality saturation. Results stay the same, at NaN and the infinities too.
    pub fn simplify(&self) -> Result<Self> {
        let simplified = self.pass("simplify", simplify::simplify)?;
        if self.is_frozen { simplified.freeze() } else { Ok(simplified) }
    }

    /// Decomposes every composite, and simplifies.
    pub fn lower(&self) -> Result<Self> {
        self.decompose(&[] as &[&str])?.simplify()
    }

    /// Compares its lowering with the fused kernels. The error names the first source node that differs.
    ///
    /// ```
    /// let program = unfuse::Program::parse("fn main(x: f32[n, 5]) { y = log_softmax(x) return y }")?;
    /// assert_eq!(program.check(&Default::default())?.compared, 1);
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn check(&self, options: &CheckOptions) -> Result<CheckReport> {
        self.check_interruptible(options, &|| false)
    }

    /// As [`Self::check`], but fails once `should_stop` says so. It is asked between the steps of a loop.
    pub fn check_interruptible(
        &self,
        options: &CheckOptions,
        should_stop: crate::exec::ShouldStop,
    ) -> Result<CheckReport> {
        let _mode = StandardFloatMode::enter();
        check::check(&self.graph, options, &run::unless(should_stop)).map_err(|error| self.blame(error))
    }

    /// The names and types of its inputs, in order.
    pub fn inputs(&self) -> Vec<(&str, Type)> {
        self.graph.signature()
    }

    /// The names and types of its outputs, in order.
    pub fn outputs(&self) -> Vec<(&str, Type)> {
        self.graph.outputs().iter().map(|(name, &output)| (name.as_str(), self.graph[output].ty)).collect()
    }

    /// The steps that made it, in order.
    pub fn passes(&self) -> &[Pass] {
        &self.passes
    }

    /// How many operations of each kind it has, most first. Constants and size arithmetic are left out.
    pub fn op_counts(&self) -> IndexMap<&str, usize> {
        let mut counts = IndexMap::new();
        self.graph.operations().for_each(|node| *counts.entry(node.op_name()).or_default() += 1);
        counts.sort_by(|name, count: &usize, other, other_count| other_count.cmp(count).then(name.cmp(other)));
        counts
    }

    /// Whether it holds a call of this composite, by our name or the source's.
    pub fn calls(&self, name: &str) -> bool {
        decomp::is_called(&self.graph, name)
    }

    fn pass(&self, name: &'static str, pass: impl FnOnce(&Graph) -> Result<Graph>) -> Result<Self> {
        let _mode = StandardFloatMode::enter();
        let start = Instant::now();
        let graph = pass(&self.graph)
            .and_then(|graph| lower::refitted(graph, &self.target))
            .map_err(|error| self.blame(error))?;
        let time = start.elapsed();
        if cfg!(debug_assertions) {
            graph.verify().unwrap_or_else(|error| panic!("{name} broke the graph: {error}"));
        }
        let passes = self.passes.iter().cloned().chain([Pass { name, nodes: graph.operation_count(), time }]).collect();
        Ok(Self {
            graph: Arc::new(graph),
            source: self.source.clone(),
            file: self.file.clone(),
            target: self.target.clone(),
            unlowered: None,
            is_frozen: self.is_frozen,
            passes,
            runner: Arc::default(),
        })
    }

    fn blame(&self, error: Error) -> Error {
        self.file.iter().fold(error, Error::in_file)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Listing::new(&self.graph).fmt(f)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

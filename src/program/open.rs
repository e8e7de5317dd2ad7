//! The open graph: reading a program's nodes, running them on other kernels, and rewriting them.

use indexmap::IndexMap;

use super::run::unless;
use super::{Program, RunOptions};
use crate::check::{self, AgainstOptions};
use crate::error::Result;
use crate::exec::ShouldStop;
use crate::format::text::Listing;
use crate::ir::{Args, BoundNode, Graph, Node, Readable, Run, Value, Values};
use crate::process::StandardFloatMode;
use crate::tensor::Tensors;

impl Program {
    /// Its graph, to read.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Its nodes, each after its operands.
    pub fn nodes(&self) -> &[Node] {
        self.graph.nodes()
    }

    /// For each node, its name in the text form. A number that appears only as an operand has none.
    pub fn value_names(&self) -> Vec<Option<String>> {
        self.value_names_with_regions().swap_remove(0)
    }

    /// The same for each graph of [`Graph::with_regions`]. A value that a region captures keeps its name there.
    pub fn value_names_with_regions(&self) -> Vec<Vec<Option<String>>> {
        let outermost = Listing::new(&self.graph);
        let names =
            |listing: &Listing| listing.graph.iter().map(|(value, _)| listing.name(value).map(str::to_owned)).collect();
        outermost.with_regions().into_iter().map(names).collect()
    }

    /// The same program, which also returns every value by its name in the text form.
    pub fn with_all_values(&self) -> Result<Self> {
        self.pass("all values", |graph| Ok(graph.with_outputs(self.named_values())))
    }

    fn named_values(&self) -> IndexMap<String, Value> {
        let named =
            self.value_names().into_iter().zip(self.graph.iter()).filter_map(|(name, (value, _))| Some((name?, value)));
        named.chain(self.graph.outputs().clone()).collect()
    }

    /// Runs it as it is on your own kernels, whose values may be of any type, and returns the outputs by name.
    ///
    /// `kernels` gets each node in order, with its operands. An input or a weight comes as the primitive `const`.
    /// Branches and loops need no kernel: the nodes in them come as they run.
    ///
    /// ```
    /// use unfuse::{Program, Tensor, Tensors};
    ///
    /// let program = Program::parse("fn main(x: f32[n]) { y = silu(x) return y }")?.lower()?;
    /// let inputs = Tensors::from([("x".into(), Tensor::new(&[2], vec![0f32, 40.0]))]);
    /// let outputs = program.interpret(&inputs, |node, operands| node.evaluate(operands))?;
    /// assert_eq!(outputs["y"].as_slice::<f32>(), [0.0, 40.0]);
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn interpret<T: Readable>(
        &self,
        inputs: &Tensors,
        kernels: impl FnMut(&BoundNode, &[T]) -> Result<Vec<T>>,
    ) -> Result<IndexMap<String, T>> {
        self.interpret_with(inputs, RunOptions::default(), kernels)
    }

    /// As [`Self::interpret`], with the seed of these options.
    pub fn interpret_with<T: Readable>(
        &self,
        inputs: &Tensors,
        options: RunOptions,
        kernels: impl FnMut(&BoundNode, &[T]) -> Result<Vec<T>>,
    ) -> Result<IndexMap<String, T>> {
        let inputs = self.arrange(inputs)?;
        let (names, outputs): (Vec<_>, Vec<_>) = self.graph.outputs().clone().into_iter().unzip();
        let run = Run::new(&self.graph, &inputs, options.seed_of_run());
        let results =
            run.and_then(|run| self.graph.walk(&run, &outputs, kernels)).map_err(|error| self.blame(error))?;
        Ok(names.into_iter().zip(results).collect())
    }

    /// Builds it again, and replaces the nodes for which `rule` returns results. Those must have the node's types.
    ///
    /// The rule gets each node but the inputs and the `size` nodes, in order, with its operands in the new graph. After a
    /// branch or a loop that it keeps, it gets the nodes in that. It is not asked about what it builds.
    ///
    /// ```
    /// use unfuse::graph::{Prim, Unary};
    /// use unfuse::{Program, values};
    ///
    /// let program = Program::parse("fn main(x: f32[n]) { y = neg(x) return y }")?;
    /// let without_neg = program.rewrite(|node, args| {
    ///     Ok(matches!(node.prim(), Some(Prim::Unary(Unary::Neg))).then(|| values![args.get(0) * -1.0]))
    /// })?;
    /// assert!(without_neg.op_counts().keys().eq(&["mul"]));
    /// # Ok::<(), unfuse::Error>(())
    /// ```
    pub fn rewrite(&self, rule: impl for<'g> FnMut(&Node, Args<'_, 'g>) -> Result<Option<Values<'g>>>) -> Result<Self> {
        self.pass("rewrite", |graph| graph.rewrite(rule).and_then(|graph| graph.verify_names().map(|()| graph)))
    }

    /// Checks the values that a back end computed for it, named as in [`Self::with_all_values`], and says how many
    /// were compared. The error names the first node that is wrong for the operands that the back end gave it.
    pub fn check_against(&self, inputs: &Tensors, values: &Tensors, options: &AgainstOptions) -> Result<usize> {
        self.check_against_interruptible(inputs, values, options, &|| false)
    }

    /// As [`Self::check_against`], but fails once `should_stop` says so. It is asked between the steps of a loop.
    pub fn check_against_interruptible(
        &self,
        inputs: &Tensors,
        values: &Tensors,
        options: &AgainstOptions,
        should_stop: ShouldStop,
    ) -> Result<usize> {
        let _mode = StandardFloatMode::enter();
        let inputs = self.arrange(inputs)?;
        check::against(&self.graph, &self.named_values(), &inputs, values, options, &unless(should_stop))
            .map_err(|error| self.blame(error))
    }
}

//! Building a region.
//!
//! Its nodes go into the builder's one arena, so that it can read any earlier value and the folds see through its edge.
//! When it ends they are copied out, and closed: nothing may use them again. Those that are hoisted simply stay open.

use std::collections::VecDeque;

use super::flow::MAX_NESTING;
use super::graph::Guards;
use super::symbols::Symbols;
use super::{Builder, Excerpt, Expr, Graph, Node, Op, Origin, Prim, Type, Value, Values, reshapes_only_ones};
use crate::error::{Result, ensure};
use crate::shape::{Dim, Symbol};

/// A region that is being built, and what it has put aside of the graph around it.
pub(super) struct Scope {
    /// Its first node.
    pub start: usize,
    pub guards: Guards,
    /// Whether it is a loop's body, whose first node is the index.
    is_body: bool,
    origin: Origin,
    suggested_names: VecDeque<String>,
    computed_sizes: usize,
}

/// The inputs and outputs of the innermost region, which is still open.
pub(super) struct Draft<'g> {
    pub inputs: Values<'g>,
    pub outputs: Values<'g>,
}

/// A region that has ended.
pub(super) struct Region {
    pub excerpt: Excerpt,
    /// The symbols that have a value only inside it.
    symbols: Symbols,
}

/// What may leave a region, of the nodes that do not depend on its inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hoist {
    Nothing,
    /// It may never run, so only what is cheap and cannot fail.
    Layouts,
    /// It surely runs.
    All,
}

impl Region {
    /// Whether a size has a value only inside it.
    pub fn decides(&self, dim: Dim) -> bool {
        !self.symbols.is_empty() && dim.symbols().iter().any(|symbol| self.symbols.contains(symbol))
    }
}

impl Builder {
    /// Starts a region with inputs of these types, and builds it. After an error it is abandoned, and the builder is whole.
    pub(super) fn open_region<'g>(
        &'g self,
        inputs: &[Type],
        build: impl FnOnce(&[Expr<'g>]) -> Result<Values<'g>>,
    ) -> Result<Draft<'g>> {
        self.status()?;
        {
            let state = &mut *self.state.borrow_mut();
            ensure!(state.scopes.len() < MAX_NESTING, "branches and loops nest deeper than the limit of {MAX_NESTING}");
            state.scopes.push(Scope {
                start: state.graph.nodes.len(),
                guards: std::mem::take(&mut state.graph.guards),
                is_body: !inputs.is_empty(),
                origin: state.origin,
                suggested_names: std::mem::take(&mut state.suggested_names),
                computed_sizes: state.computed_sizes.len(),
            });
        }
        let inputs: Values = inputs.iter().map(|&ty| self.push(Op::Input, &[], ty)).collect();
        let built = build(&inputs).map_err(|error| self.blame(error));
        built.iter().flatten().for_each(|&output| self.check_open(output));
        match self.status().and(built) {
            Ok(outputs) => Ok(Draft { inputs, outputs }),
            Err(error) => {
                self.state.borrow_mut().error = None;
                self.abandon_region();
                Err(error)
            }
        }
    }

    /// Whether a region is being built.
    pub(crate) fn is_in_region(&self) -> bool {
        !self.state.borrow().scopes.is_empty()
    }

    /// The index of each loop that is being built, from the outermost.
    pub(crate) fn loop_indices(&self) -> Values<'_> {
        let state = self.state.borrow();
        state
            .scopes
            .iter()
            .filter(|scope| scope.is_body)
            .map(|scope| Expr::new(self, Value(scope.start as u32)))
            .collect()
    }

    pub(super) fn abandon_region(&self) {
        self.close_region(&Draft { inputs: Values::new(), outputs: Values::new() }, &[], Hoist::Nothing);
    }

    /// Ends the innermost region. What it captures is not yet among its inputs.
    pub(super) fn close_region(&self, draft: &Draft, varying: &[&'static Symbol], hoist: Hoist) -> Region {
        let state = &mut *self.state.borrow_mut();
        let scope = state.scopes.pop().expect("a region is open");
        let guards = std::mem::replace(&mut state.graph.guards, scope.guards);
        state.origin = scope.origin;
        state.suggested_names = scope.suggested_names;
        state.computed_sizes.truncate(scope.computed_sizes);

        let graph = &state.graph;
        let mut symbols: Symbols = varying.iter().copied().collect();
        let mut excerpt = Excerpt {
            inputs: draft.inputs.iter().map(|input| input.value()).collect(),
            outputs: draft.outputs.iter().map(|output| output.value()).collect(),
            varying: varying.to_vec(),
            ..Excerpt::default()
        };
        for (value, node) in graph.iter().skip(scope.start) {
            if state.depends[value.index()].is_closed || belongs_to_no_region(graph, value) {
                continue;
            }
            let is_inner = node.args.iter().any(|arg| state.depends[arg.index()].is_closed)
                || !hoist.allows(graph, node)
                || !symbols.is_empty() && node.symbols().iter().any(|symbol| symbols.contains(symbol));
            if is_inner {
                state.depends[value.index()].is_closed = true;
                symbols.extend(node.op.sizes());
                excerpt.nodes.extend((!matches!(node.op, Op::Input)).then_some(value));
            }
        }
        for (guard, origin) in guards {
            if hoist == Hoist::All && !guard.symbols().any(|symbol| symbols.contains(symbol)) {
                state.graph.guards.entry(guard).or_insert(origin);
            } else {
                excerpt.guards.push((guard, origin));
            }
        }
        Region { excerpt, symbols }
    }

    /// Adds what a region reads from around it to its inputs.
    pub(super) fn capture(&self, region: &mut Region) {
        let graph = self.graph();
        region.excerpt.capture(&graph, |value| graph[value].is_free_to_copy());
    }
}

fn belongs_to_no_region(graph: &Graph, value: Value) -> bool {
    match graph[value].op {
        Op::Weight(_) | Op::Prim(Prim::Const(_)) => true,
        Op::Input => graph.input_name(value).is_some(),
        _ => false,
    }
}

impl Hoist {
    fn allows(self, graph: &Graph, node: &Node) -> bool {
        match (self, &node.op) {
            (Self::Nothing, _) | (_, Op::Input) => false,
            (Self::All, op) => !op.draws(),
            (Self::Layouts, Op::Prim(Prim::Reshape(shape))) => reshapes_only_ones(graph[node.args[0]].ty.shape, *shape),
            (Self::Layouts, op) => matches!(op, Op::Prim(Prim::Transpose(_) | Prim::Cast(_))),
        }
    }
}

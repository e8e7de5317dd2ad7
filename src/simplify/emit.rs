//! Building the terms that were chosen.

use super::egraph::Head;
use super::extract::Candidate;
use super::simplify;
use crate::error::Result;
use crate::ir::{Builder, Expr, Graph, Op, Prim, Value, Values};

/// Constants and broadcasts cost nothing to keep alive, and read best beside their first use.
fn is_deferred(term: &Candidate) -> bool {
    matches!(term.head.prim(), Some(Prim::Const(_) | Prim::Broadcast { .. }))
}

pub struct Emitter<'a, 'g> {
    graph: &'a Graph,
    builder: &'g Builder,
    chosen: &'a [Option<&'a Candidate<'a>>],
    /// By value of the graph, what earlier parts have built.
    earlier: &'a [Option<Expr<'g>>],
    /// By class.
    built: Vec<Option<Expr<'g>>>,
}

impl<'a, 'g> Emitter<'a, 'g> {
    pub fn new(
        graph: &'a Graph,
        builder: &'g Builder,
        chosen: &'a [Option<&'a Candidate<'a>>],
        earlier: &'a [Option<Expr<'g>>],
    ) -> Self {
        Self { graph, builder, chosen, earlier, built: vec![None; chosen.len()] }
    }

    /// Builds every chosen term, and returns these classes.
    pub fn emit_all(mut self, roots: &[usize]) -> Result<Vec<Expr<'g>>> {
        for (class, term) in self.chosen.iter().enumerate() {
            if term.is_some_and(|term| !is_deferred(term)) {
                self.emit(class);
            }
        }
        let built = roots.iter().map(|&root| self.emit(root)).collect();
        self.builder.status().map(|()| built)
    }

    /// Builds a class, after the deferred ones that it needs.
    fn emit(&mut self, class: usize) -> Expr<'g> {
        let mut pending = smallvec::SmallVec::<[usize; 8]>::from_slice(&[class]);
        while let Some(&next) = pending.last() {
            let term = self.chosen[next].expect("the operands of a chosen term are chosen");
            let waiting = pending.len();
            pending.extend(term.children.iter().rev().copied().filter(|&child| self.built[child].is_none()));
            if pending.len() == waiting {
                self.built[next] = self.built[next].or_else(|| Some(self.build(term)));
                pending.pop();
            }
        }
        self.built[class].expect("it was just built")
    }

    fn build(&self, term: &Candidate) -> Expr<'g> {
        let graph = self.graph;
        let builder = self.builder;
        let args: Values = term.children.iter().filter_map(|&child| self.built[child]).collect();
        builder.set_origin(term.origin);
        let value = match term.head {
            Head::Prim(_, prim) => return builder.apply_typed((**prim).clone(), &args, *term.ty),
            Head::Node(value) => *value,
        };
        if let Some(built) = self.earlier[value.index()] {
            return built;
        }
        match &graph[value].op {
            Op::Weight(weight) => builder.add_weight(weight.clone()),
            op @ (Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Size(_)) => {
                let simplified = op.map_regions(simplify).inspect_err(|error| builder.fail(error.clone()));
                builder.push_results(simplified.unwrap_or_else(|_| op.clone()), &args, &graph.result_types(value))[0]
            }
            Op::Result(position) => Expr::new(builder, Value(args[0].value().0 + *position as u32)),
            Op::Input | Op::Prim(_) => {
                builder.input(graph.input_name(value).expect("a primitive is no opaque node"), *term.ty)
            }
        }
    }
}

//! A target's composites: those that it has, which are kept and found, and those whose rules it replaces.

use std::sync::Arc;

use itertools::Itertools;

use crate::decomp::{self, Kernels};
use crate::error::Result;
use crate::find::find;
use crate::format::onnx::KeptBy;
use crate::format::text::{is_function, replacement};
use crate::ir::{Args, Composite, Graph, PRIMITIVES, Type};
use crate::target::Target;

pub struct Composites<'t> {
    target: &'t Target,
    listed: KeptBy<'t>,
    /// Each of our composites that a function of the target stands in for, and that function.
    replaced: Vec<(Arc<dyn Composite>, &'t dyn Composite)>,
}

impl<'t> Composites<'t> {
    pub fn of(target: &'t Target) -> Self {
        let replaced = |function: &'t Arc<dyn Composite>| {
            let ours = decomp::find_any(function.name()).filter(|op| !is_function(&**op))?;
            Some((ours, &**function))
        };
        Self { target, listed: KeptBy::new(target), replaced: target.functions.iter().filter_map(replaced).collect() }
    }

    /// The new composites among its functions that it has a kernel for.
    fn listed_functions(&self) -> impl Iterator<Item = &'t Arc<dyn Composite>> {
        let is_new = |name: &str| decomp::find(name).is_some_and(|op| is_function(&*op));
        self.target
            .functions
            .iter()
            .filter(move |function| self.target.lists(function.name()) && is_new(function.name()))
    }

    /// The graph with a call wherever it spells out a composite that the target has. `None` if it has none.
    pub fn finder(&self) -> Option<impl Fn(&Graph) -> Result<Graph>> {
        let kept = self.target.keep.iter().filter_map(|name| decomp::find_any(name)).collect_vec();
        let listed = self.listed.names().into_iter().filter_map(|name| decomp::find(&name));
        let wanted = listed.chain(self.listed_functions().cloned()).chain(kept.iter().cloned());
        let wanted = wanted.unique_by(|op| op.name().to_owned()).collect_vec();
        (!wanted.is_empty()).then_some(move |graph: &Graph| {
            find(graph, &wanted, &|op, operands| {
                kept.iter().any(|kept| kept.name() == op.name()) || self.has(op, operands)
            })
        })
    }

    /// The graph with the target's functions in place of the primitives that they are named after. `None` if there are none.
    pub fn primitive_replacer(&self) -> Option<impl Fn(&Graph) -> Result<Graph>> {
        let is_replaced = |name: &str| PRIMITIVES.iter().any(|entry| entry.name == name) && !self.target.lists(name);
        // A function may call those before it, so the last goes first.
        let functions =
            self.target.functions.iter().rev().filter(|function| is_replaced(function.name())).collect_vec();
        (!functions.is_empty()).then_some(move |graph: &Graph| {
            functions.iter().try_fold(graph.clone(), |graph, function| {
                graph.rewrite(|node, args| {
                    let Some(prim) = node.prim().filter(|prim| prim.name() == function.name()) else { return Ok(None) };
                    args.builder().mark_fitted();
                    args.builder().set_keep(std::rc::Rc::new(|_| false));
                    let found = replacement(&***function, &prim.attributes(), &[], &types(args));
                    found.map(|function| function.decompose(args)).transpose()
                })
            })
        })
    }
}

fn types(args: Args) -> Vec<Option<Type>> {
    args.all().iter().map(|operand| operand.map(|operand| operand.ty())).collect()
}

impl Kernels for Composites<'_> {
    fn names(&self) -> Vec<String> {
        let own = self.listed_functions().chain(self.replaced.iter().map(|(ours, _)| ours));
        self.listed.names().into_iter().chain(own.map(|op| op.name().to_owned())).collect()
    }

    fn has(&self, op: &dyn Composite, operands: &[Option<Type>]) -> bool {
        self.listed.has(op, operands)
    }

    fn replacement(&self, op: &dyn Composite, operands: &[Option<Type>]) -> Option<Arc<dyn Composite>> {
        let (ours, function) = self.replaced.iter().find(|(ours, _)| ours.name() == op.name())?;
        replacement(*function, &op.attributes(), &ours.attributes(), operands)
    }
}

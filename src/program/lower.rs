//! Lowering to a target: decompose, find, simplify, fit.

use std::borrow::Cow;
use std::sync::Arc;

use super::Program;
use super::composites::Composites;
use crate::decomp;
use crate::error::Result;
use crate::ir::Graph;
use crate::target::{self, Target};

/// All that it takes to lower a program again, to another target.
#[derive(Clone)]
pub(super) struct Unlowered {
    graph: Arc<Graph>,
    simplify: bool,
}

impl Program {
    /// Lowers it to what a target has. Its exports then hold nothing else.
    pub fn lower_to(&self, target: &Target) -> Result<Self> {
        self.lower_with(target, true)
    }

    /// As [`Self::lower_to`], with a choice of whether to simplify.
    pub fn lower_with(&self, target: &Target, simplify: bool) -> Result<Self> {
        let unfitted = Self { target: Arc::default(), ..self.clone() };
        let composites = Composites::of(target);
        let mut program =
            unfitted.pass("decompose", |graph| decomp::decompose_for(graph, &target.keep, Some(&composites)))?;
        if let Some(find) = composites.finder() {
            program = program.pass("find", find)?;
        }
        // Before simplifying, which then sees across the steps.
        if target::lacks_flow(&program.graph, target) {
            program = program.pass("unroll", |graph| target::unroll(graph, target))?;
        }
        if simplify {
            program = program.simplify()?;
        }
        if let Some(replace) = composites.primitive_replacer() {
            program = program.pass("rules", replace)?;
        }
        if target.restricts() {
            program = program.pass("fit", |graph| target::fit_to(graph, target).map(Cow::into_owned))?;
        }
        let has_a_say = target.restricts() || !target.functions.is_empty();
        let unlowered = has_a_say.then(|| Unlowered { graph: self.graph.clone(), simplify });
        Ok(Self { target: Arc::new(target.clone()), unlowered, ..program })
    }

    /// What lowering gives without its target, if it has one. A model may lower only with a target, whose ops stay whole.
    pub(super) fn without_target(&self) -> Option<Arc<Graph>> {
        let Unlowered { graph, simplify } = self.unlowered.clone()?;
        let plain = Target::default().keeping(&self.target.keep);
        Some(Self { graph, ..self.clone() }.lower_with(&plain, simplify).ok()?.graph)
    }

    /// What it was lowered to.
    pub(crate) fn target(&self) -> &Target {
        &self.target
    }
}

/// A pass may bring back what the target lacks.
pub(super) fn refitted(graph: Graph, target: &Target) -> Result<Graph> {
    Ok(target::changed(target::fit_to(&graph, target)?).unwrap_or(graph))
}

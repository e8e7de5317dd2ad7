//! Straight-line code: a graph of primitives, with the plans that its runs have needed so far.

use std::sync::{Arc, Mutex};

use super::context::Settings;
use super::fold::Folder;
use super::plan::Plan;
use super::pool::Pool;
use super::precompute::{precompute, prelude};
use super::row::Kernels;
use super::translate::{Folded, Means, Situation, WeightCache, translate};
use crate::error::{Error, Result};
use crate::ir::{Graph, Origin};
use crate::process::fork;
use crate::shape::{Bindings, Guard};
use crate::tensor::Tensor;

/// How many plans a segment keeps.
const MAX_PLANS: usize = 32;

pub struct Segment {
    pub graph: Arc<Graph>,
    /// What its primitives need of the sizes, beyond the graph's own guards. Or else why it is malformed.
    further_guards: Result<Vec<(Guard, Origin)>>,
    /// If it is a loop's body, how many of its inputs change from step to step. They come first.
    changing_inputs: Option<usize>,
    kernels: Kernels,
    cache: Arc<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    /// The most recently used is last.
    plans: Vec<(Situation, Arc<Plan>)>,
    weights: WeightCache,
    folded: Option<Folded>,
}

impl Segment {
    /// Verifies the graph, and plans nothing yet: a malformed one fails its runs.
    pub fn new(graph: Arc<Graph>, changing_inputs: Option<usize>, kernels: &Kernels) -> Self {
        let further_guards = graph.verify_and_find_guards();
        Self { graph, further_guards, changing_inputs, kernels: kernels.clone(), cache: Arc::default() }
    }

    /// Uses the plans of a segment whose graph differs only in the names of its sources.
    pub fn share_plans_of(&mut self, twin: &Self) {
        self.cache = twin.cache.clone();
    }

    /// Computes the outputs from inputs of the sizes that the bindings give.
    pub fn run(
        &self,
        inputs: &[Tensor],
        bindings: Bindings,
        settings: Settings,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let run =
            |situation: &Situation| self.plan(situation, settings.threads)?.run(&self.graph, inputs, settings, pool);
        let situation = Situation { bindings, masks_padding: false };
        let mut outputs = run(&situation)?;
        let sentinel = if outputs.len() > self.graph.outputs().len() { outputs.pop() } else { None };
        if sentinel.is_none_or(|sentinel| sentinel.is_finite()) {
            return Ok(outputs);
        }
        drop(outputs);
        run(&Situation { masks_padding: true, ..situation })
    }

    pub fn plan(&self, situation: &Situation, threads: usize) -> Result<Arc<Plan>> {
        fork::with_lock(&self.cache, |Cache { plans, weights, folded }| {
            match plans.iter().rposition(|(planned, _)| planned == situation) {
                Some(position) => plans[position..].rotate_left(1),
                None => {
                    let plan = self.make_plan(situation, weights, folded, threads)?;
                    plans.push((situation.clone(), Arc::new(plan)));
                    plans.drain(..plans.len().saturating_sub(MAX_PLANS));
                }
            }
            Ok(plans[plans.len() - 1].1.clone())
        })
    }

    /// Works out its constants now, and not with its first plan. If that fails, the plan will say why.
    pub fn fold(&self, threads: usize) {
        fork::with_lock(&self.cache, |cache| _ = self.folded(&mut cache.folded, threads));
    }

    fn folded<'a>(&self, known: &'a mut Option<Folded>, threads: usize) -> Result<&'a Folded> {
        match known {
            Some(folded) => Ok(folded),
            None => Ok(known.insert(Folder { graph: &self.graph, kernels: &self.kernels, threads }.fold()?)),
        }
    }

    fn make_plan(
        &self,
        situation: &Situation,
        weights: &mut WeightCache,
        folded: &mut Option<Folded>,
        threads: usize,
    ) -> Result<Plan> {
        let Self { ref graph, ref kernels, .. } = *self;
        let further_guards = self.further_guards.as_ref().map_err(Error::clone)?;
        graph.check_guards(further_guards.iter().copied(), &situation.bindings)?;
        let folded = self.folded(folded, threads)?;
        let mut steps = translate(graph, folded, situation, Means { arch: kernels.backend.arch, weights, threads })?;
        precompute(graph, &mut steps, kernels, threads)?;
        let once = self.changing_inputs.map(|changing| prelude(&mut steps, changing, graph.inputs().len(), kernels));
        let mut plan = Plan::new(steps, kernels)?;
        plan.prelude = once.transpose()?.flatten().map(Box::new);
        Ok(plan)
    }
}

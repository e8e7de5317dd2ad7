//! Works out what follows from constants and weights alone, once for all the plans of a graph.
//!
//! What would grow by it stays as it is: a quantised weight keeps its codes, and a table that is only looked into is not built.

use std::sync::Arc;

use itertools::Itertools;

use super::context::Settings;
use super::cut;
use super::levels::without_levels;
use super::plan::Plan;
use super::routine::{Coded, Parts};
use super::row::Kernels;
use super::translate::{CodedOperand, Folded, Means, Situation, Translation, WeightCache, translate, translate_coded};
use crate::error::Result;
use crate::ir::{Dot, Excerpt, Graph, Prim, Value};
use crate::shape::Bindings;
use crate::tensor::{DType, Tensor};

/// A value up to this size is folded even if it is larger than what it follows from.
const SMALL_BYTES: usize = 1 << 20;

/// A smaller weight stays in the cache as floats, and needs no decoding there.
const MIN_CODED_BYTES: usize = if cfg!(test) { 1 } else { 1 << 17 };

/// A row of a deeper product would add too many terms in f32.
const MAX_CODED_DEPTH: usize = 1 << 16;

/// Runs graphs of constants.
pub struct Folder<'a> {
    pub graph: &'a Graph,
    pub kernels: &'a Kernels,
    pub threads: usize,
}

impl Folder<'_> {
    pub fn fold(&self) -> Result<Folded> {
        let graph = self.graph;
        let is_constant = cut::constants(graph);
        let mut folded = Folded::default();
        let mut wanted = Vec::new();
        for (value, node) in graph.iter().filter(|(value, _)| !is_constant[value.index()]) {
            for (side, &arg) in node.args.iter().enumerate().filter(|(_, arg)| is_constant[arg.index()]) {
                let Some(computed) = self.computed_source(arg) else { continue };
                match node.prim() {
                    Some(Prim::Dot(_)) if self.widens_halves(computed) => {}
                    Some(Prim::Dot(dot)) if let Some(coded) = self.coded(dot, side, arg)? => {
                        folded.coded.insert(value, CodedOperand { side, coded: Arc::new(coded) });
                    }
                    Some(Prim::Dot(_) | Prim::Conv(_)) => wanted.push(computed),
                    _ if self.stays_small(computed) => wanted.push(computed),
                    _ => {}
                }
            }
        }
        let wanted = wanted.into_iter().unique().collect_vec();
        folded.tensors = wanted.iter().copied().zip(self.evaluate(&wanted)?).collect();
        Ok(folded)
    }

    /// The values of some constants.
    pub fn evaluate(&self, values: &[Value]) -> Result<Vec<Tensor>> {
        if values.is_empty() {
            return Ok(Vec::new());
        }
        let part = self.part(values);
        let situation = Situation { bindings: Bindings::default(), masks_padding: true };
        self.run(translate(&part, &Folded::default(), &situation, self.means(&mut WeightCache::default()))?)
    }

    /// What a constant is a view of, unless that is stored already.
    fn computed_source(&self, value: Value) -> Option<Value> {
        use Prim::{Broadcast, Reshape, Reverse, Slice, Transpose};
        let graph = self.graph;
        let is_view = |value: Value| {
            matches!(
                graph[value].prim(),
                Some(Reshape(_) | Transpose(_) | Broadcast { .. } | Slice { .. } | Reverse(_))
            )
        };
        let source =
            std::iter::successors(Some(value), |&value| is_view(value).then(|| graph[value].args[0])).last()?;
        (!graph[source].args.is_empty()).then_some(source)
    }

    fn bytes(&self, value: Value) -> usize {
        let ty = self.graph[value].ty;
        ty.shape.numel().known().map_or(usize::MAX, |count| count as usize * ty.dtype.size())
    }

    fn stays_small(&self, value: Value) -> bool {
        let stored = || self.part(&[value]).nodes().iter().filter_map(|node| Some(node.tensor()?.bytes().len())).sum();
        self.bytes(value) <= SMALL_BYTES || self.bytes(value) <= stored()
    }

    /// Whether it is a stored tensor of f16 or bf16, as f32.
    fn widens_halves(&self, value: Value) -> bool {
        let node = &self.graph[value];
        let is_stored_half = |arg: Value| self.graph[arg].ty.dtype.is_half() && self.computed_source(arg).is_none();
        node.prim() == Some(&Prim::Cast(DType::F32)) && is_stored_half(node.args[0])
    }

    fn coded(&self, dot: &Dot, side: usize, operand: Value) -> Result<Option<Coded>> {
        let ty = self.graph[operand].ty;
        let depth = ty.shape.pick(&dot.contract[side]).numel();
        let suits = ty.dtype == DType::F32 && dot.batch[side].is_empty() && depth.surely_at_most(MAX_CODED_DEPTH);
        if !suits || self.bytes(operand) < MIN_CODED_BYTES {
            return Ok(None);
        }
        let part = self.part(&[operand]);
        let (part, levels) = without_levels(&part)?.map_or((part, None), |(part, levels)| (part, Some(levels)));
        let parts = translate_coded(&part, dot, side, self.means(&mut WeightCache::default()))?;
        let Some((steps, layouts)) = parts else { return Ok(None) };
        let (codes, scales, zeros) = self.run(steps)?.into_iter().collect_tuple().expect("a matrix has three parts");
        Coded::new(&Parts { codes, layouts, scales, zeros, levels }, self.kernels.backend.arch, self.threads)
    }

    fn part(&self, outputs: &[Value]) -> Graph {
        let mut excerpt = Excerpt { outputs: outputs.into(), ..Excerpt::default() };
        excerpt.capture(self.graph, |_| true);
        excerpt.to_graph(self.graph).finished_in(self.graph)
    }

    fn means<'a>(&self, weights: &'a mut WeightCache) -> Means<'a> {
        Means { arch: self.kernels.backend.arch, weights, threads: self.threads }
    }

    fn run(&self, steps: Translation) -> Result<Vec<Tensor>> {
        Plan::new(steps, self.kernels)?.run(self.graph, &[], Settings::on_threads(self.threads), &Arc::default())
    }
}

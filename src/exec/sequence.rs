//! Runs a graph part by part, as `cut` has it. Each segment is planned once its sizes are known.

use std::sync::Arc;

use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::context::Settings;
use super::cut::{self, Part};
use super::fold::Folder;
use super::pool::Pool;
use super::repeat::Repeater;
use super::row::Kernels;
use super::segment::Segment;
use crate::error::Result;
use crate::ir::{Graph, Node, Op, Prim, Symbols, Value};
use crate::shape::Bindings;
use crate::tensor::Tensor;

pub struct Sequence {
    graph: Arc<Graph>,
    stages: Vec<Stage>,
    /// How many tensors pass between the stages. The inputs are in the first slots.
    slots: usize,
    outputs: Vec<usize>,
}

struct Stage {
    action: Action,
    operands: Vec<usize>,
    results: Vec<usize>,
    /// The slots that no later stage reads.
    freed: Vec<usize>,
}

enum Action {
    /// With the symbols that it holds, so that no other makes it plan again.
    Straight(Box<Segment>, Symbols),
    Size(Value),
    If(Value, Box<[Sequence; 2]>),
    Loop(Value, Box<Repeater>),
}

impl Sequence {
    /// The graph has been verified.
    pub fn new(graph: Arc<Graph>, kernels: &Kernels) -> Result<Self> {
        let is_constant = cut::constants(&graph);
        let constants = captured_constants(&graph, &is_constant, kernels)?;
        let mut slots: IndexSet<Value, FxBuildHasher> = graph.inputs().values().copied().collect();
        let mut stages: Vec<Stage> = Vec::new();
        // By outline, the last stage that had it.
        let mut alike = FxHashMap::default();
        for part in cut::cut(&graph, &is_constant) {
            let (action, operands, results): (_, Vec<_>, _) = match part {
                Part::Straight(excerpt) => {
                    let part = excerpt.to_graph(&graph).finished_in(&graph).with_own_sources();
                    let symbols = part.symbols();
                    let outline = part.nodes().iter().map(|node| node.ty).collect_vec();
                    let mut segment = Segment::new(part.into(), None, kernels);
                    if let Some(earlier) = alike.insert(outline, stages.len())
                        && let Action::Straight(twin, _) = &stages[earlier].action
                        && twin.graph.computes_like(&segment.graph)
                    {
                        segment.share_plans_of(twin);
                    }
                    let action = Action::Straight(Box::new(segment), symbols);
                    (action, excerpt.inputs.into_iter().collect(), excerpt.outputs)
                }
                Part::Flow(value) => {
                    let operands = cut::given_operands(&graph[value], &is_constant).collect();
                    (Action::of(&graph, value, &constants, kernels)?, operands, graph.results(value).collect())
                }
            };
            let [operands, results] =
                [operands, results].map(|values| values.into_iter().map(|value| slots.insert_full(value).0).collect());
            stages.push(Stage { action, operands, results, freed: Vec::new() });
        }
        let outputs = graph.outputs().values().map(|&output| slots.insert_full(output).0).collect_vec();
        let mut is_read_later = vec![false; slots.len()];
        outputs.iter().for_each(|&slot| is_read_later[slot] = true);
        for Stage { operands, results, freed, .. } in stages.iter_mut().rev() {
            freed.extend(
                operands.iter().chain(&*results).filter(|&&slot| !std::mem::replace(&mut is_read_later[slot], true)),
            );
        }
        Ok(Self { slots: slots.len(), graph, stages, outputs })
    }

    /// Folds the segment with the largest operand of a `dot`. That takes room for a while, which is best found before the
    /// other segments have packed their weights.
    pub fn fold_largest(&self, threads: usize) {
        let largest = |segment: &&Segment| {
            let products = segment.graph.nodes().iter().filter(|node| matches!(node.prim(), Some(Prim::Dot(_))));
            products.flat_map(|node| &node.args).filter_map(|&arg| segment.graph[arg].ty.shape.numel().known()).max()
        };
        let segments = self.stages.iter().filter_map(|stage| match &stage.action {
            Action::Straight(segment, _) => Some(&**segment),
            Action::Size(_) | Action::If(..) | Action::Loop(..) => None,
        });
        segments.max_by_key(largest).into_iter().for_each(|segment| segment.fold(threads));
    }

    /// Runs it as a region of a graph with these bindings.
    pub fn enter(
        &self,
        inputs: Vec<Tensor>,
        around: &Bindings,
        settings: Settings,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let bindings = self.graph.bind_region(around, inputs.iter().map(Tensor::shape))?;
        self.run(inputs, bindings, settings, pool)
    }

    pub fn run(
        &self,
        inputs: Vec<Tensor>,
        mut bindings: Bindings,
        settings: Settings,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let mut slots = inputs.into_iter().map(Some).collect_vec();
        slots.resize(self.slots, None);
        let read = |slots: &[Option<Tensor>], wanted: &[usize]| {
            wanted.iter().map(|&slot| slots[slot].clone().expect("a slot is full until its last reader")).collect_vec()
        };
        for Stage { action, operands, results, freed } in &self.stages {
            let computed = self.act(action, read(&slots, operands), &mut bindings, settings, pool)?;
            results.iter().zip(computed).for_each(|(&slot, tensor)| slots[slot] = Some(tensor));
            freed.iter().for_each(|&slot| slots[slot] = None);
        }
        Ok(read(&slots, &self.outputs))
    }

    fn act(
        &self,
        action: &Action,
        mut operands: Vec<Tensor>,
        bindings: &mut Bindings,
        settings: Settings,
        pool: &Arc<Pool>,
    ) -> Result<Vec<Tensor>> {
        let graph = &self.graph;
        let (&value, results) = match action {
            Action::Straight(segment, symbols) => {
                return segment.run(&operands, bindings.restricted(symbols.iter().copied()), settings, pool);
            }
            Action::Size(value) => {
                (value, graph.bind_size(*value, &operands[0], bindings).map(|()| vec![operands[0].to_owned_memory()]))
            }
            Action::If(value, branches) => {
                let is_false = operands.remove(0).bytes()[0] == 0;
                (value, branches[usize::from(is_false)].enter(operands, bindings, settings, pool))
            }
            Action::Loop(value, repeater) => (value, repeater.run(graph, *value, operands, bindings, settings, pool)),
        };
        let results = results.map_err(|error| graph.blame(graph[value].origin, error))?;
        graph.bind_results(value, results.iter().map(Tensor::shape), bindings)?;
        Ok(results)
    }
}

impl Action {
    fn of(graph: &Graph, value: Value, constants: &FxHashMap<Value, Tensor>, kernels: &Kernels) -> Result<Self> {
        let node = &graph[value];
        let captured = node.captured();
        let with_constants = |region: &Graph| {
            let given = std::iter::repeat_n(None, region.inputs().len() - captured.len());
            Arc::new(region.with_constant_inputs(given.chain(captured.iter().map(|arg| constants.get(arg).cloned()))))
        };
        Ok(match &node.op {
            Op::If(choice) => {
                let [first, second] =
                    choice.branches.each_ref().map(|branch| Sequence::new(with_constants(branch), kernels));
                Self::If(value, Box::new([first?, second?]))
            }
            Op::Loop(repeat) => {
                Self::Loop(value, Box::new(Repeater::new(repeat.clone(), with_constants(&repeat.body), kernels)?))
            }
            _ => Self::Size(value),
        })
    }
}

/// The values of the constants that regions capture. Built into a region, they are packed and precomputed as any weight is.
fn captured_constants(graph: &Graph, is_constant: &[bool], kernels: &Kernels) -> Result<FxHashMap<Value, Tensor>> {
    let captured = graph.nodes().iter().flat_map(Node::captured).filter(|arg| is_constant[arg.index()]);
    let (stored, computed): (Vec<Value>, Vec<Value>) =
        captured.unique().partition(|&&value| graph[value].tensor().is_some());
    let mut constants: FxHashMap<_, _> =
        stored.into_iter().filter_map(|value| Some((value, graph[value].tensor()?.clone()))).collect();
    let tensors = Folder { graph, kernels, threads: 1 }.evaluate(&computed)?;
    constants.extend(computed.into_iter().zip(tensors));
    Ok(constants)
}

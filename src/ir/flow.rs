//! Branches and loops in a finished graph.
//!
//! A region is a graph of its own. It takes every value that it reads as an input, and may hold the symbols of the graphs
//! around it. Its guards are checked each time it runs, and only then. Weights stay outside.

use std::sync::Arc;

use super::{Attr, AttrValue, Graph, Node, Op, Prim, Value};
use crate::error::{Result, ensure};
use crate::shape::{Bindings, Dim, Symbol};

/// How deep regions may nest. It bounds every recursion over them, and keeps an ONNX file within protobuf's 100 levels.
pub const MAX_NESTING: usize = 30;

/// Runs one of two regions. Its first operand is a 0-D bool, and the others are the inputs of either region.
#[derive(Clone, Debug)]
pub struct If {
    /// The region for true, and the one for false. Their outputs agree in dtype and rank.
    pub branches: [Graph; 2],
    /// The sizes of its results that the regions decide. Each is new here, and is the whole size of an axis.
    pub sizes: Vec<&'static Symbol>,
}

/// Runs a region again and again.
///
/// | | in order |
/// | --- | --- |
/// | operands | the first carried values, the tensors to slice, the captured values |
/// | the body's inputs | the step's index as a 0-D i64, the carried values, each tensor at that index of its first axis, the captured values |
/// | the body's outputs | the next carried values, the values to stack |
/// | results | the last carried values, each step's values at its index of a new first axis |
///
/// Each step draws its own random numbers: see [`Loop::salt`].
#[derive(Clone, Debug)]
pub struct Loop {
    /// The most steps, which is also the first size of each sliced tensor. Only a conditional loop may have none.
    pub steps: Option<Dim>,
    /// Whether it stops once its first carried value, a 0-D bool, is false.
    pub conditional: bool,
    /// Whether the index counts down to 0. Such a loop is not conditional.
    pub reverse: bool,
    /// How many values are carried.
    pub carried: usize,
    /// How many tensors are sliced.
    pub sliced: usize,
    /// One step.
    pub body: Graph,
    /// The sizes of its results that the steps decide. Each is new here, and is the whole size of an axis.
    /// Every step must stack the same shape, and with no step such a size is 0.
    pub sizes: Vec<&'static Symbol>,
}

impl Loop {
    /// What is added to the seed of each draw in a step, given what is added around the loop. Outside every loop that is 0.
    pub fn salt(around: u64, index: u64) -> u64 {
        around.wrapping_add(index).wrapping_add(1).wrapping_mul(Self::SALT_FACTOR)
    }

    /// The odd factor of [`Self::salt`].
    pub const SALT_FACTOR: u64 = 0xd1b5_4a32_d192_ed03;

    /// The index of each step that it may take, in order.
    pub(crate) fn indices(&self, bindings: &Bindings) -> Result<impl Iterator<Item = i64> + use<>> {
        let steps = self.steps.map_or(Ok(i64::MAX), |steps| bindings.value(steps))?;
        let reverse = self.reverse;
        Ok((0..steps).map(move |step| if reverse { steps - 1 - step } else { step }))
    }

    pub(crate) fn check_row(first: &[usize], row: &[usize]) -> Result<()> {
        ensure!(first == row, "every step must stack the same shape, but one gives {first:?} and another {row:?}");
        Ok(())
    }

    pub(super) fn attributes(&self) -> Vec<(&'static str, Attr)> {
        vec![
            ("steps", self.steps.to_attr()),
            ("conditional", self.conditional.to_attr()),
            ("reverse", self.reverse.to_attr()),
            ("carried", self.carried.to_attr()),
            ("sliced", self.sliced.to_attr()),
        ]
    }
}

impl Op {
    /// The branches of an `if`, or the body of a `loop`.
    pub fn regions(&self) -> &[Graph] {
        match self {
            Self::If(choice) => &choice.branches,
            Self::Loop(repeat) => std::slice::from_ref(&repeat.body),
            Self::Input | Self::Weight(_) | Self::Prim(_) | Self::Call(_) | Self::Size(_) | Self::Result(_) => &[],
        }
    }

    /// The symbols that have no value until it has run.
    pub fn sizes(&self) -> &[&'static Symbol] {
        match self {
            Self::Call(call) => &call.sizes,
            Self::If(choice) => &choice.sizes,
            Self::Loop(repeat) => &repeat.sizes,
            Self::Size(symbol) => std::slice::from_ref(symbol),
            Self::Input | Self::Weight(_) | Self::Prim(_) | Self::Result(_) => &[],
        }
    }

    /// Whether it is a branch, a loop or a computed size.
    pub(crate) fn is_flow(&self) -> bool {
        matches!(self, Self::If(_) | Self::Loop(_) | Self::Size(_))
    }

    /// The same op with a pass applied to each of its regions. The pass keeps their inputs, outputs and symbols.
    pub(crate) fn map_regions(&self, mut pass: impl FnMut(&Graph) -> Result<Graph>) -> Result<Self> {
        Ok(match self {
            Self::If(choice) => {
                let branches = [pass(&choice.branches[0])?, pass(&choice.branches[1])?];
                Self::If(Arc::new(If { branches, sizes: choice.sizes.clone() }))
            }
            Self::Loop(repeat) => {
                Self::Loop(Arc::new(Loop { body: pass(&repeat.body)?, sizes: repeat.sizes.clone(), ..**repeat }))
            }
            Self::Input | Self::Weight(_) | Self::Prim(_) | Self::Call(_) | Self::Size(_) | Self::Result(_) => {
                self.clone()
            }
        })
    }

    /// Whether it, or a node of its regions, draws random numbers.
    pub(crate) fn draws(&self) -> bool {
        match self {
            Self::Prim(prim) => matches!(prim, Prim::Random { .. }),
            Self::Call(call) => call.op.attributes().iter().any(|(name, _)| *name == "stream"),
            _ => self.regions().iter().flat_map(Graph::nodes).any(|node| node.op.draws()),
        }
    }
}

impl Node {
    /// The operands that its regions read as they are. They are its last ones, and the regions' last inputs.
    pub fn captured(&self) -> &[Value] {
        match &self.op {
            Op::If(_) => &self.args[1..],
            Op::Loop(repeat) => &self.args[repeat.carried + repeat.sliced..],
            _ => &[],
        }
    }
}

impl Graph {
    /// This graph, and every region in it at any depth.
    pub fn with_regions(&self) -> impl Iterator<Item = &Self> {
        let mut pending = smallvec::SmallVec::<[&Self; 4]>::from_slice(&[self]);
        std::iter::from_fn(move || {
            let graph = pending.pop()?;
            pending.extend(graph.nodes.iter().flat_map(|node| node.op.regions()).rev());
            Some(graph)
        })
    }

    /// Its nodes, and those of its regions at any depth.
    pub fn all_nodes(&self) -> impl Iterator<Item = &Node> {
        self.with_regions().flat_map(Self::nodes)
    }

    /// Whether it has a branch, a loop or a computed size.
    pub(crate) fn has_flow(&self) -> bool {
        self.nodes.iter().any(|node| node.op.is_flow())
    }

    /// A region's input by its position.
    pub(crate) fn input_at(&self, position: usize) -> Value {
        self.inputs[position]
    }
}

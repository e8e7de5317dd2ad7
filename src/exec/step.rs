//! What a graph becomes once its sizes are known: steps that fill buffers.
//!
//! All writers of a buffer come before all of its readers.

use std::sync::Arc;

use super::buffer::{BufferId, View};
use super::formula::{SubtermId, Subterms};
use super::layout::{Extents, common_shape};
use super::routine::{Cut, Multiply, Routine};
use crate::ir::{Origin, Reduce};

pub enum Step {
    Nest(LoopNest),
    Routine(RoutineCall),
}

/// Nested loops over `count` elements, in the order of its views' index. The views have a common shape.
#[derive(Clone)]
pub struct LoopNest {
    pub count: usize,
    pub terms: Subterms,
    pub writes: Vec<Write>,
    /// A routine that does the work in place of the terms, which then only say what it reads.
    pub product: Option<Product>,
}

/// A matrix product that can take turns with nests, on the rows of an operand or a result that is much larger than the rest.
#[derive(Clone)]
pub struct Product {
    pub multiply: Arc<Multiply>,
    pub cut: Cut,
    pub large: BufferId,
}

impl Product {
    pub fn batches(&self) -> usize {
        self.multiply.batches[0].count()
    }

    /// The most parts that it can be cut into.
    pub fn positions(&self) -> usize {
        self.batches() * self.multiply.len(self.cut)
    }
}

#[derive(Clone, Debug)]
pub struct Write {
    pub term: SubtermId,
    pub view: View,
    /// How the terms that meet in one element combine. The view of a reduction covers its whole buffer. Its
    /// dtype is the term's, but that a sum of f32 may go to f64.
    pub reduction: Option<Reduce>,
}

/// Work that is not a row program.
pub struct RoutineCall {
    pub routine: Arc<dyn Routine>,
    pub origin: Origin,
}

impl LoopNest {
    pub fn new(count: usize, terms: Subterms, write: Write) -> Self {
        Self { count, terms, writes: vec![write], product: None }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        self.terms.views().chain(self.writes.iter().map(|write| &write.view))
    }

    /// The sizes of its loops.
    pub fn shape(&self) -> Extents {
        common_shape(self.count, self.views().map(|view| &view.layout)).expect("a nest has a common shape")
    }

    /// The length of its innermost loop.
    pub fn lanes(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }

    /// Roughly its instructions for each element.
    pub fn cost(&self) -> usize {
        self.terms.cost() + self.writes.len()
    }

    pub fn writes_to(&self, buffer: BufferId) -> bool {
        self.writes.iter().any(|write| write.view.buffer == buffer)
    }
}

impl RoutineCall {
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.routine.reads().into_iter().chain([self.routine.writes()]).map(|view| view.buffer)
    }
}

impl Step {
    /// Every buffer that it reads or writes, perhaps more than once.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Nest(nest) => {
                let panels = nest.product.as_ref().and_then(|product| product.multiply.right_buffer());
                nest.views().map(|view| view.buffer).chain(panels).collect()
            }
            Self::Routine(call) => call.buffers().collect(),
        }
    }

    /// The buffer that it writes. Nests have more than one only once they are fused.
    pub fn result(&self) -> BufferId {
        match self {
            Self::Nest(nest) => nest.writes[0].view.buffer,
            Self::Routine(call) => call.routine.writes().buffer,
        }
    }
}

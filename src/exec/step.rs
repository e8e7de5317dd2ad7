//! What a graph becomes once its sizes are known: steps that fill buffers.
//!
//! All writers of a buffer come before all of its readers.

use super::buffer::{BufferId, View};
use super::formula::{TermId, Terms};
use super::layout::{Sizes, common_shape};
use super::routine::Routine;
use crate::ir::{Origin, Reduce};

pub enum Step {
    Pass(Pass),
    Call(Call),
}

/// One loop over `count` elements, in the order of its views' index. The views have a common shape.
#[derive(Clone, Debug)]
pub struct Pass {
    pub count: usize,
    pub terms: Terms,
    pub writes: Vec<Write>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub term: TermId,
    pub view: View,
    /// How the terms that meet in one element combine. The view of a fold covers its whole buffer. Its
    /// dtype is the term's, but that a sum of f32 may go to f64.
    pub fold: Option<Reduce>,
}

/// Work that is not a row program.
pub struct Call {
    pub routine: Box<dyn Routine>,
    pub origin: Origin,
}

impl Pass {
    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        self.terms.views().chain(self.writes.iter().map(|write| &write.view))
    }

    /// The sizes of its loops.
    pub fn shape(&self) -> Sizes {
        common_shape(self.count, self.views().map(|view| &view.layout)).expect("a pass has a common shape")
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

impl Call {
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        self.routine.reads().into_iter().chain([self.routine.writes()]).map(|view| view.buffer)
    }
}

impl Step {
    /// Every buffer that it reads or writes, perhaps more than once.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Pass(pass) => pass.views().map(|view| view.buffer).collect(),
            Self::Call(call) => call.buffers().collect(),
        }
    }

    /// The buffer that it writes. Passes have more than one only once they are fused.
    pub fn result(&self) -> BufferId {
        match self {
            Self::Pass(pass) => pass.writes[0].view.buffer,
            Self::Call(call) => call.routine.writes().buffer,
        }
    }
}

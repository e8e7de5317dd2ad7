//! Branches and loops as the readers meet them: over values that may be sequences or optionals.
//!
//! Those are no types of ours. An optional is its value or nothing, and a sequence is a list while the model is read. One
//! whose length only a run can give is packed into a tensor.

mod branch;
mod form;
mod packed;
mod repeat;
mod sequence;

use std::rc::Rc;

use smallvec::SmallVec;

pub use branch::branch;
pub use packed::Packed;
pub use repeat::{Looping, loop_condition, repeat};
pub use sequence::Sequence;

use crate::decomp::quantization::narrow::Format;
use crate::error::{Result, error};
use crate::ir::Expr;

/// How many nodes of subgraphs may be read in all. A subgraph may be read several times, and each of its own as often again.
pub const MAX_INNER_NODES: usize = 1 << 20;

/// What a name in a model stands for.
#[derive(Clone)]
pub enum Slot<'g> {
    Value(Expr<'g>),
    /// The values of a tensor whose element type is only stored. Few ops can read it.
    Narrow(Expr<'g>, Format),
    Sequence(Rc<Sequence<'g>>),
    /// An optional that is empty, or an operand that is left out.
    Absent,
    /// It comes from something that we cannot lower.
    Refused,
}

pub type Slots<'g> = SmallVec<[Slot<'g>; 4]>;

impl<'g> Slot<'g> {
    pub fn value(&self) -> Option<Expr<'g>> {
        if let Self::Value(value) = self { Some(*value) } else { None }
    }

    /// The same, or the values of a narrow tensor.
    pub fn values(&self) -> Option<Expr<'g>> {
        if let Self::Value(values) | Self::Narrow(values, _) = self { Some(*values) } else { None }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Refused)
    }

    /// The tensor that it must be.
    pub fn tensor(&self) -> Result<Expr<'g>> {
        self.value().ok_or_else(|| error!("it needs a tensor where it has {self}"))
    }

    /// The sequence that it must be.
    pub fn sequence(&self) -> Result<&Sequence<'g>> {
        let Self::Sequence(sequence) = self else { return Err(error!("it needs a sequence where it has {self}")) };
        Ok(sequence)
    }
}

impl<'g> From<Sequence<'g>> for Slot<'g> {
    fn from(sequence: Sequence<'g>) -> Self {
        Self::Sequence(sequence.into())
    }
}

impl std::fmt::Display for Slot<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Value(value) => write!(f, "{}", value.ty()),
            Self::Narrow(values, format) => write!(f, "{}{}", format.name(), values.shape()),
            Self::Sequence(sequence) => write!(f, "{sequence}"),
            Self::Absent | Self::Refused => f.write_str("nothing"),
        }
    }
}

//! The values of a program as it is read, and where their gradients stop.

use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::program::{Id, Operation, Output, with_nested};
use crate::decomp::gradient::StopGradient;
use crate::format::flow::{Sequence, Slot};
use crate::ir::{Expr, Values};

/// The values so far. A tensor is a list of one.
#[derive(Default)]
pub struct Scope<'g> {
    values: FxHashMap<Id, SmallVec<[Expr<'g>; 1]>>,
    arrays: FxHashMap<Id, Rc<Sequence<'g>>>,
    used: FxHashSet<Id>,
    complex: FxHashSet<Id>,
    /// The values that Paddle computes a gradient for.
    differentiable: FxHashSet<Id>,
    has_gradient_flags: bool,
}

/// A model that is saved inside `no_grad` has every computed value flagged, which says nothing about the model.
/// Even there Paddle leaves the flag off copies, lists and an op's side results.
fn has_gradient_flags(ops: &[Operation]) -> bool {
    let computes = |op: &&Operation| {
        !op.inputs.is_empty() && !matches!(&op.name[..], "assign" | "fetch") && !op.name.starts_with("array_")
    };
    let mut results = with_nested(ops).filter(computes).filter_map(|op| op.outputs.first());
    results.any(|result| result.length.is_none() && !result.stops_gradient)
}

impl<'g> Scope<'g> {
    pub fn new(ops: &[Operation]) -> Self {
        let values = with_nested(ops).flat_map(Operation::values);
        Self {
            values: FxHashMap::with_capacity_and_hasher(ops.len(), FxBuildHasher),
            differentiable: FxHashSet::with_capacity_and_hasher(ops.len(), FxBuildHasher),
            complex: values.filter(|value| value.is_complex).map(|value| value.id).collect(),
            has_gradient_flags: has_gradient_flags(ops),
            ..Self::using(with_nested(ops).flat_map(|op| &op.inputs).copied())
        }
    }

    /// One for ops on real numbers, of whose results these are read.
    pub fn using(used: impl IntoIterator<Item = Id>) -> Self {
        Self { used: used.into_iter().collect(), ..Self::default() }
    }

    pub fn get(&self, id: Id) -> Option<&[Expr<'g>]> {
        self.values.get(&id).map(|values| &values[..])
    }

    pub fn array(&self, id: Id) -> Option<&Sequence<'g>> {
        self.arrays.get(&id).map(|array| &**array)
    }

    /// A tensor or an array.
    pub fn slot(&self, id: Id) -> Option<Slot<'g>> {
        let tensor = || if let &[tensor] = self.get(id)? { Some(Slot::Value(tensor)) } else { None };
        self.arrays.get(&id).cloned().map(Slot::Sequence).or_else(tensor)
    }

    pub fn set(&mut self, id: Id, slot: Slot<'g>) {
        match slot {
            Slot::Value(tensor) => self.set_list(id, &[tensor]),
            Slot::Sequence(array) => _ = self.arrays.insert(id, array),
            Slot::Narrow(..) | Slot::Absent | Slot::Refused => {}
        }
    }

    pub fn set_list(&mut self, id: Id, tensors: &[Expr<'g>]) {
        self.values.insert(id, tensors.into());
    }

    /// A result that only passes on what was computed in a block or put into an array. Its flag cuts nothing.
    pub fn set_result(&mut self, output: &Output, slot: Slot<'g>) {
        self.differentiable.extend((!output.stops_gradient && slot.value().is_some()).then_some(output.id));
        self.set(output.id, slot);
    }

    /// Paddle flags the ops of a loop's block as it would those of its first step.
    pub fn share_gradient_flag(&mut self, first: Id, argument: Id) {
        if self.differentiable.contains(&first) {
            self.differentiable.insert(argument);
        }
    }

    pub fn is_used(&self, id: Id) -> bool {
        self.used.contains(&id)
    }

    pub fn is_complex(&self, id: Id) -> bool {
        self.complex.contains(&id)
    }

    /// Whether an op takes or gives complex numbers.
    pub fn involves_complex(&self, op: &Operation) -> bool {
        op.inputs.iter().any(|&id| self.is_complex(id)) || op.outputs.iter().any(|output| output.is_complex)
    }

    /// A first output that is a list takes all the results. Outputs that a rule does not give stay undefined.
    pub fn define(&mut self, op: &Operation, results: Values<'g>) {
        // Later ops may read what it wrote by the number of the tensor that it wrote into.
        if op.name == "assign_out"
            && let [_, target @ (1..)] = op.inputs[..]
        {
            self.set_list(target, &results);
        }
        match op.outputs.first() {
            Some(list) if list.length.is_some() => self.insert(op, list, results),
            _ => {
                let mut results = results.into_iter();
                for output in &op.outputs {
                    let tensors: Values = results.by_ref().take(output.length.unwrap_or(1)).collect();
                    if !tensors.is_empty() {
                        self.insert(op, output, tensors);
                    }
                }
            }
        }
    }

    /// Paddle flags all that follows from flagged values too, so a flag is a cut only where an operand has none.
    fn insert(&mut self, op: &Operation, output: &Output, mut tensors: Values<'g>) {
        if !output.stops_gradient || !self.has_gradient_flags {
            // Marking what it writes into would change how the ops before it are read in a loop's next reading.
            self.differentiable.extend((op.overwritten != Some(output.id)).then_some(output.id));
        } else if op.name != "share_data" && op.inputs.iter().any(|id| self.differentiable.contains(id)) {
            let has_gradient = |x: &&mut Expr| x.dtype().is_float() && x.splat().is_none();
            tensors.iter_mut().filter(has_gradient).for_each(|x| *x = x.call(StopGradient {}));
        }
        self.set_list(output.id, &tensors);
    }
}

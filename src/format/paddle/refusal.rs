//! Every op of a program that cannot be read, whatever comes before it.
//!
//! Each is tried alone, on stand-ins of the types that its operands declare. Those are not reliable, so only an op's own
//! refusal counts, and no other error.

use rustc_hash::{FxHashMap, FxHashSet};

use super::ops;
use super::program::{Id, Operation, Output, with_nested};
use super::scope::Scope;
use super::site::Site;
use super::walk::is_structure;
use crate::format::unread::{Cure, Refusals};
use crate::ir::{Builder, Type, Values};
use crate::shape::Dim;
use crate::values;

struct Survey<'a> {
    /// The op that defines each value, and how that declares it.
    definitions: FxHashMap<Id, (&'a Operation, &'a Output)>,
    used: FxHashSet<Id>,
}

pub fn refusals(ops: &[Operation]) -> Refusals {
    let values = with_nested(ops).flat_map(|op| op.values().map(move |value| (value.id, (op, value))));
    let survey =
        Survey { definitions: values.collect(), used: with_nested(ops).flat_map(|op| &op.inputs).copied().collect() };
    let scope = Scope::new(ops);
    let mut refusals = Refusals::default();
    for op in with_nested(ops).filter(|op| !is_structure(op)) {
        let is_complex = scope.involves_complex(op);
        let cause = match ops::find(&op.name, is_complex) {
            None if is_complex => Some("an op that we do not know on complex numbers".to_owned()),
            None => Some("an op that we do not know".to_owned()),
            Some(_) if is_complex => None,
            Some(rule) => survey.refusal(op, rule),
        };
        if let Some(cause) = cause {
            refusals.add(&op.name, &op.label(), &cause, Cure::None);
        }
    }
    refusals
}

impl Survey<'_> {
    fn refusal(&self, op: &Operation, rule: ops::Rule) -> Option<String> {
        let builder = Builder::new();
        let mut scope = Scope::using(op.outputs.iter().map(|output| output.id).filter(|id| self.used.contains(id)));
        for &id in &op.inputs {
            scope.set_list(id, &self.stand_in(&builder, id).unwrap_or_default());
        }
        let site = Site::new(op, &builder, &scope, &[]);
        let error = match rule(&site) {
            Ok(_) => site.check_read().err()?,
            Err(error) => site.has_refused().then_some(error)?,
        };
        Some(error.cause().to_owned())
    }

    fn stand_in<'g>(&self, builder: &'g Builder, id: Id) -> Option<Values<'g>> {
        match self.definitions.get(&id)?.0 {
            list if list.name == "combine" => {
                list.inputs.iter().map(|&id| Some(*self.tensor(builder, id)?.first()?)).collect()
            }
            _ => self.tensor(builder, id),
        }
    }

    /// A constant stays one, since a rule may need its value.
    fn tensor<'g>(&self, builder: &'g Builder, id: Id) -> Option<Values<'g>> {
        let (op, declared) = self.definitions.get(&id)?;
        if let Some(rule) = ops::find(&op.name, false).filter(|_| op.inputs.is_empty()) {
            return rule(&Site::new(op, builder, &Scope::using([]), &[])).ok();
        }
        let name = format!("operand_{}", builder.graph().inputs().len());
        let size =
            |(axis, &size): (usize, &i64)| if size < 0 { Dim::named(format!("{name}_{axis}")) } else { size.into() };
        let shape = declared.shape.iter().enumerate().map(size).collect();
        Some(values![builder.input(&name, Type { dtype: declared.dtype?, shape })])
    }
}

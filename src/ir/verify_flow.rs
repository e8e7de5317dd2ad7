//! The verifier's checks of a branch, a loop and a `size` node: that the types on the two sides of each edge agree.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Graph, If, Loop, Op, Type, Value};
use crate::error::{Result, ensure};
use crate::shape::{Dim, Shape, Symbol};
use crate::tensor::DType;

impl Graph {
    pub(super) fn verify_flow(&self, value: Value) -> Result<()> {
        let node = &self[value];
        ensure!(value.index() + node.results() <= self.nodes.len(), "its results do not follow it");
        node.op.regions().iter().try_for_each(Self::verify)?;
        let operands = node.args.iter().map(|&arg| self[arg].ty).collect_vec();
        let results = self.result_types(value);
        match &node.op {
            Op::If(choice) => verify_if(choice, &operands, &results),
            Op::Loop(repeat) => verify_loop(repeat, &operands, &results),
            _ => agree(&[scalar(DType::I64); 2], &[operands, results].concat(), &[]),
        }
    }

    fn edges(&self) -> [Vec<Type>; 2] {
        [&self.inputs, &self.outputs].map(|values| values.values().map(|&value| self[value].ty).collect())
    }
}

fn scalar(dtype: DType) -> Type {
    Type::new(dtype, Shape::scalar())
}

fn verify_if(choice: &If, operands: &[Type], results: &[Type]) -> Result<()> {
    for [inputs, outputs] in choice.branches.iter().map(Graph::edges) {
        agree(&[&[scalar(DType::Bool)], &inputs[..]].concat(), operands, &[])?;
        agree(results, &outputs, &choice.sizes)?;
    }
    Ok(())
}

fn verify_loop(repeat: &Loop, operands: &[Type], results: &[Type]) -> Result<()> {
    let Loop { steps, conditional, reverse, carried, sliced, ref body, ref sizes } = *repeat;
    let [inputs, outputs] = body.edges();
    ensure!(carried + sliced < inputs.len() && carried <= outputs.len(), "its body has too few inputs or outputs");
    ensure!(inputs[0] == scalar(DType::I64), "its index is {}", inputs[0]);
    let can_stop = carried > 0 && inputs[1] == scalar(DType::Bool) && !reverse;
    ensure!(if conditional { can_stop } else { steps.is_some() }, "it has no way to end");
    ensure!(sliced == 0 || steps.is_some(), "it slices, and has no number of steps");

    let stacked = |ty: &Type, count: Option<Dim>| Type::new(ty.dtype, ty.shape.splice(0..0, count.as_slice()));
    let (own, rest) = inputs[1..].split_at(carried);
    let wholes = rest.iter().enumerate().map(|(position, ty)| stacked(ty, steps.filter(|_| position < sliced)));
    agree(&own.iter().copied().chain(wholes).collect_vec(), operands, &body.varying)?;
    agree(own, &outputs[..carried], &body.varying)?;

    let taken = results.get(carried).and_then(|stack| stack.shape.first().copied());
    let is_counted = |taken: Dim| taken.symbol().is_some_and(|symbol| sizes.contains(&symbol));
    ensure!(
        taken.is_none_or(|taken| if conditional { is_counted(taken) } else { Some(taken) == steps }),
        "it miscounts its steps"
    );
    let stacks = outputs[carried..].iter().map(|ty| stacked(ty, taken));
    agree(results, &own.iter().copied().chain(stacks).collect_vec(), sizes)
}

/// Whether types are those that are due, in which each of these symbols may stand for any one size.
fn agree(due: &[Type], found: &[Type], symbols: &[&'static Symbol]) -> Result<()> {
    let mut met = FxHashMap::default();
    let mut size_fits = |(&due, &found): (&Dim, &Dim)| match due.symbol().filter(|symbol| symbols.contains(symbol)) {
        Some(symbol) => *met.entry(symbol).or_insert(found) == found,
        None => due == found,
    };
    let fits = |(due, found): (&Type, &Type)| {
        due.dtype == found.dtype
            && due.shape.rank() == found.shape.rank()
            && due.shape.iter().zip(found.shape.dims()).all(&mut size_fits)
    };
    ensure!(due.len() == found.len() && due.iter().zip(found).all(fits), "{due:?} is due, but there is {found:?}");
    Ok(())
}

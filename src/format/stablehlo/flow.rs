//! `if` and `while`. A region reads what it captures from around it.

use itertools::Itertools;

use super::function::{Function, Register};
use super::primitives;
use super::syntax::array;
use super::translate::nodes;
use crate::error::Result;
use crate::ir::{Binary, Bitwise, Compare, Graph, If, Loop, Prim, Type};
use crate::shape::{Axes, Dim};
use crate::tensor::DType;

pub fn branch(
    function: &mut Function,
    choice: &If,
    operands: &[Register],
    types: &[Type],
    decompositions: &mut Vec<Graph>,
) -> Result<Vec<Register>> {
    let mut branch = |f: &mut Function, position: usize, _: &[Register]| {
        nodes(f, &choice.branches[position], &operands[1..], decompositions)
    };
    function.with_regions("if", &operands[..1], &[&[], &[]], &mut branch, "", types)
}

/// A `while` over the number of steps taken and the results so far. The stacks start as zeros.
pub fn repeat(
    function: &mut Function,
    repeat: &Loop,
    operands: &[Register],
    types: &[Type],
    decompositions: &mut Vec<Graph>,
) -> Result<Vec<Register>> {
    let mut state = vec![integer(function, 0)?];
    state.extend_from_slice(&operands[..repeat.carried]);
    for &ty in &types[repeat.carried..] {
        let zero = function.scalar(ty.dtype, 0.into())?;
        state.push(primitives::write(function, &Prim::Broadcast { shape: ty.shape, axes: Axes::new() }, &[zero], ty)?);
    }
    let types = state.iter().map(|register| register.ty).collect_vec();
    let mut region = |f: &mut Function, position: usize, state: &[Register]| match position {
        0 => Ok(vec![goes_on(f, repeat, state)?]),
        _ => step(f, repeat, state, &operands[repeat.carried..], decompositions),
    };
    Ok(function.with_regions("while", &state, &[&types, &types], &mut region, "", &types)?.split_off(1))
}

fn fixed_steps(repeat: &Loop) -> Option<i64> {
    repeat.steps.map(|steps| steps.known().expect("the target has fixed the number of steps"))
}

fn goes_on(f: &mut Function, repeat: &Loop, state: &[Register]) -> Result<Register> {
    let Some(steps) = fixed_steps(repeat) else { return Ok(state[1]) };
    let limit = integer(f, steps)?;
    let is_within =
        primitives::write(f, &Prim::Compare(Compare::Lt), &[state[0], limit], Type { dtype: DType::Bool, ..limit.ty })?;
    match repeat.conditional {
        true => primitives::write(f, &Prim::Bitwise(Bitwise::And), &[is_within, state[1]], is_within.ty),
        false => Ok(is_within),
    }
}

/// `given` has the sliced and the captured operands.
fn step(
    f: &mut Function,
    repeat: &Loop,
    state: &[Register],
    given: &[Register],
    decompositions: &mut Vec<Graph>,
) -> Result<Vec<Register>> {
    let taken = state[0];
    let (carried, stacks) = state[1..].split_at(repeat.carried);
    let index = match fixed_steps(repeat).filter(|_| repeat.reverse) {
        Some(steps) => integer(f, steps - 1).and_then(|last| arithmetic(f, Binary::Sub, [last, taken]))?,
        None => taken,
    };
    let zero = integer(f, 0)?;
    let starts = |whole: Register| [index].into_iter().chain(std::iter::repeat_n(zero, whole.ty.shape.rank() - 1));
    let one_row = |whole: Register| Type::new(whole.ty.dtype, whole.ty.shape.with(0, Dim::ONE));

    let mut inputs = [&[index], carried].concat();
    for &whole in &given[..repeat.sliced] {
        let sizes = format!("slice_sizes = {}", array(one_row(whole).shape.dims()));
        let row =
            f.op("dynamic_slice", &[whole].into_iter().chain(starts(whole)).collect_vec(), &sizes, one_row(whole))?;
        inputs.push(f.op("reshape", &[row], "", Type::new(row.ty.dtype, row.ty.shape.without(&[0])))?);
    }
    inputs.extend_from_slice(&given[repeat.sliced..]);
    let mut next = nodes(f, &repeat.body, &inputs, decompositions)?;
    for (output, &stack) in next[repeat.carried..].iter_mut().zip(stacks) {
        let row = f.op("reshape", &[*output], "", one_row(stack))?;
        *output =
            f.op("dynamic_update_slice", &[stack, row].into_iter().chain(starts(stack)).collect_vec(), "", stack.ty)?;
    }
    let one = integer(f, 1)?;
    next.insert(0, arithmetic(f, Binary::Add, [taken, one])?);
    Ok(next)
}

fn integer(f: &mut Function, value: i64) -> Result<Register> {
    f.scalar(DType::I64, value.into())
}

fn arithmetic(f: &mut Function, op: Binary, operands: [Register; 2]) -> Result<Register> {
    primitives::write(f, &Prim::Binary(op), &operands, operands[0].ty)
}

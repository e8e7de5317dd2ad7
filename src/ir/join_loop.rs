//! Making a `loop` node of a body that has been built.
//!
//! A carried value that never changes is captured instead, what does not depend on the step is hoisted, and `x[index]` of a
//! captured tensor becomes a slice, whose gradient costs a row at each step and not the whole tensor.

use std::sync::Arc;

use itertools::Itertools;

use super::computed::NewSizes;
use super::region::{Draft, Hoist, Region};
use super::{Builder, Expr, Loop, Op, Prim, Repeat, Type, Value, Values};
use crate::error::Result;
use crate::shape::{Dim, Symbol};

impl Repeat<'_, '_> {
    /// Whether no condition keeps the first step from running.
    fn starts(&self) -> bool {
        !self.conditional || self.carried[0].splat().is_some_and(|go| go.to_f64() != 0.0)
    }

    fn never_changes(&self, position: usize, body: &Draft) -> bool {
        let first = self.carried[position];
        let input = body.inputs[1 + position];
        let is_needed_to_stop = self.conditional && position == 0 && !(self.starts() && self.steps.is_some());
        let is_passed_on = [input.value(), first.value()].contains(&body.outputs[position].value());
        is_passed_on && first.ty() == input.ty() && !is_needed_to_stop
    }
}

fn pick<'g>(values: &[Expr<'g>], positions: &[usize]) -> Values<'g> {
    positions.iter().map(|&position| values[position]).collect()
}

impl Builder {
    pub(super) fn join_loop<'g>(
        &'g self,
        repeat: Repeat<'_, 'g>,
        body: Draft<'g>,
        varying: &[&'static Symbol],
        has_history: bool,
    ) -> Result<Values<'g>> {
        let count = repeat.carried.len();
        let (fixed, moving): (Vec<usize>, Vec<usize>) =
            (0..count).partition(|&position| repeat.never_changes(position, &body));
        let conditional = repeat.conditional && !fixed.contains(&0);
        let (given, slices) = body.inputs[1..].split_at(count);
        let (next, rows) = body.outputs.split_at(count);
        let history = if has_history { pick(given, &moving) } else { Values::new() };
        let draft = Draft {
            inputs: [&body.inputs[..1], &pick(given, &moving), slices, &pick(given, &fixed)].concat().into(),
            outputs: [&pick(next, &moving), rows, &history].concat().into(),
        };
        let hoist = match repeat.starts() && repeat.steps.is_none_or(|steps| Dim::ONE.surely_at_most(steps)) {
            _ if self.keeps_history() => Hoist::Nothing,
            true => Hoist::All,
            false => Hoist::Layouts,
        };
        let mut region = self.close_region(&draft, varying, hoist);
        let mut results: Values = repeat.carried.into();
        if repeat.steps == Some(Dim::ZERO) {
            let size = |&dim: &Dim| if region.decides(dim) { Dim::ZERO } else { dim };
            let shape = |row: &Expr| [Dim::ZERO].into_iter().chain(row.shape().iter().map(size)).collect_vec();
            results.extend(rows.iter().map(|row| self.full(Type::new(row.dtype(), shape(row)), 0)));
            return Ok(results);
        }

        let mut sliced: Values = repeat.sliced.into();
        for (gather, whole) in
            repeat.steps.map_or_else(Vec::new, |steps| self.indexed_by_step(&region, steps, conditional))
        {
            region.excerpt.nodes.swap_remove(&gather);
            region.excerpt.inputs.shift_insert(1 + moving.len() + sliced.len(), gather);
            sliced.push(whole);
        }
        let own_inputs = region.excerpt.inputs.len();
        self.capture(&mut region);
        let captured = region.excerpt.inputs.iter().skip(own_inputs).map(|&value| Expr::new(self, value)).collect_vec();

        let counted = repeat.steps.filter(|_| !conditional);
        let (types, sizes) = self.loop_types(&region, &pick(given, &moving), &draft.outputs[moving.len()..], counted);
        let node = Loop {
            steps: repeat.steps,
            conditional,
            reverse: repeat.reverse,
            carried: moving.len(),
            sliced: sliced.len(),
            body: region.excerpt.to_graph(&self.graph()),
            sizes,
        };
        let operands = [&pick(repeat.carried, &moving)[..], &sliced, &pick(repeat.carried, &fixed), &captured].concat();
        let made = self.push_results(Op::Loop(Arc::new(node)), &operands, &types);
        moving.iter().zip(&made).for_each(|(&position, &last)| results[position] = last);
        results.extend_from_slice(&made[moving.len()..][..rows.len()]);
        self.status().map(|()| results)
    }

    /// Each `gather` of an outer tensor at the index, with the tensor to slice instead.
    fn indexed_by_step(&self, body: &Region, steps: Dim, conditional: bool) -> Vec<(Value, Expr<'_>)> {
        let is_outer = |value: Value| !self.state.borrow().depends[value.index()].is_closed;
        let whole = |value: Value| {
            let node = self.graph()[value].clone();
            let Some(&Prim::Gather { axis, batch: 0 }) = node.prim() else { return None };
            let x = Expr::new(self, node.args[0]);
            // A loop that may end early need not reach an index that is out of range.
            let fits = steps.surely_at_most(x.dim(axis)) || !conditional && !(x.dim(axis) + 1).surely_at_most(steps);
            (node.args[1] == body.excerpt.inputs[0] && is_outer(x.value()) && fits)
                .then(|| x.narrow(axis, 0, steps).move_axis(axis, 0))
        };
        body.excerpt.nodes.iter().filter_map(|&value| Some((value, whole(value)?))).collect()
    }

    /// The types of the results, and the new symbols in them. `steps` is their number, if it is known beforehand.
    fn loop_types(
        &self,
        body: &Region,
        carried: &[Expr],
        rows: &[Expr],
        steps: Option<Dim>,
    ) -> (Vec<Type>, Vec<&'static Symbol>) {
        let mut new_sizes = NewSizes::new(self);
        let mut types = Vec::new();
        for (position, value) in carried.iter().chain(rows).enumerate() {
            let is_stacked = position >= carried.len();
            let taken = is_stacked.then(|| steps.unwrap_or_else(|| new_sizes.named("steps", None)));
            let size =
                |&dim: &Dim| if body.decides(dim) { new_sizes.named("size", Some((is_stacked, dim))) } else { dim };
            types.push(Type::new(value.dtype(), taken.into_iter().chain(value.shape().iter().map(size)).collect_vec()));
        }
        (types, new_sizes.symbols())
    }
}

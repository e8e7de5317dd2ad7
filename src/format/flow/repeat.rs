//! Reading a loop.
//!
//! A sequence that the steps only append to becomes a stacked output, and so has a gradient. Any other is carried. A loop
//! whose carried values have no common form, as when one changes its rank, is unrolled.

use itertools::{Itertools, izip};

use super::form::{Form, flatten, unflatten};
use super::{Packed, Sequence, Slot, Slots};
use crate::error::{Error, Result, bail, ensure, error};
use crate::ir::{Builder, Expr, Repeat, Step, Values, stack};
use crate::shape::{Dim, Shape};

/// The most steps of a loop that is unrolled.
const MAX_UNROLLED: i64 = 1 << 14;

/// What a loop runs over, as in [`Repeat`].
#[derive(Clone, Copy, Default)]
pub struct Looping<'a, 'g> {
    pub steps: Option<Dim>,
    pub conditional: bool,
    pub carried: &'a [Slot<'g>],
    pub sliced: &'a [Expr<'g>],
    /// The positions of the carried sequences of which the body only appends to the end.
    pub only_appended: &'a [usize],
    /// The positions at which a 0-D first value only stands in for one of the shape that a step gives.
    pub placeholders: &'a [usize],
}

/// From a step's index, carried values and slices, to the next carried values and then the tensors to stack.
type Body<'a, 'g> = dyn FnMut(Expr<'g>, Slots<'g>, &[Expr<'g>]) -> Result<Slots<'g>> + 'a;

/// A condition of one element as a loop carries it: 0-D, and a constant if it is known now.
pub fn loop_condition(condition: Expr) -> Slot {
    let condition = condition.reshape(Shape::scalar());
    Slot::Value(condition.decided().map_or(condition, |known| condition.builder().scalar(condition.dtype(), known)))
}

/// Gives the last carried values and then the stacks. It may read the body several times.
pub fn repeat<'g>(builder: &'g Builder, looping: Looping<'_, 'g>, body: &mut Body<'_, 'g>) -> Result<Slots<'g>> {
    let mut checked = |index, carried: Slots<'g>, slices: &[Expr<'g>]| {
        let count = carried.len();
        let outputs = body(index, carried, slices)?;
        ensure!(outputs.len() >= count, "its body gives {} values, but {count} are carried", outputs.len());
        Ok(outputs)
    };
    let mut attempt = Attempt::first(builder, looping);
    loop {
        let built = attempt.build(&mut checked);
        match (attempt.setback.take(), built) {
            (Some(Setback::OtherForms), _) => {}
            (Some(Setback::Placeholder(at, shape)), _) => {
                attempt.firsts[at] = Slot::Value(attempt.firsts[at].tensor()?.broadcast_to(shape));
            }
            (Some(Setback::NoForm), Err(error)) => return unrolled(builder, looping, &mut checked, error),
            (Some(Setback::ConditionRefused(count)), _) => return Ok(vec![Slot::Refused; count].into()),
            (_, built) => return built,
        }
    }
}

/// Why a reading of the body was given up.
enum Setback {
    OtherForms,
    NoForm,
    /// With its position, and the shape that it stands for.
    Placeholder(usize, Shape),
    /// With the number of results.
    ConditionRefused(usize),
}

struct Attempt<'a, 'g> {
    builder: &'g Builder,
    looping: Looping<'a, 'g>,
    firsts: Slots<'g>,
    /// One that is appended to is not carried, and each step starts it empty.
    forms: Vec<Form>,
    appended: Vec<usize>,
    /// The forms of what the last reading stacked: for each of `appended`, and then for the body's further outputs.
    stacked: Vec<Form>,
    setback: Option<Setback>,
}

impl<'a, 'g> Attempt<'a, 'g> {
    fn first(builder: &'g Builder, looping: Looping<'a, 'g>) -> Self {
        let mut forms = looping.carried.iter().map(Form::of).collect_vec();
        let is_sequence = |&at: &usize| matches!(looping.carried[at], Slot::Sequence(_));
        let appended = looping.only_appended.iter().copied().filter(is_sequence).collect_vec();
        appended.iter().for_each(|&at| forms[at] = Form::List(0));
        Self { builder, looping, firsts: looping.carried.into(), forms, appended, stacked: Vec::new(), setback: None }
    }

    fn build(&mut self, body: &mut Body<'_, 'g>) -> Result<Slots<'g>> {
        let Self { builder, looping: Looping { steps, conditional, carried: firsts, sliced, .. }, .. } = *self;
        let carried = flatten(builder, &self.firsts, &self.forms)?;
        let is_inner = builder.later_sizes();
        let repeat = Repeat { steps, conditional, carried: &carried, sliced, reverse: false };
        let mut tensors = builder.repeat(repeat, |step| self.step(step, body, &is_inner))?.into_iter();
        let mut results = unflatten(&mut tensors, &self.forms);
        let mut stacks = unflatten(&mut tensors, &self.stacked).into_iter();
        for (&at, stack) in self.appended.iter().zip(stacks.by_ref()) {
            let added = stack.value().map(|stack| Sequence::Packed(Packed::along(stack.merge_axes(0..2), 0)));
            let first = firsts[at].sequence()?;
            let whole = first.splice(builder, [first.count(); 2], &added.unwrap_or(Sequence::EMPTY));
            results[at] = whole.inspect_err(|_| self.setback = Some(Setback::NoForm))?.into();
        }
        results.extend(stacks);
        Ok(results)
    }

    fn step(
        &mut self,
        step: Step<'_, 'g>,
        body: &mut Body<'_, 'g>,
        is_inner: impl Fn(Dim) -> bool,
    ) -> Result<Values<'g>> {
        let given = unflatten(&mut step.carried.iter().copied(), &self.forms);
        let outputs = body(step.index, given.clone(), step.slices)?;
        if self.looping.conditional && outputs[0].is_refused() {
            self.setback = Some(Setback::ConditionRefused(outputs.len()));
            bail!("its condition is refused");
        }
        for &at in self.looping.placeholders {
            if let Some((_, next)) =
                given[at].value().zip(outputs[at].value()).filter(|(a, b)| a.rank() == 0 && b.rank() > 0)
            {
                let shape = next.shape().map(|size| if is_inner(size) { Dim::ZERO } else { size });
                self.setback = Some(Setback::Placeholder(at, shape));
                bail!("a placeholder must take another shape");
            }
        }
        let mut rows = Slots::new();
        for (at, given, next) in izip!(0.., &given, &outputs) {
            if !self.appended.contains(&at) {
                let Some(common) = Form::common(given, next, &is_inner) else {
                    self.setback = Some(Setback::NoForm);
                    bail!("a carried value must keep its dtype and rank, but a step makes {next} of {given}");
                };
                if !common.is_like(self.forms[at]) {
                    self.change_form(at, common);
                }
            } else if let Some(row) = appended_row(next, &is_inner) {
                rows.push(row);
            } else {
                self.change_form(at, Form::of(&self.looping.carried[at]));
            }
        }
        ensure!(self.setback.is_none(), "its carried values must take other forms");
        for row in &outputs[given.len()..] {
            rows.push(if row.is_refused() { Slot::Refused } else { Slot::Value(row.tensor()?) });
        }
        self.stacked = rows.iter().map(Form::of).collect();
        let mut tensors = flatten(self.builder, &outputs, &self.forms)?;
        tensors.extend(rows.iter().filter_map(Slot::value));
        Ok(tensors)
    }

    fn change_form(&mut self, at: usize, form: Form) {
        self.forms[at] = form;
        self.appended.retain(|&other| other != at);
        self.setback = Some(Setback::OtherForms);
    }
}

/// What a step has appended, as one tensor to stack. `None` if joining its items along an axis would hold more.
fn appended_row<'g>(appended: &Slot<'g>, is_inner: impl Fn(Dim) -> bool) -> Option<Slot<'g>> {
    let Sequence::List(items) = appended.sequence().ok()? else { return None };
    let Some(first) = items.first() else { return Some(Slot::Absent) };
    let varying = first.shape().iter().filter(|&&size| is_inner(size)).count();
    (varying != 1 && items.iter().all(|item| item.ty() == first.ty())).then(|| Slot::Value(stack(items, 0)))
}

/// Reads the body once for each step. Where those are not known, fails with the error that asks for it.
fn unrolled<'g>(
    builder: &'g Builder,
    looping: Looping<'_, 'g>,
    body: &mut Body<'_, 'g>,
    why: Error,
) -> Result<Slots<'g>> {
    let steps = looping.steps.or(looping.sliced.first().map(|x| x.dim(0))).unwrap_or(Dim::Known(i64::MAX));
    let Dim::Known(steps) = steps else { return Err(why.needing_all(builder.needs_of(steps).unwrap_or_default())) };
    let mut carried: Slots = looping.carried.into();
    let mut stacks: Vec<Slots> = Vec::new();
    for index in 0..steps {
        if looping.conditional {
            let condition = carried[0].value().ok_or_else(|| why.clone())?;
            let unknown = || why.clone().needing_all(condition.needs().unwrap_or_default());
            if condition.decided().ok_or_else(unknown)? == 0 {
                break;
            }
        }
        if index == MAX_UNROLLED {
            return Err(error!("{}, and over {MAX_UNROLLED} steps are not unrolled", why.cause()));
        }
        let slices: Values = looping.sliced.iter().map(|x| x.at(0, index)).collect();
        carried = body(builder.size(index), carried, &slices)?;
        stacks.resize(carried.len() - looping.carried.len(), Slots::new());
        stacks.iter_mut().zip(carried.drain(looping.carried.len()..)).for_each(|(stack, row)| stack.push(row));
    }
    for rows in stacks {
        let tensors = rows.iter().map(Slot::tensor).collect::<Result<Values>>();
        carried.push(if rows.iter().any(Slot::is_refused) { Slot::Refused } else { Slot::Value(stack(&tensors?, 0)) });
    }
    Ok(carried)
}

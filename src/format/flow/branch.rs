//! Reading a choice between two subgraphs.

use itertools::Itertools;

use super::form::{Form, flatten, unflatten};
use super::{Slot, Slots};
use crate::error::{Result, bail, ensure, error};
use crate::ir::Expr;
use crate::tensor::DType;

/// Gives `read(true)` where the condition holds, and else `read(false)`. It may read each of them twice.
///
/// A condition that is known now leaves no node. Where two branches cannot be one node, the error asks for what decides it.
pub fn branch<'g>(condition: Expr<'g>, mut read: impl FnMut(bool) -> Result<Slots<'g>>) -> Result<Slots<'g>> {
    let is_condition = condition.dtype() == DType::Bool && condition.shape().numel().equals(1) != Some(false);
    ensure!(is_condition, "the condition must be one bool, but it is {}", condition.ty());
    if let Some(known) = condition.decided() {
        return read(known != 0);
    }
    let both = both_branches(condition, &mut read);
    if both.as_ref().is_ok_and(|results| !results.iter().any(Slot::is_refused)) {
        return both;
    }
    match condition.constant() {
        Some(known) => read(known.get(0).to_f64() != 0.0),
        None => both.map_err(|error| {
            let needs = error.needs().clone().and(condition.needs().unwrap_or_default());
            error.needing_all(needs)
        }),
    }
}

fn both_branches<'g>(condition: Expr<'g>, read: &mut impl FnMut(bool) -> Result<Slots<'g>>) -> Result<Slots<'g>> {
    let builder = condition.builder();
    let is_inner = builder.later_sizes();
    let mut forms = Vec::new();
    let mut first: Option<Slots> = None;
    let mut must_repack = false;
    let mut built = builder.branch(condition, |taken| {
        let slots = read(taken)?;
        let Some(first) = &first else {
            forms = slots.iter().map(Form::of).collect();
            return flatten(builder, first.insert(slots), &forms);
        };
        let disagree = || {
            let [first, second] = [first, &slots].map(|slots| slots.iter().join(", "));
            error!("its branches must agree in dtypes and ranks, but one gives {first} and the other {second}")
        };
        let common = first.iter().zip(&slots).map(|(a, b)| Form::common(a, b, &is_inner));
        let common: Vec<_> =
            common.collect::<Option<_>>().filter(|_| first.len() == slots.len()).ok_or_else(disagree)?;
        must_repack = !common.iter().zip(&forms).all(|(common, &own)| common.is_like(own));
        forms = common;
        if must_repack {
            bail!("the first branch must give its results in another form");
        }
        flatten(builder, &slots, &forms)
    });
    if must_repack {
        built = builder.branch(condition, |taken| flatten(builder, &read(taken)?, &forms));
    }
    Ok(unflatten(&mut built?.into_iter(), &forms))
}

//! What each of Paddle's ops is in our terms.

mod arithmetic;
mod arrays;
mod complex;
mod creation;
mod images;
mod indexing;
mod layout;
mod network;
mod recurrent;
mod reduction;
mod sampling;
mod selection;

pub use arrays::array_rule;

use super::site::Site;
use crate::error::Result;
use crate::ir::{Expr, Values};
use crate::values;

/// Gives an op's results in order. It may leave off later ones that programs do not read.
pub type Rule = for<'g> fn(&Site<'_, 'g>) -> Result<Values<'g>>;

pub fn find(name: &str, is_complex: bool) -> Option<Rule> {
    let families = [
        creation::rule,
        layout::rule,
        arithmetic::rule,
        network::rule,
        reduction::rule,
        indexing::rule,
        images::rule,
        selection::rule,
        sampling::rule,
        recurrent::rule,
    ];
    if is_complex { complex::rule(name) } else { families.iter().find_map(|family| family(name)) }
}

fn one(result: Expr) -> Result<Values> {
    Ok(values![result])
}

fn unary<'g>(op: &Site<'_, 'g>, f: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    one(f(op.input(0)?))
}

fn binary<'g>(op: &Site<'_, 'g>, f: impl FnOnce(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Result<Values<'g>> {
    one(f(op.input(0)?, op.input(1)?))
}

/// A formula of several steps on the first operand. Half types are computed in f32, and cast back once.
fn widened<'g>(op: &Site<'_, 'g>, f: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Values<'g>> {
    let x = op.input(0)?;
    one(f(x.widened())?.cast_like(x))
}

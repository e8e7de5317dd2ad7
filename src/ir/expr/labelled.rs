//! A `dot` whose axes are named by letters.

use itertools::Itertools;
use smallvec::SmallVec;

use super::Expr;
use crate::error::error;
use crate::ir::Type;
use crate::ir::placeholder::ones;
use crate::shape::Axes;

/// A letter, or the position of an axis within `...`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Label {
    Letter(u8),
    Unnamed(usize),
}

type Labels = SmallVec<[Label; 8]>;

/// The product of two tensors, summed over the letters that the result lacks: `einsum("bik,bjk->bij", [a, b])`.
///
/// It is one `dot`, and a transpose if the result's order needs one. `...` stands for one run of further axes. Nothing
/// broadcasts, and each letter is in at least two of the three terms; the `einsum` composite has no such limits.
pub fn einsum<'g>(equation: &str, [a, b]: [Expr<'g>; 2]) -> Expr<'g> {
    let (operands, result) = equation.split_once("->").unwrap_or((equation, ""));
    let (left, right) = operands.split_once(',').unwrap_or((operands, ""));
    let unnamed =
        |term: &str, x: Expr| term.contains("...").then(|| (x.rank() + "...".len()).saturating_sub(term.len()));
    let unnamed = unnamed(left, a).or(unnamed(right, b)).unwrap_or(0);
    let [left, right, result] = [left, right, result].map(|term| labels(term, unnamed));

    let is_shared = |label: &Label| left.contains(label) && right.contains(label);
    let (batch, summed): (Labels, Labels) =
        left.iter().copied().filter(is_shared).partition(|label| result.contains(label));
    let free = left.iter().chain(&right).copied().filter(|label| !is_shared(label));
    let product: Labels = batch.iter().copied().chain(free).collect();
    let order = axes(&product, &result);
    let fits = [left.len(), right.len(), order.len()] == [a.rank(), b.rank(), result.len()]
        && product.len() == result.len()
        && [&left, &right, &result].iter().all(|term| term.iter().all_unique());
    if !fits {
        let cause = error!("{} and {} do not fit the product {equation}", a.ty(), b.ty());
        return a.builder().placeholder(cause, Type::new(a.dtype(), ones(result.len())));
    }
    a.dot(b, [&axes(&left, &batch), &axes(&right, &batch)], [&axes(&left, &summed), &axes(&right, &summed)])
        .transpose(&order)
}

fn labels(term: &str, unnamed: usize) -> Labels {
    let letters = |text: &str| text.bytes().map(Label::Letter).collect::<Labels>();
    match term.split_once("...") {
        Some((before, after)) => {
            letters(before).into_iter().chain((0..unnamed).map(Label::Unnamed)).chain(letters(after)).collect()
        }
        None => letters(term),
    }
}

/// Where each wanted label stands in a term.
fn axes(term: &[Label], wanted: &[Label]) -> Axes {
    wanted.iter().filter_map(|label| term.iter().position(|own| own == label)).collect()
}

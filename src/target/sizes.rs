//! A symbolic size as arithmetic on i64 tensors, for a runtime that has no symbols.

use itertools::Itertools;

use crate::ir::Binary;
use crate::shape::{Atom, Dim, Symbol};

/// The few operations on one-element tensors that compute every size.
pub trait SizeArithmetic {
    type Tensor: Copy;

    fn number(&self, value: i64) -> Self::Tensor;

    fn symbol(&self, symbol: &Symbol) -> Self::Tensor;

    /// `add`, `sub`, `mul`, `div`, `min` or `max`. A divisor is never 0.
    fn binary(&self, op: Binary, a: Self::Tensor, b: Self::Tensor) -> Self::Tensor;

    /// The remainder with the divisor's sign.
    fn floor_mod(&self, a: Self::Tensor, b: Self::Tensor) -> Self::Tensor;

    /// `a`, but `instead` where `a` is `value`.
    fn replace(&self, a: Self::Tensor, value: i64, instead: Self::Tensor) -> Self::Tensor;

    /// Any size. Every part of a larger one is asked for here, so this is the place to remember them.
    fn size(&self, size: Dim) -> Self::Tensor {
        compute(self, size)
    }
}

/// A size, from its parts.
pub fn compute<A: SizeArithmetic + ?Sized>(on: &A, size: Dim) -> A::Tensor {
    if let Some(value) = size.known() {
        return on.number(value);
    }
    if let Some(atom) = size.atom() {
        return compute_atom(on, atom);
    }
    let product = |factors: &[Dim], coefficient: i64| {
        let coefficient = (coefficient != 1 || factors.is_empty()).then_some(Dim::Known(coefficient));
        combined(on, &factors.iter().copied().chain(coefficient).collect_vec(), |a, b| on.binary(Binary::Mul, a, b))
    };
    // A term that is merely negated comes last, to be subtracted.
    let terms = size.terms().into_iter().sorted_by_key(|term| term.coefficient == -1 && !term.factors.is_empty());
    let sum = terms.fold(None, |sum, term| {
        let factors = term.factors.iter().map(|&atom| Dim::from(atom)).collect_vec();
        Some(match (sum, term.coefficient) {
            (None, coefficient) => product(&factors, coefficient),
            (Some(sum), -1) => on.binary(Binary::Sub, sum, product(&factors, 1)),
            (Some(sum), coefficient) => on.binary(Binary::Add, sum, product(&factors, coefficient)),
        })
    });
    sum.expect("a symbolic size has a term")
}

fn compute_atom<A: SizeArithmetic + ?Sized>(on: &A, atom: &Atom) -> A::Tensor {
    // A runtime stops at a division by 0, even where nothing depends on the result.
    let divisor =
        |b: Dim| if Dim::ONE.surely_at_most(b) { on.size(b) } else { on.replace(on.size(b), 0, on.number(1)) };
    match *atom {
        Atom::Symbol(ref symbol) => on.symbol(symbol),
        Atom::Div(a, b) if Dim::ZERO.surely_at_most(a) && Dim::ZERO.surely_at_most(b) => {
            on.binary(Binary::Div, on.size(a), divisor(b))
        }
        Atom::Div(a, b) => {
            let multiple = on.binary(Binary::Sub, on.size(a), on.floor_mod(on.size(a), divisor(b)));
            on.binary(Binary::Div, multiple, divisor(b))
        }
        Atom::Mod(a, b) => on.floor_mod(on.size(a), divisor(b)),
        Atom::Min(a, b) => on.binary(Binary::Min, on.size(a), on.size(b)),
        Atom::Max(a, b) => on.binary(Binary::Max, on.size(a), on.size(b)),
        // The largest part, or 0 if one is. Read back, a choice is a polynomial of five terms, and products of those
        // soon pass the limit on a size.
        Atom::Broadcast(ref parts) if parts.iter().all(|&part| Dim::ZERO.surely_at_most(part)) => {
            let extreme = |op| combined(on, parts, |a, b| on.binary(op, a, b));
            on.binary(Binary::Mul, extreme(Binary::Max), on.binary(Binary::Min, extreme(Binary::Min), on.number(1)))
        }
        Atom::Broadcast(ref parts) => combined(on, parts, |a, b| on.replace(a, 1, b)),
        Atom::Overflow => unreachable!("no graph holds a size that overflowed"),
    }
}

fn combined<A: SizeArithmetic + ?Sized>(
    on: &A,
    sizes: &[Dim],
    f: impl Fn(A::Tensor, A::Tensor) -> A::Tensor,
) -> A::Tensor {
    sizes.iter().map(|&size| on.size(size)).reduce(f).expect("a product or a broadcast has parts")
}

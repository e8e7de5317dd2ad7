//! What can be proved about sizes without knowing their symbols.
//!
//! A proof holds for all values of the symbols at which the sizes do not overflow. Of one that has, nothing is known.

use super::{Atom, Dim, MAX_SIZE, Symbol, Term};

/// How many nested `min`, `max` and quotients a proof may open.
const PROOF_DEPTH: u32 = 3;
/// How many terms of one sum it may try to open.
const PROOF_WIDTH: usize = 4;

/// The closed range that a size lies in. Its arithmetic saturates.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Bounds(i128, i128);

impl Bounds {
    pub(super) const ANY: Self = Self(i64::MIN as i128, i64::MAX as i128);

    pub(super) fn of(terms: &[Term]) -> Self {
        let term = |term: &Term| {
            let start = Dim::Known(term.coefficient).bounds();
            term.factors.iter().fold(start, |product, atom| product.times(Self::of_atom(atom)))
        };
        terms.iter().map(term).fold(Self(0, 0), |a, b| Self(a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
    }

    fn times(self, other: Self) -> Self {
        let corners = [(self.0, other.0), (self.0, other.1), (self.1, other.0), (self.1, other.1)];
        let [a, b, c, d] = corners.map(|(a, b)| a.saturating_mul(b));
        Self(a.min(b).min(c).min(d), a.max(b).max(c).max(d))
    }

    fn hull(self, other: Self) -> Self {
        Self(self.0.min(other.0), self.1.max(other.1))
    }

    fn of_atom(atom: &Atom) -> Self {
        match *atom {
            Atom::Symbol(Symbol::Size(_)) => Self(0, MAX_SIZE.into()),
            // It equals one of its parts, and a part may be any integer.
            Atom::Broadcast(ref parts) => parts.iter().map(|part| part.bounds()).fold(Self(1, 1), Self::hull),
            Atom::Symbol(Symbol::Signed(_) | Symbol::Element(..)) | Atom::Overflow => Self::ANY,
            Atom::Min(a, b) => Self(a.bounds().0.min(b.bounds().0), a.bounds().1.min(b.bounds().1)),
            Atom::Max(a, b) => Self(a.bounds().0.max(b.bounds().0), a.bounds().1.max(b.bounds().1)),
            Atom::Div(a, b) => match (a.bounds(), b.bounds()) {
                (a, Self(low @ 1.., high)) if low == high => Self(a.0.div_euclid(low), a.1.div_euclid(low)),
                (a, Self(0.., _)) => Self(a.0.min(0), a.1.max(0)),
                _ => Self::ANY,
            },
            Atom::Mod(_, b) if b.bounds().0 > 0 => Self(0, b.bounds().1 - 1),
            Atom::Mod(a, b) if a.bounds().0 >= 0 && b.bounds().0 >= 0 => Self(0, a.bounds().1),
            Atom::Mod(..) => Self::ANY,
        }
    }
}

impl Dim {
    /// Whether `self <= other` for every value of the symbols. `false` means no, or unknown.
    pub fn surely_at_most(self, other: impl Into<Self>) -> bool {
        let other = other.into();
        if self.overflowed() || other.overflowed() {
            return false;
        }
        self.bounds().1 <= other.bounds().0 || (other - self).surely_not_negative(PROOF_DEPTH)
    }

    /// Whether the two are equal: yes, no, or unknown.
    pub fn equals(self, other: impl Into<Self>) -> Option<bool> {
        let other = other.into();
        if self.overflowed() || other.overflowed() {
            return None;
        }
        if self == other {
            return Some(true);
        }
        let apart = |a: Self, b: Self| a.bounds().1 < b.bounds().0 || (a + 1).surely_at_most(b);
        (apart(self, other) || apart(other, self)).then_some(false)
    }

    fn bounds(self) -> Bounds {
        match self {
            Self::Known(value) => Bounds(value.into(), value.into()),
            Self::Symbolic(poly) => poly.bounds,
        }
    }

    fn surely_not_negative(self, depth: u32) -> bool {
        let Bounds(low, high) = self.bounds();
        if low >= 0 || high < 0 || depth == 0 {
            return low >= 0;
        }
        let holds = |dim: Self| dim.surely_not_negative(depth - 1);
        let mut linear = self.terms().into_iter().filter(|term| term.factors.len() == 1).take(PROOF_WIDTH);
        linear.any(|Term { factors, coefficient }| {
            let rest = self - Self::from(factors[0]) * coefficient;
            let with = |dim: Self| holds(rest + dim * coefficient);
            match (&*factors[0], coefficient > 0) {
                (&Atom::Min(a, b), true) | (&Atom::Max(a, b), false) => with(a) && with(b),
                (&Atom::Min(a, b), false) | (&Atom::Max(a, b), true) => with(a) || with(b),
                // (a - k + 1) / k <= floor(a / k) <= a / k, and an integer above -1 is not negative.
                (&Atom::Div(a, Self::Known(k @ 1..)), rising) => {
                    holds(rest * k + if rising { a - k + 1 } else { a } * coefficient + (k - 1))
                }
                _ => false,
            }
        })
    }
}

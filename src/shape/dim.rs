//! A size as a canonical polynomial over atoms: equal polynomials are the same value.

use std::hash::Hash;
use std::ops::{Add, Div, Mul, Neg, Rem, Sub};

use internment::Intern;
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::bounds::Bounds;
use crate::error::{Error, Needs, Result};
use crate::process::fork;

/// The most atoms that one size may spell out. It bounds every walk over a size, in time and in depth.
const MAX_WEIGHT: usize = 600;
/// Two sizes whose weights multiply to more than this are not multiplied out.
const MAX_PRODUCT_WEIGHT: usize = 4 * MAX_WEIGHT;

/// A size, or any integer computed from sizes. `/` and `%` round down, and take the divisor not to be 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dim {
    /// A number.
    Known(i64),
    /// A polynomial with at least one atom.
    Symbolic(Intern<Poly>),
}

/// A sum of terms, sorted by their factors, no two alike and none zero.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Poly {
    terms: Vec<Term>,
    weight: usize,
    pub(super) bounds: Bounds,
}

/// A number times a sorted product of atoms.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    /// Empty for the constant term.
    pub factors: SmallVec<[Intern<Atom>; 2]>,
    /// Never zero.
    pub coefficient: i64,
}

/// What a polynomial cannot take apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Atom {
    /// Bound when the graph runs.
    Symbol(Symbol),
    /// The quotient, rounded down.
    Div(Dim, Dim),
    /// The remainder, with the divisor's sign.
    Mod(Dim, Dim),
    /// The smaller of two.
    Min(Dim, Dim),
    /// The larger of two.
    Max(Dim, Dim),
    /// The first of these that is not 1, or 1.
    Broadcast(Vec<Dim>),
    /// Stands for a size that overflowed or grew too complex. No graph holds one.
    Overflow,
}

/// An integer that is unknown until the graph runs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Symbol {
    /// A named size, 0 or more: of an input's axis, or computed by a node.
    Size(String),
    /// An integer that a node computes, and that may be negative.
    Signed(String),
    /// An element of an integer input, by the input's name and the flat index. It may be negative.
    Element(String, usize),
}

impl Symbol {
    /// The name of the size, or of the input that holds the element.
    pub fn name(&self) -> &str {
        let (Self::Size(name) | Self::Signed(name) | Self::Element(name, _)) = self;
        name
    }
}

impl Dim {
    /// The size 0.
    pub const ZERO: Self = Self::Known(0);
    /// The size 1.
    pub const ONE: Self = Self::Known(1);

    /// The dynamic size of this name.
    pub fn named(name: impl Into<String>) -> Self {
        Symbol::Size(name.into()).into()
    }

    /// The number, if it is one.
    pub fn known(self) -> Option<i64> {
        match self {
            Self::Known(value) => Some(value),
            Self::Symbolic(_) => None,
        }
    }

    /// What other formats call it: a symbol's own name, unquoted, or else its formula.
    pub fn label(self) -> String {
        if let Some(Atom::Symbol(Symbol::Size(name))) = self.atom() { name.clone() } else { self.to_string() }
    }

    /// The number, or an error that says which symbols `what` needs fixed.
    pub(crate) fn require_known(self, what: &str) -> Result<i64> {
        self.known().ok_or_else(|| {
            let mut needs = Needs::default();
            for symbol in self.symbols() {
                let names = if let Symbol::Element(..) = symbol { &mut needs.values } else { &mut needs.sizes };
                names.insert(symbol.name().into());
            }
            Error::new(format_args!("{what} must be known while lowering, but it is {self}")).needing_all(needs)
        })
    }

    /// The terms of the sum; none for 0.
    pub fn terms(self) -> SmallVec<[Term; 2]> {
        match self {
            Self::Known(0) => smallvec![],
            Self::Known(coefficient) => smallvec![Term { factors: smallvec![], coefficient }],
            Self::Symbolic(poly) => poly.terms.iter().cloned().collect(),
        }
    }

    /// The atom, if this is one alone.
    pub(crate) fn atom(self) -> Option<&'static Atom> {
        let Self::Symbolic(poly) = self else { return None };
        match &poly.terms[..] {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 => Some(factors[0].as_ref()),
            _ => None,
        }
    }

    /// The symbol, if this is one alone.
    pub fn symbol(self) -> Option<&'static Symbol> {
        if let Atom::Symbol(symbol) = self.atom()? { Some(symbol) } else { None }
    }

    /// Whether computing this size overflowed, or made too long an expression.
    pub(crate) fn overflowed(self) -> bool {
        self.weight() > MAX_WEIGHT
    }

    /// The distinct symbols in it.
    pub fn symbols(self) -> Vec<&'static Symbol> {
        let atoms = self.terms().into_iter().flat_map(|term| term.factors);
        let symbols = atoms.flat_map(|atom| match atom.as_ref() {
            Atom::Symbol(symbol) => vec![symbol],
            other => other.operands().iter().flat_map(|dim| dim.symbols()).collect(),
        });
        symbols.unique().collect()
    }

    /// Replaces the symbols that `value` knows, and simplifies.
    pub fn substitute(self, value: &impl Fn(&Symbol) -> Option<Dim>) -> Self {
        let Self::Symbolic(poly) = self else { return self };
        let of = |dim: &Dim| dim.substitute(value);
        let atom = |atom: &Intern<Atom>| match &**atom {
            Atom::Symbol(symbol) => value(symbol).unwrap_or_else(|| Self::from(*atom)),
            Atom::Div(a, b) => of(a) / of(b),
            Atom::Mod(a, b) => of(a) % of(b),
            Atom::Min(a, b) => of(a).minimum(of(b)),
            Atom::Max(a, b) => of(a).maximum(of(b)),
            Atom::Broadcast(dims) => dims.iter().map(of).fold(Self::ONE, Self::broadcast),
            Atom::Overflow => self,
        };
        poly.terms.iter().map(|term| term.factors.iter().map(atom).product::<Self>() * term.coefficient).sum()
    }

    /// The smaller of the two.
    pub fn minimum(self, other: impl Into<Self>) -> Self {
        let (a, b) = sorted(self, other.into());
        Self::in_order(a, b).map_or_else(|| Atom::Min(a, b).into(), |(low, _)| low)
    }

    /// The larger of the two.
    pub fn maximum(self, other: impl Into<Self>) -> Self {
        let (a, b) = sorted(self, other.into());
        Self::in_order(a, b).map_or_else(|| Atom::Max(a, b).into(), |(_, high)| high)
    }

    /// The quotient, rounded up, for a positive divisor.
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + divisor - 1) / divisor
    }

    /// The size that two sizes broadcast to, given that they do.
    pub fn broadcast(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other || self.overflowed() => self,
            (Self::ONE, size) | (size, Self::ONE) => size,
            (size @ Self::Known(_), _) | (_, size @ Self::Known(_)) => size,
            _ if self.is_cut_from(other) => other,
            _ if other.is_cut_from(self) => self,
            _ => {
                let parts = self.broadcast_parts().into_iter().chain(other.broadcast_parts());
                Atom::Broadcast(parts.sorted().dedup().collect()).into()
            }
        }
    }

    /// 1 where `self < other`, else 0.
    pub fn less_than(self, other: impl Into<Self>) -> Self {
        (other.into() - self).maximum(0).minimum(1)
    }

    /// `then` where this is 1, `otherwise` where it is 0.
    pub fn choose(self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        match self {
            Self::ONE => then.into(),
            Self::ZERO => otherwise.into(),
            _ => self * then + (Self::ONE - self) * otherwise,
        }
    }

    pub(super) fn broadcast_parts(self) -> Vec<Self> {
        match self.atom() {
            Some(Atom::Broadcast(parts)) => parts.clone(),
            _ => vec![self],
        }
    }

    /// `min(n, k)` with `k > 1` is 1 only where `n` is, so it broadcasts with `n` only where they are equal.
    pub(super) fn is_cut_from(self, whole: Self) -> bool {
        matches!(self.atom(), Some(&Atom::Min(Self::Known(2..), size)) if size == whole)
    }

    fn in_order(a: Self, b: Self) -> Option<(Self, Self)> {
        [(a, b), (b, a)].into_iter().find(|&(low, high)| low.surely_at_most(high))
    }

    /// Whether its formula leaves room for others to be built on it.
    pub(crate) fn is_short(self) -> bool {
        self.weight() <= MAX_WEIGHT / 20
    }

    fn weight(self) -> usize {
        match self {
            Self::Known(_) => 0,
            Self::Symbolic(poly) => poly.weight,
        }
    }

    fn overflow() -> Self {
        let terms = vec![Term { factors: smallvec![intern(Atom::Overflow)], coefficient: 1 }];
        Self::Symbolic(intern(Poly { terms, weight: MAX_WEIGHT + 1, bounds: Bounds::ANY }))
    }

    pub(super) fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut merged: Vec<Term> = Vec::new();
        for term in terms.into_iter().sorted() {
            match merged.last_mut().filter(|last| last.factors == term.factors) {
                None => merged.push(term),
                Some(last) => match last.coefficient.checked_add(term.coefficient) {
                    Some(sum) => last.coefficient = sum,
                    None => return Self::overflow(),
                },
            }
        }
        merged.retain(|term| term.coefficient != 0);
        let weight = merged.iter().flat_map(|term| &term.factors).map(|atom| atom.weight()).sum();
        match weight {
            0 => Self::Known(merged.first().map_or(0, |term| term.coefficient)),
            1..=MAX_WEIGHT => Self::Symbolic(intern(Poly { bounds: Bounds::of(&merged), terms: merged, weight })),
            _ => Self::overflow(),
        }
    }

    /// `(q, r)` with `self = q * divisor + r`, where `q` takes what the divisor's one term divides.
    fn split(self, divisor: Self) -> (Self, Self) {
        let [unit] = &divisor.terms()[..] else {
            return self.exact_quotient(divisor).map_or((Self::ZERO, self), |quotient| (quotient, Self::ZERO));
        };
        let whole = self.terms().into_iter().filter_map(|term| match term.factors.is_empty() {
            true if unit.factors.is_empty() => {
                Some(Term { coefficient: term.coefficient.checked_div_euclid(unit.coefficient)?, ..term })
            }
            _ => term.divided_by(unit),
        });
        let quotient = Self::from_terms(whole);
        (quotient, self - quotient * divisor)
    }

    /// Long division by leading terms, in graded order.
    fn exact_quotient(self, divisor: Self) -> Option<Self> {
        let leading = |dim: Self| dim.terms().into_iter().max_by_key(|term| (term.factors.len(), term.factors.clone()));
        let unit = leading(divisor)?;
        let mut rest = self;
        let mut quotient = Self::ZERO;
        while let Some(term) = leading(rest) {
            let step = Self::from_terms([term.divided_by(&unit)?]);
            (quotient, rest) = (quotient + step, rest - step * divisor);
            if quotient.overflowed() {
                return None;
            }
        }
        Some(quotient)
    }

    /// The quotient of a remainder that [`Self::split`] left.
    fn floor_div(self, divisor: Self) -> Self {
        if Self::ZERO.surely_at_most(self) && (self + 1).surely_at_most(divisor) || self == Self::ZERO {
            return Self::ZERO;
        }
        if let Self::Known(outer @ 1..) = divisor {
            // floor((floor(a / k) + c) / m) = floor((a + c k) / (k m))
            let offset = self.terms().iter().find(|term| term.factors.is_empty()).map_or(0, |term| term.coefficient);
            if let Some(&Atom::Div(a, inner @ Self::Known(1..))) = (self - offset).atom() {
                return (a + inner * offset) / (inner * outer);
            }
        }
        Atom::Div(self, divisor).into()
    }
}

fn intern<T: Eq + Hash + Send + Sync>(value: T) -> Intern<T> {
    let _fork = fork::postpone();
    Intern::new(value)
}

fn sorted(a: Dim, b: Dim) -> (Dim, Dim) {
    if a <= b { (a, b) } else { (b, a) }
}

impl Term {
    fn divided_by(mut self, unit: &Term) -> Option<Term> {
        for atom in &unit.factors {
            let at = self.factors.iter().position(|factor| factor == atom)?;
            self.factors.remove(at);
        }
        let exact = self.coefficient.checked_rem(unit.coefficient)? == 0;
        exact.then(|| Term { coefficient: self.coefficient / unit.coefficient, ..self })
    }
}

impl Atom {
    /// The sizes that it is computed from.
    pub fn operands(&self) -> SmallVec<[Dim; 2]> {
        match self {
            Self::Symbol(_) | Self::Overflow => smallvec![],
            &(Self::Div(a, b) | Self::Mod(a, b) | Self::Min(a, b) | Self::Max(a, b)) => smallvec![a, b],
            Self::Broadcast(dims) => dims.iter().copied().collect(),
        }
    }

    fn weight(&self) -> usize {
        match self {
            Self::Overflow => MAX_WEIGHT + 1,
            _ => 1 + self.operands().iter().map(|dim| dim.weight()).sum::<usize>(),
        }
    }
}

impl<D: Into<Dim>> Add<D> for Dim {
    type Output = Self;

    fn add(self, other: D) -> Self {
        match (self, other.into()) {
            (Self::Known(a), Self::Known(b)) => a.checked_add(b).map_or_else(Self::overflow, Self::Known),
            (Self::ZERO, dim) | (dim, Self::ZERO) => dim,
            (a, b) if a.overflowed() || b.overflowed() => Self::overflow(),
            (a, b) => Self::from_terms(a.terms().into_iter().chain(b.terms())),
        }
    }
}

impl<D: Into<Dim>> Sub<D> for Dim {
    type Output = Self;

    fn sub(self, other: D) -> Self {
        let other = other.into();
        if self == other && !self.overflowed() { Self::ZERO } else { self + -other }
    }
}

impl Neg for Dim {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1
    }
}

impl<D: Into<Dim>> Mul<D> for Dim {
    type Output = Self;

    fn mul(self, other: D) -> Self {
        match (self, other.into()) {
            (Self::Known(a), Self::Known(b)) => a.checked_mul(b).map_or_else(Self::overflow, Self::Known),
            (Self::ONE, dim) | (dim, Self::ONE) => dim,
            (a, b) if a.weight() * b.weight() > MAX_PRODUCT_WEIGHT => Self::overflow(),
            (a, b) => {
                let products = a.terms().into_iter().cartesian_product(b.terms()).map(|(a, b)| {
                    let factors = a.factors.into_iter().merge(b.factors).collect();
                    Some(Term { factors, coefficient: a.coefficient.checked_mul(b.coefficient)? })
                });
                products.collect::<Option<SmallVec<[Term; 2]>>>().map_or_else(Self::overflow, Self::from_terms)
            }
        }
    }
}

impl<D: Into<Dim>> Div<D> for Dim {
    type Output = Self;

    fn div(self, divisor: D) -> Self {
        match (self, divisor.into()) {
            (_, Self::ZERO) => Self::ZERO,
            (_, Self::ONE) => self,
            (a, b) if a.overflowed() || b.overflowed() => Self::overflow(),
            (a, b @ Self::Known(..0)) => -a / -b,
            (Self::Known(a), Self::Known(b)) => Self::Known(a.div_euclid(b)),
            (a, b) => {
                let (quotient, rest) = a.split(b);
                quotient + rest.floor_div(b)
            }
        }
    }
}

impl<D: Into<Dim>> Rem<D> for Dim {
    type Output = Self;

    fn rem(self, divisor: D) -> Self {
        match (self, divisor.into()) {
            (_, Self::ZERO) => self,
            (a, b) if a.overflowed() || b.overflowed() => Self::overflow(),
            (a, b) => match a.split(b).1 {
                rest if matches!(rest / b, Self::Known(_)) => rest - rest / b * b,
                rest => Atom::Mod(rest, b).into(),
            },
        }
    }
}

impl std::iter::Sum for Dim {
    fn sum<I: Iterator<Item = Self>>(dims: I) -> Self {
        dims.fold(Self::ZERO, Add::add)
    }
}

impl std::iter::Product for Dim {
    fn product<I: Iterator<Item = Self>>(dims: I) -> Self {
        // Nearly every size is one term, and a product of those is interned once.
        let mut single = Term { factors: SmallVec::new(), coefficient: 1 };
        let mut rest = Self::ONE;
        for dim in dims {
            let (factors, coefficient) = match &dim {
                Self::Known(value) => (&[][..], Some(*value)),
                Self::Symbolic(poly) => {
                    (&poly.terms[0].factors[..], Some(poly.terms[0].coefficient).filter(|_| poly.terms.len() == 1))
                }
            };
            match coefficient.and_then(|coefficient| single.coefficient.checked_mul(coefficient)) {
                Some(coefficient) => {
                    single.coefficient = coefficient;
                    single.factors.extend_from_slice(factors);
                }
                None => rest = rest * dim,
            }
        }
        single.factors.sort_unstable();
        rest * if single.factors.is_empty() { Self::Known(single.coefficient) } else { Self::from_terms([single]) }
    }
}

impl From<Intern<Atom>> for Dim {
    fn from(atom: Intern<Atom>) -> Self {
        Self::from_terms([Term { factors: smallvec![atom], coefficient: 1 }])
    }
}

impl From<Atom> for Dim {
    fn from(atom: Atom) -> Self {
        intern(atom).into()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Atom::Symbol(symbol).into()
    }
}

impl From<&Symbol> for Dim {
    fn from(symbol: &Symbol) -> Self {
        symbol.clone().into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        *dim
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self::Known(value)
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        Self::Known(value.into())
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or_else(|_| Self::overflow(), Self::Known)
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, other: &i64) -> bool {
        *self == Self::Known(*other)
    }
}

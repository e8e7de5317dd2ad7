//! Formulas in a normal form: sums of products of powers of atoms.
//!
//! Commuting, regrouping and distributing all leave it the same, and so do `x / sqrt(v) = x rsqrt(v)`,
//! `exp(a + b) = exp(a) exp(b)` and moving a factor out of a sum over an axis. Numbers are equal within a tolerance.

use std::hash::{BuildHasher, Hash};

use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::labels::{Label, Labels, Stop};
use crate::ir::{Reduce, Unary};
use crate::shape::Dim;

/// The most terms of a polynomial.
const MAX_TERMS: usize = 96;

/// The highest power that is multiplied out.
const MAX_EXPANDED: f64 = 8.0;

/// No two of its terms have the same factors.
#[derive(Clone, Default)]
pub struct Polynomial(Vec<Monomial>);

#[derive(Clone)]
struct Monomial {
    coefficient: f64,
    /// Atoms in rising order, with their exponents.
    factors: Vec<(usize, f64)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An element of an input.
    Operand(usize),
    Size(Dim),
    Function(Unary),
    /// Its argument, as the base of a power that cannot be multiplied out.
    Base,
    /// 1 where its argument is above 0, and else 0.
    Step,
    Reduce(Reduce),
}

struct Atom {
    kind: Kind,
    /// An operand's indices, or those that a reduction runs over.
    labels: Vec<Label>,
    argument: Polynomial,
    /// The labels that it depends on.
    free: Vec<Label>,
    is_positive: bool,
}

/// The atoms of some polynomials, each once.
pub struct Algebra {
    atoms: Vec<Atom>,
    tolerance: f64,
}

impl Polynomial {
    pub fn constant(value: f64) -> Self {
        Self(Vec::from_iter((value != 0.0).then(|| Monomial { coefficient: value, factors: Vec::new() })))
    }

    pub fn of_atom(atom: usize, exponent: f64) -> Self {
        Self(vec![Monomial { coefficient: 1.0, factors: vec![(atom, exponent)] }])
    }

    pub fn as_constant(&self) -> Option<f64> {
        self.0.iter().all(|term| term.factors.is_empty()).then(|| self.0.first().map_or(0.0, |term| term.coefficient))
    }

    pub fn scaled(mut self, factor: f64) -> Self {
        self.0.iter_mut().for_each(|term| term.coefficient *= factor);
        self.0.retain(|term| term.coefficient != 0.0);
        self
    }

    fn of_factors(factors: Vec<(usize, f64)>) -> Self {
        Self(vec![Monomial { coefficient: 1.0, factors }])
    }
}

impl Algebra {
    pub fn new(tolerance: f64) -> Self {
        Self { atoms: Vec::new(), tolerance }
    }

    fn is_close(&self, a: f64, b: f64) -> bool {
        (a - b).abs() <= self.tolerance * a.abs().max(b.abs())
    }

    fn are_alike(&self, a: &Monomial, b: &Monomial) -> bool {
        let same = |(a, b): (&(usize, f64), &(usize, f64))| a.0 == b.0 && self.is_close(a.1, b.1);
        a.factors.len() == b.factors.len() && a.factors.iter().zip(&b.factors).all(same)
    }

    pub fn are_equal(&self, a: &Polynomial, b: &Polynomial) -> bool {
        let is_in_b =
            |a: &Monomial| b.0.iter().any(|b| self.are_alike(a, b) && self.is_close(a.coefficient, b.coefficient));
        a.0.len() == b.0.len() && a.0.iter().all(is_in_b)
    }

    pub fn atom(&mut self, kind: Kind, labels: Vec<Label>, argument: Polynomial) -> usize {
        let is_same =
            |atom: &Atom| atom.kind == kind && atom.labels == labels && self.are_equal(&atom.argument, &argument);
        self.atoms.iter().position(is_same).unwrap_or_else(|| {
            let inner = argument.0.iter().flat_map(|term| &term.factors).flat_map(|&(atom, _)| &self.atoms[atom].free);
            let free = match kind {
                Kind::Operand(_) => labels.clone(),
                _ => inner.filter(|label| !labels.contains(label)).copied().unique().collect(),
            };
            let is_positive = match kind {
                Kind::Size(size) => Dim::ZERO.surely_at_most(size),
                Kind::Function(op) => op == Unary::Exp,
                Kind::Base | Kind::Reduce(_) => {
                    !argument.0.is_empty() && argument.0.iter().all(|term| self.is_positive(term))
                }
                Kind::Operand(_) | Kind::Step => false,
            };
            self.atoms.push(Atom { kind, labels, argument, free, is_positive });
            self.atoms.len() - 1
        })
    }

    pub fn opaque(&mut self, kind: Kind, argument: Polynomial) -> Polynomial {
        Polynomial::of_atom(self.atom(kind, Vec::new(), argument), 1.0)
    }

    /// What has a root is taken not to be negative.
    fn is_positive(&self, term: &Monomial) -> bool {
        term.coefficient > 0.0
            && term.factors.iter().all(|&(atom, exponent)| self.atoms[atom].is_positive || exponent.fract() != 0.0)
    }

    pub fn size(&mut self, size: Dim) -> Polynomial {
        let [term] = &size.terms()[..] else {
            return if size == 0 {
                Polynomial::default()
            } else {
                self.opaque(Kind::Size(size), Polynomial::default())
            };
        };
        let factors =
            term.factors.iter().map(|&factor| self.atom(Kind::Size(factor.into()), Vec::new(), Polynomial::default()));
        let factors = factors.sorted().dedup_with_count().map(|(count, atom)| (atom, count as f64));
        Polynomial::of_factors(factors.collect()).scaled(term.coefficient as f64)
    }

    pub fn add(&self, mut sum: Polynomial, other: Polynomial) -> Polynomial {
        for term in other.0 {
            match sum.0.iter().position(|known| self.are_alike(known, &term)) {
                None => sum.0.push(term),
                Some(at) if self.is_close(sum.0[at].coefficient, -term.coefficient) => _ = sum.0.swap_remove(at),
                Some(at) => sum.0[at].coefficient += term.coefficient,
            }
        }
        sum
    }

    pub fn subtract(&self, a: Polynomial, b: Polynomial) -> Polynomial {
        self.add(a, b.scaled(-1.0))
    }

    pub fn multiply(&self, a: &Polynomial, b: &Polynomial) -> Result<Polynomial, Stop> {
        if a.0.len() * b.0.len() > MAX_TERMS {
            return Err(Stop::Unsupported);
        }
        let product = |(a, b): (&Monomial, &Monomial)| {
            let factors =
                a.factors.iter().merge_join_by(&b.factors, |a, b| a.0.cmp(&b.0)).filter_map(|pair| {
                    match pair.left_and_right() {
                        (Some(a), Some(_)) if self.atoms[a.0].kind == Kind::Step => Some(*a),
                        (Some(a), Some(b)) => (!self.is_close(a.1, -b.1)).then_some((a.0, a.1 + b.1)),
                        (a, b) => a.or(b).copied(),
                    }
                });
            Monomial { coefficient: a.coefficient * b.coefficient, factors: factors.collect() }
        };
        Ok(self.add(Polynomial::default(), Polynomial(a.0.iter().cartesian_product(&b.0).map(product).collect())))
    }

    pub fn power(&mut self, base: Polynomial, exponent: f64) -> Result<Polynomial, Stop> {
        let is_whole = exponent.fract() == 0.0;
        if is_whole && (0.0..=MAX_EXPANDED).contains(&exponent) {
            return (0..exponent as usize)
                .try_fold(Polynomial::constant(1.0), |product, _| self.multiply(&product, &base));
        }
        if let [term] = &base.0[..]
            && (self.is_positive(term)
                || is_whole && term.factors.iter().all(|&(atom, _)| self.atoms[atom].kind != Kind::Step))
        {
            let factors = term.factors.iter().map(|&(atom, own)| (atom, own * exponent));
            return Ok(Polynomial::of_factors(factors.collect()).scaled(term.coefficient.powf(exponent)));
        }
        let (common, rest) = self.without_common_exponentials(base)?;
        let rest = Polynomial::of_atom(self.atom(Kind::Base, Vec::new(), rest), exponent);
        let common = self.power(common, exponent)?;
        self.multiply(&common, &rest)
    }

    /// `1 + exp(-x)` as `exp(-x)` and `exp(x) + 1`, so that all forms of the logistic function meet.
    fn without_common_exponentials(&self, sum: Polynomial) -> Result<(Polynomial, Polynomial), Stop> {
        let atoms = sum.0.iter().flat_map(|term| &term.factors).map(|&(atom, _)| atom).sorted().dedup();
        let least = |atom: usize| {
            let exponent =
                |term: &Monomial| term.factors.iter().find(|factor| factor.0 == atom).map_or(0.0, |factor| factor.1);
            (atom, sum.0.iter().map(exponent).fold(f64::INFINITY, f64::min))
        };
        let exponentials = atoms.filter(|&atom| self.atoms[atom].kind == Kind::Function(Unary::Exp));
        let common = exponentials.map(least).filter(|&(_, exponent)| exponent != 0.0).collect_vec();
        let inverse = Polynomial::of_factors(common.iter().map(|&(atom, exponent)| (atom, -exponent)).collect());
        Ok((Polynomial::of_factors(common), self.multiply(&sum, &inverse)?))
    }

    pub fn exp(&mut self, sum: Polynomial) -> Result<Polynomial, Stop> {
        sum.0.into_iter().try_fold(Polynomial::constant(1.0), |product, Monomial { coefficient, factors }| {
            if factors.is_empty() {
                return Ok(product.scaled(coefficient.exp()));
            }
            let atom = self.atom(Kind::Function(Unary::Exp), Vec::new(), Polynomial::of_factors(factors));
            self.multiply(&product, &Polynomial::of_atom(atom, coefficient))
        })
    }

    pub fn log(&mut self, x: Polynomial) -> Result<Polynomial, Stop> {
        let (common, rest) = self.without_common_exponentials(x)?;
        let mut sum = match &rest.0[..] {
            [term] if self.is_positive(term) => {
                term.factors.iter().fold(Polynomial::constant(term.coefficient.ln()), |sum, &(atom, exponent)| {
                    let base = if self.atoms[atom].kind == Kind::Base {
                        self.atoms[atom].argument.clone()
                    } else {
                        Polynomial::of_atom(atom, 1.0)
                    };
                    let log = self.opaque(Kind::Function(Unary::Log), base);
                    self.add(sum, log.scaled(exponent))
                })
            }
            _ => self.opaque(Kind::Function(Unary::Log), rest),
        };
        for &(atom, exponent) in &common.0[0].factors {
            sum = self.add(sum, self.atoms[atom].argument.clone().scaled(exponent));
        }
        Ok(sum)
    }

    /// The sum over these labels, term by term, with each factor that does not depend on them outside.
    pub fn sum(&mut self, x: Polynomial, over: &[Label], labels: &Labels) -> Result<Polynomial, Stop> {
        x.0.into_iter().try_fold(Polynomial::default(), |total, Monomial { coefficient, factors }| {
            let has = |atom: usize, label: &Label| self.atoms[atom].free.contains(label);
            let (inside, outside): (Vec<_>, Vec<_>) =
                factors.into_iter().partition(|&(atom, _)| over.iter().any(|label| has(atom, label)));
            let (summed, repeated): (Vec<_>, Vec<_>) =
                over.iter().sorted().partition(|label| inside.iter().any(|&(atom, _)| has(atom, label)));
            let count = self.size(labels.size(&repeated));
            let mut term = self.multiply(&Polynomial::of_factors(outside).scaled(coefficient), &count)?;
            if !inside.is_empty() {
                let sum = self.atom(Kind::Reduce(Reduce::Sum), summed, Polynomial::of_factors(inside));
                term = self.multiply(&term, &Polynomial::of_atom(sum, 1.0))?;
            }
            Ok(self.add(total, term))
        })
    }

    /// Whether a polynomial is just an element of an input.
    pub fn is_operand(&self, x: &Polynomial) -> bool {
        let [Monomial { coefficient: 1.0, factors }] = &x.0[..] else { return false };
        matches!(factors[..], [(atom, 1.0)] if matches!(self.atoms[atom].kind, Kind::Operand(_)))
    }

    /// A hash of a polynomial without its numbers and sizes. `name` stands for an operand, and `place` for some labels.
    pub fn outline<A: Hash, B: Hash>(
        &self,
        x: &Polynomial,
        name: &impl Fn(usize) -> A,
        place: &impl Fn(&[Label]) -> B,
    ) -> u64 {
        let factor = |&(atom, exponent): &(usize, f64)| {
            let Atom { kind, labels, argument, .. } = &self.atoms[atom];
            let exponent = if *kind == Kind::Function(Unary::Exp) { exponent.signum() } else { exponent }.to_bits();
            match *kind {
                Kind::Size(_) => 0,
                Kind::Operand(position) => FxBuildHasher.hash_one((name(position), place(labels), exponent)),
                _ => FxBuildHasher.hash_one((kind, self.outline(argument, name, place), place(labels), exponent)),
            }
        };
        let term =
            |term: &Monomial| FxBuildHasher.hash_one((1, term.factors.iter().map(factor).fold(0, u64::wrapping_add)));
        x.0.iter().map(term).fold(0, u64::wrapping_add)
    }

    /// Calls a function with each atom's kind in a polynomial, at any depth, and another with each number.
    pub fn visit(&self, x: &Polynomial, kind: &mut impl FnMut(Kind, f64), number: &mut impl FnMut(f64)) {
        for term in &x.0 {
            number(term.coefficient);
            for &(atom, exponent) in &term.factors {
                kind(self.atoms[atom].kind, exponent);
                self.visit(&self.atoms[atom].argument, kind, number);
            }
        }
    }
}

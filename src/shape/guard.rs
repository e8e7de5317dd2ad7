//! Conditions on sizes that are checked when the graph runs, and the values of the symbols in one run.

use std::fmt;

use itertools::Itertools;
use smallvec::SmallVec;

use super::{Dim, MAX_SIZE, Shape, Symbol};
use crate::error::{Result, ensure, error};

/// What must hold between two sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    /// They are equal.
    Equal(Dim, Dim),
    /// The first is at most the second.
    AtMost(Dim, Dim),
    /// The first is 1, or equals the second.
    Stretches(Dim, Dim),
}

impl Guard {
    /// Yes, no, or unknown until the graph runs.
    pub fn holds(self) -> Option<bool> {
        match self {
            Self::Equal(a, b) => a.equals(b),
            Self::AtMost(a, b) if a.surely_at_most(b) => Some(true),
            Self::AtMost(a, b) => (b + 1).surely_at_most(a).then_some(false),
            Self::Stretches(a, b) if a == b || a == 1 => Some(true),
            Self::Stretches(a, b) => a.equals(b).and(a.equals(1)),
        }
    }

    /// The same condition on other sizes.
    pub fn map(self, f: impl Fn(Dim) -> Dim) -> Self {
        match self {
            Self::Equal(a, b) => Self::Equal(f(a), f(b)),
            Self::AtMost(a, b) => Self::AtMost(f(a), f(b)),
            Self::Stretches(a, b) => Self::Stretches(f(a), f(b)),
        }
    }

    /// The two sizes.
    pub fn sides(self) -> [Dim; 2] {
        let (Self::Equal(a, b) | Self::AtMost(a, b) | Self::Stretches(a, b)) = self;
        [a, b]
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Equal(a, b) => write!(f, "{a} == {b}"),
            Self::AtMost(a, b) => write!(f, "{a} <= {b}"),
            Self::Stretches(a, b) => write!(f, "{a} in [1, {b}]"),
        }
    }
}

/// The value of each symbol in one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bindings(SmallVec<[(&'static Symbol, i64); 4]>);

impl Bindings {
    pub fn get(&self, symbol: &Symbol) -> Option<i64> {
        self.0.iter().find(|(bound, _)| *bound == symbol).map(|&(_, value)| value)
    }

    /// Binds a symbol, unless it is bound already.
    pub fn bind(&mut self, symbol: &'static Symbol, value: i64) {
        if self.get(symbol).is_none() {
            self.0.push((symbol, value));
        }
    }

    /// The size with every bound symbol replaced.
    pub fn apply(&self, dim: Dim) -> Dim {
        dim.substitute(&|symbol| self.get(symbol).map(Dim::Known))
    }

    pub fn value(&self, dim: Dim) -> Result<i64> {
        self.apply(dim).known().ok_or_else(|| error!("the size {dim} has no value with {self}"))
    }

    /// The sizes of a tensor of this shape.
    pub fn sizes(&self, shape: Shape) -> Result<Vec<usize>> {
        let sizes: Vec<i64> = shape.iter().map(|&dim| self.value(dim)).try_collect()?;
        ensure!(sizes.iter().all(|&size| size >= 0), "the shape {shape} has a negative size with {self}");
        let numel = sizes.iter().fold(1, |numel: i64, &size| numel.saturating_mul(size.max(1)));
        ensure!(numel <= MAX_SIZE, "a tensor of shape {sizes:?} is over the limit of 2^40 elements");
        Ok(sizes.into_iter().map(|size| size as usize).collect())
    }
}

impl fmt::Display for Bindings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("no symbols"),
            false => write!(f, "{}", self.0.iter().map(|(symbol, value)| format!("{symbol} = {value}")).format(", ")),
        }
    }
}

//! The values of the symbols in one run.

use std::fmt;
use std::hash::{Hash, Hasher};

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Atom, Dim, MAX_SIZE, Shape, Symbol};
use crate::error::{Result, ensure, error};

/// So many symbols are searched in order, which spares a small run the making of a table.
const SEARCHED: usize = 8;

/// The value of each symbol in one run.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// In the order that they were bound.
    values: SmallVec<[(&'static Symbol, i64); 4]>,
    /// Those after the first `SEARCHED`.
    table: FxHashMap<&'static Symbol, i64>,
}

impl PartialEq for Bindings {
    fn eq(&self, other: &Self) -> bool {
        self.values == other.values
    }
}

impl Eq for Bindings {}

impl Hash for Bindings {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.values.hash(state);
    }
}

impl Bindings {
    pub fn get(&self, symbol: &Symbol) -> Option<i64> {
        let early = self.values.iter().take(SEARCHED).find(|(bound, _)| *bound == symbol);
        early.map(|&(_, value)| value).or_else(|| self.table.get(symbol).copied())
    }

    /// Binds a symbol, unless it is bound already.
    pub fn bind(&mut self, symbol: &'static Symbol, value: i64) {
        if self.get(symbol).is_some() {
            return;
        }
        if self.values.len() >= SEARCHED {
            self.table.insert(symbol, value);
        }
        self.values.push((symbol, value));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static Symbol, i64)> {
        self.values.iter().copied()
    }

    /// Those of these symbols alone.
    pub fn restricted(&self, symbols: impl Iterator<Item = &'static Symbol>) -> Self {
        let mut restricted = Self::default();
        for (symbol, value) in symbols.filter_map(|symbol| Some((symbol, self.get(symbol)?))) {
            restricted.bind(symbol, value);
        }
        restricted
    }

    /// The size with every bound symbol replaced.
    pub fn apply(&self, dim: Dim) -> Dim {
        match dim.atom() {
            Some(Atom::Symbol(symbol)) => self.get(symbol).map_or(dim, Dim::Known),
            _ => dim.substitute(&|symbol| self.get(symbol).map(Dim::Known)),
        }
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
        match self.values.is_empty() {
            true => f.write_str("no symbols"),
            false => {
                write!(f, "{}", self.values.iter().map(|(symbol, value)| format!("{symbol} = {value}")).format(", "))
            }
        }
    }
}

//! What PyTorch's symbols are as our sizes, and the check of each value against the type that the file gives it.

use std::cell::LazyCell;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::formula::{self, Leaf};
use super::schema::{Graph, Size, TensorMeta};
use crate::error::{Result, ensure};
use crate::ir::Expr;
use crate::shape::{Dim, Guard, Shape};

#[derive(Clone, Default)]
pub struct Symbols<'a>(FxHashMap<&'a str, Dim>);

impl Size {
    /// The symbol, if it is one alone.
    pub fn symbol(&self) -> Option<&str> {
        let Self::Formula { expr_str, .. } = self else { return None };
        formula::symbols(expr_str).next().filter(|_| expr_str.starts_with("Symbol("))
    }
}

impl<'a> Symbols<'a> {
    pub fn get(&self, symbol: &str) -> Option<Dim> {
        self.0.get(symbol).copied()
    }

    pub fn size(&self, size: &Size) -> Option<Dim> {
        match size {
            Size::Known(size) => Some((*size).into()),
            Size::Formula { expr_str, .. } => evaluate(expr_str, |symbol| self.get(symbol)),
        }
    }

    /// Learns a symbol from the value of a size that is that symbol alone, or `a symbol + b`.
    pub fn learn(&mut self, size: &'a Size, value: Dim) {
        let Size::Formula { expr_str, .. } = size else { return };
        let Some(symbol) = formula::symbols(expr_str).find(|symbol| !self.0.contains_key(symbol)) else { return };
        let solved = || {
            let unknown = Dim::named(symbol);
            let at = |guess: Dim| evaluate(expr_str, |name| (name == symbol).then_some(guess));
            let offset = at(Dim::ZERO)?;
            let factor = (at(Dim::ONE)? - offset).known().filter(|&factor| factor > 0)?;
            (at(unknown)? == unknown * factor + offset).then(|| (value - offset) / factor)
        };
        self.0.extend(solved().map(|value| (symbol, value)));
    }

    pub fn map(&mut self, f: impl Fn(Dim) -> Dim) {
        self.0.values_mut().for_each(|value| *value = f(*value));
    }

    /// The value with the sizes that the file gives it, which are often simpler. Fails if its type is another.
    pub fn conform<'g>(&mut self, name: &str, value: Expr<'g>, meta: &'a TensorMeta) -> Result<Expr<'g>> {
        let dtype = meta.dtype()?;
        let differs = |given: String| format!("unfuse finds that {name:?} is {}, but PyTorch has {given}", value.ty());
        ensure!(value.dtype() == dtype, "{}", differs(dtype.to_string()));
        ensure!(value.rank() == meta.sizes.len(), "{}", differs(format!("{} axes", meta.sizes.len())));
        let mut sizes = Vec::new();
        for (axis, (size, &own)) in meta.sizes.iter().zip(value.shape().dims()).enumerate() {
            self.learn(size, own);
            let given = self.size(size).unwrap_or(own);
            value.builder().require(Guard::Equal(own, given), || differs(format!("{given} on axis {axis}")))?;
            sizes.push(if own.known().is_some() { own } else { given });
        }
        Ok(value.reshape(Shape::from(sizes)))
    }
}

/// A test for the guards that only say that a size of a traced tensor, or a product of its sizes, is not 1. PyTorch adds those
/// to work out strides and broadcasts. Any other `!= 1` may come from a branch of the model.
pub fn size_one_test(graph: &Graph) -> impl Fn(&str) -> bool {
    const MAX_FACTORS: usize = 6;
    let traced = |size: &Size| match size {
        Size::Known(size) => Some(Dim::from(*size)),
        Size::Formula { expr_str, .. } => evaluate(expr_str, |symbol| Some(Dim::named(symbol))),
    };
    let products = LazyCell::new(move || {
        let dynamic = |meta: &TensorMeta| {
            meta.sizes.iter().filter_map(traced).filter(|size| size.known().is_none()).take(MAX_FACTORS).collect_vec()
        };
        let factors = graph.tensor_values.values().map(dynamic).unique().flat_map(|sizes| sizes.into_iter().powerset());
        // A stride counts an empty axis as 1.
        let as_size_and_stride =
            |sizes: Vec<Dim>| [sizes.iter().copied().product(), sizes.iter().map(|size| size.maximum(1)).product()];
        factors.flat_map(as_size_and_stride).collect::<FxHashSet<Dim>>()
    });
    let leaf = move |leaf: Leaf| match leaf {
        Leaf::Axis(input, axis) => traced(graph.tensor_values.get(input)?.sizes.get(axis)?),
        Leaf::Input(input) => traced(graph.sym_int_values.get(input)?),
        Leaf::Symbol(symbol) => Some(Dim::named(symbol)),
    };
    move |code| {
        let excluded = code.strip_suffix(" != 1").and_then(|size| formula::evaluate(size, &leaf));
        excluded.is_some_and(|size| products.contains(&size))
    }
}

fn evaluate(text: &str, value: impl Fn(&str) -> Option<Dim>) -> Option<Dim> {
    formula::evaluate(text, &|leaf| if let Leaf::Symbol(symbol) = leaf { value(symbol) } else { None })
}

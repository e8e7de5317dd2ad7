//! Sizes that only a run can give: the `size` node, and the naming of the symbols that nodes define.

use std::hash::Hash;

use indexmap::IndexMap;

use super::sizes::{is_followed, sizes_of};
use super::symbols::Symbols;
use super::{Builder, Expr, Graph, Node, Op, Prim, Type, Value};
use crate::error::{Result, ensure, error};
use crate::shape::{Dim, Guard, MAX_SIZE, Shape, Symbol};
use crate::tensor::{DType, Element};

/// Starts the name of each symbol that a trace computes. No name of a model's size does.
pub(super) const TRACED: char = '\0';

/// The symbols for the sizes of one node's results, one for each key.
pub(super) struct NewSizes<'g, Key> {
    builder: &'g Builder,
    symbols: IndexMap<Key, &'static Symbol>,
}

impl<'g, Key: Eq + Hash> NewSizes<'g, Key> {
    pub fn new(builder: &'g Builder) -> Self {
        Self { builder, symbols: IndexMap::new() }
    }

    pub fn named(&mut self, name: &str, key: Key) -> Dim {
        Dim::from(*self.symbols.entry(key).or_insert_with(|| self.builder.result_symbol(name, Symbol::Size)))
    }

    pub fn symbols(&self) -> Vec<&'static Symbol> {
        self.symbols.values().copied().collect()
    }
}

impl Expr<'_> {
    /// The size that this integer of one element holds when the graph runs, as a new symbol whose name starts with `name`.
    /// A run fails if it is negative.
    pub fn to_size(self, name: &str) -> Dim {
        self.to_symbol(name, Symbol::Size)
    }

    /// The same for a symbol of either kind.
    pub(crate) fn to_symbol(self, name: &str, kind: fn(String) -> Symbol) -> Dim {
        let builder = self.builder();
        if !self.dtype().is_integer() {
            builder.fail(error!("a size must be an integer, but it is {}", self.ty()));
            return Dim::ONE;
        }
        let number = self.reshape(Shape::scalar()).cast(DType::I64);
        if let Some(known) = number.splat() {
            let size = Dim::from(i64::from_scalar(known));
            if matches!(kind(String::new()), Symbol::Size(_)) {
                let checked = builder.require(Guard::AtMost(Dim::ZERO, size), || format!("a size cannot be {size}"));
                checked.unwrap_or_else(|error| builder.fail(error));
            }
            return size;
        }
        let symbol = builder.result_symbol(name, kind);
        builder.push(Op::Size(symbol), &[number], number.ty());
        builder.state.borrow_mut().numbers.insert(symbol, number.value());
        symbol.into()
    }

    /// Its elements as sizes, in row-major order, for an integer or bool tensor of a small and known shape.
    ///
    /// Integer arithmetic is followed as by [`Self::sizes`]. What that starts from, if it comes from data or through floats,
    /// is computed when the graph runs and becomes a new symbol, which may be negative.
    pub fn computed_sizes(self) -> Result<Shape> {
        ensure!(!self.dtype().is_float(), "sizes must be integers, but they are {}", self.ty());
        ensure!(is_followed(self.ty()), "a list of sizes must have a small and known length, but it is {}", self.ty());
        if let Some(sizes) = self.sizes() {
            return Ok(sizes);
        }
        let builder = self.builder();
        let settled = |value: Value| {
            let state = builder.state.borrow();
            state.known_sizes.get(&value).copied().flatten().or_else(|| state.computed_sizes.get(&value).copied())
        };
        let is_arithmetic = |node: &Node| {
            let holds_sizes = |&arg: &Value| {
                let ty = builder.graph()[arg].ty;
                is_followed(ty) && !ty.dtype.is_float()
            };
            node.prim().is_some() && node.args.iter().all(holds_sizes)
        };
        for value in builder.ancestors(self.value(), |value, node| settled(value).is_none() && is_arithmetic(node)) {
            if settled(value).is_some() {
                continue;
            }
            let node = builder.graph()[value].clone();
            let operand = |&arg: &Value| Some((builder.graph()[arg].ty, settled(arg)?));
            let followed =
                || sizes_of(node.prim()?, &node.args.iter().map(operand).collect::<Option<Vec<_>>>()?, node.ty);
            let sizes = is_arithmetic(&node).then(followed).flatten();
            let sizes = sizes.unwrap_or_else(|| Expr::new(builder, value).elements_as_symbols());
            builder.state.borrow_mut().computed_sizes.insert(value, sizes);
        }
        builder.status()?;
        Ok(settled(self.value()).expect("it was settled last"))
    }

    /// The number that its elements are below, if they are positions: a loop's index, or the result of an `argmax`.
    fn position_limit(mut self) -> Option<Dim> {
        while let Op::Prim(Prim::Reshape(_) | Prim::Slice { .. }) = self.op() {
            self = self.operands()[0];
        }
        match self.op() {
            Op::Prim(Prim::ArgMax { axis }) => Some(self.operands()[0].dim(axis)),
            _ => Some(self.builder().state.borrow().indices.get(&self.value())?.unwrap_or(MAX_SIZE.into())),
        }
    }

    fn elements_as_symbols(self) -> Shape {
        let kind =
            if self.dtype() == DType::Bool || self.position_limit().is_some() { Symbol::Size } else { Symbol::Signed };
        let flat = self.flatten().cast(DType::I64);
        let count = flat.dim(0).known().expect("a followed tensor has a known shape");
        (0..count).map(|index| flat.at(0, index).to_symbol("k", kind)).collect()
    }
}

impl Builder {
    /// The same size, spelt so that a proof can use what is known of the positions in it.
    pub(crate) fn with_limits(&self, size: Dim) -> Dim {
        size.substitute(&|symbol| {
            let number = Expr::new(self, self.definition(symbol)?);
            let Op::Size(_) = number.op() else { return None };
            Some(Dim::from(symbol).minimum(number.operands()[0].position_limit()? - 1))
        })
    }

    /// The node that computes a symbol.
    pub(super) fn definition(&self, symbol: &Symbol) -> Option<Value> {
        let defines = |(_, node): &(Value, &Node)| node.op.sizes().contains(&symbol);
        self.is_computed(symbol).then(|| Some(self.graph().iter().rev().find(defines)?.0))?
    }

    /// Whether a size holds a symbol that a node computes.
    pub(crate) fn depends_on_data(&self, size: Dim) -> bool {
        size.symbols().iter().any(|symbol| self.is_computed(symbol))
    }

    /// Tells whether a size holds a symbol that is made after this call.
    pub(crate) fn later_sizes(&self) -> impl Fn(Dim) -> bool {
        let earlier = self.state.borrow().symbols.len();
        move |size| {
            size.symbols().iter().any(|symbol| self.state.borrow().symbols.get_index_of(symbol) >= Some(earlier))
        }
    }

    /// A size under a name of its own, if it is a formula of computed sizes. That keeps later formulas short.
    pub(crate) fn abbreviate(&self, size: Dim) -> Dim {
        if size.symbol().is_some() || !self.depends_on_data(size) {
            return size;
        }
        let number = self.size(size);
        if let Some(known) = self.state.borrow().computed_sizes.get(&number.value()) {
            return known[0];
        }
        let short = number.to_size("size");
        self.state.borrow_mut().computed_sizes.insert(number.value(), [short].into());
        short
    }

    /// A new input of a value's type. In place of each computed size it has one of its own, which must equal that.
    pub(crate) fn input_like(&self, name: &str, ty: Type) -> Expr<'_> {
        let own = |size: Dim| {
            let Some(computed) = size.symbols().into_iter().find(|symbol| self.is_computed(symbol)) else {
                return size;
            };
            let symbol = self.fresh_symbol(&format!("grad_{}", computed.name()), Symbol::Size);
            let state = &mut *self.state.borrow_mut();
            state.symbols[symbol] = false;
            state.graph.varying.extend(state.graph.is_region.then_some(symbol));
            symbol.into()
        };
        self.input(name, Type::new(ty.dtype, ty.shape.map(own))).assume_shape(ty.shape)
    }

    /// The 0-D i64 that a `size` node has made this symbol of.
    pub(crate) fn number_of(&self, symbol: &Symbol) -> Option<Expr<'_>> {
        self.state.borrow().numbers.get(symbol).map(|&number| Expr::new(self, number))
    }

    /// Whether a node gives this symbol its value, and not the inputs.
    pub(crate) fn is_computed(&self, symbol: &Symbol) -> bool {
        self.state.borrow().symbols.get(symbol).is_some_and(|&is_computed| is_computed)
    }

    /// Keeps the names of an input's sizes from being given to computed ones.
    pub(super) fn reserve_names(&self, ty: Type) {
        for symbol in ty.shape.iter().filter_map(|dim| dim.symbol()) {
            self.state.borrow_mut().symbols.entry(symbol).or_insert(false);
        }
    }

    /// The same for the symbols that a region holds from around it.
    pub(super) fn reserve_outer_names(&self, region: &Graph) {
        let own: Symbols = region.all_nodes().flat_map(|node| node.op.sizes()).copied().collect();
        let inner: Symbols = region.with_regions().skip(1).flat_map(Graph::varying).copied().collect();
        for symbol in region.symbols().into_iter().filter(|symbol| !own.contains(symbol) && !inner.contains(symbol)) {
            self.state.borrow_mut().symbols.entry(symbol).or_insert(false);
        }
    }

    /// Gives the names that the next node's new sizes should have, in the order of its results' axes.
    pub(crate) fn suggest_names(&self, names: impl IntoIterator<Item = String>) {
        self.state.borrow_mut().suggested_names = names.into_iter().collect();
    }

    fn result_symbol(&self, name: &str, kind: fn(String) -> Symbol) -> &'static Symbol {
        let suggested = self.state.borrow_mut().suggested_names.pop_front();
        self.fresh_symbol(suggested.as_deref().unwrap_or(name), kind)
    }

    /// A symbol that no other of this builder shares a name with, in any region.
    pub(crate) fn fresh_symbol(&self, name: &str, kind: fn(String) -> Symbol) -> &'static Symbol {
        let state = &mut *self.state.borrow_mut();
        let name = if state.is_tracing { format!("{TRACED}{name}") } else { name.to_owned() };
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let numbered = (state.symbols.len()..).map(|number| format!("{stem}{number}"));
        let is_free = |name: &String| {
            [Symbol::Size, Symbol::Signed].iter().all(|kind| !state.symbols.contains_key(&kind(name.clone())))
        };
        let name = [name.clone()].into_iter().chain(numbered).find(is_free).expect("numbers do not run out");
        let symbol = Dim::from(kind(name)).symbol().expect("it is a symbol");
        state.symbols.insert(symbol, true);
        symbol
    }
}

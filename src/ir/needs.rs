//! What a user could fix beforehand, so that a value or a size is known while lowering.

use std::cell::RefCell;

use rustc_hash::FxHashSet;

use super::sizes::is_followed;
use super::{Builder, Expr, Op, Value};
use crate::error::{Error, Needs};
use crate::shape::{Dim, Symbol};

/// A walk back from values and symbols to the inputs that decide them.
struct Search<'g> {
    builder: &'g Builder,
    /// Float inputs are data, and may have gradients. Only a float attribute asks for their values.
    takes_floats: bool,
    needs: Needs,
    seen: FxHashSet<Value>,
    pending: Vec<Value>,
}

impl<'g> Search<'g> {
    fn new(builder: &'g Builder, takes_floats: bool) -> Self {
        Self { builder, takes_floats, needs: Needs::default(), seen: FxHashSet::default(), pending: Vec::new() }
    }

    fn symbol(&mut self, symbol: &Symbol) -> Option<()> {
        match symbol {
            Symbol::Element(input, _) => _ = self.needs.values.insert(input.clone()),
            _ if self.builder.is_computed(symbol) => self.pending.push(self.builder.definition(symbol)?),
            _ => _ = self.needs.sizes.insert(symbol.name().into()),
        }
        Some(())
    }

    fn finish(mut self) -> Option<Needs> {
        let graph = self.builder.graph();
        while let Some(value) = self.pending.pop() {
            if !self.seen.insert(value) || !Expr::new(self.builder, value).varies() {
                continue;
            }
            let node = &graph[value];
            match &node.op {
                Op::Input if is_followed(node.ty) && (self.takes_floats || !node.ty.dtype.is_float()) => {
                    self.needs.values.insert(graph.input_name(value)?.into());
                }
                Op::Input | Op::Loop(_) => return None,
                // What the chosen branch needs shows once it is chosen.
                Op::If(_) => self.pending.push(node.args[0]),
                op if op.draws() => return None,
                _ => self.pending.extend(node.args.iter().rev()),
            }
            let sizes = RefCell::new(Vec::new());
            let note = |size: Dim| {
                sizes.borrow_mut().push(size);
                size
            };
            drop(node.prim().map(|prim| prim.map_dims(note)));
            sizes.into_inner().into_iter().flat_map(Dim::symbols).try_for_each(|symbol| self.symbol(symbol))?;
        }
        Some(self.needs)
    }
}

impl Expr<'_> {
    /// The dynamic sizes and the small inputs that would make it a constant. `None` if it depends on other data.
    pub(crate) fn needs(self) -> Option<Needs> {
        let mut search = Search::new(self.builder(), self.dtype().is_float());
        search.pending.push(self.value());
        search.finish()
    }
}

impl Builder {
    /// The same for a size.
    pub(crate) fn needs_of(&self, size: Dim) -> Option<Needs> {
        let mut search = Search::new(self, false);
        size.symbols().into_iter().try_for_each(|symbol| search.symbol(symbol))?;
        search.finish()
    }

    /// In place of the computed sizes that an error needs, asks for what decides them, if anything can.
    pub(crate) fn needing_inputs(&self, error: Error) -> Error {
        let computed = |name: &String| {
            [Symbol::Size, Symbol::Signed].into_iter().map(|kind| kind(name.clone())).find(|s| self.is_computed(s))
        };
        let Needs { sizes, values } = error.needs();
        if !sizes.iter().any(|name| computed(name).is_some()) {
            return error;
        }
        let mut search = Search::new(self, false);
        search.needs.values = values.clone();
        let mut symbols = sizes.iter().map(|name| computed(name).unwrap_or_else(|| Symbol::Size(name.clone())));
        let needs = symbols.try_for_each(|symbol| search.symbol(&symbol)).and_then(|()| search.finish());
        error.needing_nothing().needing_all(needs.unwrap_or_default())
    }
}

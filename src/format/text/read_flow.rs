//! Reading `if`, `loop` and `size`, and the names that they give to sizes.

use std::borrow::Cow;

use itertools::Itertools;

use super::read::{Argument, Arguments, Reader, lookup};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Attr, Expr, MAX_NESTING, Repeat, Symbols, Type, Values};
use crate::shape::{Dim, Symbol};
use crate::values;

/// `name: type = first` or `name in whole`, in the head of a loop.
struct Variable<'t, 'g> {
    name: Cow<'t, str>,
    declared: Option<Type>,
    operand: Expr<'g>,
}

#[derive(Default)]
struct Head<'t, 'g> {
    index: Option<Cow<'t, str>>,
    conditional: bool,
    carried: Vec<Variable<'t, 'g>>,
    sliced: Vec<Variable<'t, 'g>>,
}

impl<'t, 'g> Reader<'t, 'g> {
    /// `if(condition) { .. return a } else { .. return b }`
    pub(super) fn branch(&mut self, given: Arguments<'t, 'g>) -> Result<Values<'g>> {
        let (&[Argument::Value(condition)], []) = (&given.operands[..], &given.attributes[..]) else {
            bail!("if takes one condition")
        };
        let first = self.cursor.skip_block()?;
        self.cursor.expect("else")?;
        let second = self.cursor.skip_block()?;
        let end = self.cursor.clone();
        let builder = self.builder;
        let results = builder.branch(condition, |taken| {
            self.cursor = if taken { &first } else { &second }.clone();
            self.block(|_| Ok(()))
        });
        self.cursor = end;
        results
    }

    /// `loop(steps=n, reverse=true) for (i, while go = go0, h: f32[m] = h0, x in xs) { .. return go, h, y }`
    pub(super) fn repeat(&mut self, given: Arguments<'t, 'g>) -> Result<Values<'g>> {
        ensure!(given.operands.is_empty(), "a loop names its operands after `for`");
        Attr::check_names("loop", &given.attributes, &["steps", "reverse"])?;
        let Head { index, conditional, carried, sliced } = self.head()?;
        let [firsts, wholes]: [Values; 2] =
            [&carried, &sliced].map(|all| all.iter().map(|variable| variable.operand).collect());
        let repeat = Repeat {
            steps: Attr::find(&given.attributes, "steps")?.flatten(),
            conditional,
            reverse: Attr::find(&given.attributes, "reverse")?.unwrap_or(false),
            carried: &firsts,
            sliced: &wholes,
        };
        let varying = self.new_sizes(carried.iter().filter_map(|variable| variable.declared));
        let name = |variable: &Variable, axis: usize| {
            let symbol = variable.declared?.shape.get(axis)?.symbol()?;
            varying.contains(symbol).then(|| symbol.name().to_owned())
        };
        let changing =
            carried.iter().map(|variable| (0..variable.operand.rank()).map(|axis| name(variable, axis)).collect());
        let builder = self.builder;
        builder.repeat_with(repeat, &changing.collect(), |step| {
            self.block(|reader| {
                index.into_iter().try_for_each(|index| reader.define(index, step.index))?;
                let variables =
                    carried.into_iter().chain(sliced).zip(step.carried.iter().chain(step.slices)).collect_vec();
                reader.name_sizes(
                    &varying,
                    variables.iter().filter_map(|(variable, value)| Some((variable.declared?, **value))),
                );
                for (Variable { name, declared, .. }, &value) in variables {
                    let ty = declared.map_or(value.ty(), |ty| reader.in_named_sizes(&varying, ty));
                    ensure!(ty.dtype == value.dtype(), "{name:?} is declared {ty}, but it is {}", value.ty());
                    reader.define(name, value.assume_shape(ty.shape))?;
                }
                builder.status()
            })
        })
    }

    fn head(&mut self) -> Result<Head<'t, 'g>> {
        self.cursor.expect("for")?;
        self.cursor.expect("(")?;
        let mut head = Head::default();
        self.cursor.list(")", |cursor| {
            if cursor.is_before(",") || cursor.is_before(")") {
                ensure!(head.index.replace(cursor.name()?).is_none(), "a loop has one index");
                return Ok(());
            }
            let is_condition = !cursor.is_before("=") && !cursor.is_before(":") && cursor.eat("while")?;
            ensure!(!is_condition || head.carried.is_empty(), "the condition must be the first value that is carried");
            head.conditional |= is_condition;
            let name = cursor.name()?;
            let declared = cursor.eat(":")?.then(|| cursor.ty()).transpose()?;
            let is_sliced = !is_condition && cursor.eat("in")?;
            if !is_sliced {
                cursor.expect("=")?;
            }
            let variable = Variable { name, declared, operand: lookup(cursor, &self.scope)?.1 };
            if is_sliced { &mut head.sliced } else { &mut head.carried }.push(variable);
            Ok(())
        })?;
        Ok(head)
    }

    /// `size(x, as=k, signed=true)`
    pub(super) fn size(&mut self, given: Arguments<'t, 'g>) -> Result<Values<'g>> {
        Attr::check_names("size", &given.attributes, &["as", "signed"])?;
        let (&[Argument::Value(number)], Some(name)) =
            (&given.operands[..], Attr::find::<String>(&given.attributes, "as")?)
        else {
            return Err(error!("size takes an integer and a name").help("write `size(x, as=k)`"));
        };
        ensure!(!self.cursor.sizes.borrow().contains_key(&name), "the size {name:?} is defined twice");
        let is_signed = Attr::find(&given.attributes, "signed")?.unwrap_or(false);
        let size = number.to_symbol(&name, if is_signed { Symbol::Signed } else { Symbol::Size });
        self.cursor.sizes.borrow_mut().insert(name, size);
        Ok(values![number])
    }

    /// Reads a region, after `begin` has defined its inputs. The names in it end with it.
    fn block(&mut self, begin: impl FnOnce(&mut Self) -> Result<()>) -> Result<Values<'g>> {
        ensure!(self.depth < MAX_NESTING, "branches and loops nest deeper than the limit of {MAX_NESTING}");
        let names = self.scope.len();
        let sizes = self.cursor.sizes.borrow().len();
        self.depth += 1;
        begin(self)?;
        self.statements()?;
        let outputs = self.cursor.list("}", |cursor| Ok(lookup(cursor, &self.scope)?.1))?;
        self.depth -= 1;
        self.scope.truncate(names);
        self.cursor.sizes.borrow_mut().truncate(sizes);
        Ok(outputs.into())
    }

    /// The names of whole axes in these types that no size has yet.
    pub(super) fn new_sizes(&self, types: impl IntoIterator<Item = Type>) -> Symbols {
        let named = types.into_iter().flat_map(|ty| ty.shape.dims()).filter_map(|dim| dim.symbol());
        let sizes = self.cursor.sizes.borrow();
        let is_new = |symbol: &&'static Symbol| {
            matches!(symbol, Symbol::Size(name) if !sizes.contains_key(name)) && !self.stands_for_a_name(symbol)
        };
        named.filter(is_new).collect()
    }

    /// Whether a name in scope has been read as this symbol.
    fn stands_for_a_name(&self, symbol: &'static Symbol) -> bool {
        self.builder.is_computed(symbol)
            && self.cursor.sizes.borrow().values().any(|size| size.symbol() == Some(symbol))
    }

    /// Makes each of these new names stand for the size that a value has where its declared type has that name.
    pub(super) fn name_sizes(&self, new: &Symbols, declared: impl IntoIterator<Item = (Type, Expr<'g>)>) {
        let axes = declared.into_iter().flat_map(|(ty, value)| ty.shape.dims().iter().zip(value.shape().dims()));
        for (name, &size) in
            axes.filter_map(|(name, size)| Some((name.symbol().filter(|name| new.contains(name))?, size)))
        {
            self.cursor.sizes.borrow_mut().entry(name.name().to_owned()).or_insert(size);
        }
    }

    /// A type that was read before these names had their sizes.
    pub(super) fn in_named_sizes(&self, new: &Symbols, ty: Type) -> Type {
        let size =
            |symbol: &Symbol| self.cursor.sizes.borrow().get(symbol.name()).copied().filter(|_| new.contains(symbol));
        if new.is_empty() { ty } else { Type::new(ty.dtype, ty.shape.map(|dim: Dim| dim.substitute(&size))) }
    }
}

//! Giving symbols their values: from the sizes that a user fixes, and from the tensors of a run.

use indexmap::IndexMap;

use super::{Builder, Expr, Graph, Origin, Type, Value};
use crate::error::{Error, Needs, Result, bail, ensure, error};
use crate::shape::{Atom, Bindings, Dim, Guard, MAX_SIZE, Shape, Symbol};
use crate::tensor::{Element, Scalar, Tensor, Tensors};

/// Sizes, and values of inputs, to fix while lowering.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    shapes: IndexMap<String, Vec<usize>>,
    dims: IndexMap<String, usize>,
    values: Tensors,
    /// Whether a shape for something that is no input is passed over.
    lenient: bool,
}

impl Sizes {
    /// Also fixes the whole shape of an input.
    pub fn shape(mut self, input: impl Into<String>, shape: &[usize]) -> Self {
        self.shapes.insert(input.into(), shape.into());
        self
    }

    /// Also fixes one named size.
    pub fn dim(mut self, name: impl Into<String>, size: usize) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Also fixes the value of an input, which is then a constant and no longer an input.
    ///
    /// The numbers take the input's dtype. A list of them also takes its shape, if that is known and has as many elements.
    pub fn value(mut self, input: impl Into<String>, value: Tensor) -> Self {
        self.values.insert(input.into(), value);
        self
    }

    /// Also fixes the shape of each input that is among these tensors.
    pub fn shapes_of(mut self, tensors: &Tensors) -> Self {
        self.shapes.extend(tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape().into())));
        Self { lenient: true, ..self }
    }

    /// Whether nothing is fixed.
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty() && self.dims.is_empty() && self.values.is_empty()
    }

    /// The rank that is given for an input.
    pub(crate) fn rank_of(&self, input: &str) -> Option<usize> {
        self.shapes.get(input).map(Vec::len).or_else(|| Some(self.values.get(input)?.shape().len()))
    }

    /// Also fixes what an error needs, as these inputs have it. `None` if that is nothing more.
    pub(crate) fn meeting(&self, needs: &Needs, inputs: &Tensors) -> Option<Self> {
        let mut more = if needs.sizes.is_empty() { self.clone() } else { self.clone().shapes_of(inputs) };
        more.shapes.retain(|name, _| !self.values.contains_key(name) || self.shapes.contains_key(name));
        more.values.extend(needs.values.iter().filter_map(|name| Some((name.clone(), inputs.get(name)?.clone()))));
        (more != *self).then_some(more)
    }

    /// The fixed value of an input of this type.
    pub(crate) fn value_of(&self, input: &str, ty: Type) -> Result<Option<Tensor>> {
        let Some(given) = self.values.get(input) else { return Ok(None) };
        let is_held = |number: &Scalar| ty.dtype.is_float() || number.cast(ty.dtype).to_f64() == number.to_f64();
        if let Some(number) = given.scalars().find(|number| !is_held(number)) {
            bail!("input {input:?} is {ty}, so it cannot be fixed to {}", number.to_f64());
        }
        let is_list = given.shape().len() <= 1 && ty.shape.numel() == Dim::from(given.numel());
        let shape = ty.shape.known().filter(|_| is_list);
        Ok(Some(given.cast(ty.dtype).reshape(shape.as_deref().unwrap_or(given.shape()))))
    }

    /// Adds an input with its fixed sizes, or the constant that stands for it.
    pub(crate) fn declare<'g>(
        &self,
        builder: &'g Builder,
        name: &str,
        ty: Type,
        bindings: &Bindings,
    ) -> Result<Expr<'g>> {
        Ok(match self.value_of(name, ty)? {
            Some(value) => builder.constant(value),
            None => builder.input(name, Type::new(ty.dtype, ty.shape.map(|size| bindings.apply(size)))),
        })
    }

    /// The values that these sizes give to the symbols of a model with these inputs.
    pub(crate) fn resolve(&self, inputs: &[(&str, Type)]) -> Result<Bindings> {
        let mut bindings = Bindings::default();
        let mut symbols = IndexMap::new();
        for symbol in inputs.iter().flat_map(|(_, ty)| ty.shape.dims()).flat_map(|dim| dim.symbols()) {
            symbols.entry(symbol.name()).or_insert(symbol);
        }
        for (name, &size) in &self.dims {
            let unknown = || error!("no input has a size named {name:?}").suggest(name, symbols.keys().copied());
            let symbol = symbols.get(name.as_str()).ok_or_else(unknown)?;
            bindings.bind(symbol, i64::try_from(size).unwrap_or(i64::MAX));
        }
        let types: IndexMap<&str, Type> = inputs.iter().copied().collect();
        let type_of = |name: &str| {
            let unknown = || error!("there is no input named {name:?}").suggest(name, types.keys().copied());
            types.get(name).copied().ok_or_else(unknown)
        };
        let mut fixed = Vec::new();
        for (name, sizes) in self.shapes.iter().filter(|(name, _)| !self.lenient || types.contains_key(name.as_str())) {
            fixed.push((name, type_of(name)?.shape, sizes.clone()));
        }
        for name in self.values.keys() {
            let ty = type_of(name)?;
            fixed.extend(self.value_of(name, ty)?.map(|value| (name, ty.shape, value.shape().to_vec())));
        }
        fixed.iter().for_each(|(_, shape, sizes)| bind_axes(*shape, sizes, &mut bindings));
        // A cotangent's size may be a formula of a symbol that a later shape binds.
        fixed.iter().try_for_each(|(name, shape, sizes)| check_axes(name, *shape, sizes, &bindings))?;
        Ok(bindings)
    }
}

impl Graph {
    /// The inputs' names and types.
    pub(crate) fn signature(&self) -> Vec<(&str, Type)> {
        self.inputs.iter().map(|(name, &input)| (name.as_str(), self[input].ty)).collect()
    }

    /// The same graph with these sizes and values.
    pub(crate) fn fixed(&self, sizes: &Sizes) -> Result<Self> {
        let mut bindings = sizes.resolve(&self.signature())?;
        let mut values = Tensors::new();
        for (name, ty) in self.signature() {
            values.extend(sizes.value_of(name, ty)?.map(|value| (name.to_owned(), value)));
        }
        self.bind_elements(|name| values.get(name), &mut bindings);
        self.specialize_with(&bindings, &values)
    }

    fn bind_elements<'t>(&self, input: impl Fn(&str) -> Option<&'t Tensor>, bindings: &mut Bindings) {
        for &symbol in &self.elements {
            if let Symbol::Element(name, index) = symbol
                && let Some(tensor) = input(name).filter(|tensor| *index < tensor.numel())
            {
                bindings.bind(symbol, i64::from_scalar(tensor.get(*index)));
            }
        }
    }

    /// Named tensors in the order of the inputs. Others are passed over, unless they would seem to replace a weight.
    pub(crate) fn arrange(&self, tensors: &Tensors) -> Result<Vec<Tensor>> {
        let extra = || tensors.keys().map(String::as_str).filter(|name| !self.inputs.contains_key(*name));
        if extra().next().is_some()
            && let Some((_, weight)) = self.weights().find(|(_, weight)| tensors.contains_key(&weight.name))
        {
            return Err(error!("{:?} is a weight, not an input", weight.name)
                .help("split_weights makes the weights inputs")
                .command_help("--weights makes the weights inputs"));
        }
        let find = |(name, &input): (&String, &Value)| {
            let missing = || error!("the input {name:?}, {}, is not given", self[input].ty).suggest(name, extra());
            tensors.get(name).cloned().ok_or_else(missing)
        };
        self.inputs.iter().map(find).collect()
    }

    /// Checks a run's inputs, given in order, against their types and the guards, and binds every symbol.
    pub(crate) fn bind(&self, tensors: &[Tensor]) -> Result<Bindings> {
        ensure!(tensors.len() == self.inputs.len(), "{} inputs are given for {}", tensors.len(), self.inputs.len());
        let inputs = || self.inputs.iter().map(|(name, &input)| (name, self[input].ty)).zip(tensors);
        let mut bindings = Bindings::default();
        for ((name, ty), tensor) in inputs() {
            ensure!(tensor.dtype() == ty.dtype, "input {name:?} must be {ty}, but it is {}", Type::of(tensor));
            // An empty tensor may have any other sizes, and what was proved of sizes takes them to be within the limit.
            let is_within_limit = tensor.shape().iter().all(|&size| size as u64 <= MAX_SIZE as u64);
            ensure!(
                is_within_limit,
                "input {name:?} has the shape {:?}, which is over the limit of 2^40",
                tensor.shape()
            );
            bind_axes(ty.shape, tensor.shape(), &mut bindings);
        }
        self.bind_elements(|name| Some(&tensors[self.inputs.get_index_of(name)?]), &mut bindings);
        inputs().try_for_each(|((name, ty), tensor)| check_axes(name, ty.shape, tensor.shape(), &bindings))?;
        self.check_guards(self.entry_guards(), &bindings)?;
        Ok(bindings)
    }

    /// Fails, naming its source node, at the first of these guards that does not hold.
    pub(crate) fn check_guards(
        &self,
        guards: impl Iterator<Item = (Guard, Origin)>,
        bindings: &Bindings,
    ) -> Result<()> {
        for (guard, origin) in guards {
            if guard.map(|dim| bindings.apply(dim)).holds() != Some(true) {
                return Err(self.blame(origin, self.broken(guard, bindings)));
            }
        }
        Ok(())
    }

    fn broken(&self, guard: Guard, bindings: &Bindings) -> Error {
        if guard == Guard::NEVER {
            return error!("the sizes do not fit in the branch that this run takes");
        }
        if !self.is_region && !self.later_guards.values().flatten().any(|&(later, _)| later == guard) {
            return error!("the inputs' sizes must satisfy {guard}, but they give {bindings}");
        }
        error!("the sizes must satisfy {guard}, but this run gives {}", bindings.restricted(guard.symbols()))
    }

    /// The bindings in a region that is given inputs of these shapes. Checks its entry guards.
    pub(crate) fn bind_region<S: AsRef<[usize]>>(
        &self,
        around: &Bindings,
        shapes: impl Iterator<Item = S>,
    ) -> Result<Bindings> {
        let mut bindings = around.clone();
        if !self.varying.is_empty() {
            (self.inputs.values().zip(shapes))
                .for_each(|(&input, sizes)| bind_axes(self[input].ty.shape, sizes.as_ref(), &mut bindings));
        }
        self.check_guards(self.entry_guards(), &bindings).map(|()| bindings)
    }

    /// Binds the sizes that a node has computed, from the shapes of its results, and checks the guards on them.
    pub(crate) fn bind_results<S: AsRef<[usize]>>(
        &self,
        node: Value,
        shapes: impl Iterator<Item = S>,
        bindings: &mut Bindings,
    ) -> Result<()> {
        self.results(node)
            .zip(shapes)
            .for_each(|(result, sizes)| bind_axes(self[result].ty.shape, sizes.as_ref(), bindings));
        self.check_guards(self.guards_after(node), bindings)
    }

    /// The same for a `size` node, from its operand.
    pub(crate) fn bind_size(&self, node: Value, number: &Tensor, bindings: &mut Bindings) -> Result<()> {
        let symbol = self[node].op.sizes()[0];
        let number = i64::from_scalar(number.get(0));
        let is_valid = matches!(symbol, Symbol::Signed(_)) || (0..=MAX_SIZE).contains(&number);
        ensure!(is_valid, "a size must be 0 to 2^40, but this run gives {symbol} = {number}");
        bindings.bind(symbol, number);
        self.check_guards(self.guards_after(node), bindings)
    }

    /// The shape of a stacked result of a loop that has taken no step.
    pub(crate) fn empty_stack(&self, result: Value, bindings: &Bindings) -> Result<Vec<usize>> {
        let undecided = self[self.producer(result)].op.sizes();
        let size =
            |dim: Dim| if dim.symbol().is_some_and(|symbol| undecided.contains(&symbol)) { Dim::ZERO } else { dim };
        bindings.sizes(self[result].ty.shape.map(size).with(0, 0))
    }

    /// The elements of integer inputs that sizes are read from.
    pub(crate) fn size_elements(&self) -> &[&'static Symbol] {
        &self.elements
    }
}

fn bind_axes(shape: Shape, sizes: &[usize], bindings: &mut Bindings) {
    for (dim, &size) in shape.iter().zip(sizes) {
        if let Some(Atom::Symbol(symbol @ Symbol::Size(_))) = dim.atom() {
            bindings.bind(symbol, i64::try_from(size).unwrap_or(i64::MAX));
        }
    }
}

fn check_axes(name: &str, shape: Shape, sizes: &[usize], bindings: &Bindings) -> Result<()> {
    let fits = |(&dim, &size)| bindings.apply(dim) == Dim::from(size);
    if shape.rank() == sizes.len() && shape.iter().zip::<&[usize]>(sizes).all(fits) {
        return Ok(());
    }
    let with =
        if shape.is_static() || shape.rank() != sizes.len() { String::new() } else { format!(" with {bindings}") };
    Err(error!("input {name:?} must have the shape {shape}{with}, but it has {sizes:?}"))
}

//! The walk over a graph's nodes. The JSON decoder bounds how deep graphs nest.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::memory::{Memory, Place, Viewer, detached};
use super::ops::{self, Kind, Rule, Sharing};
use super::schema::{Argument, Graph, Node, TensorMeta};
use super::site::{Arguments, Header, Site};
use super::symbols::Symbols;
use super::value::Value;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::flow::MAX_INNER_NODES;
use crate::ir::{Builder, Expr, Values};
use crate::shape::{Dim, Shape};

/// The values of one graph, by name.
pub type Scope<'a, 'g> = FxHashMap<&'a str, Value<'a, 'g>>;

pub struct Reader<'a, 'g: 'a> {
    pub builder: &'g Builder,
    pub keep: &'a [String],
    pub memory: Memory<'a, 'g>,
    pub symbols: Symbols<'a>,
    /// False within `no_grad`.
    pub records_gradients: bool,
    /// How many nodes have been read. A loop's body may be read many times.
    pub nodes_read: usize,
}

impl<'a, 'g> Reader<'a, 'g> {
    /// Reads a graph on these inputs, and gives its outputs.
    pub fn graph(&mut self, graph: &'a Graph, inputs: Vec<Value<'a, 'g>>) -> Result<Vec<Value<'a, 'g>>> {
        let builder = self.builder;
        ensure!(
            inputs.len() == graph.inputs.len(),
            "{} values are given for {} inputs",
            inputs.len(),
            graph.inputs.len()
        );
        self.nodes_read += 1 + graph.nodes.len();
        ensure!(self.nodes_read <= MAX_INNER_NODES, "reading it takes over the limit of {MAX_INNER_NODES} nodes");
        let named = graph.inputs.iter().zip(inputs).filter_map(|(input, value)| Some((input.name()?, value)));
        let mut scope: Scope = named.collect();
        let origin = builder.origin();
        for node in &graph.nodes {
            builder.begin(node.label(), ops::label(&node.target));
            let read = self.node(graph, node, &mut scope);
            let at_line = |error: Error| node.user_line().into_iter().fold(error, Error::context);
            builder.status().and(read).map_err(|error| at_line(builder.blame(error)))?;
        }
        builder.set_origin(origin);
        graph.outputs.iter().map(|output| self.resolve(output, &scope)).collect()
    }

    /// A tensor that shares memory with no other.
    pub fn fresh(&mut self, value: Expr<'g>, meta: Option<&'a TensorMeta>) -> Value<'a, 'g> {
        Value::Tensor(value, self.memory.add(value, meta))
    }

    pub fn at(&mut self, place: Place) -> Result<Value<'a, 'g>> {
        Ok(Value::Tensor(self.memory.read(place)?, place))
    }

    fn resolve(&mut self, argument: &'a Argument, scope: &Scope<'a, 'g>) -> Result<Value<'a, 'g>> {
        let mut named = |name: &str| match scope.get(name) {
            Some(&Value::Tensor(_, place)) => self.at(place),
            Some(value) => Ok(value.clone()),
            None => bail!("{name:?} is not defined before it, or is a result that unfuse does not compute"),
        };
        let truth = |&truth: &bool| Value::Bool(i64::from(truth).into());
        Ok(match argument {
            Argument::None(_) => Value::None,
            Argument::Tensor(tensor) => named(&tensor.name)?,
            Argument::Name(name) => named(name)?,
            Argument::Tensors(list) => Value::List(list.iter().map(|item| named(&item.name)).collect::<Result<_>>()?),
            Argument::Int(number) => Value::Int((*number).into()),
            Argument::Ints(list) => Value::List(list.iter().map(|&number| Value::Int(number.into())).collect()),
            Argument::Float(number) => Value::Float((*number).into()),
            Argument::Floats(list) => Value::List(list.iter().map(|&number| Value::Float(number.into())).collect()),
            Argument::Bool(given) => truth(given),
            Argument::Bools(list) => Value::List(list.iter().map(truth).collect()),
            Argument::Text(text) => Value::Text(text),
            Argument::Either(inner) => self.resolve(inner, scope)?,
            Argument::List(list) => {
                Value::List(list.iter().map(|item| self.resolve(item, scope)).collect::<Result<_>>()?)
            }
            Argument::Graph { graph } => Value::Graph(graph),
            Argument::Other(_) => Value::Other,
        })
    }

    fn node(&mut self, graph: &'a Graph, node: &'a Node, scope: &mut Scope<'a, 'g>) -> Result<()> {
        let (name, kind) = ops::find(&node.target).ok_or_else(|| error!("it is not supported"))?;
        let resolved = node.inputs.iter().map(|input| Ok((input.name.as_str(), self.resolve(&input.arg, scope)?)));
        let arguments: Arguments = resolved.collect::<Result<_>>()?;
        let names = node.results();
        let first =
            arguments.first().and_then(|(_, value)| if let Value::Tensor(_, at) = value { Some(*at) } else { None });
        let header = Header {
            name,
            builder: self.builder,
            operand: first.and_then(|place| self.memory.meta(place)),
            results: names.iter().map(|name| graph.tensor_values.get((*name)?)).collect(),
            keep: self.keep,
        };
        let site = Site::new(&header, &arguments);
        let results = match kind {
            Kind::Number(rule) => vec![rule(&site)?],
            Kind::Control(rule) => rule(self, &site)?,
            Kind::Tensors(rule, sharing) => {
                let results = rule(&site)?;
                self.builder.status()?;
                let sharing = sharing.of(&site)?;
                for (place, value) in site.finish()? {
                    self.memory.write(place, detached(value), true)?;
                }
                let mut placed = Vec::new();
                for (position, (result, name)) in results.into_iter().zip(&names).enumerate() {
                    let viewer = || viewer(rule, &header, &arguments, position);
                    let place = |name| self.place(name, result, graph.meta(name)?, sharing, first, viewer);
                    placed.push(name.map(place).transpose()?.unwrap_or(Value::None));
                }
                placed
            }
        };
        site.finish()?;
        for (name, result) in names.into_iter().zip(results).filter_map(|(name, result)| Some((name?, result))) {
            if let (Value::Int(value), Some(size)) = (&result, graph.sym_int_values.get(name)) {
                self.symbols.learn(size, *value);
            }
            scope.insert(name, result);
        }
        Ok(())
    }

    /// Checks a result's type, and gives it its place in memory.
    fn place(
        &mut self,
        name: &str,
        result: Expr<'g>,
        meta: &'a TensorMeta,
        sharing: Sharing,
        operand: Option<Place>,
        viewer: impl FnOnce() -> Viewer<'a, 'g>,
    ) -> Result<Value<'a, 'g>> {
        let result = if sharing == Sharing::InPlace { result.cast(meta.dtype()?) } else { result };
        let result = self.symbols.conform(name, result, meta)?;
        let place = match (sharing, operand) {
            (Sharing::Fresh, _) | (_, None) => self.memory.add(result, Some(meta)),
            (Sharing::Same, Some(operand)) => operand,
            (Sharing::View, Some(operand)) => self.memory.add_view(result, meta, operand, viewer()),
            (Sharing::Detached, Some(operand)) => self.memory.add_detached(operand)?,
            (Sharing::InPlace, Some(operand)) => {
                let shape = self.memory.read(operand)?.shape();
                self.memory.write(operand, result.assume_shape(shape), self.records_gradients)?;
                operand
            }
        };
        self.at(place)
    }

    /// Each value as a tensor.
    pub fn tensors(&self, values: &[Value<'a, 'g>]) -> Result<Values<'g>> {
        values.iter().map(|value| value.to_expr(self.builder)).collect()
    }
}

/// Applies a view's rule to another first argument.
fn viewer<'a, 'g: 'a>(
    rule: Rule,
    header: &Header<'a, 'g>,
    arguments: &Arguments<'a, 'g>,
    result: usize,
) -> Viewer<'a, 'g> {
    let header = header.clone();
    let arguments = arguments.clone();
    Rc::new(move |x| {
        let mut arguments = arguments.clone();
        if let Some((_, Value::Tensor(operand, _))) = arguments.first_mut() {
            *operand = x;
        }
        Ok(rule(&Site::new(&header, &arguments))?[result])
    })
}

/// The integer that a 0-D tensor holds.
pub fn as_size(number: Expr) -> Result<Dim> {
    Ok(number.reshape(Shape::scalar()).computed_sizes()?[0])
}

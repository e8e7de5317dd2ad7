//! A program's inputs, weights and outputs, and the conditions on sizes that it was traced under.

use indexmap::IndexMap;
use itertools::Itertools;

use super::archive::State;
use super::formula::{self, Leaf};
use super::memory::Place;
use super::schema::{Argument, Exported, Graph, InputSpec, OutputSpec};
use super::symbols::size_one_test;
use super::value::Value;
use super::walk::{Reader, as_size};
use crate::error::{Result, bail, ensure, error};
use crate::ir::{Expr, Sizes, Type};
use crate::shape::{Dim, Guard, MAX_SIZE, Shape};
use crate::tensor::DType;

/// A placeholder that the user feeds.
struct Input<'a> {
    placeholder: &'a str,
    name: &'a str,
    ty: Type,
}

impl<'a, 'g: 'a> Reader<'a, 'g> {
    /// Reads the whole program, and gives its outputs by name.
    pub fn program(
        &mut self,
        exported: &'a Exported,
        state: &'a State,
        sizes: &Sizes,
    ) -> Result<IndexMap<String, Expr<'g>>> {
        let graph = &exported.graph_module.graph;
        let signature = &exported.graph_module.signature;
        let counts = [signature.input_specs.len(), signature.output_specs.len()];
        ensure!(counts == [graph.inputs.len(), graph.outputs.len()], "its signature does not fit its graph");
        let fed = self.user_inputs(exported, sizes)?;
        self.require_traced_sizes(exported, &fed)?;

        let mut places: IndexMap<&str, Place> = IndexMap::new();
        let mut first_names = IndexMap::new();
        let mut inputs = Vec::new();
        for (argument, spec) in graph.inputs.iter().zip(&signature.input_specs) {
            let placeholder = argument.name().unwrap_or_default();
            inputs.push(match spec {
                InputSpec::UserInput { name } => {
                    let value = fed.get(placeholder).cloned().unwrap_or(Value::None);
                    if let Value::Tensor(_, place) = value {
                        places.insert(name.as_deref().unwrap_or(placeholder), place);
                    }
                    value
                }
                InputSpec::Parameter { parameter_name: name }
                | InputSpec::Buffer { buffer_name: name }
                | InputSpec::TensorConstant { tensor_constant_name: name } => {
                    let (key, tensor) = state.get(name).ok_or_else(|| error!("the tensor {name:?} is missing"))?;
                    // Tied weights are one, under the first of their names.
                    let name: &String = first_names.entry(key).or_insert(name);
                    if !places.contains_key(name.as_str()) {
                        let value = match spec {
                            InputSpec::TensorConstant { .. } => self.builder.constant(tensor.clone()),
                            _ => self.builder.parameter(name, tensor.clone()),
                        };
                        let meta = graph.meta(placeholder)?;
                        let value = self.symbols.conform(name, value, meta)?;
                        places.insert(name, self.memory.add(value, Some(meta)));
                    }
                    self.at(places[name.as_str()])?
                }
                InputSpec::ConstantInput(_) => Value::None,
                InputSpec::CustomObj(_) => bail!("it takes a custom object or an effect token, which is not supported"),
            });
        }
        let results = self.graph(graph, inputs)?;
        self.outputs(exported, results, &places)
    }

    /// The user's outputs, and then the last value of all that it writes to.
    fn outputs(
        &mut self,
        exported: &Exported,
        results: Vec<Value<'a, 'g>>,
        places: &IndexMap<&str, Place>,
    ) -> Result<IndexMap<String, Expr<'g>>> {
        let module = &exported.graph_module;
        let mut returned = Vec::new();
        let mut updated = Vec::new();
        for ((argument, spec), result) in module.graph.outputs.iter().zip(&module.signature.output_specs).zip(results) {
            let Some(own) = argument.name() else { continue };
            let value = result.to_expr(self.builder)?;
            match spec {
                OutputSpec::UserOutput { name } => returned.push((name.as_deref().unwrap_or(own).to_owned(), value)),
                OutputSpec::BufferMutation { buffer_name } => updated.push((format!("new_{buffer_name}"), value)),
                OutputSpec::Token(_) => {}
            }
        }
        for (name, &place) in places {
            if self.memory.writes(place) > 0 {
                updated.push((format!("new_{name}"), self.memory.read(place)?));
            }
        }
        let mut outputs = IndexMap::new();
        for (name, value) in returned.into_iter().chain(updated) {
            let mut candidates = [name.clone()].into_iter().chain((2..).map(|count| format!("{name}_{count}")));
            let free = candidates.find(|name| !outputs.contains_key(name)).expect("the names never end");
            outputs.insert(free, value);
        }
        ensure!(!outputs.is_empty(), "it has no output");
        Ok(outputs)
    }

    /// Adds the inputs, and learns the symbols from them. The result is by the placeholders' names.
    fn user_inputs(&mut self, exported: &'a Exported, sizes: &Sizes) -> Result<IndexMap<&'a str, Value<'a, 'g>>> {
        let graph = &exported.graph_module.graph;
        let declared = self.declared(graph, &exported.graph_module.signature.input_specs)?;
        let bindings = sizes.resolve(&declared.iter().map(|input| (input.name, input.ty)).collect_vec())?;
        self.symbols.map(|size| bindings.apply(size));
        let mut fed = IndexMap::new();
        let mut tensors = Vec::new();
        for Input { placeholder, name, ty } in declared {
            let input = sizes.declare(self.builder, name, ty, &bindings)?;
            self.builder.status()?;
            if let Some(meta) = graph.tensor_values.get(placeholder) {
                tensors.push((placeholder, input, meta));
            } else if let Some(size) = graph.sym_int_values.get(placeholder) {
                let value = self.symbols.size(size).map_or_else(|| as_size(input), Ok)?;
                self.symbols.learn(size, value);
                fed.insert(placeholder, Value::Int(value));
            } else {
                fed.insert(placeholder, Value::Computed(input));
            }
        }
        for (placeholder, input, meta) in tensors {
            let input = self.symbols.conform(placeholder, input, meta)?;
            fed.insert(placeholder, self.fresh(input, Some(meta)));
        }
        Ok(fed)
    }

    /// The types of the user's inputs. An axis whose formula they do not decide is named after its input, as `x_0`.
    fn declared(&mut self, graph: &'a Graph, specs: &'a [InputSpec]) -> Result<Vec<Input<'a>>> {
        let named = |(argument, spec): (&'a Argument, &'a InputSpec)| match spec {
            InputSpec::UserInput { name } => argument.name().map(|own| (own, name.as_deref().unwrap_or(own))),
            _ => None,
        };
        let names = graph.inputs.iter().zip(specs).filter_map(named).collect_vec();
        for size in names.iter().filter_map(|(own, _)| graph.tensor_values.get(*own)).flat_map(|meta| &meta.sizes) {
            size.symbol().into_iter().for_each(|symbol| self.symbols.learn(size, Dim::named(symbol)));
        }
        let input = |(placeholder, name): (&'a str, &'a str)| {
            let size = |(axis, size)| self.symbols.size(size).unwrap_or_else(|| Dim::named(format!("{name}_{axis}")));
            let ty = match graph.tensor_values.get(placeholder) {
                Some(meta) => Type::new(meta.dtype()?, meta.sizes.iter().enumerate().map(size).collect::<Shape>()),
                None if graph.sym_int_values.contains_key(placeholder) => Type::new(DType::I64, Shape::scalar()),
                None => Type::new(DType::F64, Shape::scalar()),
            };
            Ok(Input { placeholder, name, ty })
        };
        names.into_iter().map(input).collect()
    }

    /// Python's branches on sizes are gone from the graph, so other sizes could give wrong numbers. As in PyTorch, the sizes
    /// 0 and 1 are taken to behave like any other.
    fn require_traced_sizes(&self, exported: &Exported, fed: &IndexMap<&str, Value>) -> Result<()> {
        let builder = self.builder;
        for (symbol, range) in &exported.range_constraints {
            let Some(size) = self.symbols.get(symbol) else { continue };
            let least = range.min_val.filter(|&least| least > 2).map(|least| Guard::AtMost(least.into(), size));
            let most = range.max_val.filter(|&most| most < MAX_SIZE).map(|most| Guard::AtMost(size, most.into()));
            for guard in least.into_iter().chain(most) {
                builder.require(guard, || format!("it was exported for other values of {symbol:?} than {size}"))?;
            }
        }
        let leaf = |leaf: Leaf| match leaf {
            Leaf::Axis(input, axis) => fed.get(input)?.to_expr(builder).ok()?.shape().get(axis).copied(),
            Leaf::Input(input) => {
                fed.get(input).and_then(|value| if let Value::Int(int) = value { Some(*int) } else { None })
            }
            Leaf::Symbol(symbol) => self.symbols.get(symbol),
        };
        let is_of_storage = |code: &str| code.contains(".stride()") || code.contains(".storage_offset()");
        let excludes_one = size_one_test(&exported.graph_module.graph);
        for code in exported.guards_code.iter().filter(|code| !is_of_storage(code) && !excludes_one(code)) {
            let truth = formula::evaluate(code, &leaf).ok_or_else(|| {
                error!("it holds only where {code:?}, which unfuse cannot check")
                    .help("export it with those sizes fixed")
            })?;
            let equal =
                code.split_once(" == ").and_then(|(a, b)| formula::evaluate(a, &leaf).zip(formula::evaluate(b, &leaf)));
            let is_plain = !code.contains(" and ") && !code.contains(" or ") && !code.contains("not");
            let (a, b) = equal.filter(|_| is_plain).unwrap_or((truth, Dim::ONE));
            builder.require(Guard::Equal(a, b), || format!("it was exported only for sizes where {code:?}"))?;
        }
        Ok(())
    }
}

//! The walk from a fitted graph to Paddle's ops. Guards become `assert` ops.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use itertools::{Itertools, izip};

use super::json::{Attribute, declared_sizes};
use super::net::{Handle, Net};
use super::primitives::{Held, Speller};
use super::sizes::Sizes;
use crate::error::Result;
use crate::format::origin::scope;
use crate::ir::{Graph, Op, Origin, Role, Type};
use crate::shape::{Guard, Symbol};
use crate::target::guards::{Inequality, inequalities};
use crate::tensor::{DType, Tensor};

/// The ops of the program, and its parameters by name.
pub fn translate(graph: &Graph) -> Result<(Vec<String>, BTreeMap<String, Tensor>)> {
    let net = Net::default();
    // The weights come first, so that they keep their names.
    let weights = graph
        .weights()
        .map(|(_, weight)| net.parameter(&weight.name, weight.tensor.clone(), weight.role == Role::Trainable));
    let weights = weights.collect_vec();
    let inputs: IndexMap<_, _> = graph.signature().into_iter().map(|(name, ty)| (name, data(&net, name, ty))).collect();
    let first = net.next_id();
    let sizes = Sizes::new(&net, &inputs);
    let speller = Speller { net: &net, sizes: &sizes };

    let naming = |&input: &Handle| sizes.read_symbols(input, |size| matches!(size.symbol(), Some(Symbol::Size(_))));
    let naming_axes = inputs.values().map(naming).collect_vec();
    let checked = izip!(&inputs, &naming_axes).map(|((name, &input), axes)| speller.checked(name, input, axes).into());
    let mut outputs = speller.nodes(graph, &checked.collect_vec(), &weights)?;
    // An output that has the name of an input is that very input.
    for (output, name) in outputs.iter_mut().zip(graph.outputs().keys()) {
        *output = inputs.get(name.as_str()).copied().unwrap_or(*output);
    }
    net.layer.take();
    for (column, (name, output)) in graph.outputs().keys().zip(net.each_its_own(outputs, first)).enumerate() {
        net.op("fetch", &[output], &[("name", Attribute::Text(name)), ("col", Attribute::I32(column))], output.ty);
    }
    Ok(net.finish())
}

fn data(net: &Net, name: &str, ty: Type) -> Handle {
    let attributes = [
        ("name", Attribute::Text(name)),
        ("shape", Attribute::Shape(&declared_sizes(ty))),
        ("dtype", Attribute::DType(ty.dtype)),
        ("place", Attribute::Cpu),
    ];
    net.op("data", &[], &attributes, ty)
}

impl Speller<'_> {
    /// Writes the nodes of a graph or a region on these inputs and weights, and gives its outputs.
    pub fn nodes(&self, graph: &Graph, inputs: &[Held], weights: &[Handle]) -> Result<Vec<Handle>> {
        let Self { net, sizes } = *self;
        self.require_all(graph, graph.entry_guards())?;
        let mut held: Vec<Held> = Vec::with_capacity(graph.nodes().len());
        let mut inputs = inputs.iter();
        let mut weights = weights.iter();
        for (value, node) in graph.iter() {
            net.layer.replace(scope(graph, node.origin).map(|[name, part]| format!("/{name}{part}/")));
            let args = node.args.iter().map(|arg| held[arg.index()]).collect_vec();
            match &node.op {
                Op::Input => held.extend(inputs.next()),
                Op::Weight(_) => held.extend(weights.next().copied().map(Held::from)),
                Op::Prim(prim) => held.push(self.primitive(prim, &args, node.ty)),
                Op::If(choice) => held.extend(self.branch(choice, &args, &graph.result_types(value))?),
                Op::Loop(repeat) => held.extend(self.repeat(repeat, &args, &graph.result_types(value))?),
                Op::Size(symbol) => {
                    sizes.define(symbol, args[0].tensor);
                    if let Symbol::Size(_) = symbol {
                        self.require("less_equal", [sizes.of([0]), sizes.of([*symbol])], &format!("0 <= {symbol}"));
                    }
                    held.push(args[0]);
                }
                Op::Result(_) => {}
                Op::Call(_) => unreachable!("the target has lowered every composite"),
            }
            self.require_all(graph, graph.guards_after(value))?;
        }
        Ok(graph.outputs().values().map(|output| self.whole(held[output.index()])).collect())
    }

    /// Paddle checks no size of an input. This checks all but those on the axes that give a name its value.
    fn checked(&self, name: &str, input: Handle, naming_axes: &[usize]) -> Handle {
        let Self { net, sizes } = *self;
        let shape = input.ty.shape;
        let checked = (0..shape.rank()).filter(|axis| !naming_axes.contains(axis)).collect_vec();
        for &axis in &checked {
            let text = format!("axis {axis} of {name} is {}", shape[axis]);
            self.require("equal", [sizes.measured(input, axis), sizes.of([shape[axis]])], &text);
        }
        // The file names no sizes. This copy tells whoever reads it which are equal.
        match checked.iter().any(|&axis| shape[axis].known().is_none()) {
            true => net.op("expand", &[input, sizes.of(shape)], &[], input.ty),
            false => input,
        }
    }

    fn require_all(&self, graph: &Graph, guards: impl Iterator<Item = (Guard, Origin)>) -> Result<()> {
        for Inequality { low, high, guard, origin } in inequalities(graph, guards)? {
            let source = graph.source(origin).map(|source| format!(" for {}", source.name)).unwrap_or_default();
            self.require("less_equal", [low, high].map(|side| self.sizes.of([side])), &format!("{guard}{source}"));
        }
        Ok(())
    }

    /// Fails the run unless two sizes compare so. Paddle prints an op's call stack with its error.
    fn require(&self, comparison: &str, sides: [Handle; 2], text: &str) {
        let net = self.net;
        let holds = net.op(comparison, &sides, &[], Type::new(DType::Bool, [1]));
        let text = format!("require {text}");
        let attributes = [("summarize", Attribute::I64(1)), ("op_callstack", Attribute::Lines(&text))];
        net.add("1.assert", &[holds.id, net.list(&sides)], &attributes, &[], &[]);
    }
}

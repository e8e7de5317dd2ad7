//! The walk from a graph to ONNX nodes.
//!
//! A broadcast only lines the axes up. Its result stays small through elementwise ops, which broadcast by themselves,
//! and is expanded where something needs all of it.

use itertools::Itertools;

use super::encode::{Kept, Model};
use super::movement::Indexing;
use super::net::{Net, Node, Wire};
use super::{contract, elementwise, movement, reduce};
use crate::decomp::foreign::Foreign;
use crate::error::{Result, ensure};
use crate::format::onnx::{is_standard, kept};
use crate::ir::{Call, Graph, Op, Prim, Scan, Type, Value};
use crate::shape::{Dim, Shape};

/// A value as ONNX holds it: in a shape that broadcasts to the value's own.
#[derive(Clone, Copy)]
struct Held<'n> {
    wire: Wire<'n>,
    shape: Shape,
}

struct Walk<'n> {
    graph: &'n Graph,
    net: &'n Net,
    held: Vec<Held<'n>>,
    kept: Vec<Kept>,
}

pub fn translate(graph: &Graph) -> Result<Model> {
    let net = Net::new();
    let signature = graph.signature();
    // All inputs come first, since any node may need their sizes.
    let mut inputs = signature.iter().map(|&(name, ty)| net.input(name, ty.dtype, ty.shape)).collect_vec().into_iter();
    let mut walk = Walk { graph, net: &net, held: Vec::with_capacity(graph.nodes().len()), kept: Vec::new() };
    for (value, node) in graph.iter() {
        let whole = |wire| Held { wire, shape: node.ty.shape };
        match &node.op {
            Op::Input => walk.held.extend(inputs.next().map(whole)),
            Op::Weight(weight) => {
                let initializer = Node::Initializer(Some(weight.name.clone()), weight.tensor.clone());
                walk.held.push(whole(net.add(initializer, node.ty.dtype)));
            }
            Op::Prim(prim) => walk.held.push(walk.primitive(prim, &node.args, node.ty)),
            Op::Call(call) => walk.call(call, value).map_err(|error| graph.blame(node.origin, error))?,
            Op::Result(_) => {}
        }
    }
    let outputs = graph.outputs().iter().map(|(name, &value)| (name.clone(), graph[value].ty, walk.whole(value).id));
    let (outputs, kept) = (outputs.collect(), walk.kept);
    let (nodes, opset) = net.finish();
    Ok(Model {
        nodes,
        kept,
        opset,
        metadata: graph.metadata().clone(),
        inputs: signature.into_iter().map(|(name, ty)| (name.to_owned(), ty)).collect(),
        outputs,
    })
}

impl<'n> Walk<'n> {
    fn whole(&self, value: Value) -> Wire<'n> {
        let (held, shape) = (self.held[value.index()], self.graph[value].ty.shape);
        if held.shape == shape { held.wire } else { held.wire.expand(shape) }
    }

    fn primitive(&self, prim: &Prim, args: &[Value], ty: Type) -> Held<'n> {
        let net = self.net;
        let is_empty = |shape: Shape| shape.contains(&Dim::ZERO);
        let shape = |position: usize| self.graph[args[position]].ty.shape;
        let whole = |position: usize| self.whole(args[position]);
        let small = |position: usize| self.held[args[position].index()].wire;
        let shaped = |position: usize| (whole(position), shape(position));
        // A runtime may refuse to make, or to convolve, an empty tensor.
        if is_empty(ty.shape) || matches!(prim, Prim::Conv(_)) && (is_empty(shape(0)) || is_empty(shape(1))) {
            return Held { wire: net.scalar(ty.dtype, 0), shape: Shape::scalar() };
        }
        let wire = match *prim {
            Prim::Const(ref tensor) => net.constant(tensor.clone()),
            Prim::Iota(len) => net.count(Dim::ZERO).op("Range", &[net.count(len), net.count(Dim::ONE)], &[]),
            Prim::Dim { values, shape } if shape.is_empty() => net.count(values[0]),
            Prim::Dim { values, shape } => net.shape(values).reshape([values.len()].into(), shape),
            Prim::Random { dtype, shape, .. } => net.scalar(dtype, 0).expand(shape).unary("RandomUniformLike"),

            Prim::Unary(op) => elementwise::unary(op, small(0)),
            Prim::Cast(to) => elementwise::cast(small(0), to),
            Prim::Bitcast(to) => elementwise::bitcast(small(0), to),
            Prim::Binary(op) => elementwise::binary(op, small(0), small(1)),
            Prim::Compare(op) => elementwise::compare(op, small(0), small(1)),
            Prim::Bitwise(op) => elementwise::bitwise(op, small(0), small(1)),
            Prim::Select => elementwise::select(small(0), small(1), small(2)),

            Prim::Broadcast { ref axes, .. } => return self.aligned(args[0], axes, ty.shape.rank()),
            Prim::Reshape(to) => whole(0).reshape(shape(0), to),
            Prim::Transpose(ref permutation) => whole(0).transpose(permutation),
            Prim::Slice { starts, sizes, ref steps } => movement::slice(whole(0), shape(0), starts, sizes, steps),
            Prim::Pad { low, high } => movement::pad(whole(0), whole(1), low, high),
            Prim::Concat { axis } => {
                whole(0).op("Concat", &(1..args.len()).map(whole).collect_vec(), &[("axis", axis.into())])
            }
            Prim::Reverse(ref axes) => movement::reverse(whole(0), axes),
            Prim::Gather { axis, batch } => {
                Indexing { x: shape(0), indices: shape(1), axis, batch }.gather(whole(0), whole(1))
            }
            Prim::Scatter { axis, batch, combine } => {
                Indexing { x: shape(0), indices: shape(1), axis, batch }.scatter(whole(0), whole(1), whole(2), combine)
            }

            Prim::Reduce { op, ref axes } => reduce::reduce(op, whole(0), shape(0), axes),
            Prim::Mean { ref axes } => reduce::mean(whole(0), shape(0), axes),
            Prim::ArgMax { axis } => reduce::argmax(whole(0), axis),
            Prim::ArgSort { axis } => reduce::argsort(whole(0), shape(0), axis),
            Prim::Scan { op: Scan::Sum, axis } => reduce::cumulative_sum(whole(0), shape(0), axis),
            Prim::Scan { op: Scan::Prod, axis } => reduce::cumulative_product(whole(0), axis),
            Prim::Scan { .. } => unreachable!("the other scans were spelt out"),

            Prim::Dot(ref dot) => contract::dot(dot, shaped(0), shaped(1), ty.shape),
            Prim::Conv(ref conv) => contract::conv(conv, shaped(0), shaped(1), ty.shape),
        };
        Held { wire, shape: if prim.is_elementwise() { self.joint_shape(args, ty.shape) } else { ty.shape } }
    }

    /// The shape that operands broadcast to as they are held.
    fn joint_shape(&self, args: &[Value], result: Shape) -> Shape {
        let shapes = || args.iter().map(|arg| self.held[arg.index()].shape);
        if shapes().contains(&result) {
            return result;
        }
        let size = |from_end: usize| {
            let sizes = shapes().filter_map(|shape| shape.iter().rev().nth(from_end).copied());
            let full = result[result.rank() - 1 - from_end];
            sizes.reduce(|a, b| if a == full || b == full { full } else { a.broadcast(b) })
        };
        (0..result.rank()).rev().filter_map(size).collect()
    }

    /// Puts a value's axes where a broadcast to this rank puts them, counting from the last.
    fn aligned(&self, value: Value, axes: &[usize], rank: usize) -> Held<'n> {
        let held = self.held[value.index()];
        let axes = &axes[axes.len() - held.shape.rank()..];
        let size =
            |axis| axes.iter().position(|&placed| placed == axis).map_or(Dim::ONE, |position| held.shape[position]);
        let first = axes.first().copied().unwrap_or(rank);
        let added = (first..rank).filter(|axis| !axes.contains(axis)).map(|axis| axis - first).collect_vec();
        Held { wire: held.wire.unsqueeze(&added), shape: (first..rank).map(size).collect() }
    }

    fn call(&mut self, call: &Call, value: Value) -> Result<()> {
        let foreign = call.op.downcast::<Foreign>().expect("every composite was given its ONNX op");
        let ((node, functions), types) = (kept::decode(foreign)?, self.graph.result_types(value));
        let inputs = call.spread(self.graph[value].args.iter().map(|&arg| self.whole(arg).id));
        ensure!(foreign.captures.len() <= inputs.len(), "it has fewer operands than captures");
        let op = self.net.add(Node::Kept { index: self.kept.len(), inputs }, types[0].dtype);
        for (index, &ty) in node.output.iter().positions(|name| !name.is_empty()).zip(&types) {
            let wire = self.net.add(Node::Result { node: op.id, index }, ty.dtype);
            self.net.read_sizes_from(wire, ty.shape);
            self.held.push(Held { wire, shape: ty.shape });
        }
        if is_standard(&node.domain) {
            self.net.require_opset(foreign.version);
        }
        let imports = functions.iter().flat_map(|function| &function.opset_import);
        imports.filter(|opset| is_standard(&opset.domain)).for_each(|opset| self.net.require_opset(opset.version));
        self.kept.push(Kept { node, functions, opset: foreign.version, captures: foreign.captures.clone(), types });
        Ok(())
    }
}

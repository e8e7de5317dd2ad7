//! A kept function of the user's rules, as a function of the model. A runtime that has no kernel for it runs its body.

use std::rc::Rc;

use itertools::Itertools;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use super::encode;
use super::names::Names;
use super::net::{Attribute, Producer};
use super::translate::translate;
use crate::error::{Error, Result};
use crate::format::onnx::foreign::{Foreign, to_hex};
use crate::format::onnx::ops::attribute;
use crate::format::onnx::proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto};
use crate::ir::{Args, Builder, Composite, Graph, Type, Values};
use crate::shape::Dim;
use crate::target::Target;
use crate::target::onnx::fit_to_onnx;

const DOMAIN: &str = "unfuse";

/// The call, with results of these types, in a model of this opset.
pub fn as_function<'g>(
    op: &dyn Composite,
    args: Args<'_, 'g>,
    types: &[Type],
    opset: Option<i64>,
) -> Result<Values<'g>> {
    let attribute = op.attributes().iter().filter_map(|(name, value)| attribute(name, value)).collect_vec();
    let mut function = function_of(&lowered(op, args)?, &Target { opset, ..Target::default() })?;
    function.name = op.name().into();
    function.attribute = attribute.iter().map(|attribute| attribute.name.clone()).collect();
    // A body is written for one dtype and one set of attributes.
    function.overload = format!("{:016x}", xxh3_64(&function.encode_to_vec()));
    let node = NodeProto {
        op_type: op.name().into(),
        domain: DOMAIN.into(),
        overload: function.overload.clone(),
        output: function.output.clone(),
        attribute,
        ..NodeProto::default()
    };
    let (dtypes, shapes) = types.iter().map(|ty| (ty.dtype, ty.shape)).unzip();
    let call = Foreign {
        op: op.name().into(),
        dtypes,
        shapes,
        node: to_hex(&node),
        functions: vec![to_hex(&function)],
        ..Foreign::default()
    };
    args.builder().call(call, args.all())
}

/// The primitives of a call, with a plain name for each dynamic size of its operands.
fn lowered(op: &dyn Composite, args: Args) -> Result<Graph> {
    let builder = Builder::new();
    builder.set_keep(Rc::new(|_| false));
    let mut sizes = indexmap::IndexSet::new();
    let mut plain =
        |size: Dim| size.known().map_or_else(|| Dim::named(format!("n{}", sizes.insert_full(size).0)), Dim::Known);
    let types = args.all().iter().flatten().map(|operand| Type::new(operand.dtype(), operand.shape().map(&mut plain)));
    let inputs = types.enumerate().map(|(position, ty)| Some(builder.input(format!("x{position}"), ty))).collect_vec();
    let results = op.decompose(Args::of(op, &builder, &inputs))?;
    builder.finish(results.into_iter().enumerate().map(|(position, result)| (format!("y{position}"), result)))
}

fn function_of(graph: &Graph, target: &Target) -> Result<FunctionProto> {
    let target = if target.restricts() { &target.in_onnx_ops() } else { target };
    let graph = fit_to_onnx(graph, target)?;
    let model = translate(&graph, target)?;
    let names = Names::new(&model)?;
    let constant = |(id, producer): (usize, &Producer)| {
        let Producer::Initializer(_, tensor) = producer else { return None };
        let attribute = vec![encode::attribute(&("value", Attribute::Tensor(tensor.clone())))];
        Some(NodeProto {
            op_type: "Constant".into(),
            output: vec![names.tensor(id)?.into()],
            attribute,
            ..NodeProto::default()
        })
    };
    let body = GraphProto::decode(&encode::structure(&model, &names)[..]).map_err(Error::new)?;
    Ok(FunctionProto {
        domain: DOMAIN.into(),
        input: graph.inputs().keys().cloned().collect(),
        output: graph.outputs().keys().cloned().collect(),
        node: model.tensors.keys().enumerate().filter_map(constant).chain(body.node).collect(),
        opset_import: vec![OperatorSetIdProto { domain: String::new(), version: model.opset }],
        ..FunctionProto::default()
    })
}

//! Paddle, as its CPU kernels run it. Most of them take only f32, f64, i32 and i64.

use std::borrow::Cow;

use itertools::Itertools;

use super::fit::fit_with;
use super::indices::{look_up_if_unused, refuse_negative};
use super::ranges::{AllRanges, indexing};
use super::rule::{Rule, rules};
use super::rules::{
    arithmetic, bytes, contraction, dtypes, elementary, empty, indexing, integers, movement, nan, products, scans, sums,
};
use super::{Target, changed, fit_to, random};
use crate::decomp::decompose;
use crate::error::{Result, error};
use crate::ir::{Graph, Loop, Node, Op, Prim};
use crate::tensor::DType;

/// The dtypes that a Paddle program has.
const DTYPES: [DType; 10] = {
    use DType::*;
    [Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64]
};

/// The most axes that every kernel takes, and the most that a tensor has.
const KERNEL_RANK: usize = 6;
const TENSOR_RANK: usize = 9;

pub(super) const RULES: &[Rule] = &rules![
    empty::result,
    empty::convolution,
    // What Paddle lacks, or leaves undefined.
    bytes::widened,
    scans::maximum,
    scans::log_sum_exp,
    scans::linear,
    integers::remainder,
    integers::quotient,
    integers::power,
    integers::bitcast_as_cast,
    integers::shift_without_sign,
    dtypes::saturating_cast,
    dtypes::cast_through_f32,
    // The precision of floats.
    sums::long_filter,
    sums::long_convolution,
    sums::long_dot,
    sums::long_reduction,
    sums::long_scan,
    sums::long_scatter,
    dtypes::halves_in_f32,
    // Where Paddle gives other values, or fails.
    integers::dot_in_digits,
    arithmetic::neg_by_mul,
    arithmetic::remainder_of_magnitudes,
    elementary::exp_by_squaring,
    elementary::root_in_f64,
    empty::extreme,
    nan::argmax,
    nan::extreme_in_scatter,
    // The layouts of its products and its gather.
    products::conv_of_many_axes,
    contraction::dot_as_matmul,
    contraction::filter_as_convolution,
    contraction::explicit_padding,
    contraction::conv_of_one_axis,
    empty::channels,
    sums::dynamic_dot,
    indexing::gather_without_batch,
    // Its own padding has fixed amounts.
    movement::pad_by_concat,
    dtypes::in_32_bits_or_more,
];

/// The graph in primitives that each are one op of Paddle, with the same values there.
///
/// The only u64 left is that of the random generator, whose every op gives the same bits on i64.
pub fn fit_to_paddle(graph: &Graph) -> Result<Graph> {
    let has_calls = graph.all_nodes().any(|node| matches!(node.op, Op::Call(_)));
    let graph = if has_calls { Cow::Owned(decompose(graph, &[])?) } else { Cow::Borrowed(graph) };
    let graph = in_its_types(&graph)?.map_or(graph, Cow::Owned);
    let fitted = worked_around(&*random::written_out(&graph, random::seed_from_runtime)?)?;
    let misfit = fitted.all_nodes().find_map(|node| Some((node.origin, lacking(node)?)));
    match misfit {
        Some((origin, what)) => Err(fitted.blame(origin, error!("Paddle has no {what}").help("write ONNX"))),
        None => Ok(fitted),
    }
}

/// The graph without the dtypes and the ranks that the kernels lack, if it has any.
fn in_its_types(graph: &Graph) -> Result<Option<Graph>> {
    let target = Target { dtypes: Some(DTYPES.into()), max_rank: Some(KERNEL_RANK), ..Target::default() };
    if graph.all_nodes().all(|node| target.has_type(node.ty)) {
        return Ok(None);
    }
    for (kind, values) in [("input", graph.inputs()), ("output", graph.outputs())] {
        for (name, &value) in values {
            let ty = graph[value].ty;
            if !target.has_dtype(ty.dtype) || ty.shape.rank() > TENSOR_RANK {
                return Err(error!("{kind} {name:?} is {ty}, which no tensor of Paddle is").help("write ONNX"));
            }
        }
    }
    fit_to(graph, &target).map(changed).map_err(|error| error.help("write ONNX"))
}

fn worked_around(graph: &Graph) -> Result<Graph> {
    let ranges = AllRanges::new(graph);
    let mut rules = RULES.to_vec();
    if ranges.checks_indices_alone(graph) {
        rules.retain(|rule| rule.name != "empty::result");
    }
    fit_with(graph, &rules, |graph, node, operands| {
        // The rule for a batch refuses a negative index itself.
        if indexing(graph, node).is_some() && !matches!(node.prim(), Some(Prim::Gather { batch: 1.., .. })) {
            refuse_negative(graph, ranges.of(graph), node, operands);
            look_up_if_unused(graph, ranges.of(graph), node, operands);
        }
    })
}

/// What no rule has replaced, and no op spells.
fn lacking(node: &Node) -> Option<&'static str> {
    match &node.op {
        Op::Prim(Prim::Bitcast(_)) => Some("bitcast of floats"),
        Op::Prim(Prim::Conv(conv)) if conv.size.len() > 3 => Some("convolution over more than 3 axes"),
        Op::Loop(repeat) if decides_its_rows(repeat) => Some("stack of rows whose sizes the steps decide"),
        _ => None,
    }
}

fn decides_its_rows(Loop { body, carried, .. }: &Loop) -> bool {
    let own = body.nodes().iter().flat_map(|node| node.op.sizes()).chain(body.varying()).collect_vec();
    let sizes = body.outputs().values().skip(*carried).flat_map(|&row| body[row].ty.shape.dims());
    sizes.flat_map(|size| size.symbols()).any(|symbol| own.contains(&&symbol))
}

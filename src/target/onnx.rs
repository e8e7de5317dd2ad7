//! ONNX, as ONNX Runtime runs it.

use super::fit::fit_with;
use super::indices::{look_up_if_unused, refuse_negative};
use super::random;
use super::ranges::{AllRanges, indexing};
use super::rule::{Rule, rules};
pub use super::rules::contraction::fixed_pads;
use super::rules::{bytes, contraction, dtypes, elementary, empty, integers, nan, scans, sums};
use super::squares::with_squares_apart;
use super::{Target, changed, fit_to};
use crate::error::{Error, Result};
use crate::ir::{Graph, Prim};
use crate::tensor::DType;

pub(super) const RULES: &[Rule] = &rules![
    empty::result,
    empty::convolution,
    // What ONNX lacks, or leaves undefined.
    scans::maximum,
    scans::log_sum_exp,
    scans::linear,
    integers::remainder,
    integers::quotient,
    integers::power,
    integers::unsigned_abs,
    integers::unsigned_sign,
    integers::shift_in_u64,
    integers::bitcast_as_cast,
    dtypes::saturating_cast,
    dtypes::cast_through_f32,
    // The precision of floats. The formulas that follow are then computed in f32 or f64 throughout.
    sums::filter_of_one_tap,
    sums::single_filter,
    sums::long_dot,
    sums::long_reduction,
    sums::long_scan,
    sums::long_scatter,
    dtypes::halves_in_f32,
    elementary::rsqrt,
    elementary::expm1,
    elementary::log1p,
    elementary::atan2,
    // Where ONNX Runtime gives other values.
    bytes::unsigned,
    sums::mean_of_nothing,
    nan::argmax,
    nan::extreme_over_axes,
    nan::extreme_in_scatter,
    // Kernels that it lacks for bools and integers.
    integers::not_equal,
    integers::select_by_logic,
    dtypes::reduce_bools_in_u8,
    dtypes::order_u64_as_i64,
    dtypes::integers_in_i32_or_i64,
    integers::sum_as_dot,
    integers::product_as_scan,
    // The layouts of MatMul, Conv and ConvTranspose.
    contraction::dot_as_matmul,
    contraction::filter_as_convolution,
    contraction::explicit_padding,
    // Last, so that both of its products share one layout.
    sums::dot_with_vector,
];

/// `CumProd` needs a later opset than any in which ONNX Runtime has `RandomUniformLike`.
const BESIDE_FRESH_DRAWS: &[Rule] = &rules![scans::product];

/// Without f64, a long sum is as accurate as the runtime makes it.
const IN_F64: &[Rule] = &rules![sums::long_reduction, sums::long_scan, sums::long_scatter, sums::dot_with_vector];

/// The graph in primitives that each are one ONNX op, with the same values on ONNX Runtime.
pub fn fit_to_onnx(graph: &Graph, target: &Target) -> Result<Graph> {
    let routed = fit_to(graph, target)?;
    // The workarounds serve what the routes build, and may themselves build what the target lacks.
    let refitted = |graph: Graph| {
        let graph = changed(with_squares_apart(&graph)?).unwrap_or(graph);
        Ok(changed(fit_to(&graph, target)?).unwrap_or(graph))
    };
    let drawn = random::written_out(&routed, random::seed_from_runtime)?;
    // A target that cannot compute them is not ONNX Runtime, and its graph can be spelt as it is.
    refitted(worked_around(&drawn, target)?)
        .or_else(|error: Error| if target.restricts() { Ok(fit_to(&drawn, target)?.into_owned()) } else { Err(error) })
}

fn worked_around(graph: &Graph, target: &Target) -> Result<Graph> {
    let draws_afresh = graph.nodes().iter().any(|node| matches!(node.prim(), Some(Prim::Random { .. })));
    let mut rules = [RULES, if draws_afresh { BESIDE_FRESH_DRAWS } else { &[] }].concat();
    if !target.has_dtype(DType::F64) {
        rules.retain(|rule| IN_F64.iter().all(|needs_f64| needs_f64.name != rule.name));
    }
    if !target.has_dtype(DType::U8) {
        rules.retain(|rule| rule.name != "bytes::unsigned");
    }
    let ranges = AllRanges::new(graph);
    if ranges.checks_indices_alone(graph) {
        rules.retain(|rule| rule.name != "empty::result");
    }
    fit_with(graph, &rules, |graph, node, operands| {
        if indexing(graph, node).is_some() {
            refuse_negative(graph, ranges.of(graph), node, operands);
            look_up_if_unused(graph, ranges.of(graph), node, operands);
        }
    })
}

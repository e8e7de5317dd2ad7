//! Every rule against the primitive that it replaces, at special values: its results, and its first two derivatives.

use itertools::{Itertools, iproduct};

use super::fit::fit;
use super::guards::inequalities;
use super::ranges::{AllRanges, indexing};
use super::replacement::Situation;
use super::routes::{FEWER_AXES, ROUTES};
use super::rule::Rule;
use super::{onnx, paddle, xla};
use crate::check::Reference;
use crate::format::text::{Listing, parse};
use crate::ir::{Graph, Prim, Type};
use crate::shape::{Bindings, Dim};
use crate::tensor::{DType, Scalar, Tensor};
use crate::values;
use crate::vjp::{Selection, differentiate};

const ALL: &[DType] = &DType::ALL;
const FLOATS: &[DType] = &[DType::F16, DType::F32, DType::F64];
const INTEGERS: &[DType] = &[DType::I8, DType::I64, DType::U8, DType::U16, DType::U32, DType::U64];
const SINGLE: &[DType] = &[DType::F32];
const BYTES: &[DType] = &[DType::I8, DType::U8];

const BYTE_DOT: &str =
    "p = cast(x, to=i8) q = reverse(p, axes=[2]) y = dot(x, q, batch=[[1], [1]], contract=[[2], [2]], wide=true)";
const BYTE_CONV: &str = "p = cast(w, to=i8) y = conv(x, p, size=[5], strides=[2], dilations=[2], pads=[1], groups=2)";

/// Statements that end in `y`, over the inputs of [`program`], and the dtypes to try them in.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &[DType], &str)] = &[
    ("empty::result", SINGLE, "e = slice(a, starts=[0, 0], shape=[0, n]) y = exp(e)"),
    ("empty::convolution", SINGLE, "e = slice(x, starts=[0, 0, 0], shape=[2, 4, 0]) y = conv(e, w, size=[3], groups=2)"),
    ("empty::scatter", SINGLE, "i = iota(len=0) e = gather(a, i, axis=0) y = scatter(a, i, e, axis=0)"),
    ("scans::sum", FLOATS, "y = scan(t, op=sum, axis=1)"),
    ("scans::product", FLOATS, "y = scan(t, op=prod, axis=0)"),
    ("scans::product", INTEGERS, "y = scan(a, op=prod, axis=0)"),
    ("scans::maximum", FLOATS, "y = scan(a, op=max, axis=0)"),
    ("scans::maximum", FLOATS, "y = scan(t, op=max, axis=1)"),
    ("scans::maximum", INTEGERS, "y = scan(a, op=max, axis=0)"),
    ("scans::log_sum_exp", FLOATS, "y = scan(t, op=logsumexp, axis=1)"),
    ("scans::log_sum_exp", FLOATS, "p = reshape(a, shape=[n * n, 1]) q = reshape(b, shape=[n * n, 1]) r = concat(p, q, axis=1) y = scan(r, op=logsumexp, axis=1)"),
    ("scans::linear", FLOATS, "u = reverse(t, axes=[0]) y = scan(t, u, op=linear, axis=1)"),
    ("indexing::scatter_in_any_order", SINGLE, "y = scatter(t, at, a, axis=1, batch=1)"),
    ("indexing::scatter_in_any_order", SINGLE, "g = gather(x, at, axis=2) u = scan(g, op=sum, axis=2) y = scatter(x, at, u, axis=2)"),
    ("integers::remainder", INTEGERS, "y = rem(a, b)"),
    ("integers::quotient", INTEGERS, "y = div(a, b)"),
    ("integers::quotient", INTEGERS, "y = div(a, 0)"),
    ("integers::power", INTEGERS, "y = pow(a, b)"),
    ("integers::power", INTEGERS, "y = pow(a, 5)"),
    ("integers::power", INTEGERS, "y = pow(a, 0)"),
    ("integers::unsigned_abs", INTEGERS, "y = abs(a)"),
    ("integers::unsigned_sign", INTEGERS, "y = sign(a)"),
    ("integers::shift_in_u64", INTEGERS, "y = bitwise(a, b, op=shl)"),
    ("integers::shift_in_u64", INTEGERS, "y = bitwise(a, b, op=shr)"),
    ("integers::shift_in_u64", INTEGERS, "p = bitwise(a, 3, op=shr) y = bitwise(p, 64, op=shr)"),
    ("integers::bitcast_as_cast", &[DType::I8], "y = bitcast(a, to=u8)"),
    ("integers::not_equal", ALL, "y = compare(a, b, op=ne)"),
    ("integers::select_by_logic", &[DType::Bool], "y = select(t, a, b)"),
    ("integers::sum_as_dot", INTEGERS, "y = reduce(a, op=sum, axes=[0])"),
    ("integers::product_as_scan", INTEGERS, "y = reduce(t, op=prod, axes=[0])"),
    ("dtypes::saturating_cast", FLOATS, "y = cast(a, to=u8)"),
    ("dtypes::saturating_cast", FLOATS, "y = cast(a, to=i64)"),
    ("dtypes::cast_through_f32", ALL, "y = cast(a, to=bf16)"),
    ("dtypes::halves_in_f32", FLOATS, "c = compare(a, b, op=lt) p = add(a, b) y = select(c, p, b)"),
    ("dtypes::accumulate_in_f32", FLOATS, "y = scatter(t, at, t, axis=1, batch=1, op=sum)"),
    ("dtypes::reduce_bools_in_u8", &[DType::Bool], "y = reduce(t, op=min, axes=[1])"),
    ("dtypes::order_u64_as_i64", INTEGERS, "p = max(a, b) y = reduce(p, op=min, axes=[1])"),
    ("dtypes::order_u64_as_i64", INTEGERS, "y = argsort(a, axis=0)"),
    ("dtypes::integers_in_i32_or_i64", &[DType::I8, DType::U16, DType::U32], "p = abs(a) q = neg(b) r = min(p, q) y = dot(r, a, contract=[[0], [1]])"),
    ("dtypes::integers_in_i32_or_i64", &[DType::I8, DType::U32], "e = slice(a, starts=[0, 0], shape=[n, 0]) y = reduce(e, op=max, axes=[1])"),
    ("sums::long_dot", SINGLE, "p = slice(w, starts=[0, 0, 0], shape=[1, 1, 1]) r = broadcast(p, shape=[1, 1, 65537], axes=[0, 1, 2]) y = dot(r, r, batch=[[0], [1]], contract=[[2], [2]])"),
    ("sums::dot_with_vector", FLOATS, "y = dot(x, x, batch=[[1], [1]], contract=[[0, 2], [0, 2]])"),
    ("sums::filter_of_one_tap", SINGLE, "y = conv(x, x, role=filter, size=[1], strides=[2], pads=[1], groups=2)"),
    ("sums::dynamic_dot", FLOATS, "y = dot(x, x, contract=[[2], [2]])"),
    ("sums::long_filter", SINGLE, "y = conv(x, x, role=filter, size=[3], pads=[1], groups=2)"),
    ("sums::single_filter", SINGLE, "y = conv(x, x, role=filter, size=[3], pads=[1], groups=4)"),
    ("sums::long_convolution", &[DType::BF16], "p = slice(w, starts=[0, 0, 0], shape=[3, 1, 1]) r = broadcast(p, shape=[3, 1, 350000], axes=[0, 1, 2]) y = conv(r, r, role=filter, size=[1])"),
    ("sums::long_reduction", FLOATS, "y = mean(a, axes=[1])"),
    ("sums::long_reduction", FLOATS, "y = reduce(t, op=sum, axes=[0, 1])"),
    ("sums::long_scan", FLOATS, "y = scan(t, op=sum, axis=0)"),
    ("sums::long_scatter", FLOATS, "y = scatter(t, at, t, axis=1, batch=1, op=sum)"),
    ("sums::mean_as_sum", FLOATS, "y = mean(t, axes=[0, 1])"),
    ("sums::mean_of_nothing", FLOATS, "e = slice(a, starts=[0, 0], shape=[n, 0]) y = mean(e, axes=[1])"),
    ("elementary::rsqrt", &[DType::F16, DType::F64], "y = rsqrt(a)"),
    // The sum turns -0 into 0. The slope at -0 has no sign of its own.
    ("elementary::rsqrt", SINGLE, "p = add(a, 0.0) y = rsqrt(p)"),
    ("elementary::expm1", &[DType::F32, DType::F64], "y = expm1(a)"),
    ("elementary::log1p", &[DType::F32, DType::F64], "y = log1p(a)"),
    ("elementary::atan2", &[DType::F32, DType::F64], "y = atan2(a, b)"),
    ("nan::extreme_of_pair", FLOATS, "p = max(a, b) y = min(p, 1.0)"),
    ("nan::extreme_over_axes", FLOATS, "y = reduce(a, op=min, axes=[1])"),
    ("nan::extreme_in_scatter", FLOATS, "y = scatter(a, at, b, axis=1, batch=1, op=max)"),
    ("nan::argmax", FLOATS, "p = max(a, b) y = argmax(p, axis=1)"),
    ("nan::argmax_by_comparing", FLOATS, "p = max(a, b) y = argmax(p, axis=1)"),
    ("integers::shift_without_sign", INTEGERS, "p = bitwise(a, 1, op=shr) y = bitwise(p, 40, op=shr)"),
    ("integers::dot_in_digits", INTEGERS, "y = dot(a, b, contract=[[0], [1]])"),
    ("dtypes::in_32_bits_or_more", &[DType::F16, DType::I8, DType::U8], "p = sub(a, b) q = reverse(p, axes=[0]) y = gather(q, at, axis=1)"),
    ("arithmetic::neg_by_mul", NUMBERS, "y = neg(a)"),
    ("arithmetic::remainder_of_magnitudes", REALS, "y = rem(a, b)"),
    ("elementary::exp_by_squaring", REALS, "y = exp(a)"),
    ("elementary::root_in_f64", SINGLE, "p = abs(t) q = add(p, 1.0) r = sqrt(q) y = rsqrt(r)"),
    ("empty::extreme", NUMBERS, "e = slice(a, starts=[0, 0], shape=[n, 0]) p = reduce(e, op=max, axes=[1]) q = reduce(a, op=min, axes=[1]) y = concat(p, q, axis=0)"),
    ("empty::channels", SINGLE, "p = transpose(x, axes=[0, 2, 1]) y = conv(p, p, size=[2], pads=[1])"),
    ("empty::channels", SINGLE, "p = transpose(x, axes=[0, 2, 1]) q = transpose(x, axes=[2, 0, 1]) y = conv(p, q, role=input, size=[7])"),
    ("indexing::gather_without_batch", SINGLE, "p = broadcast(b, shape=[n, 2, n], axes=[0, 2]) q = scan(p, op=sum, axis=1) y = gather(q, at, axis=2, batch=1)"),
    ("movement::pad_by_concat", NUMBERS, "y = pad(a, 3, low=[1, 0], high=[2, 3])"),
    ("products::conv_of_many_axes", SINGLE, "p = reshape(w, shape=[1, 2, 2, 1, 2, 3]) y = conv(p, p, size=[2, 1, 1, 2], pads=[1, 0, 0, 1])"),
    ("contraction::conv_of_one_axis", SINGLE, "y = conv(x, w, size=[4], strides=[2], dilations=[2], pads=[1], groups=2)"),
    ("contraction::dot_as_matmul", SINGLE, "y = dot(x, x, batch=[[1], [1]], contract=[[2], [2]])"),
    ("bytes::widened", BYTES, BYTE_DOT),
    ("bytes::widened", BYTES, BYTE_CONV),
    ("bytes::widened", BYTES, "p = broadcast(a, shape=[1, 40, n, n], axes=[2, 3]) y = conv(p, p, size=[2, 2], pads=[1, 0])"),
    ("bytes::unsigned", BYTES, BYTE_DOT),
    ("bytes::unsigned", BYTES, BYTE_CONV),
    ("bytes::alike", BYTES, BYTE_DOT),
    ("bytes::alike", BYTES, BYTE_CONV),
    ("contraction::dot_as_matmul", BYTES, BYTE_DOT),
    ("contraction::dot_as_matmul", SINGLE, "y = dot(x, w, contract=[[0], [1]])"),
    ("contraction::filter_as_convolution", SINGLE, "y = conv(x, x, role=filter, size=[3], strides=[2], pads=[1], groups=2)"),
    ("contraction::explicit_padding", SINGLE, "y = conv(x, w, size=[4], strides=[2], pads=[-1], groups=2)"),
    ("contraction::explicit_padding", SINGLE, "y = conv(x, w, role=input, size=[9], dilations=[2], pads=[2], groups=2)"),
];

const REALS: &[DType] = &[DType::F32, DType::F64];
const NUMBERS: &[DType] = &[DType::F32, DType::I8, DType::U8, DType::I64];
const BOOLS: &[DType] = &[DType::Bool];

/// A value of five axes, `v`, from `x`.
macro_rules! five_axes {
    ($statements:literal) => {
        concat!("p = broadcast(x, shape=[2, 4, 3, n], axes=[0, 1, 3]) q = scan(p, op=sum, axis=2) v = reshape(q, shape=[2, 2, 2, 3, n]) ", $statements)
    };
}

/// The same for the rules that are only routes.
#[rustfmt::skip]
const ROUTE_EXAMPLES: &[(&str, &[DType], &str)] = &[
    ("dtypes::bools_as_numbers", BOOLS, "p = select(t, a, b) q = compare(p, a, op=eq) y = reduce(q, op=min, axes=[1])"),
    ("dtypes::bools_as_numbers", BOOLS, "e = slice(a, starts=[0, 0], shape=[n, 0]) y = reduce(e, op=max, axes=[1])"),
    ("logic::not_by_comparing", BOOLS, "y = not(a)"),
    ("logic::not_by_xor", BOOLS, "y = not(a)"),
    ("logic::by_numbers", BOOLS, "p = bitwise(a, b, op=and) q = bitwise(t, b, op=or) y = bitwise(p, q, op=xor)"),
    ("logic::by_de_morgan", BOOLS, "p = bitwise(a, b, op=and) q = bitwise(t, b, op=or) y = bitwise(p, q, op=xor)"),
    ("logic::cast_by_select", BOOLS, "y = cast(a, to=f32)"),
    ("logic::cast_by_comparing", NUMBERS, "y = cast(a, to=bool)"),
    ("logic::unequal", NUMBERS, "y = compare(a, b, op=ne)"),
    ("logic::at_most", NUMBERS, "y = compare(a, b, op=le)"),
    ("logic::less", NUMBERS, "y = compare(a, b, op=lt)"),
    ("logic::equal_by_at_most", NUMBERS, "y = compare(a, b, op=eq)"),
    ("logic::equal_by_less", NUMBERS, "y = compare(a, b, op=eq)"),
    ("logic::equal_by_less", NUMBERS, "y = compare(a, a, op=eq)"),
    ("logic::select_of_integers", INTEGERS, "c = compare(t, 1, op=lt) y = select(c, a, b)"),
    ("logic::select_by_gather", NUMBERS, "c = compare(t, 1, op=lt) y = select(c, a, b)"),
    ("arithmetic::neg_by_sub", NUMBERS, "y = neg(a)"),
    ("arithmetic::by_negating", NUMBERS, "y = sub(a, b)"),
    ("arithmetic::by_negating", NUMBERS, "y = add(a, b)"),
    ("arithmetic::div_by_reciprocal", REALS, "y = div(a, b)"),
    ("arithmetic::abs_by_select", NUMBERS, "y = abs(a)"),
    ("arithmetic::abs_by_max", NUMBERS, "y = abs(a)"),
    ("arithmetic::sign", NUMBERS, "y = sign(a)"),
    ("arithmetic::extreme_by_select", NUMBERS, "y = max(a, b)"),
    ("arithmetic::extreme_by_select", NUMBERS, "y = min(1, b)"),
    ("arithmetic::extreme_by_opposite", NUMBERS, "p = max(a, b) y = min(p, t)"),
    ("arithmetic::floor_by_round", REALS, "p = mul(a, b) y = floor(p)"),
    ("arithmetic::floor_by_cast", REALS, "p = div(a, b) y = floor(p)"),
    ("arithmetic::round", REALS, "p = add(a, b) y = round(p)"),
    ("arithmetic::remainder", REALS, "y = rem(a, b)"),
    ("arithmetic::whole_power", REALS, "p = pow(a, 3.0) q = pow(b, -2.0) r = pow(a, 0.0) y = concat(p, q, r, axis=0)"),
    ("arithmetic::power", REALS, "y = pow(a, b)"),
    ("arithmetic::sqrt_by_rsqrt", REALS, "y = sqrt(a)"),
    ("arithmetic::sqrt_by_power", REALS, "y = sqrt(a)"),
    ("bits::not", INTEGERS, "y = not(a)"),
    ("bits::low_bits", INTEGERS, "p = bitwise(a, 127, op=and) q = bitwise(12, a, op=and) y = concat(p, q, axis=0)"),
    ("bits::bit_by_bit", INTEGERS, "p = bitwise(a, b, op=and) q = bitwise(a, b, op=or) r = bitwise(a, b, op=xor) y = concat(p, q, r, axis=0)"),
    ("bits::shift", INTEGERS, "p = bitwise(a, b, op=shl) q = bitwise(a, b, op=shr) r = bitwise(a, 7, op=shr) y = concat(p, q, r, axis=0)"),
    ("series::exp", REALS, "p = mul(a, b) y = exp(p)"),
    ("series::expm1", REALS, "p = mul(a, b) y = expm1(p)"),
    ("series::log", REALS, "p = div(a, b) y = log(p)"),
    ("series::tanh", REALS, "p = mul(a, b) y = tanh(p)"),
    ("series::erf", REALS, "p = add(a, b) q = mul(p, 2.6) r = concat(p, q, axis=0) y = erf(r)"),
    ("series::sin_and_cos", REALS, "p = mul(a, b) q = sin(p) r = cos(p) y = concat(q, r, axis=0)"),
    ("series::atan", REALS, "p = div(a, b) y = atan2(p, 1.0)"),
    ("movement::iota_as_constant", SINGLE, "y = iota(len=40)"),
    ("movement::iota_by_scan", SINGLE, "i = iota(len=n) y = gather(a, i, axis=0)"),
    ("movement::concat_by_pad", NUMBERS, "y = concat(a, b, t, axis=1)"),
    ("movement::by_gather", SINGLE, "p = slice(x, starts=[1, 1, 2], shape=[1, 2, 3], steps=[1, 2, 3]) q = reverse(p, axes=[1, 2]) y = broadcast(q, shape=[4, 2, 5, 3], axes=[0, 1, 3])"),
    ("movement::reverse_by_slices", SINGLE, "y = reverse(x, axes=[0, 1])"),
    ("movement::broadcast_by_concat", SINGLE, "y = broadcast(w, shape=[4, 5, 2, 3], axes=[0, 2, 3])"),
    ("movement::transpose_by_slices", SINGLE, "y = transpose(x, axes=[2, 1, 0])"),
    ("movement::transpose_by_gather", SINGLE, "y = transpose(x, axes=[2, 0, 1])"),
    ("indexing::gather_by_comparing", NUMBERS, "y = gather(b, at, axis=1, batch=1)"),
    ("indexing::gather_by_comparing", NUMBERS, "y = gather(x, at, axis=2)"),
    ("indexing::gather_by_dot", NUMBERS, "y = gather(b, at, axis=1, batch=1)"),
    ("indexing::gather_by_dot", NUMBERS, "y = gather(a, at, axis=0)"),
    ("indexing::scatter_by_comparing", NUMBERS, "p = scatter(t, at, b, axis=1, batch=1, op=sum) q = scatter(t, at, b, axis=1, batch=1, op=max) y = concat(p, q, axis=0)"),
    ("indexing::scatter_by_dot", NUMBERS, "y = scatter(t, at, b, axis=1, batch=1, op=sum)"),
    ("indexing::scatter_by_dot", NUMBERS, "g = gather(x, at, axis=2) y = scatter(x, at, g, axis=2, op=sum)"),
    ("indexing::scatter_by_gather", NUMBERS, "y = scatter(t, at, b, axis=1, batch=1)"),
    ("reductions::by_opposite", NUMBERS, "p = max(a, t) q = reduce(p, op=min, axes=[1]) r = reduce(p, op=max, axes=[1]) y = concat(q, r, axis=0)"),
    ("reductions::by_halving", NUMBERS, "p = reduce(x, op=sum, axes=[0, 2]) q = reduce(a, op=max, axes=[1]) y = concat(p, q, axis=0)"),
    ("reductions::by_scan", NUMBERS, "y = reduce(t, op=prod, axes=[0])"),
    ("reductions::sum_by_dot", NUMBERS, "y = reduce(a, op=sum, axes=[1])"),
    ("reductions::sum_by_mean", REALS, "y = reduce(a, op=sum, axes=[1])"),
    ("reductions::argsort", NUMBERS, "p = mul(a, t) y = argsort(p, axis=0)"),
    ("products::dot_by_sum", NUMBERS, "y = dot(x, x, batch=[[1], [1]], contract=[[2], [2]])"),
    ("products::dot_by_sum", BYTES, BYTE_DOT),
    ("products::conv_by_dot", BYTES, BYTE_CONV),
    ("ranks::dot", BYTES, BYTE_DOT),
    ("products::dot_by_conv", SINGLE, "y = dot(x, x, batch=[[1], [1]], contract=[[2], [2]])"),
    ("products::conv_by_dot", SINGLE, "y = conv(x, w, size=[5], strides=[2], dilations=[2], pads=[1], groups=2)"),
    ("products::conv_by_dot", SINGLE, "y = conv(x, w, role=input, size=[29], strides=[2], dilations=[3], pads=[2], groups=2)"),
    ("products::conv_by_dot", SINGLE, "y = conv(x, x, role=filter, size=[3], strides=[2], pads=[-1], groups=2)"),
    ("products::conv_by_dot", SINGLE, five_axes!("u = slice(v, starts=[0, 0, 0, 0, 0], shape=[2, 2, 2, 2, 3]) c = conv(v, u, size=[2, 3, 5], strides=[1, 1, 2], pads=[1, 0, 2]) y = conv(c, u, role=input, size=[3, 3, 9], strides=[2, 1, 2], pads=[0, 1, 1])")),
    ("ranks::elementwise", SINGLE, five_axes!("y = mul(v, v)")),
    ("ranks::random", SINGLE, "y = random(dtype=f32, shape=[2, 3, 2, 2], stream=1, seed=3)"),
    ("ranks::broadcast", SINGLE, "y = broadcast(w, shape=[2, 4, 5, 2, 2, 3], axes=[1, 3, 5])"),
    ("ranks::transpose_of_runs", SINGLE, five_axes!("y = transpose(v, axes=[3, 4, 0, 1, 2])")),
    ("ranks::transpose_in_order", SINGLE, five_axes!("y = transpose(v, axes=[3, 1, 4, 0, 2])")),
    ("ranks::transpose_to_front", SINGLE, five_axes!("y = transpose(v, axes=[3, 1, 4, 0, 2])")),
    ("ranks::axis_by_axis", SINGLE, five_axes!("s = slice(v, starts=[0, 1, 0, 1, 2], shape=[2, 1, 2, 2, 3], steps=[1, 1, 1, 1, 2]) r = reverse(s, axes=[0, 4]) u = pad(r, 7.0, low=[0, 1, 0, 0, 2], high=[1, 0, 0, 0, 0]) m = reduce(u, op=max, axes=[3]) y = mean(m, axes=[0, 2])")),
    ("ranks::along_one_axis", SINGLE, five_axes!("c = concat(v, v, axis=1) s = scan(c, op=prod, axis=3) o = argsort(s, axis=4) y = argmax(o, axis=2)")),
    ("ranks::indexed", SINGLE, five_axes!("g = gather(v, at, axis=4) y = scatter(v, at, g, axis=4, op=sum)")),
    ("ranks::dot", SINGLE, five_axes!("y = dot(v, v, batch=[[1, 0], [0, 2]], contract=[[4], [4]])")),
];

/// `a` and `b` hold every pair of special values, `t`, `x` and `w` small integers, and `at` indices.
fn program(dtype: DType, statements: &str) -> Graph {
    let inputs =
        format!("a: {dtype}[n, n], b: {dtype}[n, n], t: {dtype}[n, n], x: {dtype}[2, 4, n], w: {dtype}[4, 2, 3]");
    parse(&format!("fn main({inputs}, at: i64[n, n]) {{ {statements} return y }}")).unwrap()
}

fn special_values(dtype: DType) -> Vec<Scalar> {
    let floats = [-f64::INFINITY, -30.0, -1.0, -0.3, -1e-9, -0.0, 0.0, 1e-4, 0.5, 1.0, 300.0, f64::INFINITY, f64::NAN];
    let integers = [-7, -1, 0, 1, 2, 3, 8, 63, 64].map(Scalar::Int);
    if dtype.is_float() {
        floats.map(Scalar::Float).into()
    } else {
        [&integers[..], &[dtype.lowest(), dtype.highest()]].concat()
    }
}

fn inputs(graph: &Graph, special: &[Scalar]) -> Vec<Tensor> {
    let n = special.len();
    let mut bindings = Bindings::default();
    bindings.bind(Dim::named("n").symbols()[0], n as i64);
    let mut random = fastrand::Rng::with_seed(1);
    let draw = |(name, Type { dtype, shape }): (&str, Type)| {
        let shape = bindings.sizes(shape).unwrap();
        let element = |index: usize| match name {
            "a" => special[index / n],
            "b" => special[index % n],
            "at" => Scalar::Int(random.i128(0..n as i128)),
            _ if name.starts_with("grad_") => Scalar::Int(random.i128(1..3)),
            _ => Scalar::Int(random.i128(-1..3)),
        };
        Tensor::from_scalars(dtype, &shape, (0..shape.iter().product()).map(element))
    };
    graph.signature().into_iter().map(draw).collect()
}

fn rules() -> impl Iterator<Item = Rule> {
    onnx::RULES.iter().chain(xla::RULES).chain(paddle::RULES).copied().unique_by(|rule| rule.name)
}

fn gradient(graph: &Graph) -> Graph {
    differentiate(graph, &Selection::new(graph, &Default::default()).unwrap()).unwrap()
}

/// Where a derivative of the primitive is NaN, it has none to compare with.
fn differences(source: &Graph, fitted: &Graph, dtype: DType, order: usize) -> Vec<String> {
    // Nothing has a slope at NaN.
    let special =
        special_values(dtype).into_iter().map(|x| if order > 0 && x.to_f64().is_nan() { 2.5.into() } else { x });
    let inputs = inputs(source, &special.collect_vec());
    let [expected, found] = [source, fitted].map(|graph| Reference::default().run(graph, &inputs).unwrap());
    let tolerance = match dtype.size() {
        2 => 4e-3,
        4 => 1e-5,
        _ => 1e-12,
    };
    let mut wrong = Vec::new();
    for (name, expected, found) in itertools::izip!(source.outputs().keys(), expected, found) {
        // A derivative is a sum of terms that may cancel.
        let floor = if order == 0 { 0.0 } else { tolerance };
        let agree = |(a, b): (Scalar, Scalar)| match (a, b) {
            (Scalar::Float(a), Scalar::Float(b)) if a.is_nan() => b.is_nan() || name != "y",
            (Scalar::Float(a), Scalar::Float(b)) if a.is_finite() => (a - b).abs() <= tolerance * a.abs() + floor,
            _ => a == b,
        };
        let pairs = expected.scalars().zip(found.scalars()).enumerate();
        wrong
            .extend(pairs.filter(|&(_, pair)| !agree(pair)).map(|(at, pair)| format!("{name}[{at}] {pair:?}")).take(3));
    }
    wrong
}

#[test]
fn every_rule_has_an_example_that_it_changes() {
    for rule in rules() {
        let mut examples = EXAMPLES.iter().filter(|(name, ..)| *name == rule.name).peekable();
        assert!(examples.peek().is_some(), "{} has no example", rule.name);
        for &(_, dtypes, statements) in examples {
            let text =
                |dtype, rules: &[Rule]| Listing::new(&fit(&program(dtype, statements), rules).unwrap()).to_string();
            let changes = dtypes.iter().any(|&dtype| text(dtype, &[rule]) != text(dtype, &[]));
            assert!(changes, "{} does nothing to `{statements}`", rule.name);
        }
    }
}

#[test]
fn rules_keep_values_and_two_derivatives() {
    let mut wrong = Vec::new();
    for &(name, dtypes, statements) in EXAMPLES {
        let rule = rules().find(|rule| rule.name == name).unwrap();
        for &dtype in dtypes {
            let mut source = program(dtype, statements);
            if name.starts_with("scans") {
                // Four steps, where a dynamic length has 31.
                let size = crate::Sizes::default().dim("n", special_values(dtype).len());
                source = source.specialize(&size.resolve(&source.signature()).unwrap()).unwrap();
            }
            let mut fitted = fit(&source, &[rule]).unwrap();
            fitted.verify().unwrap();
            let differentiable = dtype == DType::F32 && source[source.outputs()[0]].ty.dtype == dtype;
            for order in 0..=if differentiable { 2 } else { 0 } {
                if order > 0 {
                    [source, fitted] = [gradient(&source), gradient(&fitted)];
                }
                let found = differences(&source, &fitted, dtype, order);
                wrong
                    .extend(found.iter().map(|what| format!("{name}, `{statements}`, {dtype}, order {order}: {what}")));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn routes_keep_values() {
    let mut wrong = Vec::new();
    for rule in [FEWER_AXES, ROUTES].concat().into_iter().filter(|route| rules().all(|rule| rule.name != route.name)) {
        let examples = ROUTE_EXAMPLES.iter().filter(|(name, ..)| *name == rule.name);
        let mut changes = false;
        for (dtype, statements) in
            examples.flat_map(|&(_, dtypes, statements)| dtypes.iter().map(move |&dtype| (dtype, statements)))
        {
            let source = program(dtype, statements);
            let size = crate::Sizes::default().dim("n", special_values(dtype).len());
            let source = source.specialize(&size.resolve(&source.signature()).unwrap()).unwrap();
            let replaced = source.rewrite(|node, args| {
                let (Some(prim), operands) = (node.prim(), args.all().iter().flatten().copied().collect_vec()) else {
                    return Ok(None);
                };
                let builder = args.builder();
                builder.mark_fitted();
                let Some(route) = Situation::of(builder, prim, &operands, node.ty).trace(&[rule], 3)? else {
                    return Ok(None);
                };
                changes = true;
                Ok(Some(values![
                    route.inline(builder, &operands, |prim, args, _| Ok(builder.apply(prim.clone(), args)))?
                ]))
            });
            let found = differences(&source, &replaced.unwrap(), dtype, 0);
            wrong.extend(found.iter().map(|what| format!("{}, `{statements}`, {dtype}: {what}", rule.name)));
        }
        assert!(changes, "{} has no example that it changes", rule.name);
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_scatter_for_xla_gives_the_same_in_reverse_order() {
    let source = program(DType::F32, "y = scatter(t, at, b, axis=1, batch=1)");
    let fitted = fit(&source, xla::RULES).unwrap();
    let reversed = fitted.rewrite(|node, args| {
        let Some(Prim::Scatter { combine: None, .. }) = node.prim() else { return Ok(None) };
        let [indices, updates] = [1, 2].map(|position| args.get(position).reverse(&[1]));
        Ok(Some(values![args.get(0).scatter(indices, updates, 1, 1, None)]))
    });
    assert_eq!(differences(&source, &reversed.unwrap(), DType::F32, 0), [""; 0]);
}

#[test]
fn no_later_pass_undoes_a_rule() {
    let fitted = onnx::fit_to_onnx(&program(DType::F32, "y = rsqrt(a)"), &Default::default()).unwrap();
    let replayed = fitted.rewrite(|_, _| Ok(None)).unwrap().specialize(&Bindings::default()).unwrap();
    assert_eq!(replayed.operations().map(|node| node.op_name()).collect_vec(), ["sqrt", "div"]);
}

#[test]
fn inequalities_hold_exactly_where_guards_do() {
    let requirements = ["k[0] == k[1]", "k[0] <= k[1]", "k[0] in [1, k[1]]", "k[0] <= 2 require k[0] + 1 <= 2"];
    for requirement in requirements {
        let graph = parse(&format!("fn main(k: i64[2]) {{ require {requirement} y = neg(k) return y }}")).unwrap();
        let parts = inequalities(&graph, graph.guards()).unwrap();
        for values in iproduct!(-3..4i64, -3..4i64).map(|(a, b)| [a, b]) {
            let mut bindings = Bindings::default();
            graph.size_elements().iter().zip(values).for_each(|(symbol, value)| bindings.bind(symbol, value));
            let hold = parts.iter().all(|part| bindings.value(part.low).unwrap() <= bindings.value(part.high).unwrap());
            assert_eq!(hold, graph.bind(&[Tensor::new(&[2], values.to_vec())]).is_ok(), "{requirement} at {values:?}");
        }
    }
}

#[test]
fn indices_are_proved_only_where_they_are_in_range() {
    let within = |statements: &str| {
        let graph = program(DType::F32, &format!("p = iota(len=n) {statements} y = gather(a, i, axis=0)"));
        let (indices, size) = indexing(&graph, &graph[graph.outputs()[0]]).unwrap();
        AllRanges::new(&graph).of(&graph).of(indices).is_within(size)
    };
    let last = "l = dim(value=n - 1) m = broadcast(l, shape=[n])";
    assert!(within("i = argsort(a, axis=1)"));
    assert!(within(&format!("{last} i = sub(m, p)")));
    assert!(within("q = mul(p, 2) i = div(q, 2)"));
    assert!(!within("i = add(p, 1)"));
    assert!(!within("i = sub(p, 1)"));
    assert!(!within("i = max(at, 0)"));
    assert!(!within("i = cast(a, to=i64)"));
    assert!(!within("q = abs(at) i = min(q, 0)"));
}

#[test]
fn the_generator_written_out_draws_our_numbers_in_loops_too() {
    let source = parse(
        "fn main() {
          a = random(dtype=f64, shape=[3], stream=2, seed=7)
          b = loop(steps=2) for (i) {
            c = loop(steps=3, reverse=true) for (j) { d = random(dtype=f32, shape=[2], stream=1) return d }
            return c
          }
          return a, b
        }",
    );
    let source = source.unwrap();
    let written = super::random::written_out(&source, |builder| builder.scalar(DType::U64, 5)).unwrap();
    assert!(written.all_nodes().all(|node| node.op_name() != "random"));
    let run = |graph: &Graph| Reference { seed: 5, ..Reference::default() }.run(graph, &[]).unwrap();
    assert_eq!(run(&written), run(&source));
}

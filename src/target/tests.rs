//! Every rule against the primitive that it replaces, at special values: its results, and its first two derivatives.

use itertools::{Itertools, iproduct};

use super::fit::fit;
use super::guards::inequalities;
use super::ranges::{AllRanges, indexing};
use super::rule::Rule;
use super::{onnx, xla};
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
    ("contraction::dot_as_matmul", SINGLE, "y = dot(x, x, batch=[[1], [1]], contract=[[2], [2]])"),
    ("contraction::dot_as_matmul", SINGLE, "y = dot(x, w, contract=[[0], [1]])"),
    ("contraction::filter_as_convolution", SINGLE, "y = conv(x, x, role=filter, size=[3], strides=[2], pads=[1], groups=2)"),
    ("contraction::explicit_padding", SINGLE, "y = conv(x, w, size=[4], strides=[2], pads=[-1], groups=2)"),
    ("contraction::explicit_padding", SINGLE, "y = conv(x, w, role=input, size=[9], dilations=[2], pads=[2], groups=2)"),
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
    onnx::RULES.iter().chain(xla::RULES).copied().unique_by(|rule| rule.name)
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

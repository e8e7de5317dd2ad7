//! Every rewrite, on programs that need it, at sizes of 0 and 1 and on special values.

use itertools::Itertools;

use super::egraph::Rule;
use super::rules::RULES;
use super::{PART, simplify_with};
use crate::check::Reference;
use crate::format::text::{Listing, parse};
use crate::ir::{Graph, Type};
use crate::shape::{Bindings, Dim};
use crate::tensor::Tensor;

/// Statements that end in `y`, over the inputs of [`program`].
const EXAMPLES: &[(&str, &str)] = &[
    (
        "neutral_operand",
        "p = mul(1.0, a) q = div(p, 1.0) r = add(q, -0.0) s = sub(r, 0.0) t = max(s, -inf) y = pow(t, 1.0)",
    ),
    ("neutral_operand", "p = add(k, 0) y = min(p, 2147483647)"),
    ("absorbing_operand", "y = mul(k, 0)"),
    ("absorbing_operand", "y = bitwise(c, true, op=or)"),
    ("same_operands", "p = max(a, a) y = select(c, p, a)"),
    ("double_negation", "p = neg(a) y = neg(p)"),
    ("absorb_negation", "p = neg(b) y = add(p, a)"),
    ("absorb_negation", "p = neg(b) y = sub(a, p)"),
    ("absorb_negation", "p = neg(a) q = mul(p, 3.0) y = neg(q)"),
    ("absorb_negation", "p = mul(a, -1.0) y = abs(p)"),
    ("lift_negation", "p = neg(a) q = neg(b) y = div(p, q)"),
    ("lift_negation", "p = neg(a) y = reduce(p, op=sum, axes=[1])"),
    ("small_power", "p = pow(a, 2.0) y = pow(p, -1.0)"),
    ("exact_reciprocal", "p = div(a, 8.0) y = div(p, 3.0)"),
    ("known_selection", "p = not(c) q = select(c, b, 1.0) y = select(p, a, q)"),
    ("exact_cast", "p = cast(a, to=f64) y = cast(p, to=f16)"),
    ("exact_cast", "p = cast(k, to=i64) y = cast(p, to=i8)"),
    ("join_layouts", "p = transpose(a, axes=[1, 0]) q = exp(p) y = transpose(q, axes=[1, 0])"),
    ("transpose_of_ones", "p = reshape(v, shape=[1, m]) y = transpose(p, axes=[1, 0])"),
    ("transpose_of_broadcast", "p = broadcast(v, shape=[n, m], axes=[1]) y = transpose(p, axes=[1, 0])"),
    ("reshape_of_broadcast", "p = broadcast(v, shape=[n, 2, m], axes=[2]) y = reshape(p, shape=[2 * n, m])"),
    (
        "reshape_of_transpose",
        "p = reshape(x, shape=[n * m, 4]) q = transpose(p, axes=[1, 0]) y = reshape(q, shape=[4, n, m])",
    ),
    ("compute_before_broadcast", "p = broadcast(v, shape=[n, m], axes=[1]) q = log(p) y = mul(q, 2.0)"),
    ("compute_before_transpose", "p = transpose(a, axes=[1, 0]) q = transpose(b, axes=[1, 0]) y = div(p, q)"),
    ("compute_before_reshape", "p = reshape(x, shape=[n * m, 4]) q = add(p, 1.0) y = reshape(q, shape=[n, m, 4])"),
    ("dot_of_transpose", "p = transpose(b, axes=[1, 0]) y = dot(a, p, contract=[[1], [0]])"),
    ("transpose_of_dot", "p = dot(a, x, contract=[[1], [1]]) y = transpose(p, axes=[1, 2, 0])"),
    (
        "dot_of_reshape",
        "w = iota(len=4) u = cast(w, to=f32) p = reshape(x, shape=[n * m, 4]) q = dot(p, u, contract=[[1], [0]]) \
         y = reshape(q, shape=[n, m])",
    ),
    ("reduce_ones", "p = slice(x, starts=[0, 0, 2], shape=[n, m, 1]) y = reduce(p, op=max, axes=[2])"),
    ("reduce_of_transpose", "p = transpose(x, axes=[2, 0, 1]) y = reduce(p, op=max, axes=[1])"),
    ("reduce_of_reshape", "p = reshape(a, shape=[n, 1, m]) y = mean(p, axes=[1, 2])"),
    (
        "window_of_transpose",
        "p = transpose(x, axes=[2, 0, 1]) q = pad(p, 1.0, low=[1, 0, 2], high=[0, 0, 1]) r = reverse(q, axes=[0]) \
         s = concat(r, q, axis=1) y = transpose(s, axes=[1, 2, 0])",
    ),
    (
        "slice_of_slice",
        "p = slice(x, starts=[0, 0, 1], shape=[n, m, 2], steps=[1, 1, 2]) y = slice(p, starts=[0, 0, 1], shape=[n, m, 1])",
    ),
    ("slice_of_broadcast", "p = broadcast(v, shape=[5, m], axes=[1]) y = slice(p, starts=[2, 0], shape=[2, m])"),
    ("slice_of_concat", "p = concat(a, b, axis=0) y = slice(p, starts=[n, 0], shape=[n, m])"),
    ("slice_of_pad", "p = pad(a, nan, low=[1, 2], high=[0, 3]) y = slice(p, starts=[1, 2], shape=[n, m])"),
    ("pad_of_pad", "p = pad(a, inf, low=[1, 0], high=[0, 3]) y = pad(p, inf, low=[1, 1], high=[n, 0])"),
    ("sum_of_pads", "p = pad(a, 0.0, low=[n, 0], high=[0, 0]) q = pad(b, 0.0, low=[0, 0], high=[n, 0]) y = add(p, q)"),
    (
        "concat_of_slices",
        "p = slice(x, starts=[0, 0, 0], shape=[n, m, 1]) q = slice(x, starts=[0, 0, 1], shape=[n, m, 3]) \
         y = concat(p, q, axis=2)",
    ),
    (
        "concat_of_concat",
        "p = concat(a, b, axis=1) q = slice(a, starts=[0, 0], shape=[n, 0]) y = concat(p, q, a, axis=1)",
    ),
    ("gather_of_range", "i = iota(len=m) y = gather(a, i, axis=1)"),
    ("gather_of_range", "i: i64[1] = const(3) y = gather(x, i, axis=2)"),
];

/// What looks as if it could be rewritten, and must not be.
const LEFT_ALONE: &[&str] = &[
    "y = mul(a, 0.0)",
    "y = add(a, 0.0)",
    "p = slice(x, starts=[0, 0, 2], shape=[n, m, 1]) y = mean(p, axes=[2])",
    "y = sub(a, a)",
    "y = div(a, a)",
    "p = log(a) y = exp(p)",
    "p = mul(a, a) y = sqrt(p)",
    "p = add(a, 1e20) y = sub(p, 1e20)",
    "y = pow(a, 0.5)",
    "p = cast(a, to=f16) y = cast(p, to=f32)",
    "p = cast(k, to=u32) y = cast(p, to=i64)",
    "p = pad(a, 1.0, low=[n, 0], high=[0, 0]) q = pad(b, 1.0, low=[0, 0], high=[n, 0]) y = add(p, q)",
    "i: i64[] = const(3) y = gather(a, i, axis=1)",
];

fn program(body: &str) -> Graph {
    let inputs = "a: f32[n, m], b: f32[n, m], x: f32[n, m, 4], v: f32[m], k: i32[n, m], c: bool[n, m]";
    parse(&format!("fn main({inputs}) {{ {body} return y }}")).unwrap()
}

fn body(graph: &Graph) -> String {
    Listing::new(graph)
        .to_string()
        .lines()
        .skip(1)
        .filter(|line| line.starts_with("  ") && !line.starts_with("  #"))
        .join("\n")
}

fn special_inputs(graph: &Graph, sizes: [i64; 2], random: &mut fastrand::Rng) -> Vec<Tensor> {
    const SPECIAL: [f64; 10] = [f64::NAN, f64::INFINITY, -f64::INFINITY, 0.0, -0.0, 1.0, -2.5, 3e38, -1e-38, 700.0];
    let mut bindings = Bindings::default();
    ["n", "m"].iter().zip(sizes).for_each(|(name, size)| bindings.bind(Dim::named(*name).symbols()[0], size));
    let draw = |(_, Type { dtype, shape }): (&str, Type)| {
        let shape = bindings.sizes(shape).unwrap();
        let values = (0..shape.iter().product()).map(|_: usize| random.choice(SPECIAL).unwrap());
        Tensor::from_scalars(dtype, &shape, values)
    };
    graph.signature().into_iter().map(draw).collect()
}

#[test]
fn every_rewrite_has_an_example() {
    let tested = EXAMPLES.iter().map(|(name, _)| *name).dedup();
    itertools::assert_equal(RULES.iter().map(|rule| rule.name), tested);
}

#[test]
fn each_example_needs_its_rewrite() {
    let mut shown = String::new();
    for &(name, example) in EXAMPLES {
        let others: Vec<Rule> = RULES.iter().filter(|rule| rule.name != name).copied().collect();
        let [with, without] =
            [RULES, &others].map(|rules| body(&simplify_with(&program(example), rules, PART).unwrap()));
        assert_ne!(with, without, "{name} makes no difference to `{example}`");
        shown += &format!("# {name}\n{}\n# becomes\n{with}\n\n", body(&program(example)));
    }
    insta::with_settings!({snapshot_path => "../../snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!("rewrites", shown);
    });
}

#[test]
fn rewrites_keep_special_values_at_every_size() {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = [[0, 3], [3, 0], [1, 1], [1, 5], [5, 1], [9, 11]];
    for (&(name, example), sizes, part) in itertools::iproduct!(EXAMPLES, sizes, [PART, 1, 2, 3]) {
        let source = program(example);
        let simplified = simplify_with(&source, RULES, part).unwrap();
        simplified.verify().unwrap();
        let inputs = special_inputs(&source, sizes, &mut random);
        let [before, after] =
            [&source, &simplified].map(|graph| Reference::default().run(graph, &inputs).unwrap().remove(0));
        assert_eq!(Type::of(&before), Type::of(&after));
        for (a, b) in before.to_vec::<f64>().into_iter().zip(after.to_vec::<f64>()) {
            assert!(a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan(), "{name} at {sizes:?}: {a} became {b}");
        }
    }
}

#[test]
fn unsound_rewrites_do_not_happen() {
    for example in LEFT_ALONE {
        assert_eq!(body(&simplify_with(&program(example), RULES, PART).unwrap()), body(&program(example)));
    }
}

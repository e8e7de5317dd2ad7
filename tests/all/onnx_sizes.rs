//! Sizes that an ONNX model computes from data or through floats, and the ops whose results have such a size.

use itertools::iproduct;
use unfuse::{Program, ReadOptions, Sizes, Tensor};

use crate::common::{floats, integers, parse};
use crate::onnx_flow::call;
use crate::onnx_models::*;

/// The op's result where `k` comes from data, which must be the same as where it is a constant.
#[track_caller]
fn agreed(op: &str, k: &[i64]) -> Tensor {
    let main = graph(&["x: f32[a, b]", &format!("real: f32[{}]", k.len())], &["y"]).list("far", &[9, 9]);
    let main = main.list("back", &[-1, -2]).constant("levels", floats(&[0.0, 1.0]));
    let inputs = [counting(&[2, 3]), integers(k).cast(unfuse::DType::F32)];
    let computed = main.clone().op_with("k = Cast(real)", &[int("to", 7)]).op(op).model(18).run(&inputs);
    assert_eq!(computed, main.list("k", k).op(op).model(18).run(&inputs), "{op} with {k:?}");
    computed
}

#[test]
fn every_size_may_come_from_data() {
    let shapes: [(&str, &[i64], &[usize]); 12] = [
        ("y = Reshape(x, k)", &[3, 2], &[3, 2]),
        ("y = Reshape(x, k)", &[0, -1, 1], &[2, 3, 1]),
        ("y = Expand(x, k)", &[2, 1, 3], &[2, 2, 3]),
        ("y, at = TopK(x, k)", &[2], &[2, 2]),
        ("y = Pad(x, k)", &[1, -1, 0, 2], &[3, 4]),
        ("y = Tile(x, k)", &[2, 0], &[4, 0]),
        ("y = ConstantOfShape(k)", &[4, 1], &[4, 1]),
        ("z, y = Split(x, k)", &[0, 2], &[2, 3]),
        ("y = OneHot(x, k, levels)", &[4], &[2, 3, 4]),
        ("y = Resize(x, , , k)", &[3, 7], &[3, 7]),
        ("y = Slice(x, k, far)", &[-1, 1], &[1, 2]),
        ("y = Slice(x, far, k, , back)", &[-9, 0], &[2, 1]),
    ];
    shapes.into_iter().for_each(|(op, k, shape)| assert_eq!(agreed(op, k).shape(), shape, "{op}"));
    assert_eq!(agreed("y = Slice(x, k, back, , back)", &[9, -9]).shape(), [0, 0]);
}

#[test]
fn a_slice_from_data_clamps_as_a_constant_one() {
    let bounds = [-9, -4, -1, 0, 2, 9];
    for step in [1, 2, -1] {
        let main = graph(&["x: f32[n]", "from: f32[1]", "to: f32[1]"], &["y"]).list("step", &[step]);
        let slicing = |main: Graph| main.op("y = Slice(x, a, b, , step)").model(13).read();
        let casts = main.clone().op_with("a = Cast(from)", &[int("to", 7)]).op_with("b = Cast(to)", &[int("to", 7)]);
        let computed = slicing(casts);
        for (start, end) in iproduct!(bounds, bounds) {
            let inputs = [counting(&[4]), floats(&[start as f32]), floats(&[end as f32])];
            let constant = slicing(main.clone().list("a", &[start]).list("b", &[end]));
            assert_eq!(call(&computed, &inputs), call(&constant, &inputs), "{start}:{end}:{step}");
        }
    }
}

#[test]
fn a_reshape_decodes_a_0_or_a_minus_1_that_sizes_give() {
    let square = graph(&["x: f32[n, m]"], &["y"]).list("twice", &[0, 0]).op("shape = Shape(x)");
    let square = square.op("to = Gather(shape, twice)").op("y = Reshape(x, to)").model(17);
    assert_eq!([[0, 3], [2, 2]].map(|shape| square.run(&[counting(&shape)]).shape().to_vec()), [[0, 3], [2, 2]]);

    let less = graph(&["x: f32[n]", "like: f32[m]"], &["y"]).list("one", &[1]).op("m = Shape(like)");
    let less = less.op("to = Sub(m, one)").op("y = Reshape(x, to)").model(17);
    assert_eq!([0, 1, 6].map(|m| less.run(&[counting(&[5]), counting(&[m])])), [(); 3].map(|()| counting(&[5])));
}

#[test]
fn a_scale_gives_the_size_of_a_product_in_f32() {
    let main = graph(&["x: f32[n]", "scales: f32[1]"], &["y"]);
    let attributes = [word("coordinate_transformation_mode", "asymmetric"), word("nearest_mode", "floor")];
    let model = main.op_with("y = Resize(x, , scales)", &attributes).model(18);
    let mut falls_short = 0;
    for (from, to) in iproduct!([11usize, 23, 41], [7usize, 13, 24, 27]) {
        let scale = to as f32 / from as f32;
        let expected: Vec<f32> = (0..(from as f32 * scale) as usize).map(|at| (at as f32 / scale).floor()).collect();
        falls_short += usize::from(expected.len() < to);
        assert_eq!(model.run(&[counting(&[from]), floats(&[scale])]), floats(&expected), "{from} to {to}");
        for sizes in [Sizes::default(), Sizes::default().dim("n", from)] {
            let fixed = model.read_with(&ReadOptions { sizes: sizes.value("scales", floats(&[scale])), keep: vec![] });
            assert_eq!(call(&fixed.unwrap(), &[counting(&[from])])[0].numel(), expected.len(), "{from} to {to}");
        }
    }
    assert!(falls_short > 0);
    for scale in [0.0, -0.1, f32::NAN, f32::INFINITY] {
        let error = model.read().call(&[counting(&[2]), floats(&[scale])], Default::default()).unwrap_err();
        assert!(error.to_string().contains("(Resize)"), "{error}");
    }
}

#[test]
fn a_computed_scale_takes_what_is_nearly_halfway_for_a_tie_and_copies_at_the_same_size() {
    let resizing = |attribute| {
        let attributes = [word("coordinate_transformation_mode", "asymmetric"), attribute];
        graph(&["x: f32[n]", "scales: f32[1]"], &["y"]).op_with("y = Resize(x, , scales)", &attributes).model(18).read()
    };
    let at = |program: Program, scale: f32| on_both(&program, &[counting(&[4]), floats(&[scale])]).remove(0);
    let nearest = |mode, scale| at(resizing(word("nearest_mode", mode)), scale).to_vec::<i64>()[..4].to_vec();
    assert_eq!(nearest("round_prefer_floor", 2f32.next_down()), [0, 0, 1, 1]);
    assert_eq!(nearest("round_prefer_ceil", 2f32.next_up()), [0, 1, 1, 2]);
    assert_eq!(at(resizing(word("mode", "linear")), 1.2), counting(&[4]));
}

#[test]
fn scales_of_1_beside_computed_ones_leave_their_axes_alone() {
    let main = graph(&["x: f32[b, 3, n]", "scale: f32[1]"], &["y"]).constant("ones", floats(&[1.0, 1.0]));
    let main = main.op_with("scales = Concat(ones, scale)", &[int("axis", 0)]).op("y = Resize(x, , scales)");
    assert_eq!(main.model(18).read().outputs()[0].1.to_string(), "f32[b, 3, resized]");
}

#[test]
fn a_fixed_value_is_no_longer_an_input() {
    let text =
        "fn main(x: f32[n], count: i32[1], w: f16[n]) { y = slice(x, starts=[0], shape=[count[0]]) return y, w }";
    let sizes = Sizes::default().value("count", Tensor::scalar(2i64)).value("w", integers(&[1, 2, 3]));
    let fixed = parse(text).specialize(&sizes).unwrap();
    let types = |values: Vec<(&str, unfuse::Type)>| format!("{values:?}");
    assert_eq!(types(fixed.inputs()), r#"[("x", f32[3])]"#);
    assert_eq!(types(fixed.outputs()), r#"[("y", f32[2]), ("w", f16[3])]"#);
    assert_eq!(call(&fixed, &[counting(&[3])])[0], counting(&[2]));
    let error = parse(text).specialize(&Sizes::default().value("count", integers(&[1 << 40]))).unwrap_err();
    assert_eq!(error.to_string(), "input \"count\" is i32[1], so it cannot be fixed to 1099511627776");
}

/// The outputs, which the executor and the fused kernel must agree on.
fn on_both(program: &Program, inputs: &[Tensor]) -> Vec<Tensor> {
    let outputs = call(program, inputs);
    assert_eq!(outputs, program.call(inputs, unfuse::RunOptions { fused: true, ..Default::default() }).unwrap());
    outputs
}

#[test]
fn unique_takes_all_nans_for_one_value_and_both_zeros_for_another() {
    let program =
        graph(&["x: f32[n]"], &["at", "inverse", "counts"]).op("y, at, inverse, counts = Unique(x)").model(11).read();
    let outputs = on_both(&program, &[floats(&[f32::NAN, 0.0, -1.0, -f32::NAN, -0.0, f32::INFINITY, 0.0])]);
    assert_eq!(outputs, [integers(&[2, 1, 5, 0]), integers(&[3, 1, 0, 3, 1, 2, 1]), integers(&[1, 3, 1, 2])]);
    assert_eq!(on_both(&program, &[floats(&[])]), [(); 3].map(|()| integers(&[])));
}

#[test]
fn suppression_is_greedy_in_each_class() {
    let main = graph(&["boxes: f32[1, n, 4]", "scores: f32[1, c, n]", "limit: i64[]"], &["y"]);
    let main = main.constant("overlap", floats(&[0.25])).op("y = NonMaxSuppression(boxes, scores, limit, overlap)");
    let program = main.model(11).read();
    // Each box overlaps its neighbours by a third.
    let boxes = floats(&[0.0, 0.0, 1.0, 2.0, 1.0, 3.0, 0.0, 1.0, 0.0, 2.0, 1.0, 4.0]).reshape(&[1, 3, 4]);
    let scores = [3.0, 2.0, 1.0, f32::NAN, f32::NAN, f32::NAN, 1.0, 2.0, 2.0, f32::NAN, f32::NAN, f32::NEG_INFINITY];
    let kept =
        |limit: i64| on_both(&program, &[boxes.clone(), floats(&scores).reshape(&[1, 4, 3]), Tensor::scalar(limit)]);
    assert_eq!(kept(i64::MAX), [integers(&[0, 0, 0, 0, 0, 2, 0, 2, 1, 0, 3, 2]).reshape(&[4, 3])]);
    assert_eq!(kept(1), [integers(&[0, 0, 0, 0, 2, 1, 0, 3, 2]).reshape(&[3, 3])]);
    assert_eq!(kept(-1)[0].shape(), [0, 3]);
    assert_eq!(
        on_both(&program, &[counting(&[1, 0, 4]), counting(&[1, 2, 0]), Tensor::scalar(5i64)])[0].shape(),
        [0, 3]
    );
}

//! The ONNX reader: each opset's own meaning, sizes that leave no nodes, functions, branches and stored tensors.

use unfuse::{GradOptions, Program, ReadOptions, Sizes, Tensor};

use crate::common::{assert_close, floats, tensors};
use crate::onnx_models::*;

fn values(tensor: Tensor) -> Vec<f32> {
    tensor.to_vec()
}

#[test]
fn softmax_covers_the_trailing_axes_before_opset_13() {
    let softmax = graph(&["x: f32[1, 2, 2]"], &["y"]).op_with("y = Softmax(x)", &[int("axis", 1)]);
    let zeros = [Tensor::new(&[1, 2, 2], vec![0f32; 4])];
    assert_eq!(values(softmax.clone().model(12).run(&zeros)), [0.25; 4]);
    assert_eq!(values(softmax.model(13).run(&zeros)), [0.5; 4]);
}

#[test]
fn attributes_that_became_inputs_mean_the_same() {
    let x = || graph(&["x: f32[2, 3]"], &["y"]);
    let list = |values: &[i64]| x().list("k", values);
    let half = || x().constant("k", Tensor::scalar(0.5f32));
    let pairs = [
        (x().op_with("y = Clip(x)", &[real("max", 0.5)]).model(10), half().op("y = Clip(x, , k)").model(11)),
        (
            x().op_with("y = ReduceSum(x)", &[ints("axes", &[1])]).model(12),
            list(&[1]).op("y = ReduceSum(x, k)").model(13),
        ),
        (
            x().op_with("y = ReduceMax(x)", &[ints("axes", &[0])]).model(17),
            list(&[0]).op("y = ReduceMax(x, k)").model(18),
        ),
        (
            x().op_with("y = Unsqueeze(x)", &[ints("axes", &[-1])]).model(12),
            list(&[-1]).op("y = Unsqueeze(x, k)").model(13),
        ),
        (x().op_with("y, at = TopK(x)", &[int("k", 2)]).model(9), list(&[2]).op("y, at = TopK(x, k)").model(10)),
        (
            x().op_with("z, y = Split(x)", &[ints("split", &[1, 2]), int("axis", 1)]).model(12),
            list(&[1, 2]).op_with("z, y = Split(x, k)", &[int("axis", 1)]).model(13),
        ),
        (
            x().op_with("y = Pad(x)", &[ints("pads", &[1, 0, 0, -1]), real("value", 0.5)]).model(10),
            half().list("pads", &[1, 0, 0, -1]).op("y = Pad(x, pads, k)").model(11),
        ),
        (
            x().op_with("y = Slice(x)", &[ints("starts", &[1]), ints("ends", &[9])]).model(9),
            list(&[1]).list("ends", &[9]).op("y = Slice(x, k, ends)").model(10),
        ),
    ];
    for (old, new) in pairs {
        let y = new.run(&[counting(&[2, 3])]);
        assert_ne!(y, counting(&[2, 3]));
        assert_eq!(old.run(&[counting(&[2, 3])]), y);
    }
}

#[test]
fn resize_places_its_pixels_by_its_opset() {
    let resize = |call: &str, opset| {
        let scaled = graph(&["x: f32[2]"], &["y"]).constant("scales", floats(&[2.0]));
        values(scaled.op_with(call, &[word("mode", "linear")]).model(opset).run(&[floats(&[0.0, 4.0])]))
    };
    assert_eq!(resize("y = Resize(x, scales)", 10), [0.0, 2.0, 4.0, 4.0]);
    assert_eq!(resize("y = Resize(x, , scales)", 13), [0.0, 1.0, 3.0, 4.0]);
}

#[test]
fn group_norm_has_a_weight_for_each_group_in_opset_18() {
    let norm = graph(&["x: f32[1, 4, 1]"], &["y"])
        .constant("scale", floats(&[1.0, 2.0]))
        .constant("bias", floats(&[0.0, 10.0]));
    let norm = norm.op_with("y = GroupNormalization(x, scale, bias)", &[int("num_groups", 2), real("epsilon", 0.0)]);
    assert_close(&norm.model(18).run(&[counting(&[1, 4, 1])]), &[-1.0, 1.0, 8.0, 12.0], 1e-6);
}

#[test]
fn a_negative_index_is_hot_only_from_opset_11() {
    let hot = graph(&["i: i64[1]"], &["y"]).list("depth", &[3]).constant("values", floats(&[0.0, 1.0]));
    let hot = hot.op("y = OneHot(i, depth, values)");
    let last = [Tensor::new(&[1], vec![-1i64])];
    assert_eq!(values(hot.clone().model(9).run(&last)), [0.0; 3]);
    assert_eq!(values(hot.model(11).run(&last)), [0.0, 0.0, 1.0]);
}

#[test]
fn slices_of_a_dynamic_axis_clamp_as_those_of_a_static_one() {
    let bounds = [i64::MIN, -7, -2, -1, 0, 1, 3, i32::MAX.into(), i64::MAX];
    for (start, end, step) in itertools::iproduct!(bounds, bounds, [1, 2, -1, -3]) {
        let slice = graph(&["x: f32[n]"], &["y"]).list("a", &[start]).list("b", &[end]).list("step", &[step]);
        let program = slice.op("y = Slice(x, a, b, , step)").model(13).read();
        for n in [0, 1, 5] {
            let place =
                |bound: i64, least: i64, most: i64| (if bound < 0 { bound + n } else { bound }).min(most).max(least);
            let (first, stop) = if step > 0 {
                (place(start, 0, n), place(end, 0, n))
            } else {
                (place(start, 0, n - 1), place(end, -1, n - 1))
            };
            let taken = std::iter::successors(Some(first), |at| Some(at + step));
            let expected: Vec<f32> =
                taken.take_while(|&at| n > 0 && (stop - at) * step > 0).map(|at| at as f32).collect();
            let found = program.call(&[counting(&[n as usize])], Default::default()).unwrap().remove(0);
            assert_eq!(values(found), expected, "{start}:{end}:{step} of {n}");
        }
    }
}

#[test]
fn shape_arithmetic_leaves_no_nodes() {
    let heads = graph(&["x: f32[b, s, 8]"], &["y"]).list("first", &[0]).list("third", &[2]).list("rest", &[-1, 4]);
    let heads = heads.op("shape = Shape(x)").op("lead = Slice(shape, first, third)");
    let program = heads.op_with("to = Concat(lead, rest)", &[int("axis", 0)]).op("y = Reshape(x, to)").model(17).read();
    assert_eq!(program.outputs()[0].1.to_string(), "f32[b, s, 2, 4]");
    assert_eq!(program.op_counts().into_iter().collect::<Vec<_>>(), [("reshape", 1)]);
}

#[test]
fn float_arithmetic_on_sizes_stays_dynamic() {
    let padded =
        graph(&["x: f32[n]"], &["y"]).constant("three", Tensor::scalar(3f32)).constant("two", Tensor::scalar(2f32));
    let padded = padded.op("n = Shape(x)").op_with("real = Cast(n)", &[int("to", 1)]).op("part = Div(real, three)");
    let padded =
        padded.op("up = Ceil(part)").op("most = Clip(up, , two)").op_with("amount = Cast(most)", &[int("to", 7)]);
    let model = padded.op_with("pads = Concat(amount, amount)", &[int("axis", 0)]).op("y = Pad(x, pads)").model(17);
    assert_eq!([3, 4, 10].map(|n| model.run(&[counting(&[n])]).numel()), [5, 8, 14]);
}

#[test]
fn a_roll_by_a_remainder_of_a_size_stays_dynamic() {
    let roll = graph(&["x: f32[n]"], &["y"])
        .list("shift", &[-2])
        .list("zero", &[0])
        .op("n = Shape(x)")
        .op("cut = Mod(shift, n)");
    let roll = roll.op("head = Slice(x, zero, cut)").op("tail = Slice(x, cut, n)");
    let model = roll.op_with("y = Concat(tail, head)", &[int("axis", 0)]).model(17);
    assert_eq!(values(model.run(&[counting(&[5])])), [3.0, 4.0, 0.0, 1.0, 2.0]);
    assert_eq!(values(model.run(&[counting(&[2])])), [0.0, 1.0]);
}

#[test]
fn a_shape_that_is_an_input_may_hold_0_and_minus_1() {
    let model = graph(&["x: f32[2, 6]", "to: i64[3]"], &["y"]).op("y = Reshape(x, to)").model(17);
    let shape = |to: [i64; 3]| model.run(&[counting(&[2, 6]), Tensor::new(&[3], to.to_vec())]).shape().to_vec();
    assert_eq!([shape([0, -1, 2]), shape([3, 4, 1])], [[2, 3, 2], [3, 4, 1]]);
}

#[test]
fn nodes_may_come_in_any_order() {
    let model = graph(&["x: f32[1]"], &["y"]).op("y = Add(a, b)").op("b = Mul(a, a)").op("a = Neg(x)").model(17);
    assert_eq!(values(model.run(&[floats(&[3.0])])), [6.0]);
}

#[test]
fn functions_take_attributes_from_the_call_or_their_defaults() {
    let leaky =
        function("Leaky", &[node("y = LeakyRelu(x)", &[reference("alpha", "slope")])]).bytes(11, real("slope", 0.5));
    let twice = [node("t = local.Leaky(x)", &[reference("slope", "first")]), node("y = local.Leaky(t)", &[])];
    let main = graph(&["x: f32[2]"], &["y"]).op_with("y = local.Twice(x)", &[real("first", 0.25)]);
    let model = main.model(17).defining(function("Twice", &twice)).defining(leaky);
    assert_eq!(values(model.run(&[floats(&[-8.0, 1.0])])), [-1.0, 1.0]);
}

#[test]
fn an_if_on_a_size_takes_its_branch_once_the_size_is_fixed() {
    let branch = |name, op| subgraph(name, graph(&[], &["chosen"]).op(op));
    let branches = [branch("then_branch", "chosen = Squeeze(x)"), branch("else_branch", "chosen = Neg(x)")];
    let main = graph(&["x: f32[n]"], &["y"]).list("one", &[1]).op("n = Shape(x)").op("single = Equal(n, one)");
    let model = main.op_with("y = If(single)", &branches).model(17);
    assert!(model.error().ends_with("help: fix the size of n when you load the model"), "{}", model.error());
    let at = |n| model.read_with(&ReadOptions { sizes: Sizes::default().dim("n", n), ..Default::default() }).unwrap();
    assert_eq!([1, 2].map(|n| at(n).outputs()[0].1.to_string()), ["f32[]", "f32[2]"]);
}

#[test]
fn two_branches_may_each_hold_a_weight_of_one_name() {
    let scaling = |call, factor| subgraph("then_branch", graph(&[], &["t"]).constant("w", floats(&[factor])).op(call));
    let main = graph(&["x: f32[1]"], &["y"]).constant("yes", Tensor::scalar(true));
    let main = main.op_with("a = If(yes)", &[scaling("t = Mul(x, w)", 2.0)]);
    let model = main.op_with("y = If(yes)", &[scaling("t = Mul(a, w)", 3.0)]).model(17);
    assert_eq!(values(model.run(&[floats(&[1.0])])), [6.0]);
}

#[test]
fn an_op_that_no_output_needs_may_be_unknown() {
    let model = graph(&["x: f32[1]"], &["y"]).op("unused = acme.Fancy(x)").op("y = Neg(x)").model(17);
    assert_eq!(values(model.run(&[floats(&[2.0])])), [-2.0]);
}

#[test]
fn stored_tensors_may_be_typed_sparse_or_listed_as_inputs() {
    let places = tensor("places", "i64", &[1]).int(7, 2);
    let sum = graph(&["bits: f16[1]"], &["y"]).stored(tensor("bits", "f16", &[1]).int(5, 0x3e00));
    let sum = sum.sparse(tensor("few", "f16", &[1]).int(5, 0x4000), places, &[3]).op("y = Add(bits, few)");
    assert_eq!(values(sum.model(17).run(&[])), [1.5, 1.5, 3.5]);
}

#[test]
fn external_data_is_read_from_its_offset() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("data")).unwrap();
    std::fs::write(folder.path().join("data/w.bin"), [&[9][..], floats(&[2.0, 3.0]).bytes()].concat()).unwrap();
    let model = graph(&["x: f32[2]"], &["y"]).stored(external("w", 2, "data/w.bin", "1")).op("y = Mul(x, w)").model(17);
    std::fs::write(folder.path().join("model.onnx"), &model.0).unwrap();
    let program = Program::load(folder.path().join("model.onnx")).unwrap().grad(&GradOptions::default()).unwrap();
    let results = program.run(&tensors([("x", floats(&[5.0, 7.0])), ("grad_y", floats(&[1.0, 1.0]))])).unwrap();
    assert_eq!([&results["y"], &results["grad_w"]], [&floats(&[10.0, 21.0]), &floats(&[5.0, 7.0])]);
}

#[test]
fn non_zero_is_read_where_no_data_decides_it() {
    let ones = graph(&["x: f32[n]"], &["y"]).op("n = Shape(x)").op("zeros = ConstantOfShape(n)").op("all = Exp(zeros)");
    let counted = ones.op("y = NonZero(all)").model(9).run(&[floats(&[0.0; 3])]);
    assert_eq!(counted, Tensor::new(&[1, 3], vec![0i64, 1, 2]));
    let mask = floats(&[0.0, 2.0, 0.0, f32::NAN, -0.0, -1.0]).reshape(&[2, 3]);
    let places = graph(&[], &["y"]).constant("mask", mask).op("y = NonZero(mask)").model(13).run(&[]);
    assert_eq!(places, Tensor::new(&[2, 3], vec![0i64, 1, 1, 1, 0, 2]));
}

//! A reader gives the meaning of its source, or refuses.
//!
//! Unless a test says otherwise, the expected values are those of ONNX Runtime 1.32 and of Paddle 3.3.1.

mod onnx {
    use unfuse::{Program, ReadOptions, Sizes, Tensor};

    use crate::common::{assert_close, floats, snapshot};
    use crate::onnx_models::*;

    /// One node on x, at this opset.
    fn applied(node: &str, attributes: &[Message], opset: i64, x: &Tensor) -> Tensor {
        let input = format!("x: {}{:?}", x.dtype(), x.shape());
        graph(&[&input], &["y"]).op_with(node, attributes).model(opset).run(std::slice::from_ref(x))
    }

    #[test]
    fn what_no_rule_reads_is_refused_by_name() {
        let main = || graph(&["x: f32[1, 1, 3]"], &["y"]).constant("w", counting(&[1, 1, 2])).list("k", &[1]);
        let kernel = || ints("kernel_shape", &[2]);
        let leaky = function("Leaky", &[node("y = LeakyRelu(x)", &[reference("alpha", "slope")])]);
        let models = [
            main().op_with("y = ReduceMean(x)", &[ints("axes", &[1])]).model(18),
            main().op("y = ReduceMean(x, k)").model(17),
            main().op("y = Neg(x, x)").model(17),
            main().op_with("y = Add(x, x)", &[int("broadcast", 1)]).model(6),
            main().op_with("y = Softmax(x)", &[int("axis", 1), int("axis", 2)]).model(17),
            main().op_with("y = MaxPool(x)", &[kernel(), int("group", 2)]).model(17),
            main().op_with("y = Conv(x, w)", &[ints("kernel_shape", &[3])]).model(17),
            main().op_with("y = Conv(x, w)", &[word("auto_pad", "VALID"), ints("pads", &[1, 1])]).model(17),
            main().op_with("y = local.Leaky(x)", &[real("slop", 0.5)]).model(17).defining(leaky),
        ];
        snapshot("onnx", "unread", &models.map(|model| model.error()).join("\n\n"));
    }

    #[test]
    fn an_attribute_with_no_bearing_on_the_result_is_accepted() {
        let x = floats(&[2.0]);
        assert_eq!(applied("y = Relu(x)", &[ints("consumed_inputs", &[0]), int("__line", 7)], 5, &x), x);
        assert_eq!(applied("y = Cast(x)", &[int("to", 1), int("saturate", 0)], 19, &x), x);
        assert_eq!(applied("y = Dropout(x)", &[real("ratio", 0.9)], 10, &x), x);
    }

    #[test]
    fn of_two_imports_the_higher_holds() {
        let softmax = graph(&["x: f32[1, 2, 2]"], &["y"]).op_with("y = Softmax(x)", &[int("axis", 1)]);
        for [first, second] in [[11, 13], [13, 11]] {
            let model = softmax.clone().model(first).importing("ai.onnx", second);
            assert_close(&model.run(&[Tensor::new(&[1, 2, 2], vec![0f32; 4])]), &[0.5; 4], 0.0);
        }
    }

    #[test]
    fn mean_variance_norm_has_other_attributes_before_opset_9() {
        let x = floats(&[1.0, 3.0, 5.0, 7.0]).reshape(&[2, 2, 1, 1]);
        let norm = |attributes: &[Message]| applied("y = MeanVarianceNormalization(x)", attributes, 8, &x);
        assert_close(&norm(&[]), &[-1.0, -1.0, 1.0, 1.0], 1e-6);
        assert_close(&norm(&[int("across_channels", 1)]), &[-3.0, -1.0, 1.0, 3.0].map(|x| x / 5f64.sqrt()), 1e-6);
        assert_close(&norm(&[int("normalize_variance", 0)]), &[-2.0, -2.0, 2.0, 2.0], 0.0);
    }

    #[test]
    fn clip_has_finite_default_bounds_before_opset_11() {
        let x = floats(&[f32::INFINITY, f32::NEG_INFINITY]);
        assert_eq!(applied("y = Clip(x)", &[real("min", 0.0)], 10, &x), floats(&[f32::MAX, 0.0]));
        assert_eq!(applied("y = Clip(x)", &[], 6, &x), floats(&[f32::MAX, f32::MIN]));
    }

    /// ONNX Runtime has none of these. The values follow from each opset's own schema.
    #[test]
    fn ops_before_opset_7_keep_their_old_meaning() {
        let x = [floats(&[-1.0; 4]).reshape(&[1, 2, 2])];
        let main = || graph(&["x: f32[1, 2, 2]"], &["y"]).constant("pair", floats(&[2.0, 3.0]));
        let prelu = main().op("y = PRelu(x, pair)");
        assert_close(&prelu.clone().model(6).run(&x), &[-2.0, -2.0, -3.0, -3.0], 0.0);
        assert_close(&prelu.model(7).run(&x), &[-2.0, -3.0, -2.0, -3.0], 0.0);

        let tile = main().constant("tiles", floats(&[3.0])).constant("axis", floats(&[1.0]));
        assert_eq!(tile.op("y = Tile(x, tiles, axis)").model(5).run(&x).shape(), [1, 6, 2]);

        let lowest = floats(&[f32::NEG_INFINITY]);
        assert_close(&applied("y = Selu(x)", &[], 5, &lowest), &[-1.0507 * 1.6732], 1e-6);
        assert_close(&applied("y = Selu(x)", &[], 6, &lowest), &[-1.7580993], 1e-6);

        // Without `is_test`, they train.
        let ones = floats(&[1.0; 64]);
        assert_eq!(applied("y = Dropout(x)", &[int("is_test", 1)], 6, &ones), ones);
        assert!(applied("y = Dropout(x)", &[], 6, &ones).to_vec::<f32>().iter().all(|y| [0.0, 2.0].contains(y)));
        let norm = |attributes: &[Message]| {
            main().op_with("y = BatchNormalization(x, pair, pair, pair, pair)", attributes).model(6).run(&x)
        };
        assert_close(&norm(&[]), &[2.0, 2.0, 3.0, 3.0], 1e-6);
        let [first, second] = [2f64, 3.0].map(|p| (-1.0 - p) * p.sqrt() + p);
        assert_close(&norm(&[int("is_test", 1)]), &[first, first, second, second], 1e-5);
    }

    #[test]
    fn the_experimental_ops_are_read_until_opset_10() {
        let x = floats(&[1.0, 2.0]).reshape(&[1, 2, 1, 1]);
        let factors = [real("alpha", 2.0), real("beta", 0.5)];
        let read = |op: &str, attributes: &[Message]| applied(&format!("y = {op}(x)"), attributes, 9, &x);
        assert_close(&read("Affine", &factors), &[2.5, 4.5], 0.0);
        assert_close(&read("Scale", &[real("scale", 3.0)]), &[3.0, 6.0], 0.0);
        assert_close(&read("ImageScaler", &[real("scale", 3.0), reals("bias", &[1.0, -1.0])]), &[4.0, 5.0], 0.0);
        assert_close(&read("ScaledTanh", &factors), &[0.5f64, 1.0].map(|x| 2.0 * x.tanh()), 1e-6);
        assert_close(&read("ParametricSoftplus", &factors), &[0.5f64, 1.0].map(|x| 2.0 * x.exp().ln_1p()), 1e-6);

        let crop = |attributes: &[Message]| applied("y = Crop(x)", attributes, 7, &counting(&[1, 1, 4, 5]));
        let border = || ints("border", &[2, 1, 1, 0]);
        assert_close(&crop(&[border()]), &[7.0, 8.0, 12.0, 13.0, 17.0, 18.0], 0.0);
        assert_close(&crop(&[border(), ints("scale", &[1, 3])]), &[7.0, 8.0, 9.0], 0.0);

        let main = graph(&["x: f32[3]"], &["y"]).list("from", &[1]).list("to", &[9]);
        let slice = main.op("y = DynamicSlice(x, from, to)");
        assert_close(&slice.clone().model(9).run(&[counting(&[3])]), &[1.0, 2.0], 0.0);
        assert!(slice.model(10).error().contains("an op that we do not know"));
    }

    /// The values are the exact means, rounded toward zero.
    #[test]
    fn the_mean_of_integers_never_wraps() {
        let mut random = fastrand::Rng::with_seed(0);
        for length in 1..40 {
            let shift = [0, 0, 61][length % 3];
            let x: Vec<i64> = (0..length % 7 + 1).map(|_| random.i64(..) >> shift).collect();
            let exact = x.iter().map(|&x| i128::from(x)).sum::<i128>() / x.len() as i128;
            let mean = applied("y = ReduceMean(x)", &[], 13, &Tensor::new(&[x.len()], x.clone()));
            assert_eq!(mean.to_vec::<i64>(), [exact as i64], "{x:?}");
        }
        let mean = applied("y = ReduceMean(x)", &[], 13, &Tensor::new(&[2], vec![u64::MAX, u64::MAX - 3]));
        assert_eq!(mean.to_vec::<u64>(), [u64::MAX - 2]);
    }

    #[test]
    fn a_range_of_floats_is_counted_in_f64() {
        let count = |bounds: [f32; 3]| {
            let stored = |graph: Graph, (name, bound): (&str, f32)| graph.constant(name, Tensor::scalar(bound));
            let main = ["a", "b", "c"].into_iter().zip(bounds).fold(graph(&[], &["y"]), stored);
            main.op("y = Range(a, b, c)").model(11).run(&[]).numel()
        };
        assert_eq!([[0.0, 0.3, 0.1], [1.0, 1.3, 0.1], [-0.1, 0.5, 0.2], [1.0, 0.0, 0.5]].map(count), [4, 3, 3, 0]);
    }

    #[test]
    fn a_range_up_to_a_dynamic_size_has_the_count_of_a_fixed_one() {
        let main = graph(&["x: f32[n]"], &["y"]).constant("zero", Tensor::scalar(0f32));
        let main = main.op("n = Size(x)").op_with("size = Cast(n)", &[int("to", 1)]);
        let stepping = |step: f32| main.clone().constant("step", Tensor::scalar(step));
        for (step, n) in itertools::iproduct!([0.7f32, 0.1, 0.5, 3.0], [0, 7, 21]) {
            let range = stepping(step).op("y = Range(zero, size, step)").model(11).run(&[counting(&[n])]);
            assert_eq!(range.numel() as f64, (n as f64 / f64::from(step)).ceil(), "{n} by {step}");
        }
        // How `1 / n` rounds depends on n.
        let unit = stepping(1.0).op("part = Div(step, size)").op("y = Range(zero, step, part)").model(11);
        assert_eq!([10, 25].map(|n| unit.run(&[counting(&[n])]).numel()), [10, 26]);
        let at = |n| unit.read_with(&ReadOptions { sizes: Sizes::default().dim("n", n), ..Default::default() });
        let count = |program: Program| program.outputs()[0].1.to_string();
        assert_eq!([10, 25].map(|n| count(at(n).unwrap())), ["f32[10]", "f32[26]"]);
    }

    #[test]
    fn a_range_is_shape_arithmetic_unless_it_is_kept() {
        let bound = |graph: Graph, (name, value): (&str, i64)| graph.constant(name, Tensor::scalar(value));
        let main =
            |output| [("a", 1), ("b", 3), ("c", 1)].into_iter().fold(graph(&["x: f32[n, 2, 2]"], &[output]), bound);
        let model = |output| main(output).op("axes = Range(a, b, c)").op("y = ReduceSum(x, axes)").model(13);
        assert_eq!(model("y").read().outputs()[0].1.to_string(), "f32[n, 1, 1]");
        let keeping = ReadOptions { keep: vec!["Range".into()], ..Default::default() };
        assert_eq!(model("axes").read_with(&keeping).unwrap().op_counts()["range"], 1);
    }

    #[test]
    fn sizes_with_a_placeholder_for_a_name_may_differ() {
        for name in ["None", "unk", "Unknown", "?", "*"] {
            let model = graph(&[&format!("x: f32[{name}, {name}]")], &["y"]).op("y = Neg(x)").model(8);
            assert_eq!(model.run(&[counting(&[2, 3])]).shape(), [2, 3]);
        }
        let named = graph(&["x: f32[unk__1, unk__1]"], &["y"]).op("y = Neg(x)").model(8).read();
        assert!(named.call(&[counting(&[2, 3])], Default::default()).is_err());
    }
}

mod paddle {
    use serde_json::{Value, json};
    use unfuse::{GradOptions, ReadOptions, Sizes, Tensor};

    use crate::common::{assert_close, floats};
    use crate::onnx_models::counting;
    use crate::paddle::{input, load, load_with, op};

    fn typed(mut op: Value, dtype: &str) -> Value {
        op["O"][0]["TT"]["D"][0]["#"] = format!("0.t_{dtype}").into();
        op
    }

    fn flagged(mut op: Value) -> Value {
        op["OA"] = json!([{"N": "stop_gradient", "AT": {"D": [{"D": true}]}}]);
        op
    }

    fn number(value: f64, dtype: &str) -> Value {
        flagged(typed(op("full", &[], json!({"shape": [1], "value": value}), &[1]), dtype))
    }

    fn run(ops: Vec<Value>, inputs: &[Tensor]) -> Tensor {
        load(ops).unwrap().call(inputs, Default::default()).unwrap().remove(0)
    }

    /// One op on these tensors, whose result has the dtype of the first.
    fn applied(name: &str, attributes: Value, operands: &[Tensor]) -> Tensor {
        let declared = |(position, x): (usize, &Tensor)| {
            let shape: Vec<i64> = x.shape().iter().map(|&size| size as i64).collect();
            typed(input(&format!("x{position}"), &shape), x.dtype().name())
        };
        let call = op(name, &Vec::from_iter(1..=operands.len()), attributes, &[]);
        let ops = operands.iter().enumerate().map(declared).chain([typed(call, operands[0].dtype().name())]);
        run(ops.collect(), operands)
    }

    fn integers(values: &[i64]) -> Tensor {
        Tensor::new(&[values.len()], values.to_vec())
    }

    #[test]
    fn what_no_rule_reads_is_refused_by_name() {
        let read = |call: Value| load(vec![input("x", &[2]), call]).map(drop).map_err(|error| error.to_string());
        assert!(read(op("relu", &[1], json!({"leak": 0.1}), &[])).unwrap_err().contains("the attribute \"leak\""));
        assert!(read(op("exp", &[1, 1], json!({}), &[])).unwrap_err().contains("it has operand 1"));
        assert_eq!(read(op("exp", &[1, 0], json!({"struct_name": "/Net/", "op_role": 0}), &[])), Ok(()));
    }

    #[test]
    fn a_flag_stops_the_gradient_where_an_operand_has_none() {
        let slope = |x: Value, square: Value| {
            let program = load(vec![x, square, op("multiply", &[1, 2], json!({}), &[])]).unwrap();
            let inputs = [floats(&[3.0]), floats(&[1.0])];
            program.grad(&GradOptions::default()).unwrap().call(&inputs, Default::default()).unwrap().remove(1)
        };
        let square = || op("square", &[1], json!({}), &[]);
        assert_eq!(slope(input("x", &[1]), square()), floats(&[27.0]));
        assert_eq!(slope(input("x", &[1]), flagged(square())), floats(&[9.0]));
        // Here the flag only repeats that of the input, for which Paddle has no gradient to compare with.
        assert_eq!(slope(flagged(input("x", &[1])), flagged(square())), floats(&[27.0]));
    }

    #[test]
    fn a_model_that_was_saved_inside_no_grad_keeps_its_gradient() {
        let slope = |first: Value| {
            let program =
                load(vec![input("x", &[1]), first, flagged(op("multiply", &[1, 2], json!({}), &[]))]).unwrap();
            let inputs = [floats(&[3.0]), floats(&[1.0])];
            program.grad(&GradOptions::default()).unwrap().call(&inputs, Default::default()).unwrap().remove(1)
        };
        let unary = |name| op(name, &[1], json!({}), &[]);
        assert_eq!(slope(flagged(unary("square"))), floats(&[27.0]));
        assert_eq!(slope(flagged(unary("share_data"))), floats(&[3.0]));
        // One result without a flag shows that the output's was meant.
        assert_eq!(slope(unary("square")), floats(&[0.0]));
    }

    #[test]
    fn a_tensor_that_is_assigned_to_holds_the_new_value() {
        let assign = op("assign_out_", &[1, 2], json!({}), &[]);
        let ops = vec![input("x", &[1]), number(0.0, "f32"), assign, op("add", &[2, 3], json!({}), &[])];
        assert_eq!(run(ops, &[floats(&[4.0])]), floats(&[8.0]));
    }

    #[test]
    fn a_formula_is_a_composite_that_can_be_kept() {
        let calls = [
            ("logit", op("logit", &[1], json!({"eps": 0.1}), &[])),
            ("maxout", op("maxout", &[1], json!({"groups": 2, "axis": 1}), &[])),
            ("scaled_tanh", op("stanh", &[1], json!({"scale_a": 2.0, "scale_b": 3.0}), &[])),
            ("lerp", op("lerp", &[1, 1, 1], json!({}), &[])),
            ("diag", op("diag", &[1], json!({"offset": 0, "padding_value": 0.0}), &[])),
            ("gemm", op("addmm", &[1, 1, 1], json!({"alpha": 1.0, "beta": 2.0}), &[])),
            ("gemm", op("linear_v2", &[1, 1, 1], json!({"transpose_weight": true}), &[])),
        ];
        for (name, call) in calls {
            let kept = load(vec![input("x", &[2, 2]), call]).unwrap().decompose(&[name]).unwrap();
            assert_eq!(Vec::from_iter(kept.op_counts()), [(name, 1)]);
        }
    }

    #[test]
    fn a_composite_on_sizes_leaves_no_nodes() {
        let ops = vec![
            input("x", &[-1, 6]),
            typed(op("shape64", &[1], json!({}), &[2]), "i64"),
            number(1.0, "i64"),
            op("roll", &[2, 3], json!({"axis": [0]}), &[]),
            op("floor_divide", &[4, 3], json!({}), &[]),
            op("reshape", &[1, 5], json!({}), &[]),
        ];
        let program = load(ops).unwrap();
        assert_eq!(program.outputs()[0].1.to_string(), "f32[6, x_0]");
        assert_eq!(Vec::from_iter(program.op_counts()), [("reshape", 1)]);
    }

    #[test]
    fn arange_and_linspace_cast_their_bounds_first() {
        let spaced = |name: &str, bounds: [f64; 3], dtype: &str| {
            let call = typed(op(name, &[1, 2, 3], json!({}), &[]), dtype);
            run(bounds.into_iter().map(|bound| number(bound, "f64")).chain([call]).collect(), &[])
        };
        assert_eq!(spaced("arange", [0.5, 4.7, 1.5], "i64"), integers(&[0, 1, 2, 3]));
        assert_eq!(["f32", "f64"].map(|dtype| spaced("arange", [1.0, 1.3, 0.1], dtype).numel()), [3, 4]);
        assert_eq!(spaced("arange", [0.0, 0.3, 0.1], "f32").numel(), 3);
        assert_eq!(spaced("linspace", [0.5, 7.9, 4.0], "i64"), integers(&[0, 2, 4, 7]));
    }

    #[test]
    fn a_mean_loss_whose_labels_weigh_nothing_is_the_sum() {
        let x = floats(&[1.0, 2.0, 3.0, 1.0, 2.0, 3.0]).reshape(&[2, 3]);
        let mean = |operands: &[Tensor]| applied("nll_loss", json!({"reduction": "mean", "ignore_index": 1}), operands);
        assert_close(&mean(&[x.clone(), integers(&[0, 2])]), &[-2.0], 0.0);
        assert_close(&mean(&[x.clone(), integers(&[1, 1])]), &[0.0], 0.0);
        assert_close(&mean(&[x, integers(&[0, 2]), floats(&[1.0, 0.0, -1.0])]), &[2.0], 0.0);
    }

    #[test]
    fn an_average_counts_its_overhang_up_to_the_near_padding() {
        let pooled = |pads: [i64; 2]| {
            let attributes = json!({
                "kernel_size": [1, 4], "strides": [1, 3], "paddings": [0, 0, pads[0], pads[1]], "ceil_mode": true,
                "exclusive": false, "pooling_type": "avg", "global_pooling": false, "adaptive": false,
                "data_format": "NCHW",
            });
            applied("pool2d", attributes, &[floats(&[1.0; 4]).reshape(&[1, 1, 1, 4])])
        };
        assert_close(&pooled([2, 0]), &[0.5, 0.75], 0.0);
        assert_close(&pooled([0, 2]), &[1.0, 1.0], 0.0);
    }

    #[test]
    fn squeeze_without_axes_needs_the_sizes_that_may_be_1() {
        let squeeze = |shape: &[i64], sizes: Sizes| {
            let no_axes = typed(op("full_int_array", &[], json!({"value": []}), &[0]), "i64");
            let ops = vec![input("x", shape), no_axes, op("squeeze", &[1, 2], json!({}), &[])];
            load_with(ops, &ReadOptions { sizes, ..Default::default() })
                .map(|program| program.outputs()[0].1.to_string())
        };
        assert_eq!(squeeze(&[1, 3], Sizes::default()).unwrap(), "f32[3]");
        assert!(squeeze(&[-1, 3], Sizes::default()).unwrap_err().to_string().contains("fix the size of x_0"));
        let with_rows = |rows| squeeze(&[-1, 3], Sizes::default().dim("x_0", rows)).unwrap();
        assert_eq!([1, 2].map(with_rows), ["f32[3]", "f32[2, 3]"]);
    }

    #[test]
    fn an_f64_literal_keeps_its_last_bit() {
        let mut random = fastrand::Rng::with_seed(0);
        let values: Vec<f64> = (0..200).map(|_| random.f64() * 1e3).collect();
        let literal = typed(op("assign_value", &[], json!({"shape": [200], "values": values}), &[200]), "f64");
        assert_eq!(run(vec![literal], &[]).to_vec::<f64>(), values);
    }

    /// Paddle's CPU build has no kernel for it, so the values are from the formula.
    #[test]
    fn rms_norm_is_the_plain_op_of_paddle_3_3() {
        let operands = [floats(&[1.0, 7.0, 7.0, -1.0]).reshape(&[1, 2, 2]), floats(&[5.0, 5.0, 10.0, 10.0])];
        let y = applied("rms_norm", json!({"normalized_shape": [2, 2], "epsilon": 0.0}), &operands);
        assert_close(&y, &[1.0, 7.0, 14.0, -2.0], 1e-6);
    }

    #[test]
    fn the_sum_of_two_masks_is_their_union() {
        let masks = [[true, true, false], [true, false, false]].map(|mask| Tensor::new(&[3], mask.to_vec()));
        assert_eq!(applied("add", json!({}), &masks), masks[0]);
    }

    #[test]
    fn scatter_leaves_spare_rows_of_updates_unused() {
        let operands = [floats(&[9.0; 3]), integers(&[2, 2]), floats(&[1.0, 2.0, 4.0])];
        assert_close(&applied("scatter", json!({"overwrite": false}), &operands), &[9.0, 9.0, 3.0], 0.0);
    }

    #[test]
    fn round_leaves_integers_as_they_are() {
        let rounded = |x: Tensor, decimals: i32| applied("round", json!({"decimals": decimals}), &[x]);
        assert_eq!([-1, 2].map(|decimals| rounded(integers(&[15]), decimals)), [integers(&[15]), integers(&[15])]);
        assert_eq!(rounded(floats(&[15.0, 25.0]), -1), floats(&[20.0, 20.0]));
    }

    #[test]
    fn a_scalar_can_be_sorted() {
        let x = [Tensor::scalar(3f32)];
        assert_eq!(applied("argsort", json!({"axis": -1, "descending": false, "stable": false}), &x), x[0]);
        let top = op("topk", &[1, 2], json!({"axis": -1, "largest": true, "sorted": true}), &[]);
        assert_eq!(run(vec![input("x", &[]), number(1.0, "i32"), top], &x), x[0]);
    }

    #[test]
    fn one_hot_refuses_a_class_out_of_range() {
        let labels = typed(input("x", &[1]), "i64");
        let program = load(vec![labels, number(2.0, "i32"), op("one_hot", &[1, 2], json!({}), &[])]).unwrap();
        let row = |class| program.call(&[integers(&[class])], Default::default());
        assert_close(&row(1).unwrap()[0], &[0.0, 1.0], 0.0);
        for class in [-1, 2] {
            assert!(row(class).unwrap_err().to_string().contains("out of range"));
        }
    }

    #[test]
    fn softplus_in_f64_is_x_beyond_its_threshold() {
        let x = [Tensor::scalar(20.5f64)];
        assert_eq!(applied("softplus", json!({"beta": 1.0, "threshold": 20.0}), &x), x[0]);
    }

    #[test]
    fn mish_takes_softplus_for_x_beyond_its_threshold() {
        let y = applied("mish", json!({"lambda": 2.0}), &[counting(&[4])]);
        assert_close(&y, &[0.0, 0.865098357, 1.943958960, 2.985164165], 1e-6);
    }
}

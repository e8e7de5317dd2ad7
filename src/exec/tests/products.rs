//! Products with quantised weights, products that take turns with nests, and plans that layers share.

use fastrand::Rng;
use itertools::iproduct;

use super::{Case, SEED, backends};
use crate::exec::Executable;
use crate::exec::fold::Folder;
use crate::exec::row::Kernels;
use crate::ir::{Builder, Conv, ConvRole, Expr, Prim, Type, concat, einsum, select};
use crate::shape::Dim;
use crate::tensor::{DType, Tensor};

/// Whole numbers, so that every order of summing is exact.
fn whole(rng: &mut Rng, dtype: DType, shape: &[usize], range: std::ops::Range<i64>) -> Tensor {
    Tensor::from_scalars(dtype, shape, (0..shape.iter().product()).map(|_: usize| rng.i64(range.clone())))
}

/// `[columns, depth]`, from two codes to a byte or from one.
fn dequantised<'g>(builder: &'g Builder, rng: &mut Rng, [columns, blocks, block]: [usize; 3], form: usize) -> Expr<'g> {
    let codes = match form {
        0 | 1 | 4 => {
            let bytes = builder.constant(whole(rng, DType::U8, &[columns, blocks, block / 2, 1], 0..256));
            ((bytes >> builder.constant(Tensor::new(&[2], vec![0u8, 4]))) & 15).merge_axes(2..4)
        }
        2 => builder.constant(whole(rng, DType::U8, &[columns, blocks, block], 0..256)),
        _ => builder.constant(whole(rng, DType::I8, &[blocks, block, columns], -128..128)).move_axis(2, 0),
    };
    let levels = builder.constant(whole(rng, DType::F32, &[16], -9..9));
    let mut per_block = |name: &str, range| builder.weight(name, whole(rng, DType::F32, &[columns, blocks, 1], range));
    let centred = match form {
        0 => codes.cast(DType::F32) - 8.0,
        1 | 2 => codes.cast(DType::F32) - per_block("zeros", -3..16),
        3 => codes.cast(DType::F32),
        _ => levels.gather(codes.cast(DType::I64), 0, 0),
    };
    (centred * per_block("scales", -2..3)).merge_axes(1..3)
}

#[test]
fn quantised_weights_stay_codes() {
    let rng = &mut Rng::with_seed(SEED);
    for (form, rows, shape) in iproduct!(0..5, [1, 2, 7], [[270, 1, 16], [37, 5, 32], [9, 2, 520]]) {
        let builder = Builder::new();
        let weight = dequantised(&builder, rng, shape, form);
        let mut input = whole(rng, DType::F32, &[rows, shape[1] * shape[2]], -3..4).to_vec::<f32>();
        input[3] = if rows > 1 { f32::INFINITY } else { 1.0 };
        let input = Tensor::new(&[rows, shape[1] * shape[2]], input);
        let x = builder.input("x", Type::of(&input));
        let outputs = [einsum("mk,nk->mn", [x, weight]), einsum("nk,mk->nm", [weight, x])];
        let case = Case::new(&builder, vec![input], &outputs);
        let folder = Folder { graph: &case.graph, kernels: &Kernels::new(backends()[0]), threads: 1 };
        assert_eq!(folder.fold().unwrap().coded.len(), 2, "{}", case.listing());
        case.check_on(&backends(), 0.0);
    }
}

#[test]
fn a_row_keeps_its_small_elements_beside_large_ones() {
    const DEPTH: usize = 96;
    let rng = &mut Rng::with_seed(SEED);
    // Each column takes one element, so a loss cannot hide in a sum.
    let codes = (0..DEPTH * DEPTH).map(|at| 8 + u8::from(at % (DEPTH + 1) == 0)).collect();
    let codes = Tensor::new(&[DEPTH, DEPTH / 32, 32], codes);
    for (rows, exponents) in iproduct!([1, 3], [-3..3, -14..14, -150..128, -150..-120, 90..128]) {
        let builder = Builder::new();
        let scales = builder.weight("scales", Tensor::new(&[DEPTH, DEPTH / 32, 1], vec![1f32; DEPTH * DEPTH / 32]));
        let weight = ((builder.constant(codes.clone()).cast(DType::F32) - 8.0) * scales).merge_axes(1..3);
        let element = |_| libm::ldexpf(rng.f32() * 2.0 - 1.0, rng.i32(exponents.clone()));
        let input = Tensor::new(&[rows, DEPTH], (0..rows * DEPTH).map(element).collect());
        let y = einsum("mk,nk->mn", [builder.input("x", Type::of(&input)), weight]);
        // A row in fixed point is within 2^-20 of each element.
        Case::new(&builder, vec![input], &[y]).check_on(&backends(), 16.0);
    }
}

#[test]
fn weights_of_bytes_never_saturate() {
    let rng = &mut Rng::with_seed(SEED);
    let kinds = [(DType::U8, 0), (DType::I8, -128)];
    // Pairs of weights that add up to over 128 are absent, rare and common.
    for ((left, least), (right, lowest), spread, rows) in iproduct!(kinds, kinds, [64, 67, 128], [1, 3, 10]) {
        let builder = Builder::new();
        let mut weight =
            |shape: &[usize]| builder.constant(whole(rng, right, shape, lowest + 128 - spread..lowest + 128 + spread));
        let [matrix, filter] = [weight(&[2, 44, 70]), weight(&[20, 5, 3, 3])];
        let inputs =
            [&[2, rows, 44][..], &[1, 4, rows, 5]].map(|shape| whole(rng, left, shape, least + 250..least + 256));
        let [x, image] = [0, 1].map(|side| builder.input(format!("x{side}"), Type::of(&inputs[side])));
        let (strides, dilations) = ([1; 2][..].into(), [1; 2][..].into());
        let conv =
            Conv { role: ConvRole::Output, size: [4, rows].into(), strides, dilations, pads: [1, 1].into(), groups: 1 };
        let outputs = [x.wide_dot(matrix, [&[0], &[0]], [&[2], &[1]]), image.move_axis(3, 1).conv(filter, conv)];
        Case::new(&builder, inputs.into(), &outputs).check_on(&backends(), 0.0);
    }
}

#[test]
fn scaled_bytes_are_multiplied_as_bytes() {
    let rng = &mut Rng::with_seed(SEED);
    for (left, right, [pad, size, stride]) in
        iproduct!([DType::U8, DType::I8], [DType::U8, DType::I8], [[0, 3, 1], [1, 4, 2]])
    {
        let builder = Builder::new();
        let codes = whole(rng, left, &[2, 16, 5, 5], 0..100);
        let image = (builder.input("x", Type::of(&codes)).cast(DType::F32) - 7.0) * 0.5;
        let mut weight = |name: &str, shape: &[usize], axis: usize| {
            let codes = builder.constant(whole(rng, right, shape, 0..100)).cast(DType::F32);
            let zeros = builder.constant(whole(rng, right, &[shape[axis]], 0..9)).cast(DType::F32);
            let scales = builder.weight(name, whole(rng, DType::F32, &[shape[axis]], 1..4));
            (codes - zeros.broadcast_in(codes.shape(), &[axis])) * scales.broadcast_in(codes.shape(), &[axis])
        };
        let (strides, dilations) = ([stride; 2][..].into(), [1; 2][..].into());
        let conv = Conv {
            role: ConvRole::Output,
            size: [size; 2].into(),
            strides,
            dilations,
            pads: [pad; 2].into(),
            groups: 1,
        };
        let outputs = [
            image.conv(weight("filter", &[33, 16, 3, 3], 0), conv),
            einsum("nchw,cm->nhwm", [image, weight("columns", &[16, 270], 1)]),
            einsum("nk,mk->nm", [image.flatten_around(1), weight("rows", &[20, 400], 0)]),
            // Its scales differ along the sum.
            einsum("nchw,cm->nhwm", [image, weight("depths", &[16, 270], 0)]),
        ];
        let case = Case::new(&builder, vec![codes], &outputs);
        let graph = Executable::new(case.graph.clone()).graph;
        let products = graph.nodes().iter().filter(|node| matches!(node.prim(), Some(Prim::Dot(_) | Prim::Conv(_))));
        assert_eq!(products.filter(|node| node.ty.dtype == DType::F32).count(), 1);
        case.check_on(&backends(), 0.0);
    }
}

#[test]
fn a_left_operand_whose_depths_lie_far_apart_is_copied() {
    let rng = &mut Rng::with_seed(SEED);
    for (dtype, [depth, rows, columns]) in iproduct!([DType::F32, DType::F64], [[33, 17, 270], [530, 26, 257]]) {
        let builder = Builder::new();
        let inputs = [rows, columns].map(|width| whole(rng, dtype, &[depth, width], -3..4));
        let [a, b] = [0, 1].map(|side| builder.input(format!("x{side}"), Type::of(&inputs[side])));
        let outputs = [a, a.reverse(&[1])].map(|a| einsum("km,kn->mn", [a, b]));
        Case::new(&builder, inputs.into(), &outputs).check_on(&backends(), 0.0);
    }
}

#[test]
fn any_number_of_rows_meets_panels_from_any_layout() {
    let rng = &mut Rng::with_seed(SEED);
    for (rows, [depth, columns]) in iproduct!(1..16, [[37, 70], [64, 3], [96, 7], [9, 288]]) {
        let builder = Builder::new();
        let inputs =
            [[rows, depth], [depth, columns], [columns, depth]].map(|shape| whole(rng, DType::F32, &shape, -3..4));
        let [a, b, transposed] = [0, 1, 2].map(|side| builder.input(format!("x{side}"), Type::of(&inputs[side])));
        let weight = builder.weight("w", inputs[1].clone());
        let outputs = [b, weight, transposed.transpose(&[1, 0]), b.reverse(&[1])].map(|b| einsum("mk,kn->mn", [a, b]));
        Case::new(&builder, inputs.into(), &outputs).check_on(&backends(), 0.0);
    }
}

#[test]
fn depthwise_filters_follow_the_layout_of_the_image() {
    let rng = &mut Rng::with_seed(SEED);
    for (groups, width, stride, is_last) in iproduct!([8, 19], [6, 35], [1, 2], [false, true]) {
        let image = if is_last { [2, 4, width, groups] } else { [2, groups, 4, width] };
        let inputs = [image, [groups, 1, 3, 3]].map(|shape| whole(rng, DType::F32, &shape, -3..4));
        let size = [4usize, width].map(|size| size.div_ceil(stride)).into();
        let (strides, dilations) = ([stride; 2][..].into(), [1; 2][..].into());
        let conv = Conv { role: ConvRole::Output, size, strides, dilations, pads: [1, 1].into(), groups };
        let case =
            Case::of(&inputs, |x| vec![if is_last { x[0].move_axis(3, 1) } else { x[0] }.conv(x[1], conv.clone())]);
        case.check_on(&backends(), 0.0);
    }
}

#[test]
fn a_weight_of_halves_meets_f32() {
    let rng = &mut Rng::with_seed(SEED);
    for (dtype, rows) in iproduct!([DType::F16, DType::BF16], [1, 9]) {
        let builder = Builder::new();
        let weight = builder.weight("w", whole(rng, dtype, &[70, 33], -99..99)).widened();
        let input = whole(rng, DType::F32, &[rows, 70], -99..99);
        let x = builder.input("x", Type::of(&input));
        let outputs = [einsum("mk,kn->mn", [x, weight]), einsum("kn,mk->nm", [weight, x]), weight + 1.0];
        Case::new(&builder, vec![input], &outputs).check_on(&backends(), 0.0);
    }
}

#[test]
fn a_weight_is_kept_in_halves_only_if_nothing_changes() {
    let rng = &mut Rng::with_seed(SEED);
    let tiny = |exponent| libm::ldexpf(1.0, exponent);
    let odd_ones = [
        1.0,
        1.0 + tiny(-10),
        1.0 + tiny(-11),
        1023.0 * tiny(-24),
        1023.0 * tiny(-25),
        65504.0,
        131008.0,
        f32::INFINITY,
    ];
    for (odd_one, rows) in iproduct!(odd_ones, [1, 3, 10]) {
        let mut elements = whole(rng, DType::F32, &[10, 300], -99..99).to_vec::<f32>();
        elements[299] = odd_one;
        let builder = Builder::new();
        let weight = builder.weight("w", Tensor::new(&[10, 300], elements));
        let input = Tensor::new(&[rows, 10], (0..rows * 10).map(|at| f32::from(at % 11 == 0)).collect());
        let y = einsum("mk,kn->mn", [builder.input("x", Type::of(&input)), weight]);
        Case::new(&builder, vec![input], &[y]).check_on(&backends(), 0.0);
    }
}

/// Attention and its gradient, in whole numbers.
fn through_scores<'g>(x: &[Expr<'g>]) -> Vec<Expr<'g>> {
    let [q, k, v, dy] = [x[0], x[1], x[2], x[3]];
    let scores = einsum("bqd,bkd->bqk", [q, k]);
    let weights = (scores - scores.max(&[2]).spread(scores.shape(), &[2]) + 3.0).maximum(0.0);
    let d_scores = select(weights.gt(0.0), einsum("bqd,bkd->bqk", [dy, v]), 0.0);
    vec![
        einsum("bqk,bkd->bqd", [weights, v]),
        einsum("bqk,bkd->bqd", [d_scores, k]),
        einsum("bqk,bqd->bkd", [d_scores, q]),
        einsum("bqd,bqk->bdk", [dy, weights]),
    ]
}

#[test]
fn products_take_turns_with_nests() {
    let rng = &mut Rng::with_seed(SEED);
    for [batch, queries, keys, width] in [[1, 250, 70, 9], [3, 101, 90, 9], [5, 40, 41, 9], [2, 64, 128, 3]] {
        let inputs = [queries, keys, keys, queries].map(|len| whole(rng, DType::F32, &[batch, len, width], -2..3));
        Case::of(&inputs, through_scores).check_on(&backends(), 0.0);
    }
}

#[test]
fn scores_are_never_whole() {
    let inputs = [(); 4].map(|()| Tensor::new(&[1, 1 << 16, 16], vec![0f32; 1 << 20]));
    let case = Case::of(&inputs, through_scores);
    let crate::exec::Code::Straight(segment) = Executable::new(case.graph).code else { panic!("it has one part") };
    let situation = crate::exec::Situation { bindings: Default::default(), masks_padding: false };
    // They would be 16 GiB.
    assert!(segment.plan(&situation, 1).unwrap().bytes() < 1 << 28);
}

#[test]
fn layers_share_the_plans_of_a_growing_size_and_keep_their_names() {
    let rng = &mut Rng::with_seed(SEED);
    let builder = Builder::new();
    let mut x = builder.input("x", Type::new(DType::F32, [1, 4]));
    let past = builder.input("past", Type::new(DType::F32, [Dim::named("n"), 4.into()]));
    let picks = builder.input("picks", Type::new(DType::I64, [5]));
    for layer in 0..5 {
        builder.begin(format!("layer{layer}"), "Layer");
        let weight = builder
            .weight(format!("w{layer}"), Tensor::new(&[4, 4], (0..16).map(|at| (at % 5 == 0) as u8 as f32).collect()));
        let pick = (picks.narrow(0, layer, 1).cast(DType::F32) + x.sum(&[1]) * 0.0).cast(DType::I64);
        let pick = einsum(
            "a,ab->b",
            [pick.cast(DType::F32), builder.weight(format!("one{layer}"), Tensor::new(&[1, 1], vec![1f32]))],
        );
        x = concat(&[past, einsum("mk,kn->mn", [x, weight]) + 1.0], 0).gather(pick.cast(DType::I64), 0, 0);
    }
    let executable = Executable::new(Case::new(&builder, vec![], &[x]).graph);
    let mut run = |length: usize, picks: [i64; 5]| {
        let past = whole(rng, DType::F32, &[length, 4], 7..8);
        executable.run(&[Tensor::new(&[1, 4], vec![0f32; 4]), past, Tensor::new(&[5], picks.to_vec())], SEED, None)
    };
    assert_eq!(run(2, [2; 5]).unwrap()[0].as_slice::<f32>(), [5.0; 4]);
    assert_eq!(run(3, [3, 3, 0, 3, 3]).unwrap()[0].as_slice::<f32>(), [9.0; 4]);
    assert!(run(3, [3, 3, 3, 4, 3]).unwrap_err().to_string().contains("layer3"));
}

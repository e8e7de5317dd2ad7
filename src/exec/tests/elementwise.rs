//! Every elementwise primitive and every reduction on every dtype, at special values and across the whole range.

use fastrand::Rng;
use itertools::iproduct;

use super::{Case, SEED, backends};
use crate::ir::{Binary, Bitwise, Compare, Prim, Reduce, Scan, Unary, select};
use crate::tensor::{DType, Scalar, Tensor};

fn special(dtype: DType) -> Vec<Scalar> {
    let floats = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 88.7, 104.0, 709.7, 65504.0, 3e9, 9.3e18, 3.4e38, 1.7e308];
    let floats = floats.into_iter().chain([1e-7, 1e-40, 1.4e-45, 5e-324, f64::INFINITY, f64::NAN]);
    let integers = [0, 1, 2, 7, 63, 64, 127, 128, 255, 32768, 1 << 31, (1 << 53) + 1, i64::MAX.into(), 1 << 63];
    match dtype.is_float() {
        true => floats.flat_map(|x| [x, -x]).map(Scalar::Float).collect(),
        false => integers.into_iter().flat_map(|x| [x, -x]).map(Scalar::Int).collect(),
    }
}

/// Every pair of special values, and then as many random ones of all magnitudes.
fn pairs(dtype: DType) -> [Tensor; 2] {
    let rng = &mut Rng::with_seed(SEED);
    let special = special(dtype);
    let mut random = || {
        let reach = [1, 4, 10, 40, 1100][rng.usize(..5)];
        Scalar::Float(libm::ldexp(rng.f64() * 2.0 - 1.0, rng.i32(-reach..=reach)))
    };
    let mut pairs: Vec<_> = iproduct!(&special, &special).map(|(&a, &b)| [a, b]).collect();
    pairs.extend((0..pairs.len() + 1).map(|_| [random(), random()]));
    [0, 1].map(|side| Tensor::from_scalars(dtype, &[pairs.len()], pairs.iter().map(|pair| pair[side])))
}

fn case(prim: &Prim, inputs: &[Tensor]) -> Case {
    Case::of(inputs, |x| vec![x[0].builder().apply(prim.clone(), x)])
}

#[test]
fn unary_primitives_are_within_four_ulps_and_keep_the_sign_of_zero() {
    for (&op, dtype) in iproduct!(Unary::ALL, DType::ALL).filter(|(op, dtype)| Prim::Unary(**op).accepts(*dtype)) {
        let is_exact = matches!(op, Unary::Neg | Unary::Abs | Unary::Sign | Unary::Floor | Unary::Round | Unary::Sqrt);
        case(&Prim::Unary(op), &pairs(dtype)[..1]).check_on(&backends(), if is_exact { 0.0 } else { 4.0 });
        let zeros = case(&Prim::Unary(op), &[Tensor::from_scalars(dtype, &[2], [0.0, -0.0])]);
        backends()
            .into_iter()
            .for_each(|backend| assert_eq!(zeros.run(backend), zeros.expected(), "{op:?} of {dtype}"));
    }
}

#[test]
fn binary_primitives_match() {
    let binary = Binary::ALL.iter().map(|&op| Prim::Binary(op));
    let prims = binary.chain(Compare::ALL.iter().map(|&op| Prim::Compare(op)));
    let prims: Vec<_> = prims.chain(Bitwise::ALL.iter().map(|&op| Prim::Bitwise(op))).collect();
    for (prim, dtype) in iproduct!(&prims, DType::ALL).filter(|(prim, dtype)| prim.accepts(*dtype)) {
        let ulps = match prim {
            Prim::Binary(Binary::Pow) => 1.0,
            Prim::Binary(Binary::Atan2) => 4.0,
            _ => 0.0,
        };
        case(prim, &pairs(dtype)).check_on(&backends(), ulps);
    }
}

#[test]
fn literal_operands_match() {
    for dtype in [DType::F16, DType::F32, DType::F64] {
        let literals = [0.0, 0.5, 1.0, 2.0, 3.0, -1.0, f64::NAN];
        let case = Case::of(&pairs(dtype)[..1], |x| {
            literals.into_iter().flat_map(|y| [x[0].pow(y), x[0].maximum(y), x[0].minimum(y), x[0] / y]).collect()
        });
        case.check_on(&backends(), 1.0);
    }
}

#[test]
fn casts_and_selects_match_between_all_dtypes() {
    for dtype in DType::ALL {
        let case = Case::of(&pairs(dtype), |x| {
            let chosen = |to| select(x[0].lt(x[1]), x[0].cast(to), x[1].cast(to));
            DType::ALL.into_iter().flat_map(|to| [x[0].cast(to), chosen(to)]).collect()
        });
        case.check_on(&backends(), 0.0);
    }
}

#[test]
fn extremes_and_orders_see_every_special_value() {
    let rng = &mut Rng::with_seed(SEED);
    for (dtype, len) in iproduct!(DType::ALL, [3, 21, 150]) {
        let special = special(dtype);
        // Rare enough that most rows have no NaN.
        let mut element =
            || if rng.usize(..len) < 3 { special[rng.usize(..special.len())] } else { Scalar::Int(rng.i128(-9..9)) };
        let x = Tensor::from_scalars(dtype, &[19, len], (0..19 * len).map(|_| element()));
        let case = Case::of(&[x], |x| {
            let extremes = iproduct!([Reduce::Max, Reduce::Min], 0..2).map(|(op, axis)| x[0].reduce(op, &[axis]));
            let orders = (0..2).filter(|_| dtype != DType::Bool);
            extremes
                .chain(orders.flat_map(|at| [x[0].argmax(at), x[0].argsort(at), x[0].scan(Scan::Max, at)]))
                .collect()
        });
        case.check_on(&backends(), 0.0);
    }
}

#[test]
fn strided_lines_of_any_dtype_end_anywhere() {
    let rng = &mut Rng::with_seed(SEED);
    for (dtype, len) in iproduct!(DType::ALL, [5, 8, 19, 30]) {
        let x = Tensor::from_scalars(dtype, &[2, 3 * len], (0..6 * len).map(|_| Scalar::Int(rng.i128(-99..99))));
        let case = Case::of(&[x], |x| {
            let spaced = [2, 3].map(|step| x[0].strided(1, step - 1, len, step));
            vec![spaced[0].eq(spaced[1]), spaced[0], spaced[1].reverse(&[1]), x[0].narrow(1, 1, len).cast(DType::F32)]
        });
        case.check_on(&backends(), 0.0);
    }
}

/// Every term is live until the last is computed, which is more than any registers hold.
#[test]
fn a_long_formula_may_hold_many_values() {
    let rng = &mut Rng::with_seed(SEED);
    for (dtype, len) in iproduct!([DType::F32, DType::F64, DType::I32], [13, 64, 1100]) {
        let inputs = [0, 1].map(|_| Tensor::from_scalars(dtype, &[3, len], (0..3 * len).map(|_| rng.i64(-4..5))));
        let case = Case::of(&inputs, |x| {
            let terms: Vec<_> = (2..13).map(|k| x[0] * k - x[1]).collect();
            let largest = terms.iter().fold(x[1], |largest, &term| largest.maximum(term));
            let y = terms.iter().rev().fold(x[0], |sum, &term| select(term.lt(largest), term - sum, sum));
            vec![y, y.sum(&[1]), (y * y).max(&[1]), y.sum(&[0])]
        });
        case.check_on(&backends(), 0.0);
    }
}

/// The JIT falls back to the interpreter in silence, so equal results alone would not show that it ran.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_jit_takes_the_float_maths_at_any_stride() {
    use crate::exec::row::{Access, Elementwise, Kernel, Kind, RowBuilder, RowOp, RowOperand, RowProgram};

    let backends = backends().into_iter().filter(|backend| backend.jit && !matches!(backend.arch, pulp::Arch::Scalar));
    let ops = [Unary::Exp, Unary::Expm1, Unary::Log1p, Unary::Tanh, Unary::Erf, Unary::Rsqrt, Unary::Sign];
    for (backend, op, &dtype, step) in iproduct!(backends, ops, &DType::ALL[9..], [1, -1, 2, 7]) {
        let mut builder = RowBuilder::default();
        let kind = Kind::of(dtype);
        let access = |operand, dtype| Access { operand, offset: 0, dtype };
        let x = builder.push(RowOp::Load(access(0, dtype)), kind, &[]);
        let y = builder.apply(Elementwise::Unary(op), dtype, &[x]);
        builder.push(RowOp::Store(access(1, dtype)), kind, &[y]);
        builder.push(RowOp::Accumulate(Reduce::Max, access(2, kind.dtype())), kind, &[y]);
        let operands = [step, step, 0].map(|step| RowOperand { lane: step * dtype.size() as isize, stream: false });
        let kernel = Kernel::new(&builder.finish(operands.into(), RowProgram::WIDE), backend);
        assert!(matches!(*kernel, Kernel::Compiled(_)), "{op:?} of {dtype} in steps of {step} on {backend:?}");
    }
}

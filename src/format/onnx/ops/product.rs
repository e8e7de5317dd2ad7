//! Matrix products and determinants.

use super::attributes::{Flag, Required, Spelt};
use super::node::one;
use super::table::Table;
use crate::decomp::linalg::det::Det;
use crate::decomp::linalg::einsum::Einsum;
use crate::decomp::linalg::matmul::{Gemm, GroupedMatMul, matmul};
use crate::tensor::DType;

attributes! {
    Det {}
    Einsum { equation: "equation" as Required }
    Gemm { alpha: "alpha", beta: "beta", transpose_a: "transA" as Flag, transpose_b: "transB" as Flag }
    GroupedMatMul { transpose: "transB" as Flag }
}

pub fn declare(ops: &mut Table) {
    ops.alike::<Det>("Det");
    ops.op("Einsum", |n| n.call(Einsum::read(n)?))
        .writes(|op: &Einsum, call| call.finish(call.standard_of(op).since_if(call.x().dtype() == DType::BF16, 28)));
    ops.op("Gemm", |n| n.call(Gemm::read(n)?))
        .writes(|op: &Gemm, call| call.finish(call.standard_of(op).since_if(call.x().rank() != 2, 29)));
    ops.alike::<GroupedMatMul>("GroupedMatMul").since(29);
    ops.op("MatMul", |n| one(matmul(n.x()?, n.input(1)?)?));
}

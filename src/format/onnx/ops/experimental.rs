//! The ops that were experimental until opset 10 removed them. They mean what they do in ONNX Runtime.

use super::attributes::{Required, Spelt};
use super::node::{Node, one};
use super::shape;
use super::table::Table;
use crate::decomp::activation::{ScaledSoftplus, ScaledTanh};
use crate::error::{Result, bail, ensure};
use crate::ir::Values;
use crate::tensor::Tensor;

attributes! {
    ScaledSoftplus { alpha: "alpha" as Required, beta: "beta" as Required }
    ScaledTanh { alpha: "alpha" as Required, beta: "beta" as Required }
}

pub fn declare(ops: &mut Table) {
    let mut op = |name, rule| _ = ops.op(name, rule).until(10);
    op("Affine", |n| one(n.x()? * n.or("alpha", 1.0)? + n.or("beta", 0.0)?));
    op("Crop", crop);
    op("DynamicSlice", |n| shape::slice(n, 0));
    op("ImageScaler", image_scaler);
    op("ParametricSoftplus", |n| n.call(ScaledSoftplus::read(n)?));
    op("Scale", |n| one(n.x()? * n.or("scale", 1.0)?));
    op("ScaledTanh", |n| n.call(ScaledTanh::read(n)?));
}

fn image_scaler<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    let bias: Vec<f64> = n.required("bias")?;
    let bias = n.builder.constant(Tensor::from_scalars(x.dtype(), &[bias.len()], bias));
    one(x * n.or("scale", 1.0)? + bias.broadcast_in(x.shape(), &[1]))
}

/// `scale` is the height and the width that remain. Without it, all within the border does.
fn crop<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let x = n.x()?;
    ensure!(x.rank() == 4, "x must be [N, C, H, W], but it is {}", x.ty());
    let [left, top, right, bottom] = n.required::<Vec<usize>>("border")?[..] else {
        bail!("border must have 4 entries")
    };
    let [height, width] = match n.list::<usize>("scale")?[..] {
        [] => [x.dim(2) - top - bottom, x.dim(3) - left - right],
        [height, width] => [height.into(), width.into()],
        _ => bail!("scale must have 2 entries"),
    };
    one(x.narrow(2, top, height).narrow(3, left, width))
}

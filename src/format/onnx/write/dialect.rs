//! The ops whose spelling depends on the opset, or for which a target may have only a neighbour.

use super::net::{Handle, Net};
use super::sizes::SizeVectors;
use crate::ir::Type;
use crate::shape::{Dim, Shape};
use crate::tensor::{DType, Tensor};

impl Net<'_> {
    /// Whether the target has an op type.
    pub fn has(&self, op: &str) -> bool {
        self.target.ops.is_none() || self.target.lists(op)
    }

    /// `x` in the shape that a vector holds. Before opset 14, a size of 0 there means "as before".
    pub fn reshape_by(&self, x: Handle, sizes: Handle, ty: Type) -> Handle {
        let literally = [("allowzero", 1.into())];
        self.op("Reshape", &[x, sizes], if self.opset >= 14 { &literally } else { &[] }, ty)
    }

    /// An op that takes its axes as an operand from opset `since`, and as an attribute before.
    pub fn with_axes(&self, op: &'static str, since: i64, x: Handle, axes: &[usize], ty: Type) -> Handle {
        let dropping = op.starts_with("Reduce").then(|| ("keepdims", 0.into()));
        if self.opset < since {
            return self.op(op, &[x], &dropping.into_iter().chain([("axes", axes.into())]).collect::<Vec<_>>(), ty);
        }
        let axes = self.constant(Tensor::new(&[axes.len()], axes.iter().map(|&axis| axis as i64).collect()));
        self.op(op, &[x, axes], dropping.as_slice(), ty)
    }

    /// A new tensor with the same elements.
    pub fn copy(&self, x: Handle) -> Handle {
        match x.ty.shape.known() {
            _ if self.has("Identity") => self.unshared("Identity", &[x], &[], x.ty),
            Some(sizes) if !self.has("Cast") && !sizes.contains(&0) => {
                let sizes = self.constant(Tensor::new(&[sizes.len()], sizes.iter().map(|&size| size as i64).collect()));
                self.unshared("Reshape", &[x, sizes], &[], x.ty)
            }
            _ => self.unshared("Cast", &[x], &[("to", x.ty.dtype.into())], x.ty),
        }
    }
}

impl SizeVectors<'_> {
    /// `x` in another shape. It builds no dynamic shape where only axes of size 1 differ.
    pub fn reshape(&self, x: Handle, shape: Shape) -> Handle {
        let net = self.net;
        let ty = Type { shape, ..x.ty };
        if shape == x.ty.shape {
            x
        } else if let Some(axes) = added_units(x.ty.shape, shape).filter(|_| net.has("Unsqueeze")) {
            net.with_axes("Unsqueeze", 13, x, &axes, ty)
        } else if let Some(axes) = added_units(shape, x.ty.shape).filter(|_| net.has("Squeeze")) {
            net.with_axes("Squeeze", 13, x, &axes, ty)
        } else {
            net.reshape_by(x, self.of(shape), ty)
        }
    }

    /// `x`, broadcast to a shape.
    pub fn expand(&self, x: Handle, shape: Shape) -> Handle {
        let net = self.net;
        let dtype = x.ty.dtype;
        let by_ones = shape.known().filter(|_| !net.has("Expand") && net.has("Mul"));
        // No node of the graph stands for this op, so no rule can see that ONNX Runtime has none for these dtypes.
        let needs_f32 = dtype == DType::BF16 || by_ones.is_some() && dtype.size() < 4;
        let x = if needs_f32 { net.cast(x, DType::F32) } else { x };
        let Some(sizes) = by_ones else {
            return net.cast(net.op("Expand", &[x, self.of(shape)], &[], Type { shape, ..x.ty }), dtype);
        };
        let repeated = (0..sizes.len()).fold(x, |x, axis| {
            let along = (axis..sizes.len()).map(|at| if at == axis { sizes[axis] } else { 1 }).collect::<Vec<_>>();
            let grown = x.ty.shape.broadcast(along[..].into()).expect("it broadcasts to the whole shape");
            let ones = || net.constant(Tensor::from_scalars(x.ty.dtype, &along, vec![1; sizes[axis]]));
            if grown == x.ty.shape { x } else { net.op("Mul", &[x, ones()], &[], Type { shape: grown, ..x.ty }) }
        });
        net.cast(repeated, dtype)
    }
}

/// The axes of size 1 that turn one shape into the other, if that is all that differs.
fn added_units(from: Shape, to: Shape) -> Option<Vec<usize>> {
    let mut rest = from.iter().peekable();
    let added: Vec<_> = (0..to.rank()).filter(|&axis| rest.next_if_eq(&&to[axis]).is_none()).collect();
    (rest.next().is_none() && added.iter().all(|&axis| to[axis] == Dim::ONE)).then_some(added)
}

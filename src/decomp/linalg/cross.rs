//! The cross product. Its default axis may depend on dynamic sizes, and is then chosen by arithmetic on them.

use crate::decomp::Fused;
use crate::error::{Result, ensure, error};
use crate::fused::cross as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values, concat};
use crate::shape::{Dim, Guard, Shape, resolve_axis};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// `out[i] = x[i + 1] y[i + 2] - x[i + 2] y[i + 1]` along `axis`, which has size 3, with indices mod 3. The operands
    /// have one shape. Without `axis`, it is the first axis that has size 3 when the graph runs.
    pub struct Cross: "cross"("x", "y") { axis: Option<i64> = None }
}

impl Cross {
    /// A shape for the same elements, and its axis that holds the components.
    fn layout(&self, args: Args) -> Result<(Shape, usize)> {
        // The operands have one shape, so a size that either of them knows is known.
        let x = args.get("x").ty();
        let y = args.get("y").shape();
        let shape: Shape = x
            .shape
            .iter()
            .zip(y.dims())
            .map(|(a, b)| if a.known().is_none() && b.known().is_some() { b } else { a })
            .collect();
        let mut candidates: Vec<_> = match self.axis {
            Some(axis) => vec![resolve_axis(axis, shape.rank())?],
            None => (0..shape.rank()).filter(|&axis| shape[axis].equals(3) != Some(false)).collect(),
        };
        candidates.truncate(candidates.iter().position(|&axis| shape[axis] == 3).map_or(usize::MAX, |sure| sure + 1));
        let differs = |axis: usize| (shape[axis] - 3).maximum(-shape[axis] + 3).minimum(1);
        let cause = || match self.axis {
            Some(axis) => format!("axis {axis} of {x} must have size 3"),
            None => format!("{x} has no axis of size 3"),
        };
        let (&last, earlier) = candidates.split_last().ok_or_else(|| error!("{}", cause()))?;
        if earlier.is_empty() {
            args.builder().require(Guard::Equal(shape[last], 3.into()), cause)?;
            return Ok((shape.with(last, 3), last));
        }
        args.builder()
            .require(Guard::Equal(candidates.iter().map(|&axis| differs(axis)).product(), Dim::ZERO), cause)?;
        let after = |axis: usize| Shape::from(&shape[axis + 1..]).numel();
        let stride = earlier.iter().rfold(after(last), |later, &axis| differs(axis).choose(later, after(axis)));
        Ok(([shape.numel() / (stride * 3).maximum(1), 3.into(), stride].into(), 1))
    }
}

/// `a × b` in a layout, with the type of `like`.
pub(super) fn cross<'g>(a: Expr<'g>, b: Expr<'g>, (shape, axis): (Shape, usize), like: Expr<'g>) -> Expr<'g> {
    let [a, b] = [a, b].map(|vectors| [0, 1, 2].map(|i| vectors.widened().reshape(shape).narrow(axis, i, 1)));
    let components = [(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i]);
    concat(&components, axis).reshape(like.shape()).cast_like(like)
}

impl Composite for Cross {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let y = args.get("y");
        let alike = x.dtype() == y.dtype() && x.dtype() != DType::Bool;
        ensure!(alike, "x and y must hold numbers of one dtype, but they are {} and {}", x.ty(), y.ty());
        let y = y.assume_shape(x.shape());
        Ok(values![cross(x, y, self.layout(args)?, x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let y = args[1].as_ref()?;
        let axis = match self.axis {
            Some(axis) => resolve_axis(axis, x.shape().len()).ok()?,
            None => x.shape().iter().position(|&size| size == 3)?,
        };
        Some(Ok(vec![kernel::cross(x, y, axis)]))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 3], f32[2, 3]",
            "f32[n, 3], f32[n, 3]",
            "f16[3, 3, l], f16[3, 3, l]; axis=-2",
            "i64[3] in -9..9, i64[3] in -9..9",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:cross"]
    }
}

impl Gradient for Cross {
    fn pull_back<'g>(&self, Pullback { args, cotangents, .. }: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let x = args.get("x");
        let y = args.get("y");
        let layout = self.layout(args).expect("the call was checked");
        vec![cotangents[0].map(|g| cross(y, g, layout, x)), cotangents[0].map(|g| cross(g, x, layout, y))]
    }
}

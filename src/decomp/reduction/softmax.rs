//! The softmax family. Each row is shifted by its largest element, so no `exp` overflows and -inf gets the weight 0.

use crate::decomp::{Fused, sorted_axes};
use crate::error::Result;
use crate::fused::softmax as kernel;
use crate::ir::{Args, Composite, Expr, Gradient, Pullback, Values, select};
use crate::shape::{Axes, Dim, resolve_axis};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `exp(x) / Σ exp(x)` along `axis`.
    pub struct Softmax: "softmax"("x") { axis: i64 = -1 }

    /// `x - log(Σ exp(x))` along `axis`.
    pub struct LogSoftmax: "log_softmax"("x") { axis: i64 = -1 }

    /// 1 at the first largest element along `axis`, and 0 elsewhere.
    pub struct Hardmax: "hardmax"("x") { axis: i64 = -1 }

    /// `log(Σ exp(x))` over `axes`. A row of -inf gives -inf, with a gradient of 0.
    pub struct LogSumExp: "logsumexp"("x") { axes: Vec<i64> = vec![-1], keep_dims: bool = false }
}

/// The terms that every member of the family is made of. Values and gradients build them alike, so they are merged.
pub struct Exponentials<'g> {
    axes: Axes,
    /// What was taken from each row.
    pub shift: Expr<'g>,
    shifted: Expr<'g>,
    terms: Expr<'g>,
    /// The sum of each row's terms.
    pub total: Expr<'g>,
}

impl<'g> Exponentials<'g> {
    pub fn of(x: Expr<'g>, axes: &[usize]) -> Self {
        Self::shifted_by(x, x.max(axes), axes)
    }

    fn shifted_by(x: Expr<'g>, shift: Expr<'g>, axes: &[usize]) -> Self {
        let shifted = x - shift.spread(x.shape(), axes);
        let terms = shifted.exp();
        Self { axes: axes.into(), shift, shifted, terms, total: terms.sum(axes) }
    }

    fn spread(&self, per_row: Expr<'g>) -> Expr<'g> {
        per_row.spread(self.terms.shape(), &self.axes)
    }

    pub fn softmax(&self) -> Expr<'g> {
        self.terms / self.spread(self.total)
    }

    /// The softmax times one factor for each row.
    pub fn softmax_times(&self, factor: Expr<'g>) -> Expr<'g> {
        self.terms * self.spread(factor / self.total)
    }
}

/// The softmax of `x` along one axis, in its own dtype.
pub fn softmax(x: Expr, axis: usize) -> Expr {
    Exponentials::of(x, &[axis]).softmax()
}

/// `y (g - Σ g y)`.
pub fn softmax_gradient<'g>(y: Expr<'g>, g: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    y * (g - (g * y).sum(axes).spread(y.shape(), axes))
}

/// The one axis of a row. A 0-D tensor takes axis 0 or -1, and is a row by itself.
fn row_axes(axis: i64, rank: usize) -> Result<Axes> {
    Ok(if rank == 0 && matches!(axis, 0 | -1) { Axes::new() } else { Axes::from_elem(resolve_axis(axis, rank)?, 1) })
}

fn rows<'g>(args: Args<'_, 'g>, axis: i64) -> Result<Exponentials<'g>> {
    let x = args.float("x")?.widened();
    Ok(Exponentials::of(x, &row_axes(axis, x.rank())?))
}

fn fused_rows(args: &[Option<Tensor>], axis: i64, kernel: fn(&Tensor, &[usize]) -> Tensor) -> Fused {
    let x = args[0].as_ref()?;
    Some(row_axes(axis, x.shape().len()).map(|axes| vec![kernel(x, &axes)]))
}

const SAMPLES: &[&str] = &["f32[2, 5]", "f32[n, c, 3] in -60..60; axis=1", "f16[4, l]", "f64[]"];

impl Composite for Softmax {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        Ok(values![rows(args, self.axis)?.softmax().cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_rows(args, self.axis, kernel::softmax)
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        SAMPLES
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Softmax", "paddle:softmax"]
    }
}

impl Gradient for Softmax {
    fn pull_back<'g>(&self, call: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let x = call.args.get("x");
        let y = call.results[0];
        let axes = row_axes(self.axis, x.rank()).expect("the call was checked");
        // Near 1, a half result has too few digits left for the difference.
        let y = if y.dtype().is_half() { Exponentials::of(x.widened(), &axes).softmax() } else { y };
        vec![call.cotangents[0].map(|g| softmax_gradient(y, g.widened(), &axes).cast_like(g))]
    }
}

impl Composite for LogSoftmax {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let rows = rows(args, self.axis)?;
        Ok(values![(rows.shifted - rows.spread(rows.total.log())).cast_like(args.get("x"))])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_rows(args, self.axis, kernel::log_softmax)
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        SAMPLES
    }

    fn sources(&self) -> &[&str] {
        &["onnx:LogSoftmax", "paddle:log_softmax"]
    }
}

impl Gradient for LogSoftmax {
    fn pull_back<'g>(&self, call: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let rows = rows(call.args, self.axis).expect("the call was checked");
        vec![call.cotangents[0].map(|g| (g.widened() - rows.softmax_times(g.widened().sum(&rows.axes))).cast_like(g))]
    }
}

impl Composite for Hardmax {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.float("x")?;
        let [axis] = row_axes(self.axis, x.rank())?[..] else { return Ok(values![x.full_like(1.0)]) };
        // An empty row has no largest element, so it is padded to a length of 1.
        let filled = x.pad_axis(axis, 0, (Dim::ONE - x.dim(axis)).maximum(0), 0.0);
        let first = filled.argmax(axis).spread(x.shape(), &[axis]);
        Ok(values![args.builder().positions(x.shape(), axis).eq(first).cast_like(x)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        fused_rows(args, self.axis, kernel::hardmax)
    }

    fn samples(&self) -> &[&str] {
        SAMPLES
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Hardmax"]
    }
}

impl LogSumExp {
    /// The rows, and which of them sum to 0. Those are given the total 1, so that their gradient is 0 and not NaN.
    fn rows<'g>(&self, args: Args<'_, 'g>) -> Result<(Exponentials<'g>, Expr<'g>)> {
        let x = args.float("x")?.widened();
        let axes = sorted_axes(&self.axes, x.rank())?;
        let top = x.max(&axes);
        let rows = Exponentials::shifted_by(x, select(top.abs().lt(f64::INFINITY), top, 0.0), &axes);
        let empty = rows.total.eq(0.0);
        Ok((Exponentials { total: select(empty, 1.0, rows.total), ..rows }, empty))
    }
}

impl Composite for LogSumExp {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (rows, empty) = self.rows(args)?;
        let y = select(empty, f64::NEG_INFINITY, rows.total.log() + rows.shift).cast_like(args.get("x"));
        Ok(values![if self.keep_dims { y.unsqueeze(&rows.axes) } else { y }])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(sorted_axes(&self.axes, x.shape().len()).map(|axes| vec![kernel::log_sum_exp(x, &axes, self.keep_dims)]))
    }

    fn gradient(&self) -> Option<&dyn Gradient> {
        Some(self)
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 5]", "f32[n, 3, l] in -60..60; axes=[0, 2], keep_dims=true", "f16[n, 4]", "f64[3]; axes=[]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:ReduceLogSumExp", "paddle:logsumexp"]
    }
}

impl Gradient for LogSumExp {
    fn pull_back<'g>(&self, call: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>> {
        let (rows, _) = self.rows(call.args).expect("the call was checked");
        vec![call.cotangents[0].map(|g| rows.softmax_times(g.widened().reshape(rows.total.shape())).cast_like(g))]
    }
}

//! The determinant, by Gaussian elimination.

use crate::error::{Result, ensure, error};
use crate::ir::{Args, Composite, Expr, Type, Values, select};
use crate::shape::{Guard, Shape};
use crate::{composite, values};

/// The largest matrix whose elimination is unrolled.
const MAX_ORDER: i64 = 1024;

composite! {
    /// The determinant of each matrix in the last two axes, whose size must be known when it is lowered.
    pub struct Det: "det"("x") {}
}

/// Moves the chosen row or column of each matrix to the front, and says where that is an odd permutation.
fn bring_first<'g>(matrices: Expr<'g>, chosen: Expr<'g>, axis: usize) -> (Expr<'g>, Expr<'g>) {
    let lines = Shape::from(&matrices.shape()[..2]);
    let (position, line) = (chosen.builder().positions(lines, 1), chosen.spread(lines, &[1]));
    let swapped = select(position.eq(0), line, select(position.eq(line), 0, position));
    (matrices.gather(swapped, axis, 1), chosen.ne(0))
}

impl Composite for Det {
    fn infer(&self, args: Args) -> Result<Vec<Type>> {
        let x = args.float(0)?;
        let (batch, [rows, columns]) =
            x.shape().dims().split_last_chunk().ok_or_else(|| error!("x must hold matrices, but it is {}", x.ty()))?;
        args.builder().require(Guard::Equal(*rows, *columns), || format!("{} is not square", x.ty()))?;
        Ok(vec![Type::new(x.dtype(), batch)])
    }

    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let (x, result) = (args.get(0), self.infer(args)?[0]);
        let order = x.dim(x.rank() - 1).require_known("the order of a matrix")?;
        ensure!(order <= MAX_ORDER, "a matrix of order {order} is over the limit of {MAX_ORDER}");
        let mut rest = x.widened().reshape([result.shape.numel(), order.into(), order.into()]);
        let mut det = args.builder().full(Type::new(rest.dtype(), [result.shape.numel()]), 1.0);
        for size in (1..=order).rev() {
            // With the largest of all elements as the pivot, a pivot of 0 leaves only zeros, so the gradient is right
            // for a singular matrix too.
            let largest = rest.abs().flatten_around(1).argmax(1);
            let (swapped, odd_rows) = bring_first(rest, largest / size, 1);
            let (swapped, odd_columns) = bring_first(swapped, largest % size, 2);
            let (top, below) = (swapped.narrow(1, 0, 1), swapped.narrow(1, 1, size - 1));
            let pivot = top.narrow(2, 0, 1);
            det = select(odd_rows ^ odd_columns, -det, det) * pivot.flatten();
            let factors = below.narrow(2, 0, 1) / select(pivot.eq(0.0), 1.0, pivot);
            rest = below.narrow(2, 1, size - 1) - factors * top.narrow(2, 1, size - 1);
            args.builder().status()?;
        }
        Ok(values![det.reshape(result.shape).cast_like(x)])
    }

    fn samples(&self) -> &[&str] {
        &["f32[2, 2]", "f32[n, 3, 3]"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Det"]
    }
}

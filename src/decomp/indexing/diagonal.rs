//! Diagonals of matrices. An offset counts to the right of the main one.

use crate::decomp::Fused;
use crate::error::{Result, bail, ensure};
use crate::fused::indexing as kernel;
use crate::ir::{Args, Composite, Expr, Values, select};
use crate::shape::{Dim, Shape, other_axes, resolve_axes};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// A matrix with ones on the diagonal that is `offset` to the right of the main one, and zeros elsewhere.
    pub struct Eye: "eye"() {
        rows: Dim = Dim::ONE,
        columns: Dim = Dim::ONE,
        offset: i64 = 0,
        dtype: DType = DType::F32,
    }

    /// The square matrix that has the vector `x` on the diagonal `offset` to the right of the main one, and `padding`
    /// elsewhere. Of a matrix `x`, it is that diagonal.
    pub struct Diag: "diag"("x") { offset: i64 = 0, padding: f64 = 0.0 }

    /// The diagonal `offset` to the right of the main one, of the matrices that two `axes` span, as a new last axis.
    pub struct Diagonal: "diagonal"("x") { offset: i64 = 0, axes: Vec<i64> = vec![0, 1] }
}

/// The row and the column where a diagonal starts.
fn corner(offset: i64) -> [Dim; 2] {
    let offset = Dim::from(offset);
    [(-offset).maximum(0), offset.maximum(0)]
}

/// Whether each element of a matrix lies on a diagonal.
fn is_on_diagonal<'g>(args: Args<'_, 'g>, shape: Shape, offset: i64) -> Expr<'g> {
    let [row, column] = [0, 1].map(|axis| args.builder().positions(shape, axis));
    if offset == 0 { row.eq(column) } else { (row + offset).eq(column) }
}

impl Composite for Eye {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        Ok(values![is_on_diagonal(args, [self.rows, self.columns].into(), self.offset).cast(self.dtype)])
    }

    fn fused(&self, _args: &[Option<Tensor>], _seed: u64) -> Fused {
        let shape = Shape::from([self.rows, self.columns]).known()?;
        Some(Ok(vec![kernel::eye(&shape, self.offset, self.dtype)]))
    }

    fn samples(&self) -> &[&str] {
        &["; rows=3, columns=4, offset=1", "; rows=3, columns=2, offset=-1, dtype=i32"]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:EyeLike", "paddle:eye"]
    }
}

impl Composite for Diag {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        match x.rank() {
            0 | 1 => {
                let [below, above] = corner(self.offset);
                let by_column = x.flatten().pad_axis(0, above, below, 0);
                let shape = Shape::from([by_column.dim(0); 2]);
                Ok(values![select(is_on_diagonal(args, shape, self.offset), by_column, self.padding)])
            }
            2 => Ok(values![x.call(Diagonal { offset: self.offset, ..Diagonal::default() })]),
            _ => bail!("x must be a vector or a matrix, but it is {}", x.ty()),
        }
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        Some(Ok(vec![match x.shape().len() {
            2 => kernel::diagonal(x, [0, 1], self.offset),
            _ => kernel::diagonal_matrix(x, self.offset, self.padding),
        }]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[3]", "f32[n]; offset=-2, padding=7", "i32[2] in 1..9; offset=1", "f32[n, 4]; offset=1"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:diag"]
    }
}

impl Composite for Diagonal {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        let axes = resolve_axes(&self.axes, x.rank())?;
        ensure!(axes.len() == 2, "it needs two axes, not {:?}", self.axes);
        let [rows, columns] = [x.dim(axes[0]), x.dim(axes[1])];
        let [row, column] = corner(self.offset);
        let length = (rows - row).minimum(columns - column).maximum(0);
        // In a flat matrix, each step goes one row and one column on.
        let positions = args.builder().iota(length) * (columns + 1) + (row * columns + column);
        let order = [&other_axes(x.rank(), &axes)[..], &axes].concat();
        let last = x.rank() - 2;
        Ok(values![x.transpose(&order).merge_axes(last..x.rank()).gather(positions, last, 0)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let axes = resolve_axes(&self.axes, x.shape().len());
        Some(axes.map(|axes| vec![kernel::diagonal(x, [axes[0], axes[1]], self.offset)]))
    }

    fn samples(&self) -> &[&str] {
        &["f32[3, 4]; offset=2", "f32[3, n, 2, 4]; offset=-1, axes=[-1, 1]"]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:diagonal", "paddle:trace"]
    }
}

/// Zeros what lies below (for `upper`) or above the diagonal that is `offset` to the right of the main one.
pub fn triangle<'g>(x: Expr<'g>, offset: Expr<'g>, upper: bool) -> Result<Expr<'g>> {
    ensure!(x.rank() >= 2, "x must hold matrices, but it is {}", x.ty());
    let [row, column] = [2, 1].map(|from_end| x.builder().iota(x.dim(x.rank() - from_end)));
    let diagonal = column - row.unsqueeze(&[1]);
    Ok(select(if upper { diagonal.ge(offset) } else { diagonal.le(offset) }, x, 0))
}

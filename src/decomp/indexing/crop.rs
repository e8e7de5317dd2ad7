//! A window of a tensor. Its place and size may be symbols that are read from an input when the graph runs.

use itertools::izip;

use crate::decomp::Fused;
use crate::error::{Result, ensure};
use crate::fused::crop as kernel;
use crate::ir::{Args, Composite, Values};
use crate::shape::{Dim, Guard, Shape};
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// `x[offsets[i] : offsets[i] + shape[i]]` on every axis of `x`, whose rank is 1 to 6. A size of -1 runs to the
    /// end, as all do without `shape`. Without `offsets`, they are 0. f16 and bf16 are refused.
    pub struct Crop: "crop"("x") { shape: Option<Shape> = None, offsets: Option<Shape> = None }
}

impl Crop {
    /// The offsets and the sizes as they are given, one for each axis.
    fn window(&self, rank: usize) -> [Shape; 2] {
        [(self.offsets, 0), (self.shape, -1)].map(|(list, absent)| list.unwrap_or_else(|| vec![absent; rank].into()))
    }
}

impl Composite for Crop {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let x = args.get("x");
        ensure!((1..=6).contains(&x.rank()), "x must have rank 1 to 6, but it is {}", x.ty());
        ensure!(!x.dtype().is_half(), "x must not be a half tensor, but it is {}", x.ty());
        let [offsets, shape] = self.window(x.rank());
        let fits = offsets.len() == x.rank() && shape.len() == x.rank();
        ensure!(fits, "shape {shape} and offsets {offsets} must each have an entry for every axis of {}", x.ty());

        let mut sizes = Vec::new();
        for (axis, (&whole, &offset, &size)) in izip!(x.shape().dims(), offsets.dims(), shape.dims()).enumerate() {
            let require = |low: Dim, high: Dim, what: &str| {
                let cause = || format!("{what}: axis {axis} of {} has the offset {offset} and the size {size}", x.ty());
                args.builder().require(Guard::AtMost(low, high), cause)
            };
            require(Dim::ZERO, offset, "an offset is negative")?;
            require((-1).into(), size, "a size is below -1")?;
            require(offset + size.maximum(0), whole, "the window passes the end")?;
            sizes.push(match size {
                Dim::Known(-1) => whole - offset,
                _ if Dim::ZERO.surely_at_most(size) => size,
                // The second is the larger only where the size turns out to be -1.
                _ => size.maximum((offset - whole) * size),
            });
        }
        Ok(values![x.slice(offsets, sizes, &vec![1; x.rank()])])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let x = args[0].as_ref()?;
        let [offsets, shape] = self.window(x.shape().len());
        let sizes: Option<Vec<_>> = shape.iter().map(|size| Some(usize::try_from(size.known()?).ok())).collect();
        Some(Ok(vec![kernel::crop(x, &offsets.known()?, &sizes?)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[4, 5]; shape=[2, 3], offsets=[1, 2]",
            "f64[n, 5]; shape=[-1, 2], offsets=[1, 3]",
            "i32[n, 3, 4] in 0..99; shape=[n, 0, -1]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:crop"]
    }
}

//! The boxes and the scores that a YOLO detector's last layer encodes.

use crate::decomp::activation::Sigmoid;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::yolo as kernel;
use crate::ir::{Args, Composite, Expr, Values, select, stack};
use crate::shape::Dim;
use crate::tensor::Tensor;
use crate::{composite, values};

composite! {
    /// Decodes `x[N, anchors (5 + classes), H, W]` into boxes `[x1, y1, x2, y2]` on images of `sizes[N] = [height, width]`,
    /// and their scores. `anchors` lists widths and heights, for an input of `stride` pixels to a cell. Both results are 0
    /// where the confidence is below `threshold`. With `overlap_weight`, x starts with a predicted overlap for each anchor.
    pub struct YoloBox: "yolo_box"("x", "sizes") {
        anchors: Vec<i64> = vec![1, 1],
        classes: usize = 1,
        threshold: f64 = 0.0,
        stride: usize = 32,
        clip: bool = true,
        reach: f64 = 1.0,
        overlap_weight: Option<f64> = None,
    }
}

impl YoloBox {
    /// Where each box starts and ends along x (0) or y (1). `fields` is `[N, anchor, H, W, field]`.
    fn span<'g>(&self, fields: Expr<'g>, sizes: Expr<'g>, along: usize) -> [Expr<'g>; 2] {
        let builder = fields.builder();
        let cells = fields.dim(3 - along);
        let cell = builder.iota(cells).cast_like(fields).broadcast_in(fields.shape().without(&[4]), &[3 - along]);
        let pixels = sizes.at(1, 1 - along).cast_like(fields).unsqueeze(&[1, 2, 3]);
        let anchors = self.anchors.iter().skip(along).step_by(2).copied();
        let anchors = builder.constant(Tensor::from_scalars(fields.dtype(), &[anchors.len(), 1, 1], anchors));

        let within_cell = (fields.at(4, along).call(Sigmoid {}) - 0.5) * self.reach + 0.5;
        let centre = (cell + within_cell) * pixels / cells;
        let half = fields.at(4, 2 + along).exp() * anchors * pixels / (cells * self.stride * 2);
        let [start, end] = [centre - half, centre + half];
        let last = pixels - 1.0;
        if self.clip { [select(start.gt(0.0), start, 0.0), select(end.lt(last), end, last)] } else { [start, end] }
    }
}

impl Composite for YoloBox {
    /// Redmon and Farhadi, 2018, with the grid sensitivity and the IoU awareness of Long et al., 2020.
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let input = args.float("x")?;
        let sizes = args.get("sizes");
        ensure!(input.rank() == 4, "x must be [N, C, H, W], but it is {}", input.ty());
        ensure!(sizes.dtype().is_integer(), "the sizes must be integers, but they are {}", sizes.ty());
        ensure!(self.anchors.len().is_multiple_of(2), "each anchor needs a width and a height");
        let anchors = Dim::from(self.anchors.len() / 2);
        let per_anchor = Dim::from(self.classes) + 5;
        let overlaps = if self.overlap_weight.is_some() { anchors } else { Dim::ZERO };
        let x = input.assume_shape(input.shape().with(1, overlaps + anchors * per_anchor)).widened();
        let sizes = sizes.assume_shape([x.dim(0), 2.into()].into());
        let fields = x.narrow(1, overlaps, anchors * per_anchor).split_axis(1, &[anchors, per_anchor]).move_axis(2, 4);

        let objectness = fields.at(4, 4).call(Sigmoid {});
        let confidence = self.overlap_weight.map_or(objectness, |weight| {
            objectness.pow(1.0 - weight) * x.narrow(1, 0, anchors).call(Sigmoid {}).pow(weight)
        });
        let confidence = confidence.unsqueeze(&[4]);
        let [[left, right], [top, bottom]] = [0, 1].map(|along| self.span(fields, sizes, along));
        let scores = fields.narrow(4, 5, self.classes).call(Sigmoid {}) * confidence;
        let listed = |y: Expr<'g>| select(confidence.lt(self.threshold), 0.0, y).merge_axes(1..4).cast_like(input);
        Ok(values![listed(stack(&[left, top, right, bottom], 4)), listed(scores)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let Self { ref anchors, classes, threshold, stride, clip, reach, overlap_weight } = *self;
        let head = kernel::Head { anchors, classes, threshold, stride, clip, reach, overlap_weight };
        let arg = by_name(self, args);
        Some(Ok(kernel::yolo_box(arg("x")?, arg("sizes")?, &head).into()))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[1, 14, 2, 3], i32[1, 2] in 20..40; anchors=[3, 5, 8, 4], classes=2, threshold=0.4, stride=4",
            "f32[n, 7, h, 2], i32[n, 2] in 5..9; anchors=[9, 20], clip=false, reach=1.2, overlap_weight=0.3",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["paddle:yolo_box"]
    }
}

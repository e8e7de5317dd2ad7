//! Non-maximum suppression.
//!
//! The boxes above the score threshold are sorted into one row for each image and class that has any. A step of the loop
//! then takes the best box that is left in every row at once, so there are only as many steps as one row keeps boxes.

use crate::decomp::indexing::selection::true_positions;
use crate::decomp::{Fused, by_name};
use crate::error::{Result, ensure};
use crate::fused::suppression as kernel;
use crate::ir::{Args, Composite, Expr, Repeat, Scan, Type, Values, select, stack};
use crate::shape::{MAX_SIZE, Shape};
use crate::tensor::{DType, Tensor};
use crate::{composite, values};

composite! {
    /// For each image and class, takes `boxes[B, N, 4]` by falling `scores[B, C, N]`, and passes over a box whose
    /// intersection over union with a taken one is above `overlap`, or above 0. It takes at most `limit`, or none, and
    /// only scores above `least`. A box is two opposite corners, or with `centered` its centre and its sizes. Of equal
    /// scores the first comes first, and NaN is never taken. Each row of the result is an image, a class and a box.
    pub struct NonMaxSuppression: "non_max_suppression"("boxes", "scores", "limit?", "overlap?", "least?") {
        centered: bool = false,
    }
}

/// The candidates of each group, which is an image and a class, from the best.
struct Ranking<'g> {
    /// `[G]`: the image times the number of classes, plus the class.
    groups: Expr<'g>,
    /// `[G]`: how many places of each row are filled.
    counts: Expr<'g>,
    /// `[G, M]`: the boxes' numbers.
    boxes: Expr<'g>,
}

impl<'g> Ranking<'g> {
    fn new(scores: Expr<'g>, least: Option<Expr<'g>>) -> Self {
        let builder = scores.builder();
        let scores = scores.merge_axes(0..2);
        let qualifies = least.map_or_else(|| !scores.is_nan(), |least| scores.gt(least));
        let all_counts = qualifies.cast(DType::I64).sum(&[1]);
        let width = all_counts.max(&[0]).maximum(0).to_size("candidates");
        let groups = true_positions(all_counts.gt(0), "groups");
        let [scores, qualifies, counts] = [scores, qualifies, all_counts].map(|rows| rows.gather(groups, 0, 0));

        // All that do not qualify go to place 0, which is then cut off.
        let places = select(qualifies, qualifies.cast(DType::I64).scan(Scan::Sum, 1), 0);
        let blank = builder.full(Type::new(DType::I64, [groups.dim(0), width + 1]), 0);
        let boxes = blank.put_along(places, builder.positions(places.shape(), 1), 1, None).narrow(1, 1, width);
        let is_filled = builder.iota(width).lt(counts.unsqueeze(&[1]));
        let order = select(is_filled, -scores.take_along(boxes, 1), f64::INFINITY).argsort(1);
        Self { groups, counts, boxes: boxes.take_along(order, 1) }
    }
}

/// Boxes by their least and greatest coordinate on each of the two axes.
#[derive(Clone, Copy)]
struct Boxes<'g> {
    low: [Expr<'g>; 2],
    high: [Expr<'g>; 2],
}

impl<'g> Boxes<'g> {
    fn new([a, b, c, d]: [Expr<'g>; 4], centered: bool) -> Self {
        match centered {
            true => Self { low: [a - c / 2.0, b - d / 2.0], high: [a + c / 2.0, b + d / 2.0] },
            false => Self { low: [a.minimum(c), b.minimum(d)], high: [a.maximum(c), b.maximum(d)] },
        }
    }

    fn map(self, change: impl Fn(Expr<'g>) -> Expr<'g>) -> Self {
        Self { low: self.low.map(&change), high: self.high.map(&change) }
    }

    fn area(self) -> Expr<'g> {
        (self.high[0] - self.low[0]) * (self.high[1] - self.low[1])
    }

    fn overlaps(self, other: Self, threshold: Expr<'g>) -> Expr<'g> {
        let side = |axis: usize| self.high[axis].minimum(other.high[axis]) - self.low[axis].maximum(other.low[axis]);
        let shared = side(0).maximum(0.0) * side(1).maximum(0.0);
        shared.gt(0.0) & (shared / (self.area() + other.area() - shared)).gt(threshold)
    }
}

impl Composite for NonMaxSuppression {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let builder = args.builder();
        let boxes = args.float("boxes")?.widened();
        let scores = args.float("scores")?.widened();
        ensure!(scores.rank() == 3, "scores must be [B, C, N], but they are {}", scores.ty());
        let boxes = boxes.assume_shape([scores.dim(0), scores.dim(2), 4.into()].into());
        let number = |name: &str, dtype| args.optional(name).map(|x| x.reshape(Shape::scalar()).cast(dtype));
        let overlap = number("overlap", boxes.dtype()).unwrap_or(builder.scalar(boxes.dtype(), 0));
        let limit =
            number("limit", DType::I64).unwrap_or(builder.size(0)).maximum(0).minimum(MAX_SIZE).to_size("limit");

        let ranking = Ranking::new(scores, number("least", scores.dtype()));
        let classes = scores.dim(1).maximum(1);
        let width = ranking.boxes.dim(1);
        let rows = ranking.boxes + (ranking.groups / classes * scores.dim(2)).unsqueeze(&[1]);
        let coordinates = [0, 1, 2, 3].map(|column| boxes.at(2, column).flatten().gather(rows, 0, 0));
        let candidates = Boxes::new(coordinates, self.centered);

        // A box's rank is `width` less its place, or 0 once it is gone.
        let places = builder.iota(width);
        let ranks = select(places.lt(ranking.counts.unsqueeze(&[1])), (-places + width).cast(DType::I32), 0);
        let best_of = |ranks: Expr<'g>| ranks.max(&[1]).maximum(0);
        let state = |ranks: Expr<'g>| values![best_of(ranks).gt(0).max(&[0]), ranks, best_of(ranks)];
        let place_of = |rank: Expr<'g>| -rank.cast(DType::I64) + width;
        let repeat = Repeat { steps: Some(limit), conditional: true, carried: &state(ranks), ..Repeat::default() };
        let looped = builder.repeat(repeat, |step| {
            let ranks = step.carried[1];
            let best = step.carried[2].unsqueeze(&[1]);
            let taken = candidates.map(|coordinate| coordinate.take_along(place_of(best.maximum(1)), 1));
            let mut next = state(select(ranks.eq(best) | candidates.overlaps(taken, overlap), 0, ranks));
            next.push(step.carried[2]);
            Ok(next)
        })?;

        let taken = looped[3].transpose(&[1, 0]);
        let found = true_positions(taken.flatten().gt(0), "kept");
        let row = found / taken.dim(1).maximum(1);
        let group = ranking.groups.gather(row, 0, 0);
        let number = ranking.boxes.flatten().gather(row * width + place_of(taken.flatten().gather(found, 0, 0)), 0, 0);
        Ok(values![stack(&[group / classes, group % classes, number], 1)])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        let arg = by_name(self, args);
        let number = |name: &str| arg(name).map(|x| x.get(0).to_f64());
        let rule = kernel::Rule {
            limit: number("limit").unwrap_or(0.0) as usize,
            overlap: number("overlap").unwrap_or(0.0),
            least: number("least"),
            centered: self.centered,
        };
        Some(Ok(vec![kernel::non_max_suppression(arg("boxes")?, arg("scores")?, &rule)]))
    }

    fn samples(&self) -> &[&str] {
        &[
            "f32[2, 9, 4], f32[2, 3, 9], i64[1] in 3..6, f32[1] in 0..0.3, f32[1] in -1..1",
            "f32[b, n, 4] in 0..2, f32[b, c, n], i64[] in 8..9, f32[] in 0..0.2; centered=true",
            "f32[1, 5, 4], f32[1, 1, 5], i64[] in 5..6",
            "f32[1, 2, 4], f32[1, 1, 2]",
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:NonMaxSuppression", "paddle:nms"]
    }
}

//! Non-maximum suppression, one box at a time.

use itertools::{Itertools, iproduct};

use crate::tensor::{DType, Scalar, Tensor};

pub struct Rule {
    pub limit: usize,
    pub overlap: f64,
    pub least: Option<f64>,
    pub centered: bool,
}

/// The intersection over the union. It decides a comparison, so it is rounded step by step as the boxes' dtype rounds.
fn overlap(boxes: [&[f64]; 2], centered: bool, dtype: DType) -> f64 {
    let rounded = |number: f64| Scalar::from(number).cast(dtype).to_f64();
    let span = |of: &[f64], axis: usize| match (of[axis], of[axis + 2]) {
        (centre, size) if centered => (rounded(centre - size / 2.0), rounded(centre + size / 2.0)),
        (a, b) => (a.min(b), a.max(b)),
    };
    let area = |spans: [(f64, f64); 2]| rounded(spans.iter().map(|(from, to)| rounded(to - from).max(0.0)).product());
    let [a, b] = boxes.map(|of| [span(of, 0), span(of, 1)]);
    let shared = area([0, 1].map(|axis| (a[axis].0.max(b[axis].0), a[axis].1.min(b[axis].1))));
    let has_nan = boxes.concat().iter().any(|number| number.is_nan());
    if shared > 0.0 && !has_nan { rounded(shared / rounded(rounded(area(a) + area(b)) - shared)) } else { f64::NAN }
}

pub fn non_max_suppression(boxes: &Tensor, scores: &Tensor, rule: &Rule) -> Tensor {
    let [images, classes, count] = scores.shape()[..] else { unreachable!("the composite checks the rank") };
    let coordinates = boxes.to_vec::<f64>();
    let scores = scores.to_array::<f64>();
    let mut rows = Vec::new();
    for (image, class) in iproduct!(0..images, 0..classes) {
        let score = |number: usize| scores[[image, class, number]];
        let corners = |number: usize| &coordinates[4 * (image * count + number)..][..4];
        let qualifies = |&number: &usize| rule.least.map_or(!score(number).is_nan(), |least| score(number) > least);
        let ranked = (0..count).filter(qualifies).sorted_by(|&a, &b| (score(b) + 0.0).total_cmp(&(score(a) + 0.0)));
        let mut taken: Vec<usize> = Vec::new();
        for number in ranked {
            let covers = |&other: &usize| {
                overlap([corners(other), corners(number)], rule.centered, boxes.dtype().widened()) > rule.overlap
            };
            if taken.len() < rule.limit && !taken.iter().any(covers) {
                taken.push(number);
            }
        }
        rows.extend(taken.into_iter().flat_map(|number| [image, class, number].map(|entry| entry as i64)));
    }
    Tensor::new(&[rows.len() / 3, 3], rows)
}

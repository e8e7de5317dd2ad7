//! A YOLO detector's boxes and scores, one cell at a time.

use itertools::iproduct;

use crate::tensor::Tensor;

pub struct Head<'a> {
    pub anchors: &'a [i64],
    pub classes: usize,
    pub threshold: f64,
    pub stride: usize,
    pub clip: bool,
    pub reach: f64,
    pub overlap_weight: Option<f64>,
}

pub fn yolo_box(input: &Tensor, sizes: &Tensor, head: &Head) -> [Tensor; 2] {
    let [images, _, rows, columns] = input.shape()[..] else { unreachable!("the composite checks the rank") };
    let [x, sizes] = [input, sizes].map(Tensor::to_array::<f64>);
    let anchors = head.anchors.len() / 2;
    let first_field = if head.overlap_weight.is_some() { anchors } else { 0 };
    let logistic = |logit: f64| 1.0 / (1.0 + (-logit).exp());
    let mut boxes = Vec::new();
    let mut scores = Vec::new();
    for (image, anchor, row, column) in iproduct!(0..images, 0..anchors, 0..rows, 0..columns) {
        let field = |number: usize| x[[image, first_field + anchor * (5 + head.classes) + number, row, column]];
        let confidence = match head.overlap_weight {
            Some(weight) => {
                logistic(field(4)).powf(1.0 - weight) * logistic(x[[image, anchor, row, column]]).powf(weight)
            }
            None => logistic(field(4)),
        };
        let mut corners = [0.0; 4];
        for (along, cell, cells) in [(0, column, columns), (1, row, rows)] {
            let pixels = sizes[[image, 1 - along]];
            let centre = (cell as f64 + head.reach * logistic(field(along)) - (head.reach - 1.0) / 2.0) / cells as f64;
            let length = field(2 + along).exp() * head.anchors[2 * anchor + along] as f64 / cells as f64;
            let [start, end] = [-0.5, 0.5].map(|side| (centre + side * length / head.stride as f64) * pixels);
            corners[along] = if head.clip { start.max(0.0) } else { start };
            corners[2 + along] = if head.clip { end.min(pixels - 1.0) } else { end };
        }
        let unless_unsure = |value: f64| if confidence < head.threshold { 0.0 } else { value };
        boxes.extend(corners.map(unless_unsure));
        scores.extend((0..head.classes).map(|class| unless_unsure(confidence * logistic(field(5 + class)))));
    }
    let count = anchors * rows * columns;
    [(boxes, 4), (scores, head.classes)]
        .map(|(all, each)| Tensor::from_scalars(input.dtype(), &[images, count, each], all))
}

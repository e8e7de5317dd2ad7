//! Einstein summation, as one `dot` for each operand after the first.

use itertools::Itertools;

use crate::decomp::Fused;
use crate::error::{Result, ensure, error};
use crate::fused::einsum as kernel;
use crate::ir::{Args, Composite, Expr, Values};
use crate::shape::{Axes, Shape};
use crate::tensor::Tensor;
use crate::{composite, values};

/// Each contraction looks at all later operands, so the time is quadratic.
const MAX_OPERANDS: usize = 256;

composite! {
    /// NumPy's `einsum`. Operands are contracted from left to right, and an axis of size 1 broadcasts.
    pub struct Einsum: "einsum"("operands...") { equation: String = String::new() }
}

/// An axis of the equation. Those of an ellipsis count from its end, and sort before the letters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum AxisLabel {
    Ellipsis(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Labelled<'g> {
    value: Expr<'g>,
    labels: Vec<AxisLabel>,
}

/// The labels of one term. `ellipsis` is given the number of letters, and says how many axes `...` stands for.
fn labels(text: &str, ellipsis: impl FnOnce(usize) -> usize) -> Result<Vec<AxisLabel>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    let letters = [before, after.unwrap_or("")];
    ensure!(letters.concat().chars().all(|c| c.is_ascii_alphabetic()), "{text:?} is not letters with at most one ...");
    let hidden = after.map_or(0, |after| ellipsis(before.len() + after.len())) as isize;
    let [before, after] = letters.map(|letters| letters.chars().map(AxisLabel::Letter));
    Ok(before.chain((-hidden..0).map(AxisLabel::Ellipsis)).chain(after).collect())
}

impl<'g> Labelled<'g> {
    fn axis(&self, label: AxisLabel) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn axes(&self, labels: &[AxisLabel]) -> Axes {
        labels.iter().filter_map(|&label| self.axis(label)).collect()
    }

    /// Takes the diagonal of each pair of axes with one label.
    fn without_repeats(mut self) -> Result<Self> {
        while let Some(label) = self.labels.iter().copied().duplicates().next() {
            let pair: Axes = self.labels.iter().positions(|&own| own == label).take(2).collect();
            let size = self.value.dim(pair[0]);
            let last = self.value.rank() - 1;
            let square = self.value.assume_shape(self.value.shape().with(pair[1], size));
            let flat = square.move_axis(pair[1], last).move_axis(pair[0], last - 1).merge_axes(last - 1..last + 1);
            let builder = flat.builder();
            self.value = flat.gather(builder.iota(size) * (size + 1), last - 1, 0);
            self.labels.remove(pair[1]);
            self.labels[pair[0]..].rotate_left(1);
        }
        Ok(self)
    }

    /// Sums over every axis that is not needed.
    fn keeping(self, needed: impl Fn(AxisLabel) -> bool) -> Self {
        let (labels, summed): (Vec<_>, Vec<_>) = self.labels.iter().partition(|&&label| needed(label));
        Self { value: self.value.sum(&self.axes(&summed)), labels }
    }

    /// The product, summed over the shared axes that are not needed later.
    fn contract(self, other: Self, later: &[AxisLabel]) -> Result<Self> {
        let left = self.keeping(|label| later.contains(&label) || other.labels.contains(&label));
        let right = other.keeping(|label| later.contains(&label) || left.labels.contains(&label));
        let shared = left.labels.iter().copied().filter(|label| right.labels.contains(label)).collect_vec();
        let sizes =
            left.value.shape().pick(&left.axes(&shared)).broadcast(right.value.shape().pick(&right.axes(&shared)))?;
        let stretched = |term: &Self| {
            let stretch = |shape: Shape, (axis, &size)| shape.with(axis, size);
            term.value.broadcast_to(term.axes(&shared).into_iter().zip(sizes.dims()).fold(term.value.shape(), stretch))
        };
        let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|label| later.contains(label));
        let batch_axes = [left.axes(&batch), right.axes(&batch)];
        let summed_axes = [left.axes(&summed), right.axes(&summed)];
        let value = stretched(&left).dot(
            stretched(&right),
            [&batch_axes[0], &batch_axes[1]],
            [&summed_axes[0], &summed_axes[1]],
        );
        let free = left.labels.iter().chain(&right.labels).filter(|label| !shared.contains(label));
        Ok(Self { value, labels: batch.iter().chain(free).copied().collect() })
    }
}

impl Composite for Einsum {
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>> {
        let equation = self.equation.replace(' ', "");
        let (inputs, output) = equation.split_once("->").map_or((&equation[..], None), |(a, b)| (a, Some(b)));
        let texts = inputs.split(',').collect_vec();
        let operands = args.all().iter().flatten().collect_vec();
        ensure!(
            texts.len() == operands.len(),
            "{equation:?} does not have a term for each of {} operands",
            operands.len()
        );
        ensure!(operands.len() <= MAX_OPERANDS, "{} operands are over the limit of {MAX_OPERANDS}", operands.len());
        ensure!(operands.iter().map(|operand| operand.dtype()).all_equal(), "the operands must have one dtype");
        let term = |(text, operand): (&&str, &&Expr<'g>)| {
            let labels = labels(text, |letters| operand.rank().saturating_sub(letters))?;
            ensure!(labels.len() == operand.rank(), "{text:?} does not name the axes of {}", operand.ty());
            Ok(Labelled { value: operand.widened(), labels })
        };
        let terms: Vec<Labelled> = texts.iter().zip(&operands).map(term).collect::<Result<_>>()?;

        let counts = terms.iter().flat_map(|term| term.labels.iter().copied()).counts();
        let hidden = |label: &AxisLabel| matches!(label, AxisLabel::Ellipsis(_));
        let output = match output {
            Some(text) => labels(text, |_| counts.keys().filter(|label| hidden(label)).count())?,
            None => counts.keys().copied().filter(|label| hidden(label) || counts[label] == 1).sorted().collect(),
        };
        let valid = output.iter().all_unique() && output.iter().all(|label| counts.contains_key(label));
        ensure!(valid, "the result of {equation:?} repeats a letter, or has one that no operand has");

        let mut pending = terms.into_iter().map(Labelled::without_repeats).collect::<Result<Vec<_>>>()?.into_iter();
        let mut product = pending.next().ok_or_else(|| error!("it needs an operand"))?;
        while let Some(next) = pending.next() {
            let later = pending.as_slice().iter().flat_map(|term| &term.labels).chain(&output).copied().collect_vec();
            product = product.contract(next, &later)?;
        }
        let product = product.keeping(|label| output.contains(&label));
        Ok(values![product.value.transpose(&product.axes(&output)).cast_like(*operands[0])])
    }

    fn fused(&self, args: &[Option<Tensor>], _seed: u64) -> Fused {
        Some(Ok(vec![kernel::einsum(&self.equation, &args.iter().flatten().collect_vec())]))
    }

    fn samples(&self) -> &[&str] {
        &[
            r#"f32[2, 3, 4], f32[2, 4, 5]; equation="bij,bjk->bki""#,
            r#"f32[2, n, n], f32[1, n]; equation="...ii,...i""#,
            r#"i64[2, 3] in -9..9, i64[3, 1] in -9..9, i64[4] in -9..9; equation="ij,jk,k->i""#,
        ]
    }

    fn sources(&self) -> &[&str] {
        &["onnx:Einsum", "paddle:einsum"]
    }
}

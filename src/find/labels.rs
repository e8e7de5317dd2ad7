//! Names for the indices of a formula, so that layout ops vanish from it.
//!
//! An axis is a list of labels, slowest first, and one of size 1 has none. A transpose reorders the lists, a reshape cuts
//! them elsewhere, and a broadcast drops some.

use crate::shape::{Dim, Shape};

/// A part of an axis of the result, or of one that is summed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label {
    axis: usize,
    part: usize,
}

/// The labels of each axis of a value.
pub type View = Vec<Vec<Label>>;

/// Why a formula was not finished.
pub enum Stop {
    /// It has an op, or a reshape, that no formula can say.
    Unsupported,
    /// A label has been cut in two, so everything must be labelled again.
    Relabel,
    /// It depends on whether this atom, a step, is 0 or 1.
    Undecided(usize),
}

#[derive(Clone)]
pub struct Labels {
    /// The sizes of each axis's parts. The result's axes come first.
    parts: Vec<Vec<Dim>>,
    rank: usize,
}

impl Labels {
    pub fn new(result: Shape) -> Self {
        Self {
            parts: result.iter().map(|&size| Vec::from_iter((size != 1).then_some(size))).collect(),
            rank: result.rank(),
        }
    }

    pub fn of_result(&self) -> View {
        (0..self.rank).map(|axis| self.of_axis(axis)).collect()
    }

    pub fn is_of_result(&self, label: Label) -> bool {
        label.axis < self.rank
    }

    pub fn size(&self, labels: &[Label]) -> Dim {
        labels.iter().fold(Dim::ONE, |size, label| size * self.parts[label.axis][label.part])
    }

    pub fn sizes(&self) -> impl Iterator<Item = Dim> {
        self.parts.iter().flatten().copied()
    }

    fn of_axis(&self, axis: usize) -> Vec<Label> {
        (0..self.parts[axis].len()).map(|part| Label { axis, part }).collect()
    }

    /// Labels for an axis that is summed over. Two formulas that ask alike are answered alike.
    pub fn unused(&mut self, size: Dim, used: &[Label]) -> Vec<Label> {
        if size == 1 {
            return Vec::new();
        }
        let fits =
            |&axis: &usize| self.size(&self.of_axis(axis)) == size && used.iter().all(|label| label.axis != axis);
        let axis = (self.rank..self.parts.len()).find(fits).unwrap_or_else(|| {
            self.parts.push(vec![size]);
            self.parts.len() - 1
        });
        self.of_axis(axis)
    }

    /// The same labels, in order, as the axes of a shape.
    pub fn regroup(&mut self, labels: &[Label], shape: Shape) -> Result<View, Stop> {
        let divides = |part: Dim, whole: Dim| part != 0 && whole != 0 && whole / part * part == whole;
        let mut labels = labels.iter().copied();
        let mut view = View::new();
        for &size in shape.iter() {
            let mut axis = Vec::new();
            let mut rest = size;
            while rest != 1 {
                let label = labels.next().ok_or(Stop::Unsupported)?;
                let own = self.size(&[label]);
                if divides(own, rest) {
                    rest = rest / own;
                    axis.push(label);
                } else if divides(rest, own) {
                    self.parts[label.axis].splice(label.part..=label.part, [rest, own / rest]);
                    return Err(Stop::Relabel);
                } else {
                    return Err(Stop::Unsupported);
                }
            }
            view.push(axis);
        }
        if labels.next().is_none() { Ok(view) } else { Err(Stop::Unsupported) }
    }
}

//! Symbolic sizes, shapes made of them, and the guards that hold what cannot be proved.
//!
//! Sizes and shapes are interned: they are `Copy`, and compare in constant time.

mod bindings;
mod bounds;
mod dim;
mod display;
mod fraction;
mod guard;
mod recent;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Deref;

use internment::Intern;
use itertools::Itertools;
use smallvec::SmallVec;

pub use bindings::Bindings;
pub use dim::{Atom, Dim, Poly, Symbol, Term};
pub use display::Name;
pub use fraction::simplest_fraction;
pub use guard::Guard;

use self::recent::Recent;
use crate::error::{Result, ensure, error};
use crate::process::fork;

/// The largest size of an axis, and the most elements of a tensor.
pub const MAX_SIZE: i64 = 1 << 40;

/// The most axes of a tensor.
pub const MAX_RANK: usize = 32;

/// Positions of axes, counted from the first.
pub type Axes = SmallVec<[usize; 4]>;

/// The sizes of a tensor's axes, or any other short list of sizes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape(Intern<[Dim]>);

impl Shape {
    /// The shape with no axes.
    pub fn scalar() -> Self {
        Self::from(&[] as &[Dim])
    }

    fn intern(dims: &[Dim]) -> Self {
        thread_local!(static SHAPES: Recent<Shape> = const { Recent::new() });
        let make = || {
            let _fork = fork::postpone();
            Self(Intern::from(dims))
        };
        SHAPES.with(|shapes| shapes.get(dims, |shape| shape.dims() == dims, make))
    }

    /// The sizes, for as long as the caller likes.
    pub fn dims(self) -> &'static [Dim] {
        self.0.as_ref()
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.len()
    }

    /// The number of elements.
    pub fn numel(self) -> Dim {
        thread_local!(static COUNTS: Recent<(Shape, Dim)> = const { Recent::new() });
        COUNTS.with(|counts| counts.get(self, |&(shape, _)| shape == self, || (self, self.iter().copied().product())).1)
    }

    /// Whether every size is known.
    pub fn is_static(self) -> bool {
        self.iter().all(|dim| dim.known().is_some())
    }

    /// The sizes as numbers, if all are known and none is negative.
    pub fn known(self) -> Option<Vec<usize>> {
        self.iter().map(|dim| usize::try_from(dim.known()?).ok()).collect()
    }

    /// The sizes at these axes, in the order given.
    pub fn pick(self, axes: &[usize]) -> Self {
        axes.iter().map(|&axis| self[axis]).collect()
    }

    /// This shape without these axes.
    pub fn without(self, axes: &[usize]) -> Self {
        self.pick(&other_axes(self.rank(), axes))
    }

    /// This shape with another size at one axis.
    pub fn with(self, axis: usize, size: impl Into<Dim>) -> Self {
        self.splice(axis..axis + 1, &[size.into()])
    }

    /// This shape with other sizes in place of a run of axes.
    pub fn splice(self, axes: std::ops::Range<usize>, sizes: &[Dim]) -> Self {
        self[..axes.start].iter().chain(sizes).chain(&self[axes.end..]).collect()
    }

    /// The shape that two shapes broadcast to, aligned at their last axes. Broadcasting each to it adds the guards.
    pub fn broadcast(self, other: Self) -> Result<Self> {
        if self == other || other.is_empty() {
            return Ok(self);
        }
        let rank = self.rank().max(other.rank());
        let size = |shape: Self, axis: usize| (axis + shape.rank()).checked_sub(rank).map_or(Dim::ONE, |at| shape[at]);
        let joined = (0..rank).map(|axis| match (size(self, axis), size(other, axis)) {
            (Dim::Known(a), Dim::Known(b)) if a != b && a != 1 && b != 1 => {
                Err(error!("{self} and {other} do not broadcast: aligned at their last axes, {a} meets {b}").of_sizes())
            }
            (a, b) => Ok(a.broadcast(b)),
        });
        joined.collect()
    }

    /// Applies a function to each size.
    pub fn map(self, f: impl FnMut(Dim) -> Dim) -> Self {
        self.iter().copied().map(f).collect()
    }
}

/// Resolves an axis that may count from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Resolves distinct axes that may count from the end, keeping their order.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Axes> {
    let resolved: Axes = axes.iter().map(|&axis| resolve_axis(axis, rank)).try_collect()?;
    ensure!(resolved.iter().all_unique(), "axes {axes:?} name one axis twice");
    Ok(resolved)
}

/// The axes below `rank` that are not listed, in order.
pub fn other_axes(rank: usize, axes: &[usize]) -> Axes {
    (0..rank).filter(|axis| !axes.contains(axis)).collect()
}

/// Axes as a composite's attribute holds them.
pub fn signed(axes: &[usize]) -> Vec<i64> {
    axes.iter().map(|&axis| axis as i64).collect()
}

/// These axes in rising order.
pub fn sorted(axes: impl IntoIterator<Item = usize>) -> Axes {
    let mut axes: Axes = axes.into_iter().collect();
    axes.sort_unstable();
    axes
}

/// The permutation that undoes this one.
pub fn inverse_permutation(permutation: &[usize]) -> Axes {
    let mut inverse = Axes::from_elem(0, permutation.len());
    for (to, &from) in permutation.iter().enumerate() {
        inverse[from] = to;
    }
    inverse
}

impl Deref for Shape {
    type Target = [Dim];

    fn deref(&self) -> &[Dim] {
        &self.0
    }
}

impl<D: Into<Dim>> FromIterator<D> for Shape {
    fn from_iter<I: IntoIterator<Item = D>>(dims: I) -> Self {
        let dims: SmallVec<[Dim; 8]> = dims.into_iter().map(Into::into).collect();
        Self::intern(&dims)
    }
}

impl<D: Into<Dim> + Copy> From<&[D]> for Shape {
    fn from(dims: &[D]) -> Self {
        dims.iter().copied().collect()
    }
}

impl<D: Into<Dim>, const N: usize> From<[D; N]> for Shape {
    fn from(dims: [D; N]) -> Self {
        dims.into_iter().collect()
    }
}

impl<D: Into<Dim>> From<Vec<D>> for Shape {
    fn from(dims: Vec<D>) -> Self {
        dims.into_iter().collect()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "[{}]", self.iter().format(", "))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

//! A value that has not been computed yet: elementwise primitives over strided views of buffers.
//!
//! Reindexing such a value only changes its views. All views of a formula have a common shape.

use smallvec::SmallVec;

use super::buffer::View;
use super::layout::{Extents, Layout, Reindexing, common_shape};
use super::row::{Elementwise, Kind};
use crate::ir::{Binary, Unary};
use crate::tensor::{DType, Scalar};

/// The position of a term.
pub type SubtermId = usize;

#[derive(Clone, Debug, PartialEq)]
pub enum Subterm {
    Load(View),
    /// As its dtype's `Kind` holds it.
    Constant(u64, DType),
    /// With the dtype of the result.
    Apply(Elementwise, SmallVec<[SubtermId; 3]>, DType),
}

/// Distinct terms, each after those that it reads.
#[derive(Clone, Debug, Default)]
pub struct Subterms(Vec<Subterm>);

#[derive(Clone, Debug)]
pub struct Formula {
    pub terms: Subterms,
    pub root: SubtermId,
    /// The number of elements.
    pub count: usize,
}

impl Subterm {
    pub fn dtype(&self) -> DType {
        match *self {
            Self::Load(View { dtype, .. }) | Self::Constant(_, dtype) | Self::Apply(_, _, dtype) => dtype,
        }
    }

    /// Roughly its number of vector instructions.
    fn cost(&self) -> usize {
        use {Binary::*, Unary::*};
        let op = match *self {
            Self::Constant(..) => return 0,
            Self::Load(_) => return 1,
            Self::Apply(op, ..) => op,
        };
        match op {
            Elementwise::Binary(Pow | Rem | Atan2) => 48,
            Elementwise::Unary(Log | Log1p | Tanh | Erf | Sin | Cos) => 24,
            Elementwise::Unary(Exp | Expm1) => 14,
            Elementwise::Unary(Sqrt | Rsqrt) | Elementwise::Binary(Div) => 4,
            Elementwise::Unary(Neg | Abs | Sign | Floor | Round | Not) => 1,
            Elementwise::Binary(Add | Sub | Mul | Max | Min) => 1,
            Elementwise::Compare(_) | Elementwise::Bitwise(_) | Elementwise::Select | Elementwise::Cast(_) => 1,
        }
    }
}

impl Subterms {
    pub fn push(&mut self, term: Subterm) -> SubtermId {
        self.0.iter().position(|known| *known == term).unwrap_or_else(|| {
            self.0.push(term);
            self.0.len() - 1
        })
    }

    /// Adds the terms of another, and gives their new positions. `load` adds the term that stands for a view.
    pub fn import(&mut self, other: &Self, mut load: impl FnMut(&mut Self, &View) -> SubtermId) -> Vec<SubtermId> {
        let mut ids = Vec::with_capacity(other.len());
        for term in other.iter() {
            ids.push(match term {
                Subterm::Load(view) => load(self, view),
                Subterm::Constant(..) => self.push(term.clone()),
                Subterm::Apply(op, args, dtype) => {
                    self.push(Subterm::Apply(*op, args.iter().map(|&arg| ids[arg]).collect(), *dtype))
                }
            });
        }
        ids
    }

    pub fn load(&mut self, view: &View) -> SubtermId {
        self.push(Subterm::Load(view.clone()))
    }

    pub fn views(&self) -> impl Iterator<Item = &View> + Clone {
        self.iter().filter_map(|term| if let Subterm::Load(view) = term { Some(view) } else { None })
    }

    pub fn views_mut(&mut self) -> impl Iterator<Item = &mut View> {
        self.0.iter_mut().filter_map(|term| if let Subterm::Load(view) = term { Some(view) } else { None })
    }

    pub fn cost(&self) -> usize {
        self.iter().map(Subterm::cost).sum()
    }
}

impl std::ops::Deref for Subterms {
    type Target = [Subterm];

    fn deref(&self) -> &[Subterm] {
        &self.0
    }
}

impl Formula {
    pub fn load(view: View) -> Self {
        Self { count: view.layout.count(), terms: Subterms(vec![Subterm::Load(view)]), root: 0 }
    }

    pub fn constant(value: Scalar, dtype: DType, count: usize) -> Self {
        Self { terms: Subterms(vec![Subterm::Constant(Kind::of(dtype).bits(value), dtype)]), root: 0, count }
    }

    /// A primitive on operands whose views have a common shape.
    pub fn apply(op: Elementwise, dtype: DType, first: Self, rest: &[Self]) -> Self {
        let Self { mut terms, root, count } = first;
        let rest = rest.iter().map(|operand| terms.import(&operand.terms, Subterms::load)[operand.root]);
        let args = std::iter::once(root).chain(rest).collect();
        Self { root: terms.push(Subterm::Apply(op, args, dtype)), terms, count }
    }

    /// A binary primitive on this and an operand whose views have a common shape with its own.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        Self::apply(Elementwise::Binary(op), self.dtype(), self, &[other])
    }

    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { Self::apply(Elementwise::Cast(dtype), dtype, self, &[]) }
    }

    pub fn dtype(&self) -> DType {
        self.terms[self.root].dtype()
    }

    /// The formula of one of its terms.
    pub fn part(&self, id: SubtermId) -> Self {
        let mut is_read = vec![false; id + 1];
        is_read[id] = true;
        for (position, term) in self.terms[..=id].iter().enumerate().rev() {
            if let (Subterm::Apply(_, args, _), true) = (term, is_read[position]) {
                args.iter().for_each(|&arg| is_read[arg] = true);
            }
        }
        let renamed = |arg: SubtermId| is_read[..arg].iter().filter(|&&is_read| is_read).count();
        let kept = self.terms.iter().zip(&is_read).filter(|&(_, &is_read)| is_read).map(|(term, _)| match term {
            Subterm::Apply(op, args, dtype) => Subterm::Apply(*op, args.iter().copied().map(renamed).collect(), *dtype),
            leaf => leaf.clone(),
        });
        Self { terms: Subterms(kept.collect()), root: renamed(id), count: self.count }
    }

    /// The view that it is, if it computes nothing.
    pub fn as_view(&self) -> Option<&View> {
        if let Subterm::Load(view) = &self.terms[self.root] { Some(view) } else { None }
    }

    pub fn computes(&self) -> bool {
        matches!(self.terms[self.root], Subterm::Apply(..))
    }

    pub fn layouts(&self) -> impl Iterator<Item = &Layout> + Clone {
        self.terms.views().map(|view| &view.layout)
    }

    /// The common shape of its views and some more layouts.
    pub fn shape_with<'a>(&'a self, others: impl IntoIterator<Item = &'a Layout>) -> Option<Extents> {
        common_shape(self.count, self.layouts().chain(others))
    }

    /// Whether some view is of sliding windows.
    pub fn slides(&self) -> bool {
        self.layouts().any(Layout::overlaps)
    }

    /// The layout that reads the most memory, and so should set the order of a loop. Windows count for little.
    pub fn dominant(&self) -> Option<&Layout> {
        const WINDOW_DISCOUNT: usize = 16;
        let weight =
            |layout: &Layout| if layout.overlaps() { layout.reach() / WINDOW_DISCOUNT } else { layout.distinct() };
        self.layouts().min_by_key(|layout| std::cmp::Reverse(weight(layout)))
    }

    /// The same formula over other elements.
    pub fn with_views(&self, count: usize, mut replace: impl FnMut(&View) -> Option<View>) -> Option<Self> {
        let mut formula = Self { count, ..self.clone() };
        for view in formula.terms.views_mut() {
            *view = replace(view)?;
        }
        Some(formula)
    }

    pub fn reindexed(&self, shape: &[usize], reindexing: &Reindexing) -> Option<Self> {
        self.with_views(reindexing.axes.iter().map(|map| map.size).product(), |view| view.reindexed(shape, reindexing))
    }
}

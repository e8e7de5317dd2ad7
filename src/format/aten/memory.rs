//! Which tensors share memory, so that a write through one is seen by the others.
//!
//! A view remembers how it was made. Making it again of an iota tells which elements of its base it covers, and making it
//! again of its parent brings it up to date.

use std::rc::Rc;

use super::schema::TensorMeta;
use crate::decomp::gradient::StopGradient;
use crate::decomp::indexing::views::write_through;
use crate::error::Result;
use crate::ir::{Expr, select};

/// A tensor as Python sees it: an object whose elements may change.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Place(usize);

/// Makes a view of a tensor of any dtype.
pub type Viewer<'a, 'g> = Rc<dyn Fn(Expr<'g>) -> Result<Expr<'g>> + 'a>;

#[derive(Clone)]
enum Source<'a, 'g> {
    Own,
    View(Place, Viewer<'a, 'g>),
    /// The same elements, with a gradient of its own.
    Detached(Place),
}

struct Entry<'a, 'g> {
    value: Expr<'g>,
    meta: Option<&'a TensorMeta>,
    source: Source<'a, 'g>,
    base: Place,
    /// How many writes to the base its value has seen.
    writes: usize,
}

#[derive(Default)]
pub struct Memory<'a, 'g>(Vec<Entry<'a, 'g>>);

pub fn detached(x: Expr) -> Expr {
    if x.dtype().is_float() { x.call(StopGradient {}) } else { x }
}

/// The elements of `value`, whose gradient goes to `carrier`. That is what a write does when autograd does not see it.
pub fn with_gradient_to<'g>(value: Expr<'g>, carrier: Expr<'g>) -> Expr<'g> {
    if !value.dtype().is_float() {
        return value;
    }
    let zero = detached(carrier) - carrier;
    detached(value) - select(zero.is_nan(), 0.0, zero)
}

impl<'a, 'g> Memory<'a, 'g> {
    /// The place that the next tensor will have. All earlier ones are less.
    pub fn next(&self) -> Place {
        Place(self.0.len())
    }

    pub fn add(&mut self, value: Expr<'g>, meta: Option<&'a TensorMeta>) -> Place {
        self.push(value, meta, Source::Own)
    }

    pub fn add_view(&mut self, value: Expr<'g>, meta: &'a TensorMeta, parent: Place, viewer: Viewer<'a, 'g>) -> Place {
        self.push(value, Some(meta), Source::View(parent, viewer))
    }

    pub fn add_detached(&mut self, parent: Place) -> Result<Place> {
        let value = detached(self.read(parent)?);
        Ok(self.push(value, self.meta(parent), Source::Detached(parent)))
    }

    fn push(&mut self, value: Expr<'g>, meta: Option<&'a TensorMeta>, source: Source<'a, 'g>) -> Place {
        let place = self.next();
        let (base, writes) = match source {
            Source::Own => (place, 0),
            Source::View(parent, _) | Source::Detached(parent) => (self.0[parent.0].base, self.writes(parent)),
        };
        self.0.push(Entry { value, meta, source, base, writes });
        place
    }

    pub fn meta(&self, place: Place) -> Option<&'a TensorMeta> {
        self.0[place.0].meta
    }

    /// How often its memory has been written.
    pub fn writes(&self, place: Place) -> usize {
        self.0[self.0[place.0].base.0].writes
    }

    pub fn read(&mut self, place: Place) -> Result<Expr<'g>> {
        let writes = self.writes(place);
        let mut stale = Vec::new();
        let mut at = place;
        while let Entry { source: Source::View(parent, _) | Source::Detached(parent), writes: seen, .. } = self.0[at.0]
            && seen != writes
        {
            stale.push(at);
            at = parent;
        }
        let mut value = self.0[at.0].value;
        for entry in stale.into_iter().rev() {
            let entry = &mut self.0[entry.0];
            value = match &entry.source {
                Source::View(_, viewer) => viewer(value)?.reshape(entry.value.shape()),
                Source::Own | Source::Detached(_) => with_gradient_to(value, entry.value),
            };
            entry.value = value;
            entry.writes = writes;
        }
        Ok(value)
    }

    /// Gives a tensor new elements of its own type. Unless `is_recorded`, gradients pass as if it had not changed.
    pub fn write(&mut self, mut place: Place, mut value: Expr<'g>, mut is_recorded: bool) -> Result<()> {
        let writes = self.writes(place) + 1;
        loop {
            let mut viewers = Vec::new();
            while let Source::View(parent, viewer) = self.0[place.0].source.clone() {
                viewers.push(viewer);
                place = parent;
            }
            let old = self.read(place)?;
            if !viewers.is_empty() {
                value = write_through(old, value, |whole| viewers.iter().rev().try_fold(whole, |x, viewer| viewer(x)))?;
            }
            let entry = &mut self.0[place.0];
            entry.value = if is_recorded { value } else { with_gradient_to(value, old) };
            entry.writes = writes;
            let Source::Detached(parent) = entry.source else { return Ok(()) };
            place = parent;
            is_recorded = false;
        }
    }
}

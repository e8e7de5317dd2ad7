//! What a rule has not read of its node. A reader refuses that, because it may have changed the result.

use std::cell::Cell;

use smallvec::SmallVec;

/// A node's inputs or attributes, each of which remembers whether a rule has read it.
pub struct Tracked<T>(SmallVec<[(T, Cell<bool>); 4]>);

impl<T> FromIterator<T> for Tracked<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(items.into_iter().map(|item| (item, Cell::new(false))).collect())
    }
}

impl<T: Copy> Tracked<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn read(&self, position: usize) -> Option<T> {
        let (item, is_read) = self.0.get(position)?;
        is_read.set(true);
        Some(*item)
    }

    pub fn read_all(&self) -> impl Iterator<Item = T> {
        (0..self.len()).filter_map(|position| self.read(position))
    }

    /// The items that nothing has read, with their positions.
    pub fn unread(&self) -> impl Iterator<Item = (usize, T)> {
        let items = self.0.iter().enumerate();
        items.filter(|(_, (_, is_read))| !is_read.get()).map(|(position, (item, _))| (position, *item))
    }
}

impl<T: Copy> Tracked<(&str, T)> {
    /// The first of this name. A second one stays unread.
    pub fn read_named(&self, name: &str) -> Option<T> {
        let position = self.0.iter().position(|((own, _), _)| *own == name)?;
        self.read(position).map(|(_, value)| value)
    }
}

//! What one thread has worked out lately. A model repeats its layers, so most of it is asked for again.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

const SLOTS: usize = 256;

pub struct Recent<T>([Cell<Option<T>>; SLOTS]);

impl<T: Copy> Recent<T> {
    pub const fn new() -> Self {
        Self([const { Cell::new(None) }; SLOTS])
    }

    /// The entry that belongs to this key. A new one takes the place of whatever was in its slot.
    pub fn get(&self, key: impl Hash, belongs: impl FnOnce(&T) -> bool, make: impl FnOnce() -> T) -> T {
        let slot = &self.0[FxBuildHasher.hash_one(key) as usize % SLOTS];
        slot.get().filter(belongs).unwrap_or_else(|| {
            let entry = make();
            slot.set(Some(entry));
            entry
        })
    }
}

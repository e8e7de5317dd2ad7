//! The list of composites. The text form, `check`, the snapshots and the operator reference all come from it.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use super::*;
use crate::error::{Result, ensure};
use crate::ir::{Composite, Prim};

/// Each composite, with its default attributes.
macro_rules! composites {
    ($($Op:ty),* $(,)?) => { vec![$(Arc::new(<$Op>::default()) as Arc<dyn Composite>),*] };
}

static REGISTRY: LazyLock<RwLock<Vec<Arc<dyn Composite>>>> = LazyLock::new(|| {
    RwLock::new(composites![
        // Activations, norms, softmaxes, losses and random draws.
        //
        // Gradient control.
        StopGradient,
        // Products, windows, images, sequences and indexing.
    ])
});

/// Every composite, by name.
pub fn composites() -> Vec<Arc<dyn Composite>> {
    let mut all = REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone();
    all.sort_by(|a, b| a.name().cmp(b.name()));
    all
}

/// The composite of this name, with its default attributes.
pub fn find(name: &str) -> Option<Arc<dyn Composite>> {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).iter().find(|op| op.name() == name).cloned()
}

/// Adds a composite of your own, so that the text form can call it by name. Its attributes become the defaults.
pub fn register(op: impl Composite) -> Result<()> {
    let mut all = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    let primitive = !matches!(Prim::from_attributes(op.name(), &[]), Ok(None));
    ensure!(!primitive && all.iter().all(|other| other.name() != op.name()), "the name {:?} is taken", op.name());
    all.push(Arc::new(op));
    Ok(())
}

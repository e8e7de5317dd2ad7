//! Joins the nests of a group that can be one loop. What one stores and the next loads then stays in a register.

use crate::exec::buffer::BufferId;
use crate::exec::layout::common_shape;
use crate::exec::step::{LoopNest, Write};

/// These keep a program within the registers.
const MAX_TERMS: usize = 96;
const MAX_REDUCTIONS: usize = 4;

/// Lines of this length are as quick as longer ones.
const LONG_LINE: usize = 128;

/// Puts each nest into the earliest loop that can take it, and drops the stores that nobody reads any more.
pub fn fuse(nests: Vec<LoopNest>, is_private: &dyn Fn(BufferId) -> bool) -> Vec<LoopNest> {
    let mut loops: Vec<LoopNest> = Vec::new();
    for nest in nests {
        let last_needed = loops.iter().rposition(|earlier| nest.views().any(|view| earlier.writes_to(view.buffer)));
        match loops[last_needed.unwrap_or(0)..].iter_mut().find(|earlier| can_join(earlier, &nest)) {
            Some(earlier) => join(earlier, &nest),
            None => loops.push(nest),
        }
    }
    let read: Vec<BufferId> = loops.iter().flat_map(|nest| nest.terms.views()).map(|view| view.buffer).collect();
    for nest in &mut loops {
        nest.writes.retain(|write| !is_private(write.view.buffer) || read.contains(&write.view.buffer));
    }
    loops.retain(|nest| !nest.writes.is_empty());
    loops
}

fn can_join(earlier: &LoopNest, later: &LoopNest) -> bool {
    let reductions = earlier.writes.iter().chain(&later.writes).filter(|write| write.reduction.is_some()).count();
    if earlier.count != later.count
        || earlier.product.is_some()
        || later.product.is_some()
        || earlier.terms.len() + later.terms.len() > MAX_TERMS
        || reductions > MAX_REDUCTIONS
    {
        return false;
    }
    let is_handed_on = |write: &Write| {
        let mut loads = later.terms.views().filter(|view| view.buffer == write.view.buffer);
        !later.writes_to(write.view.buffer) && loads.all(|view| write.reduction.is_none() && *view == write.view)
    };
    let shape = common_shape(earlier.count, earlier.views().chain(later.views()).map(|view| &view.layout));
    let lanes = shape.map(|shape| shape.last().copied().unwrap_or(1));
    let is_related = later.terms.views().any(|view| earlier.views().any(|other| other == view));
    let enough = if is_related { earlier.lanes().min(later.lanes()) } else { earlier.lanes().max(later.lanes()) };
    earlier.writes.iter().all(is_handed_on) && lanes.is_some_and(|lanes| lanes >= enough.min(LONG_LINE))
}

fn join(earlier: &mut LoopNest, later: &LoopNest) {
    let LoopNest { terms, writes, .. } = earlier;
    let ids = terms.import(&later.terms, |terms, view| {
        writes.iter().find(|write| write.view == *view).map_or_else(|| terms.load(view), |write| write.term)
    });
    writes.extend(later.writes.iter().map(|write| Write { term: ids[write.term], ..write.clone() }));
}

//! Joins the passes of a group that can be one loop. What one stores and the next loads then stays in a register.

use crate::exec::buffer::BufferId;
use crate::exec::layout::common_shape;
use crate::exec::step::{Pass, Write};

/// These keep a program within the registers.
const MAX_TERMS: usize = 96;
const MAX_FOLDS: usize = 4;

/// Lines of this length are as quick as longer ones.
const LONG_LINE: usize = 128;

/// Moves each pass into the earliest loop that can take it, and drops the stores that nobody reads any more.
pub fn fuse(passes: Vec<Pass>, is_private: &dyn Fn(BufferId) -> bool) -> Vec<Pass> {
    let mut loops: Vec<Pass> = Vec::new();
    for pass in passes {
        let last_needed = loops.iter().rposition(|earlier| pass.views().any(|view| earlier.writes_to(view.buffer)));
        match loops[last_needed.unwrap_or(0)..].iter_mut().find(|earlier| can_join(earlier, &pass)) {
            Some(earlier) => join(earlier, &pass),
            None => loops.push(pass),
        }
    }
    let read: Vec<BufferId> = loops.iter().flat_map(|pass| pass.terms.views()).map(|view| view.buffer).collect();
    for pass in &mut loops {
        pass.writes.retain(|write| !is_private(write.view.buffer) || read.contains(&write.view.buffer));
    }
    loops.retain(|pass| !pass.writes.is_empty());
    loops
}

fn can_join(earlier: &Pass, later: &Pass) -> bool {
    let folds = earlier.writes.iter().chain(&later.writes).filter(|write| write.fold.is_some()).count();
    if earlier.count != later.count || earlier.terms.len() + later.terms.len() > MAX_TERMS || folds > MAX_FOLDS {
        return false;
    }
    let is_handed_on = |write: &Write| {
        let mut loads = later.terms.views().filter(|view| view.buffer == write.view.buffer);
        !later.writes_to(write.view.buffer) && loads.all(|view| write.fold.is_none() && *view == write.view)
    };
    let shape = common_shape(earlier.count, earlier.views().chain(later.views()).map(|view| &view.layout));
    let lanes = shape.map(|shape| shape.last().copied().unwrap_or(1));
    let is_related = later.terms.views().any(|view| earlier.views().any(|other| other == view));
    let enough = if is_related { earlier.lanes().min(later.lanes()) } else { earlier.lanes().max(later.lanes()) };
    earlier.writes.iter().all(is_handed_on) && lanes.is_some_and(|lanes| lanes >= enough.min(LONG_LINE))
}

fn join(earlier: &mut Pass, later: &Pass) {
    let Pass { terms, writes, .. } = earlier;
    let ids = terms.import(&later.terms, |terms, view| {
        writes.iter().find(|write| write.view == *view).map_or_else(|| terms.load(view), |write| write.term)
    });
    writes.extend(later.writes.iter().map(|write| Write { term: ids[write.term], ..write.clone() }));
}

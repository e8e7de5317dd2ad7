//! Checks, once for each plan, that every step stays within its buffers.
//!
//! The check uses only the numbers that the step will run with. So the unsafe code depends on nothing that was proved
//! about sizes, and on no rewrite or rule.

use super::buffer::{Buffer, Home, View};
use super::routine::Routine;
use super::step::{LoopNest, Step};
use crate::error::{Result, ensure};

pub fn check_step(step: &Step, buffers: &[Buffer]) -> Result<()> {
    match step {
        Step::Nest(nest) => check_nest(nest, buffers),
        Step::Routine(call) => check_routine(&*call.routine, buffers),
    }
}

pub fn check_routine(routine: &dyn Routine, buffers: &[Buffer]) -> Result<()> {
    routine.reads().iter().try_for_each(|view| check_read(view, buffers))?;
    check_write(&routine.writes(), buffers)
}

fn check_nest(nest: &LoopNest, buffers: &[Buffer]) -> Result<()> {
    nest.product.iter().try_for_each(|product| check_routine(&*product.multiply, buffers))?;
    let fills_loop = |view: &View| view.layout.count() == nest.count;
    ensure!(nest.views().all(fills_loop), "a loop over {} elements has a view of another size", nest.count);
    nest.terms.views().try_for_each(|view| check_read(view, buffers))?;
    nest.writes.iter().try_for_each(|write| check_write(&write.view, buffers))
}

fn check_read(view: &View, buffers: &[Buffer]) -> Result<()> {
    let Buffer { dtype, len, .. } = buffers[view.buffer];
    ensure!(view.dtype.size() == dtype.size(), "a tensor of {dtype} is read as {}", view.dtype);
    ensure!(view.layout.lies_within(len), "a view reaches outside its tensor of {len} elements");
    Ok(())
}

fn check_write(view: &View, buffers: &[Buffer]) -> Result<()> {
    let is_own = matches!(buffers[view.buffer].home, Home::Temporary | Home::Output);
    ensure!(is_own, "a step writes to an input or a constant");
    check_read(view, buffers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exec::formula::Formula;
    use crate::exec::layout::{Layout, Run};
    use crate::exec::step::Write;
    use crate::tensor::DType;

    /// Checks a copy of four elements between these views of an input and an output, both of six.
    fn check_copy(from: View, to: View) -> Result<(), String> {
        let buffers = [Home::Input(0), Home::Output].map(|home| Buffer { dtype: DType::F32, len: 6, home });
        let Formula { terms, root, .. } = Formula::load(from);
        let nest = LoopNest::new(4, terms, Write { term: root, view: to, reduction: None });
        check_step(&Step::Nest(nest), &buffers).map_err(|error| error.to_string())
    }

    #[test]
    fn a_view_may_touch_both_ends_of_its_buffer_and_no_more() {
        let [input, output] = [0, 1].map(|buffer| View::dense(buffer, DType::F32, 4));
        let strided = |offset, stride| Layout::new(offset, [Run { size: 4, stride }]);
        for layout in [strided(0, 1), strided(2, 1), strided(3, -1), strided(5, -1)] {
            assert_eq!(check_copy(input.with(layout.clone()), output.with(layout)), Ok(()));
        }
        let outside = Err("a view reaches outside its tensor of 6 elements".into());
        for layout in [strided(-1, 1), strided(3, 1), strided(2, -1), strided(0, 2), strided(1, isize::MIN)] {
            assert_eq!(check_copy(input.with(layout.clone()), output.clone()), outside);
            assert_eq!(check_copy(input.clone(), output.with(layout)), outside);
        }
        assert!(check_copy(View { dtype: DType::F64, ..input.clone() }, output.clone()).is_err());
        assert!(check_copy(View::dense(0, DType::F32, 3), output.clone()).is_err());
        assert!(check_copy(output, input).is_err());
    }
}

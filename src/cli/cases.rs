//! `lower ops --cases`: a folder for each case.

use std::path::Path;

use itertools::Itertools;

use super::to_do;
use crate::check::cases::{self, Case};
use crate::error::{Result, error};
use crate::ir::PRIMITIVES;
use crate::{CheckOptions, Program, Target};

/// Writes a folder for each case of one op, or of all that a target has.
pub fn primitive_cases(only: Option<&str>, target: &Target, folder: &Path) -> Result<String> {
    let calls = to_do::calls(target);
    let names = || PRIMITIVES.iter().map(|entry| -> &str { entry.name }).chain(calls.iter().map(|call| &call.name[..]));
    if let Some(name) = only.filter(|only| !names().contains(only)) {
        return Err(error!("there is no primitive named {name:?}").suggest(name, names()));
    }
    write_cases(folder, target, |take| {
        cases::of_primitives(only, target, &mut *take)?;
        for (number, call) in calls.iter().enumerate().filter(|(_, call)| only.is_none_or(|only| only == call.name)) {
            cases::of_model(call.program.graph(), Some(&call.name), &call.options, |_, case| {
                take(format!("{}-{number}", call.name), case)
            })?;
        }
        Ok(())
    })
}

/// Writes a folder for each distinct node of a program, or for those of one op.
pub fn model_cases(program: &Program, only: Option<&str>, options: &CheckOptions, folder: &Path) -> Result<String> {
    let names = || program.nodes().iter().map(|node| node.op_name()).unique();
    if let Some(name) = only.filter(|only| !names().contains(only)) {
        return Err(error!("its lowered graph has no {name:?}").suggest(name, names()));
    }
    write_cases(folder, &options.target, |take| cases::of_model(program.graph(), only, options, take))
}

type Take<'a> = &'a mut dyn FnMut(String, Case) -> Result<()>;

fn write_cases(folder: &Path, target: &Target, make: impl FnOnce(Take) -> Result<()>) -> Result<String> {
    let mut count = 0;
    make(&mut |name, case| case.save(&folder.join(name), target).map(|()| count += 1))?;
    Ok(format!("wrote {count} cases to {}\n", folder.display()))
}

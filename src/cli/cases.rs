//! `lower ops --cases`: a folder for each case.

use std::path::Path;

use itertools::Itertools;

use crate::check::cases::{self, Case};
use crate::error::{Result, error};
use crate::ir::PRIMITIVES;
use crate::{CheckOptions, Program};

/// Writes a folder for each case of one primitive, or of all.
pub fn primitive_cases(only: Option<&str>, folder: &Path) -> Result<String> {
    let names = || PRIMITIVES.iter().map(|entry| entry.name);
    if let Some(name) = only.filter(|only| !names().contains(only)) {
        return Err(error!("there is no primitive named {name:?}").suggest(name, names()));
    }
    write_cases(folder, |take| cases::of_primitives(only, take))
}

/// Writes a folder for each distinct node of a program, or for those of one op.
pub fn model_cases(program: &Program, only: Option<&str>, options: &CheckOptions, folder: &Path) -> Result<String> {
    let names = || program.nodes().iter().map(|node| node.op_name()).unique();
    if let Some(name) = only.filter(|only| !names().contains(only)) {
        return Err(error!("its lowered graph has no {name:?}").suggest(name, names()));
    }
    write_cases(folder, |take| cases::of_model(program.graph(), only, options, take))
}

type Take<'a> = &'a mut dyn FnMut(String, Case) -> Result<()>;

fn write_cases(folder: &Path, make: impl FnOnce(Take) -> Result<()>) -> Result<String> {
    let mut count = 0;
    make(&mut |name, case| case.save(&folder.join(name)).map(|()| count += 1))?;
    Ok(format!("wrote {count} cases to {}\n", folder.display()))
}

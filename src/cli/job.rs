//! From the command's options to a program and its inputs.

use std::path::PathBuf;

use super::args::{Fixed, ModelArgs, Passes, RunArgs};
use super::console::Console;
use super::report;
use crate::error::{Result, error};
use crate::format::file::{self, Staged};
use crate::format::tensors;
use crate::{CheckOptions, GradOptions, Program, ReadOptions, RunOptions, Sizes, Target, Tensors};

/// Tries with what the user fixed. While that lacks a size or an input's value, takes it from the inputs and tries again.
pub fn fixing<T>(model: &ModelArgs, inputs: Option<&Tensors>, attempt: impl Fn(Sizes) -> Result<T>) -> Result<T> {
    let mut sizes = model.sizes()?;
    loop {
        match attempt(sizes.clone()) {
            Ok(outcome) => return Ok(outcome),
            Err(error) => sizes = inputs.and_then(|inputs| sizes.meeting(error.needs(), inputs)).ok_or(error)?,
        }
    }
}

/// A model, taken through the passes that the options ask for.
pub struct Job {
    source: Program,
    pub program: Program,
    /// With `--weights`, the values of the inputs that were weights.
    weights: Tensors,
}

impl Job {
    pub fn new(model: &ModelArgs, sizes: Sizes, lowered: bool, console: &Console) -> Result<Self> {
        console.doing("reading");
        let target = model.passes.target()?;
        let source = Program::load_with(&model.path, &ReadOptions { sizes, keep: model.passes.keep.clone() })?;
        // A `.uf` file keeps to the target that it was lowered to, unless another is given.
        let target = match model.passes.target {
            Some(_) => target,
            None => source.target().clone().keeping(&model.passes.keep),
        };
        let mut program = source.clone();
        let mut weights = Tensors::new();
        if let Some(options) = model.grad_options() {
            console.doing("differentiating");
            program = program.grad(&options)?;
        }
        if model.passes.weights.is_some() {
            (program, weights) = program.split_weights()?;
        }
        if model.passes.freeze {
            console.doing("freezing");
            program = program.freeze()?;
        }
        if lowered {
            console.doing("lowering");
            program = program.lower_with(&target, !model.passes.no_simplify)?;
            for name in model.passes.keep.iter().filter(|name| !program.calls(name)) {
                console.remark(format_args!("note: --keep {name} matched nothing in this model\n"))?;
            }
        }
        Ok(Self { source, program, weights })
    }

    /// The job, and all that it needs to run: the given inputs, and the weights that they do not replace.
    pub fn with_inputs(model: &ModelArgs, given: Tensors, lowered: bool, console: &Console) -> Result<(Self, Tensors)> {
        let job = fixing(model, Some(&given), |sizes| Self::new(model, sizes, lowered, console))?;
        let inputs = job.weights.clone().into_iter().chain(given).collect();
        Ok((job, inputs))
    }

    pub fn stage_weights(&self, model: &ModelArgs) -> Result<Option<Staged>> {
        model.passes.weights.as_ref().map(|path| tensors::stage(&self.weights, path)).transpose()
    }

    pub fn report(&self, model: &ModelArgs, console: &Console) -> Result<()> {
        match (model.passes.stats, model.passes.json) {
            (false, _) => Ok(()),
            (true, true) => console.print(report::stats_json(&self.source, &self.program)),
            (true, false) => console.remark(report::stats(&self.source, &self.program)),
        }
    }
}

impl Passes {
    pub fn target(&self) -> Result<Target> {
        Ok(self.target.as_ref().map(Target::load).transpose()?.unwrap_or_default().keeping(&self.keep))
    }
}

impl ModelArgs {
    pub fn sizes(&self) -> Result<Sizes> {
        let sizes = self.passes.shape.iter().fold(Sizes::default(), |sizes, (name, shape)| sizes.shape(name, shape));
        let mut sizes = self.passes.dim.iter().fold(sizes, |sizes, (name, size)| sizes.dim(name, *size));
        for (name, value) in &self.passes.fix {
            sizes = match value {
                Fixed::Numbers(numbers) => sizes.value(name, numbers.clone()),
                Fixed::File(path) => sizes.value(name, tensors::load_npy(path)?),
            };
        }
        Ok(sizes)
    }

    pub fn grad_options(&self) -> Option<GradOptions> {
        self.passes.grad.then(|| GradOptions { wrt: self.passes.wrt.clone(), of: self.passes.of.clone() })
    }
}

impl RunArgs {
    pub fn load(&self) -> Result<Tensors> {
        let mut inputs = Tensors::new();
        for path in &self.input {
            let is_npy = file::suffix(path) == "npy";
            match (is_npy, path.to_string_lossy().split_once('=')) {
                (false, _) => inputs.extend(tensors::load_tensors(path)?),
                (true, Some((name, file))) => {
                    inputs.extend([(name.to_owned(), tensors::load_npy(PathBuf::from(file))?)])
                }
                (true, None) => {
                    return Err(error!("a .npy file has no name").help("write -i NAME=FILE.npy").in_file(path));
                }
            }
        }
        Ok(inputs)
    }

    pub fn check_options(&self) -> CheckOptions {
        CheckOptions { seed: self.seed.unwrap_or(0), threads: self.threads, ..CheckOptions::default() }
    }

    pub fn options(&self) -> RunOptions {
        RunOptions { seed: self.seed, threads: self.threads, fused: false }
    }
}

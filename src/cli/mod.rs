//! The `lower` command. It is a thin layer over [`Program`], and the only code that prints.

mod args;
mod console;
mod ops;
mod report;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command, Data, Model};
use self::console::Console;
use crate::error::{Result, error};
use crate::format::file::{self, Staged};
use crate::format::tensors;
use crate::{CheckOptions, GradOptions, Program, ReadOptions, RunOptions, Sizes, Tensors};

/// The exit status that shells give a program that Ctrl-C ends.
const INTERRUPTED: i32 = 130;

/// Runs the command on these arguments, the first of which is its name, and returns its exit status:
/// 0, or 1 for a bad model, bad data or a failed check, or 2 for bad usage.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        // With no arguments, the help is what was asked for.
        Err(help) if help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            return Cli::command().print_help().map_or(1, |()| 0);
        }
        Err(usage) => {
            usage.print().ok();
            return usage.exit_code() as u8;
        }
    };
    if cli.writes_files() {
        // This fails where the caller handles or ignores the signals, and then they are the caller's to deal with.
        ctrlc::try_set_handler(|| file::remove_staged_and(|| std::process::exit(INTERRUPTED))).ok();
    }
    let console = Console::new();
    match file::as_one_job(|| dispatch(cli, &console)) {
        Ok(()) => 0,
        Err(error) => {
            console.remark(format_args!("error: {}\n", error.for_command())).ok();
            1
        }
    }
}

fn dispatch(cli: Cli, console: &Console) -> Result<()> {
    match (cli.command, cli.model) {
        (None, None) => console.print(Cli::command().render_help()),
        (None, Some(model)) => lower(&model, cli.output.as_deref(), console),
        (Some(Command::Run { model, data, fused, output }), _) => run(&model, &data, fused, output.as_deref(), console),
        (Some(Command::Check { model, data }), _) => check(&model, &data, console),
        (Some(Command::Bench { model, data, seconds }), _) => bench(&model, &data, seconds, console),
        (Some(Command::Ops { name, cases: Some(folder), .. }), _) => {
            console.print(ops::cases(name.as_deref(), &folder)?)
        }
        (Some(Command::Ops { name: Some(name), .. }), _) => console.print(ops::describe(&name)?),
        (Some(Command::Ops { markdown, .. }), _) => {
            console.print(if markdown { ops::markdown() } else { ops::table() })
        }
        (Some(Command::Completions { shell }), _) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lower", &mut script);
            console.print(String::from_utf8_lossy(&script))
        }
    }
}

fn lower(model: &Model, output: Option<&Path>, console: &Console) -> Result<()> {
    let job = Job::new(model, model.sizes(), !model.no_decompose, console)?;
    console.doing("writing");
    let weights = job.stage_weights(model)?;
    output.map(|path| job.program.save(path)).transpose()?;
    Staged::commit(weights)?;
    if output.is_none() && !(model.stats && model.json) {
        console.print(&job.program)?;
    }
    job.report(model, console)
}

fn run(model: &Model, data: &Data, fused: bool, output: Option<&Path>, console: &Console) -> Result<()> {
    let (job, inputs) = Job::with_inputs(model, data.load()?, !fused, console)?;
    console.doing("running");
    let outputs = job.program.run_with(&inputs, RunOptions { fused, ..data.options() })?;
    let results = output.map(|path| tensors::stage(&outputs, path)).transpose()?;
    Staged::commit(job.stage_weights(model)?.into_iter().chain(results))?;
    if output.is_none() {
        console.print(report::summary(&outputs))?;
    }
    job.report(model, console)
}

fn check(model: &Model, data: &Data, console: &Console) -> Result<()> {
    let inputs = (!data.input.is_empty()).then(|| data.load()).transpose()?;
    let options = CheckOptions {
        inputs,
        grad: model.grad_options(),
        simplify: !model.no_simplify,
        seed: data.seed.unwrap_or(0),
        threads: data.threads,
        ..CheckOptions::default()
    };
    console.doing("checking");
    let checked =
        |sizes| Program::load_with(&model.path, &ReadOptions { sizes, keep: model.keep.clone() })?.check(&options);
    console.print(format_args!("{}\n", unrolling(model, options.inputs.as_ref(), checked)?))
}

fn bench(model: &Model, data: &Data, duration: Duration, console: &Console) -> Result<()> {
    let (given, options, start) = (data.load()?, data.options(), Instant::now());
    let (job, inputs) = Job::with_inputs(model, given, true, console)?;
    let inputs = job.program.arrange(&inputs)?;
    job.program.prepare(&inputs, options)?;
    let compile = start.elapsed();
    console.doing("timing");
    // A program's inputs are in its own memory, not in the pages of a file.
    let inputs: Vec<_> = inputs.iter().map(crate::Tensor::to_owned_memory).collect();
    let timed = |at_least: usize, duration: Duration| -> Result<Vec<Duration>> {
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() < at_least || start.elapsed() < duration {
            let call = Instant::now();
            drop(job.program.call(&inputs, options)?);
            times.push(call.elapsed());
        }
        Ok(times)
    };
    let times = timed(2, duration / 3).and_then(|_| timed(7, duration))?;
    console.print(report::timing(compile, times, model.json))?;
    if model.json { Ok(()) } else { job.report(model, console) }
}

/// Tries with the sizes that the user fixed. If an op must be unrolled, tries again with those of the inputs.
fn unrolling<T>(model: &Model, inputs: Option<&Tensors>, attempt: impl Fn(Sizes) -> Result<T>) -> Result<T> {
    match (attempt(model.sizes()), inputs) {
        (Err(error), Some(inputs)) if !error.needed_symbols().is_empty() => attempt(model.sizes().shapes_of(inputs)),
        (outcome, _) => outcome,
    }
}

/// A model, taken through the passes that the options ask for.
struct Job {
    source: Program,
    program: Program,
    /// With `--weights`, the values of the inputs that were weights.
    weights: Tensors,
}

impl Job {
    fn new(model: &Model, sizes: Sizes, lowered: bool, console: &Console) -> Result<Self> {
        console.doing("reading");
        let source = Program::load_with(&model.path, &ReadOptions { sizes, keep: model.keep.clone() })?;
        let (mut program, mut weights) = (source.clone(), Tensors::new());
        if let Some(options) = model.grad_options() {
            console.doing("differentiating");
            program = program.grad(&options)?;
        }
        if model.weights.is_some() {
            (program, weights) = program.split_weights()?;
        }
        if lowered {
            console.doing("decomposing");
            program = program.decompose(&model.keep)?;
        }
        if lowered && !model.no_simplify {
            console.doing("simplifying");
            program = program.simplify()?;
        }
        Ok(Self { source, program, weights })
    }

    /// The job, and all that it needs to run: the given inputs, and the weights that they do not replace.
    fn with_inputs(model: &Model, given: Tensors, lowered: bool, console: &Console) -> Result<(Self, Tensors)> {
        let job = unrolling(model, Some(&given), |sizes| Self::new(model, sizes, lowered, console))?;
        let inputs = job.weights.clone().into_iter().chain(given).collect();
        Ok((job, inputs))
    }

    fn stage_weights(&self, model: &Model) -> Result<Option<Staged>> {
        model.weights.as_ref().map(|path| tensors::stage(&self.weights, path)).transpose()
    }

    fn report(&self, model: &Model, console: &Console) -> Result<()> {
        match (model.stats, model.json) {
            (false, _) => Ok(()),
            (true, true) => console.print(report::stats_json(&self.source, &self.program)),
            (true, false) => console.remark(report::stats(&self.source, &self.program)),
        }
    }
}

impl Model {
    fn sizes(&self) -> Sizes {
        let shapes = self.shape.iter().fold(Sizes::default(), |sizes, (name, shape)| sizes.shape(name, shape));
        self.dim.iter().fold(shapes, |sizes, (name, size)| sizes.dim(name, *size))
    }

    fn grad_options(&self) -> Option<GradOptions> {
        self.grad.then(|| GradOptions { wrt: self.wrt.clone(), of: self.of.clone() })
    }
}

impl Data {
    fn load(&self) -> Result<Tensors> {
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

    fn options(&self) -> RunOptions {
        RunOptions { seed: self.seed, threads: self.threads, fused: false }
    }
}

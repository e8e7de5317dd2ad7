//! The `lower` command. It is a thin layer over [`Program`], and the only code that prints.

mod args;
mod cases;
mod console;
mod interrupt;
mod job;
mod ops;
mod report;
mod to_do;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command, ModelArgs, RunArgs};
use self::console::Console;
use self::job::{Job, fixing};
use crate::error::Result;
use crate::format::file::{self, Staged};
use crate::format::tensors;
use crate::{AgainstOptions, CheckOptions, Program, ReadOptions, RunOptions, Tensors};

/// The calls that `bench` makes however slow they are.
const MIN_WARM_UP_CALLS: usize = 2;
const MIN_TIMED_CALLS: usize = 7;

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
        interrupt::clean_up_on_signals();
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
    let Some(command) = cli.command else {
        let Some(path) = cli.path else { return console.print(Cli::command().render_help()) };
        return lower(&ModelArgs { path, passes: cli.passes }, cli.output.as_deref(), console);
    };
    match command {
        Command::Run { model, data, fused, all_values, output } => {
            let (mut job, inputs) = Job::with_inputs(&model, data.load()?, !fused, console)?;
            if all_values {
                job.program = job.program.with_all_values()?;
            }
            run(&model, &job, &inputs, RunOptions { fused, ..data.options() }, output.as_deref(), console)
        }
        Command::Check { model, data, against: Some(values), case } => against(&model, &data, &values, case, console),
        Command::Check { model, data, .. } => check(&model, &data, console),
        Command::Bench { model, data, seconds } => bench(&model, &data, seconds, console),
        Command::Ops { name, cases: Some(folder), from: Some(path), passes, data, .. } => {
            let model = ModelArgs { path, passes };
            let (job, inputs) = Job::with_inputs(&model, data.load()?, !model.passes.no_decompose, console)?;
            let inputs = (!data.input.is_empty()).then_some(inputs);
            let options = CheckOptions { inputs, target: model.passes.target()?, ..data.check_options() };
            console.doing("writing cases");
            let written = cases::model_cases(&job.program, name.as_deref(), &options, &folder);
            console.print(written.map_err(|error| error.in_file(&model.path))?)
        }
        Command::Ops { name, cases: Some(folder), passes, .. } => {
            console.print(cases::primitive_cases(name.as_deref(), &passes.target()?, &folder)?)
        }
        Command::Ops { name: None, markdown: false, passes, .. } if passes.target.is_some() => {
            console.print(to_do::list(&passes.target()?))
        }
        Command::Ops { name: Some(name), passes, .. } => console.print(ops::describe(&name, &passes.target()?)?),
        Command::Ops { markdown, .. } => console.print(if markdown { ops::markdown() } else { ops::table() }),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lower", &mut script);
            console.print(String::from_utf8_lossy(&script))
        }
    }
}

fn lower(model: &ModelArgs, output: Option<&Path>, console: &Console) -> Result<()> {
    let job = Job::new(model, model.sizes()?, !model.passes.no_decompose, console)?;
    console.doing("writing");
    let weights = job.stage_weights(model)?;
    output.map(|path| job.program.save(path)).transpose()?;
    Staged::commit(weights)?;
    if output.is_none() && !(model.passes.stats && model.passes.json) {
        console.print(&job.program)?;
    }
    job.report(model, console)
}

fn run(
    model: &ModelArgs,
    job: &Job,
    inputs: &Tensors,
    options: RunOptions,
    output: Option<&Path>,
    console: &Console,
) -> Result<()> {
    console.doing("running");
    let outputs = job.program.run_with(inputs, options)?;
    let results = output.map(|path| tensors::stage(&outputs, path)).transpose()?;
    Staged::commit(job.stage_weights(model)?.into_iter().chain(results))?;
    if output.is_none() {
        console.print(report::summary(&outputs))?;
    }
    job.report(model, console)
}

fn check(model: &ModelArgs, data: &RunArgs, console: &Console) -> Result<()> {
    let inputs = (!data.input.is_empty()).then(|| data.load()).transpose()?;
    let options = CheckOptions {
        inputs,
        grad: model.grad_options(),
        simplify: !model.passes.no_simplify,
        target: model.passes.target()?,
        ..data.check_options()
    };
    console.doing("checking");
    let checked = |sizes| {
        Program::load_with(&model.path, &ReadOptions { sizes, keep: model.passes.keep.clone() })?.check(&options)
    };
    console.print(format_args!("{}\n", fixing(model, options.inputs.as_ref(), checked)?))
}

fn against(model: &ModelArgs, data: &RunArgs, file: &Path, case: Option<PathBuf>, console: &Console) -> Result<()> {
    let values = tensors::load_tensors(file)?;
    let (job, mut inputs) = Job::with_inputs(model, data.load()?, !model.passes.no_decompose, console)?;
    // A file of all values holds the inputs too.
    for (name, _) in job.program.inputs().into_iter().filter(|(name, _)| values.contains_key(*name)) {
        inputs.entry(name.to_owned()).or_insert_with(|| values[name].clone());
    }
    console.doing("checking");
    let compared = job.program.check_against(&inputs, &values, &AgainstOptions { seed: data.seed, case })?;
    console.print(format_args!("ok: {compared} values of {} are right\n", file.display()))
}

fn bench(model: &ModelArgs, data: &RunArgs, duration: Duration, console: &Console) -> Result<()> {
    let given = data.load()?;
    let options = data.options();
    let start = Instant::now();
    let (job, inputs) = Job::with_inputs(model, given, true, console)?;
    let inputs = job.program.arrange(&inputs)?;
    job.program.prepare(&inputs, options)?;
    let compile = start.elapsed();
    console.doing("timing");
    // A program's inputs are in its own memory, not in the pages of a file.
    let inputs: Vec<_> = inputs.iter().map(crate::Tensor::to_owned_memory).collect();
    let timed = |at_least: usize, duration: Duration| -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        let start = Instant::now();
        while times.len() < at_least || start.elapsed() < duration {
            let call = Instant::now();
            drop(job.program.call(&inputs, options)?);
            times.push(call.elapsed());
        }
        Ok(times)
    };
    timed(MIN_WARM_UP_CALLS, duration / 3)?;
    let times = timed(MIN_TIMED_CALLS, duration)?;
    console.print(report::timing(compile, times, model.passes.json))?;
    if model.passes.json { Ok(()) } else { job.report(model, console) }
}

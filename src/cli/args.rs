//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueHint};

use crate::Tensor;
use crate::format::file;

const EXAMPLES: &str = "\
Examples:
  lower examples/instance_norm.uf                    print its primitives
  lower examples/instance_norm.uf --grad -o g.onnx   write its gradient graph
  lower check examples/instance_norm.uf --grad       compare it with the fused kernel
  lower ops celu                                     see how one op lowers";

/// Takes tensor programs apart: composite ops in, 50 primitives out.
#[derive(Parser)]
#[command(name = "lower", bin_name = "lower", version, after_help = EXAMPLES)]
#[command(arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// A .onnx file, PyTorch's .pt2, Paddle's .json, or a .uf file
    #[arg(value_name = "MODEL", required = true)]
    pub path: Option<PathBuf>,
    #[command(flatten)]
    pub passes: Passes,
    /// Write .uf, .onnx, .mlir, .json (Paddle), .dot, .svg or .html, in place of text on stdout
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a model
    Run {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        data: RunArgs,
        /// Run the original graph on the fused reference kernels
        #[arg(long)]
        fused: bool,
        /// Also give every value on the way, by its name in the text form
        #[arg(long)]
        all_values: bool,
        /// Write the outputs here, or a single one to .npy, in place of a summary on stdout
        #[arg(short, long, value_name = "FILE.safetensors", value_parser = tensor_file)]
        output: Option<PathBuf>,
    },
    /// Compare a lowered model with the fused kernels, on given or random inputs
    Check {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        data: RunArgs,
        /// Name the first wrong value among those that your back end computed
        #[arg(long, value_name = "MINE.safetensors")]
        against: Option<PathBuf>,
        /// Write that node here, as a case
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, requires = "against")]
        case: Option<PathBuf>,
    },
    /// Time a model: from file to ready plan, and the median of warm calls
    Bench {
        #[command(flatten)]
        model: ModelArgs,
        #[command(flatten)]
        data: RunArgs,
        /// Time calls for this long
        #[arg(long, value_name = "S", default_value = "0.5", value_parser = seconds)]
        seconds: Duration,
    },
    /// List the ops, or show how one lowers
    Ops {
        /// A primitive or a composite, by our name or its source's
        name: Option<String>,
        /// Write cases of the primitives here, to test a back end with
        #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
        cases: Option<PathBuf>,
        /// Print the operator reference, as Markdown
        #[arg(long, conflicts_with_all = ["name", "cases"])]
        markdown: bool,
        /// Write the cases of this model's own nodes
        #[arg(long, value_name = "MODEL", requires = "cases")]
        from: Option<PathBuf>,
        #[command(flatten, next_help_heading = "With --from or --target")]
        passes: Passes,
        #[command(flatten)]
        data: RunArgs,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone)]
pub struct ModelArgs {
    /// A .onnx file, PyTorch's .pt2, Paddle's .json, or a .uf file
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    #[command(flatten)]
    pub passes: Passes,
}

// What is done to a model, and what is said of that. A doc comment would become the help of each subcommand.
#[derive(Args, Clone)]
pub struct Passes {
    /// Add gradients
    #[arg(long)]
    pub grad: bool,
    /// Differentiate for these inputs or weights [default: every float one]
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "grad")]
    pub wrt: Vec<String>,
    /// Differentiate only these outputs [default: every float one]
    #[arg(long, value_name = "Y,Z", value_delimiter = ',', requires = "grad")]
    pub of: Vec<String>,
    /// Lower to the ops, dtypes and ranks that this file lists
    #[arg(long, value_name = "FILE.toml", value_hint = ValueHint::FilePath)]
    pub target: Option<PathBuf>,
    /// Leave these composites whole
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub keep: Vec<String>,
    /// Fix an input's shape; `x=` for 0-D
    #[arg(long, value_name = "X=2,3,4", value_parser = shape)]
    pub shape: Vec<(String, Vec<usize>)>,
    /// Fix one dynamic size
    #[arg(long, value_name = "BATCH=8", value_parser = dim)]
    pub dim: Vec<(String, usize)>,
    /// Fix an input's value, from numbers or a .npy file
    #[arg(long, value_name = "AXES=0,2", value_parser = fixed)]
    pub fix: Vec<(String, Fixed)>,
    /// Write the weights here, and make them inputs
    #[arg(long, value_name = "FILE.safetensors", value_parser = tensor_file)]
    pub weights: Option<PathBuf>,
    /// Fold what depends on weights alone, such as a batch norm into its convolution
    #[arg(long, conflicts_with = "weights")]
    pub freeze: bool,
    /// Skip the clean-up by equality saturation
    #[arg(long)]
    pub no_simplify: bool,
    /// Show the graph as it was read
    #[arg(long)]
    pub no_decompose: bool,
    /// Report nodes and time for each pass, and the count of each op
    #[arg(long)]
    pub stats: bool,
    /// Report as one line of JSON
    #[arg(long)]
    pub json: bool,
}

/// The value of an input.
#[derive(Clone)]
pub enum Fixed {
    Numbers(Tensor),
    File(PathBuf),
}

#[derive(Args)]
pub struct RunArgs {
    /// Inputs: a .safetensors file, or NAME=FILE.npy; may be repeated
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub input: Vec<PathBuf>,
    /// Seed the random numbers
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Use this many threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub threads: Option<usize>,
}

impl Cli {
    pub fn writes_files(&self) -> bool {
        match &self.command {
            None => self.output.is_some() || self.passes.weights.is_some(),
            Some(Command::Run { model, output, .. }) => output.is_some() || model.passes.weights.is_some(),
            Some(Command::Ops { cases, .. }) => cases.is_some(),
            Some(Command::Check { case, .. }) => case.is_some(),
            Some(Command::Bench { .. } | Command::Completions { .. }) => false,
        }
    }
}

/// A suffix of another format would hide what the file holds, and is most likely a slip.
fn tensor_file(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    match file::suffix(&path).as_str() {
        "safetensors" | "npy" => Ok(path),
        _ => Err("tensors go to a .safetensors file, or a single one to .npy"),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("write it as 0.5")
}

fn size(text: &str) -> Result<usize, String> {
    text.trim().parse().map_err(|_| format!("{text:?} is not a size"))
}

fn shape(text: &str) -> Result<(String, Vec<usize>), String> {
    let (name, sizes) = text.rsplit_once('=').ok_or("write it as NAME=2,3,4")?;
    Ok((name.into(), sizes.split_terminator(',').map(size).collect::<Result<_, _>>()?))
}

fn dim(text: &str) -> Result<(String, usize), String> {
    let (name, value) = text.rsplit_once('=').ok_or("write it as NAME=8")?;
    Ok((name.into(), size(value)?))
}

fn fixed(text: &str) -> Result<(String, Fixed), String> {
    let form = "write it as NAME=1,2 or NAME=FILE.npy";
    if file::suffix(text.as_ref()) == "npy" {
        let (name, path) = text.split_once('=').ok_or(form)?;
        return Ok((name.into(), Fixed::File(path.into())));
    }
    let (name, list) = text.rsplit_once('=').ok_or(form)?;
    let words: Vec<&str> = list.split_terminator(',').map(str::trim).collect();
    let integer = |word: &str| word.parse().ok().or_else(|| word.to_lowercase().parse::<bool>().ok().map(i64::from));
    let float = |word: &&str| word.parse::<f64>().map_err(|_| format!("{word:?} is not a number: {form}"));
    let numbers = match words.iter().copied().map(integer).collect::<Option<Vec<i64>>>() {
        Some(integers) => Tensor::new(&[words.len()], integers),
        None => Tensor::new(&[words.len()], words.iter().map(float).collect::<Result<_, _>>()?),
    };
    Ok((name.into(), Fixed::Numbers(numbers)))
}

//! The JSON of an exported program, as `torch/_export/serde/schema.py` defines it. Fields without a bearing are left out.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::{Result, bail, ensure, error};
use crate::shape::Axes;
use crate::tensor::DType;

const MAJOR_VERSION: i64 = 8;
const STRIDED_LAYOUT: i64 = 7;

#[derive(Deserialize)]
pub struct Exported {
    pub graph_module: Module,
    #[serde(default)]
    pub range_constraints: BTreeMap<String, Range>,
    /// Conditions on the inputs' sizes, in Python.
    #[serde(default)]
    pub guards_code: Vec<String>,
    schema_version: Version,
}

#[derive(Deserialize)]
struct Version {
    major: i64,
}

#[derive(Deserialize)]
pub struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct Module {
    pub graph: Graph,
    pub signature: Signature,
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput {
        /// PyTorch gives none. `from_torch` does, for its `input_names`.
        name: Option<String>,
    },
    Parameter {
        parameter_name: String,
    },
    Buffer {
        buffer_name: String,
    },
    TensorConstant {
        tensor_constant_name: String,
    },
    ConstantInput(IgnoredAny),
    #[serde(alias = "token")]
    CustomObj(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output", alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    UserOutput {
        /// As for an input.
        name: Option<String>,
    },
    #[serde(alias = "parameter_mutation", alias = "user_input_mutation")]
    BufferMutation {
        #[serde(alias = "parameter_name", alias = "user_input_name")]
        buffer_name: String,
    },
    Token(IgnoredAny),
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: FxHashMap<String, TensorMeta>,
    pub sym_int_values: FxHashMap<String, Size>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: NodeMetadata,
    name: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct NodeMetadata {
    pub stack_trace: Option<String>,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    /// A dtype, a layout and a memory format are numbers too.
    #[serde(rename = "as_int", alias = "as_scalar_type", alias = "as_layout", alias = "as_memory_format")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Text(String),
    /// A number that a node has computed.
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool", alias = "as_optional_tensor")]
    Either(Box<Self>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools", alias = "as_optional_tensors")]
    List(Vec<Self>),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(rename = "as_device", alias = "as_complex", alias = "as_strings", alias = "as_custom_obj")]
    #[serde(alias = "as_operator", alias = "as_nested_tensors", alias = "as_int_lists", alias = "as_float_lists")]
    #[serde(alias = "as_string_to_argument")]
    Other(IgnoredAny),
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

/// JSON has no number for an infinity or NaN.
#[derive(Clone, Copy, Deserialize)]
pub enum Float {
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
    NaN,
    #[serde(untagged)]
    Finite(f64),
}

#[derive(Deserialize, PartialEq)]
pub struct TensorMeta {
    dtype: i64,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
    layout: i64,
}

#[derive(Deserialize, PartialEq)]
pub enum Size {
    #[serde(rename = "as_int")]
    Known(i64),
    /// `hint` is its value in the example that was traced.
    #[serde(rename = "as_expr")]
    Formula { expr_str: String, hint: Option<Box<Self>> },
}

pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| {
        error!("it is not a program as torch.export.save writes it: {cause}").help("export and save it again")
    })
}

impl Exported {
    pub fn decode(json: &[u8]) -> Result<Self> {
        let exported: Self = from_json(json)?;
        match exported.schema_version.major {
            MAJOR_VERSION => Ok(exported),
            other => Err(error!("it has version {other} of PyTorch's schema, and unfuse reads {MAJOR_VERSION}")
                .help("export it again with PyTorch 2.16")),
        }
    }
}

impl Graph {
    /// Its nodes, and those of the graphs in them.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let inner = self.nodes.iter().flat_map(|node| &node.inputs).flat_map(|input| match &input.arg {
            Argument::Graph { graph } => graph.all_nodes(),
            _ => Vec::new(),
        });
        self.nodes.iter().chain(inner).collect()
    }

    pub fn meta(&self, name: &str) -> Result<&TensorMeta> {
        self.tensor_values.get(name).ok_or_else(|| error!("the type of {name:?} is not given"))
    }
}

impl Node {
    /// Its name. Older files name only its results.
    pub fn label(&self) -> &str {
        self.name.as_deref().or_else(|| self.outputs.first()?.name()).unwrap_or_default()
    }

    /// The name of each result, with lists spread out. One that is `None` in PyTorch has none.
    pub fn results(&self) -> Vec<Option<&str>> {
        self.outputs.iter().flat_map(Argument::names).collect()
    }

    /// The innermost line of the user's code that made it, as `model.py:12`.
    pub fn user_line(&self) -> Option<String> {
        let frames = self.metadata.stack_trace.as_ref()?.lines().filter_map(|line| line.trim().strip_prefix("File \""));
        let (file, rest) = frames.rev().find(|frame| !frame.contains("/torch/"))?.split_once("\", line ")?;
        Some(format!("{}:{}", file.rsplit(['/', '\\']).next()?, rest.split(',').next()?).escape_debug().to_string())
    }
}

impl Argument {
    /// The name of the one value that it stands for.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Tensor(Named { name }) | Self::Name(name) => Some(name),
            Self::Either(inner) => inner.name(),
            _ => None,
        }
    }

    fn names(&self) -> Vec<Option<&str>> {
        match self {
            Self::Tensors(tensors) => tensors.iter().map(|tensor| Some(tensor.name.as_str())).collect(),
            Self::List(items) => items.iter().map(Self::name).collect(),
            _ => vec![self.name()],
        }
    }
}

impl From<Float> for f64 {
    fn from(float: Float) -> Self {
        match float {
            Float::Infinity => Self::INFINITY,
            Float::NegativeInfinity => Self::NEG_INFINITY,
            Float::NaN => Self::NAN,
            Float::Finite(number) => number,
        }
    }
}

impl Size {
    pub fn in_example(&self) -> Option<i64> {
        match self {
            Self::Known(size) => Some(*size),
            Self::Formula { hint, .. } => hint.as_ref()?.in_example(),
        }
    }
}

impl TensorMeta {
    pub fn dtype(&self) -> Result<DType> {
        ensure!(self.layout == STRIDED_LAYOUT, "sparse tensors are not supported");
        Ok(match self.dtype {
            1 => DType::U8,
            2 => DType::I8,
            3 => DType::I16,
            4 => DType::I32,
            5 => DType::I64,
            6 => DType::F16,
            7 => DType::F32,
            8 => DType::F64,
            12 => DType::Bool,
            13 => DType::BF16,
            28 => DType::U16,
            34 => DType::U32,
            35 => DType::U64,
            9..=11 => bail!("complex tensors are not supported"),
            other => bail!("PyTorch's dtype number {other} is not supported"),
        })
    }

    /// Its axes from the outermost in memory, if its elements leave no gap and do not overlap. Those of size 1 come first.
    pub fn memory_order(&self) -> Option<Axes> {
        let sizes: Vec<i64> = self.sizes.iter().map(Size::in_example).collect::<Option<_>>()?;
        let strides: Vec<i64> = self.strides.iter().map(Size::in_example).collect::<Option<_>>()?;
        let mut order: Axes = (0..sizes.len()).collect();
        order.sort_by_key(|&axis| (sizes[axis] != 1, std::cmp::Reverse(strides.get(axis))));
        let follows = |span: i64, &axis: &usize| {
            (sizes[axis] == 1 || strides.get(axis) == Some(&span)).then(|| span.checked_mul(sizes[axis]))?
        };
        (sizes.contains(&0) || order.iter().rev().try_fold(1, follows).is_some()).then_some(order)
    }

    /// Whether it lies in row-major order. One whose sizes depend on data is taken to.
    pub fn is_contiguous(&self) -> bool {
        let is_long = |axis: &usize| self.sizes[*axis].in_example() != Some(1);
        self.sizes.iter().any(|size| size.in_example().is_none())
            || self.memory_order().is_some_and(|order| order.into_iter().filter(is_long).is_sorted())
    }
}

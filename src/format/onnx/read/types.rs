//! The types that a file states for its inputs and values.

use std::cell::OnceCell;
use std::rc::Rc;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::error::{Result, ensure, error};
use crate::format::onnx::proto::{Dimension, ValueInfoProto};
use crate::format::onnx::tensors;
use crate::ir::Type;
use crate::shape::{Dim, MAX_RANK, Shape};

/// How exporters spell "any size", in either case. Two sizes of such a name need not be equal.
const PLACEHOLDERS: [&str; 8] = ["", "?", "*", "-1", "none", "null", "unk", "unknown"];

/// Why a value that is no tensor cannot enter or leave a model, or a kept op.
pub const NO_TENSOR: &str = "sequences, maps and optionals";

/// The types that a graph or a function states. They are indexed only if an unknown op asks.
#[derive(Default)]
pub struct StatedTypes<'m> {
    lists: [&'m [ValueInfoProto]; 2],
    by_name: OnceCell<FxHashMap<&'m str, &'m ValueInfoProto>>,
}

impl<'m> StatedTypes<'m> {
    pub fn new(lists: [&'m [ValueInfoProto]; 2]) -> Rc<Self> {
        Rc::new(Self { lists, by_name: OnceCell::new() })
    }

    pub fn find(&self, name: &str) -> Option<&'m ValueInfoProto> {
        let typed = || self.lists.into_iter().flatten().filter(|info| info.r#type.is_some());
        self.by_name.get_or_init(|| typed().map(|info| (&info.name[..], info)).collect()).get(name).copied()
    }
}

/// What kind of value it is, if it is of a kind that we lack.
pub fn unsupported_type(info: &ValueInfoProto) -> Option<String> {
    match &info.r#type.as_ref()?.tensor_type {
        Some(tensor) => tensors::foreign_type(tensor.elem_type.into()),
        None => Some(NO_TENSOR.into()),
    }
}

/// The type that the file states for a value. Where it leaves the rank open, `rank` stands in.
pub fn stated_type(info: &ValueInfoProto, rank: Option<usize>) -> Result<Option<Type>> {
    let tensor =
        info.r#type.as_ref().and_then(|ty| ty.tensor_type.as_ref()).ok_or_else(|| error!("it has no tensor type"))?;
    let dtype = tensors::dtype(tensor.elem_type.into())?;
    let unstated = rank.map(|rank| vec![Dimension::default(); rank]);
    let Some(dims) = tensor.shape.as_ref().map(|shape| &shape.dim).or(unstated.as_ref()) else { return Ok(None) };
    ensure!(dims.len() <= MAX_RANK, "a rank of {} is over the limit of {MAX_RANK}", dims.len());
    let is_placeholder = |name: &str| PLACEHOLDERS.iter().any(|placeholder| placeholder.eq_ignore_ascii_case(name));
    let size = |(axis, dim): (usize, &Dimension)| match (dim.dim_value, dim.dim_param.as_deref()) {
        (Some(size @ 0..), _) => Ok(Dim::from(size)),
        (Some(size @ ..=-2), _) => Err(error!("its size {size} is negative")),
        (_, Some(name)) if !is_placeholder(name) => Ok(Dim::named(name)),
        _ => Ok(Dim::named(format!("{}_{axis}", info.name))),
    };
    let shape: Shape = dims.iter().enumerate().map(size).try_collect()?;
    Ok(Some(Type { dtype, shape }))
}

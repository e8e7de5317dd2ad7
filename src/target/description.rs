//! [`Target`]: what a back end has.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::vocabulary::{is_primitive_op, own_names};
use crate::ir::{Composite, Type};
use crate::tensor::DType;

pub type Names = IndexSet<String, FxBuildHasher>;

/// What a back end has: its ops, dtypes and ranks. The default has the 50 primitives, with no limit.
///
/// ```
/// use unfuse::{Program, Target};
///
/// let target = Target::parse(r#"ops = ["Softmax", "Add", "Mul"]"#)?;
/// let program = Program::parse("fn main(x: f32[4]) { y = softmax(x) return y }")?;
/// assert!(program.lower_to(&target)?.op_counts().contains_key("softmax"));
/// # Ok::<(), unfuse::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// ONNX op types and our own names. `None` is every primitive.
    pub(crate) ops: Option<Names>,
    /// Composites that stay whole in every call, by our name or their source's.
    pub(crate) keep: Vec<String>,
    pub(crate) dtypes: Option<Vec<DType>>,
    pub(crate) max_rank: Option<usize>,
    pub(crate) is_static: bool,
    pub(crate) opset: Option<i64>,
    /// The functions of its file of rules.
    pub(crate) functions: Vec<Arc<dyn Composite>>,
}

impl Target {
    /// The same target, which also has these ops: by our name (`layer_norm`) or the source's (`LayerNormalization`).
    pub fn keeping(mut self, names: &[impl AsRef<str>]) -> Self {
        for name in names.iter().map(AsRef::as_ref) {
            let is_primitive = is_primitive_op(name) || own_names().any(|own| own == name);
            match self.ops.as_mut().filter(|_| is_primitive) {
                Some(ops) => {
                    ops.insert(name.into());
                    self.keep.extend(crate::decomp::find_any(name).map(|_| name.into()));
                }
                None => self.keep.push(name.into()),
            }
        }
        self
    }

    /// Whether a graph of primitives may have to change to fit it.
    pub(crate) fn restricts(&self) -> bool {
        self.ops.is_some() || self.dtypes.is_some() || self.max_rank.is_some() || self.is_static || self.opset.is_some()
    }

    /// Whether its `ops` hold this very name.
    pub(crate) fn lists(&self, name: &str) -> bool {
        self.ops.as_ref().is_some_and(|ops| ops.contains(name))
    }

    pub(crate) fn has_dtype(&self, dtype: DType) -> bool {
        self.dtypes.as_ref().is_none_or(|dtypes| dtypes.contains(&dtype))
    }

    pub(crate) fn has_rank(&self, rank: usize) -> bool {
        self.max_rank.is_none_or(|most| rank <= most)
    }

    pub(crate) fn has_type(&self, ty: Type) -> bool {
        self.has_dtype(ty.dtype) && self.has_rank(ty.shape.rank())
    }

    pub(crate) fn has_opset(&self, opset: i64) -> bool {
        self.opset.is_none_or(|own| opset <= own)
    }
}

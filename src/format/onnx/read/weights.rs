//! The initializers of subgraphs. Each becomes one weight with a name of its own, however often its graph is read.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::format::onnx::proto::{ModelProto, TensorProto};
use crate::ir::{Builder, Expr};
use crate::tensor::Tensor;

pub struct InnerWeights<'m, 'g> {
    model: &'m ModelProto,
    read: FxHashMap<*const TensorProto, Expr<'g>>,
    /// Filled when the first is read.
    taken_names: FxHashSet<String>,
}

impl<'m, 'g> InnerWeights<'m, 'g> {
    pub fn new(model: &'m ModelProto) -> Self {
        Self { model, read: FxHashMap::default(), taken_names: FxHashSet::default() }
    }

    /// A name that is taken gets `_2`, then `_3`.
    pub fn get(
        &mut self,
        builder: &'g Builder,
        proto: &'m TensorProto,
        data: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Expr<'g>> {
        if let Some(&weight) = self.read.get(&(proto as *const _)) {
            return Ok(weight);
        }
        if self.read.is_empty() {
            self.taken_names.extend(self.model.graph.iter().flat_map(|main| main.defined_names()).map(String::from));
        }
        let numbered = (2..).map(|count| format!("{}_{count}", proto.name));
        let name = [proto.name.clone()].into_iter().chain(numbered).find(|name| self.taken_names.insert(name.clone()));
        let weight = builder.weight(name.expect("the names never end"), data()?);
        self.read.insert(proto, weight);
        Ok(weight)
    }
}

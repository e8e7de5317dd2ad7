//! One node in one run, as a back end's kernel is given it.

use smallvec::SmallVec;

use super::{Builder, Graph, Op, Origin, Type, Value, Values, eval, infer};
use crate::error::{Result, bail, error};
use crate::tensor::{DType, Tensor};

/// A node in one run: every size is a number, and a random op has its seed.
#[derive(Clone, Debug)]
pub struct BoundNode {
    /// Its place in the graph. A node in a branch or a loop has none.
    pub value: Option<Value>,
    /// Where it came from.
    pub origin: Origin,
    /// A primitive, or the call of a composite that was kept. An input or a weight comes as the primitive `const`.
    /// A branch or a loop comes as the primitives that it runs, with `const`, `slice`, `reshape` and `concat` between them.
    pub op: Op,
    /// The types of its results. A primitive has one. A size that a composite is yet to compute is a symbol.
    pub types: Vec<Type>,
    pub(crate) operand_dtypes: SmallVec<[DType; 4]>,
}

impl BoundNode {
    /// Its right results: from the plain evaluator, or from the composite's reference kernel.
    pub fn evaluate(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        match &self.op {
            Op::Prim(prim) => {
                let types: Vec<_> = operands.iter().map(Type::of).collect();
                let ty = infer(prim, &types, &mut Vec::new())?;
                Ok(vec![eval(prim, operands, ty)?])
            }
            Op::Call(call) => {
                // A kernel leaves the checking of its operands to the rule.
                self.alone(&operands.iter().map(Type::of).collect::<Vec<_>>())?;
                let results = call.op.fused(&call.spread(operands.iter().cloned()), 0);
                results.unwrap_or_else(|| Err(error!("{} has no fused kernel", call.op.name())))
            }
            _ => Err(error!("{} computes nothing", self.op.name())),
        }
    }

    /// A graph of this node alone, from inputs `a, b, ..` of these types to outputs `y, y1, ..`.
    pub(crate) fn alone(&self, operands: &[Type]) -> Result<Graph> {
        let builder = Builder::new();
        let input_name = |at: usize| ('a'..='w').nth(at).map_or_else(|| format!("x{at}"), String::from);
        let inputs: Values = operands.iter().enumerate().map(|(at, &ty)| builder.input(input_name(at), ty)).collect();
        let results = match &self.op {
            Op::Prim(prim) => {
                Values::from_elem(builder.push(self.op.clone(), &inputs, infer(prim, operands, &mut vec![])?), 1)
            }
            Op::Call(call) => builder.call_shared(call.op.clone(), &call.spread(inputs))?,
            _ => bail!("{} computes nothing", self.op.name()),
        };
        let output_name = |at: usize| if at == 0 { "y".to_owned() } else { format!("y{at}") };
        builder.finish(results.into_iter().enumerate().map(|(at, result)| (output_name(at), result)))
    }
}

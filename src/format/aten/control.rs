//! The higher-order ops: `no_grad` and `autocast` blocks, `cond`, `while_loop` and `scan`. Their arguments have no names.

use super::schema::Graph;
use super::site::Site;
use super::value::Value;
use super::walk::{Reader, as_size};
use crate::error::{Result, bail, ensure};
use crate::ir::{Expr, Repeat, Values};
use crate::shape::Shape;
use crate::tensor::DType;

pub type Rule = for<'a, 'g> fn(&mut Reader<'a, 'g>, &Site<'_, 'a, 'g>) -> Result<Vec<Value<'a, 'g>>>;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "wrap_with_set_grad_enabled" => |reader, op| reader.with_gradients(op),
        "wrap_with_autocast" => |reader, op| {
            // The device, the dtype and two flags. The types in the block show the casts that they cause.
            (0..4).for_each(|position| _ = op.has(position));
            reader.graph(op.get(4)?, op.rest(5))
        },
        "cond" => |reader, op| reader.cond(op),
        "while_loop" => |reader, op| reader.while_loop(op),
        "scan" => |reader, op| reader.scan(op),
        _ => return None,
    })
}

impl<'a, 'g: 'a> Reader<'a, 'g> {
    fn with_gradients(&mut self, op: &Site<'_, 'a, 'g>) -> Result<Vec<Value<'a, 'g>>> {
        let is_enabled = op.get(0)?;
        let first_inner = self.memory.next();
        let around = std::mem::replace(&mut self.records_gradients, is_enabled);
        let results = self.graph(op.get(1)?, op.rest(2))?;
        self.records_gradients = around;
        let cut_off = |result| match result {
            Value::Tensor(_, place) if !is_enabled && place >= first_inner => {
                let place = self.memory.add_detached(place)?;
                self.at(place)
            }
            _ => Ok(result),
        };
        results.into_iter().map(cut_off).collect()
    }

    fn cond(&mut self, op: &Site<'_, 'a, 'g>) -> Result<Vec<Value<'a, 'g>>> {
        let branches: [&Graph; 2] = [op.get(2)?, op.get(1)?];
        let operands: Vec<Value> = op.get(3)?;
        let branch = |taken: bool| self.region(branches[usize::from(taken)], &[], &operands);
        let results = op.builder.branch(op.operand(0, DType::Bool)?, branch)?;
        self.results(op, &results)
    }

    fn while_loop(&mut self, op: &Site<'_, 'a, 'g>) -> Result<Vec<Value<'a, 'g>>> {
        let [test, body]: [&Graph; 2] = [op.get(0)?, op.get(1)?];
        let captured: Vec<Value> = op.get(3)?;
        let with_condition = |reader: &mut Self, mut values: Values<'g>| {
            let [condition] = reader.region(test, &values, &captured)?[..] else { bail!("it needs one condition") };
            values.insert(0, condition.reshape(Shape::scalar()).cast(DType::Bool));
            Ok(values)
        };
        let first = self.tensors(&op.get::<Vec<Value>>(2)?)?;
        let carried = with_condition(self, first)?;
        let results =
            op.builder.repeat(Repeat { conditional: true, carried: &carried, ..Repeat::default() }, |step| {
                let next = self.region(body, &step.carried[1..], &captured)?;
                with_condition(self, next)
            })?;
        self.results(op, &results[1..])
    }

    fn scan(&mut self, op: &Site<'_, 'a, 'g>) -> Result<Vec<Value<'a, 'g>>> {
        let body = op.get(0)?;
        let [carried, sliced]: [Vec<Expr>; 2] = [op.get(1)?, op.get(2)?];
        let captured: Vec<Value> = op.get(3)?;
        let repeat = Repeat { carried: &carried, sliced: &sliced, ..Repeat::default() };
        let results =
            op.builder.repeat(repeat, |step| self.region(body, &[step.carried, step.slices].concat(), &captured))?;
        self.results(op, &results)
    }

    /// Reads a branch or a body on values of its own, and then on those from around it. It must write to none of them.
    fn region(&mut self, graph: &'a Graph, own: &[Expr<'g>], captured: &[Value<'a, 'g>]) -> Result<Values<'g>> {
        let around = self.symbols.clone();
        let own = own.iter().map(|&value| (Some(value), &Value::None));
        let captured =
            captured.iter().map(|value| (if let Value::Tensor(x, _) = value { Some(*x) } else { None }, value));
        let mut inputs = Vec::new();
        for (position, (tensor, other)) in own.chain(captured).enumerate() {
            let name = graph.inputs.get(position).and_then(|input| input.name());
            inputs.push(match (tensor, name.and_then(|name| graph.tensor_values.get(name))) {
                (Some(tensor), Some(meta)) => self.fresh(tensor, Some(meta)),
                (Some(number), None) => Value::Int(as_size(number)?),
                (None, _) => other.clone(),
            });
        }
        let outputs = self.graph(graph, inputs.clone())?;
        let is_written = |input: &Value| matches!(*input, Value::Tensor(_, place) if self.memory.writes(place) > 0);
        ensure!(!inputs.iter().any(is_written), "a branch or a loop's body must not write to its inputs");
        self.symbols = around;
        self.tensors(&outputs)
    }

    fn results(&mut self, op: &Site<'_, 'a, 'g>, results: &[Expr<'g>]) -> Result<Vec<Value<'a, 'g>>> {
        ensure!(
            results.len() == op.results.len(),
            "its graphs give {} results, but it has {}",
            results.len(),
            op.results.len()
        );
        let result = |(&result, &meta): (&Expr<'g>, _)| match meta {
            Some(meta) => self.symbols.conform("a result", result, meta).map(|result| self.fresh(result, Some(meta))),
            None => as_size(result).map(Value::Int),
        };
        results.iter().zip(&op.results).map(result).collect()
    }
}

//! One MLIR function: its signature, and its ops in the generic form, written as they are made.

use std::fmt::{self, Display, Formatter};
use std::io::Write;
use std::rc::Rc;

use itertools::Itertools;

use super::prepare::prepare;
use super::syntax::{Quoted, TensorType, write_elements};
use super::{primitives, takes_seed};
use crate::error::{Result, ensure};
use crate::ir::{Binary, Builder, Call, Graph, Node, Op, Prim, Type, Unary, Value};
use crate::tensor::{DType, Scalar, Tensor};

/// A value of the function.
#[derive(Clone, Copy)]
pub struct Register {
    number: usize,
    pub ty: Type,
}

impl Display for Register {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "%{}", self.number)
    }
}

pub struct Function<'a> {
    out: &'a mut dyn Write,
    registers: usize,
    depth: usize,
}

/// Writes the ops of a region on its arguments, and gives its result.
pub type Body<'a> = dyn Fn(&mut Function, &[Register]) -> Result<Register> + 'a;

/// Writes a graph as a function, and gives the decompositions that it refers to as `@composite_0` and so on.
pub fn write(declaration: &str, graph: &Graph, out: &mut dyn Write) -> Result<Vec<Graph>> {
    let (graph, seed) = prepare(graph)?;
    let mut function = Function { out, registers: 0, depth: 2 };
    let mut registers: Vec<Option<Register>> = vec![None; graph.nodes().len()];
    let inputs = graph.inputs().iter().sorted_by_key(|&(name, _)| Some(name) == seed.as_ref());
    let parameters = inputs.map(|(name, &input)| {
        let register = *registers[input.index()].insert(function.register(graph[input].ty));
        format!("{register}: {}", named(register.ty, name))
    });
    let parameters = parameters.collect_vec().join(", ");
    let results = graph.outputs().iter().map(|(name, &output)| named(graph[output].ty, name)).join(", ");
    writeln!(function.out, "  func.func {declaration}({parameters}) -> ({results}) {{")?;

    let mut decompositions = Vec::new();
    let register =
        |registers: &[Option<Register>], value: Value| registers[value.index()].expect("operands come first");
    for (value, node) in graph.iter() {
        let operand = |&arg: &Value| match is_rewritten_unsoundly(&graph, node, &graph[arg]) {
            true => function.op("optimization_barrier", &[register(&registers, arg)], "", graph[arg].ty),
            false => Ok(register(&registers, arg)),
        };
        let operands: Vec<_> = node.args.iter().map(operand).try_collect()?;
        let results = match &node.op {
            Op::Input | Op::Result(_) => continue,
            Op::Weight(weight) => vec![function.constant(&weight.tensor)?],
            Op::Prim(prim) => vec![primitives::write(&mut function, prim, &operands, node.ty)?],
            Op::Call(call) => {
                decompositions.push(decomposition(call, &operands).map_err(|error| graph.blame(node.origin, error))?);
                let types = graph.nodes()[value.index()..][..call.results].iter().map(|node| node.ty).collect_vec();
                function.composite(call, decompositions.len() - 1, &operands, &types)?
            }
        };
        registers[value.index()..].iter_mut().zip(results).for_each(|(slot, result)| *slot = Some(result));
    }
    let outputs = graph.outputs().values().map(|&output| register(&registers, output)).collect_vec();
    function.general("func.return", &outputs, None, "", &[])?;
    writeln!(function.out, "  }}")?;
    Ok(decompositions)
}

fn named(ty: Type, name: &str) -> String {
    format!("{} {{unfuse.name = {}}}", TensorType(ty), Quoted(name))
}

/// Whether XLA would join a node to this operand in a way that changes where rounding, overflow or NaN happens.
fn is_rewritten_unsoundly(graph: &Graph, outer: &Node, inner: &Node) -> bool {
    use {Binary::*, Unary::*};
    let has_constant =
        |node: &Node| node.args.iter().any(|&arg| graph.splat(arg).is_some() || graph[arg].tensor().is_some());
    let Some(pair) = outer.prim().zip(inner.prim()).filter(|_| inner.ty.dtype.is_float()) else { return false };
    match pair {
        (Prim::Binary(Add | Sub), Prim::Binary(Add | Sub)) | (Prim::Binary(Mul), Prim::Binary(Mul | Div)) => {
            has_constant(outer) && has_constant(inner)
        }
        (Prim::Binary(Div), Prim::Binary(Mul)) => has_constant(outer) && has_constant(inner),
        (Prim::Binary(Div), Prim::Binary(Div)) | (Prim::Unary(Log), Prim::Unary(Exp) | Prim::Binary(Pow)) => true,
        // A round trip through a narrower float must round.
        (Prim::Cast(to), Prim::Cast(from)) => {
            to.is_float() && from.size() < to.size() && graph[inner.args[0]].ty.dtype.is_float()
        }
        _ => false,
    }
}

fn decomposition(call: &Call, operands: &[Register]) -> Result<Graph> {
    let builder = Builder::new();
    builder.set_keep(Rc::new(|_| false));
    let inputs =
        operands.iter().enumerate().map(|(position, operand)| builder.input(format!("x{position}"), operand.ty));
    let results = builder.call_shared(call.op.clone(), &call.spread(inputs))?;
    let graph =
        builder.finish(results.into_iter().enumerate().map(|(position, result)| (format!("y{position}"), result)))?;
    ensure!(!takes_seed(&graph), "a random op cannot be kept in StableHLO: leave it out of --keep");
    Ok(super::sizes::without_symbols(&graph)?.into_owned())
}

impl Function<'_> {
    fn register(&mut self, ty: Type) -> Register {
        self.registers += 1;
        Register { number: self.registers - 1, ty }
    }

    fn indent(&mut self) -> Result<()> {
        Ok(write!(self.out, "{:1$}", "", 2 * self.depth)?)
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Result<Register> {
        let result = self.register(Type::of(tensor));
        self.indent()?;
        write!(self.out, "{result} = stablehlo.constant dense<")?;
        write_elements(tensor, self.out)?;
        writeln!(self.out, "> : {}", TensorType(result.ty))?;
        Ok(result)
    }

    pub fn scalar(&mut self, dtype: DType, value: Scalar) -> Result<Register> {
        self.constant(&Tensor::from_scalars(dtype, &[], [value]))
    }

    /// An op with one result and no region. A name without a dialect is StableHLO's.
    pub fn op(&mut self, name: &str, operands: &[Register], attributes: &str, ty: Type) -> Result<Register> {
        Ok(self.general(name, operands, None, attributes, &[ty])?[0])
    }

    /// Any op. A region is given by the types of its arguments, and its body.
    pub fn general(
        &mut self,
        name: &str,
        operands: &[Register],
        region: Option<(&[Type], &Body)>,
        attributes: &str,
        types: &[Type],
    ) -> Result<Vec<Register>> {
        let results = types.iter().map(|&ty| self.register(ty)).collect_vec();
        let (assign, dialect) =
            (if types.is_empty() { "" } else { " = " }, if name.contains('.') { "" } else { "stablehlo." });
        self.indent()?;
        write!(
            self.out,
            "{}{assign}\"{dialect}{name}\"({})",
            results.iter().format(", "),
            operands.iter().format(", ")
        )?;
        if let Some((parameters, body)) = region {
            self.region(parameters, body)?;
        }
        if !attributes.is_empty() {
            write!(self.out, " {{{attributes}}}")?;
        }
        let [from, to] =
            [operands, &results].map(|list| list.iter().map(|register| TensorType(register.ty)).format(", "));
        writeln!(self.out, " : ({from}) -> ({to})")?;
        Ok(results)
    }

    fn region(&mut self, parameters: &[Type], body: &Body) -> Result<()> {
        let arguments = parameters.iter().map(|&ty| self.register(ty)).collect_vec();
        let declared = arguments.iter().map(|argument| format!("{argument}: {}", TensorType(argument.ty))).join(", ");
        writeln!(self.out, " ({{ ^bb0({declared}):")?;
        self.depth += 1;
        let result = body(self, &arguments)?;
        self.general("return", &[result], None, "", &[])?;
        self.depth -= 1;
        self.indent()?;
        Ok(write!(self.out, "}})")?)
    }

    /// The attributes are strings, spelt as in the text form.
    fn composite(
        &mut self,
        call: &Call,
        number: usize,
        operands: &[Register],
        types: &[Type],
    ) -> Result<Vec<Register>> {
        let own = call
            .op
            .attributes()
            .into_iter()
            .map(|(name, value)| format!("{name} = {}", Quoted(&value.to_string())))
            .join(", ");
        let name = format!("unfuse.{}", call.op.name());
        let attributes =
            format!("name = {}, composite_attributes = {{{own}}}, decomposition = @composite_{number}", Quoted(&name));
        self.general("composite", operands, None, &attributes, types)
    }
}

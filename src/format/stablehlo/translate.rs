//! The walk from a graph to the ops of one function.

use std::io::Write;
use std::rc::Rc;

use itertools::Itertools;

use super::barriers::needs_barrier;
use super::function::{Function, Register};
use super::syntax::Quoted;
use super::{flow, primitives};
use crate::error::{Result, error};
use crate::format::origin::scope;
use crate::ir::{Builder, Call, Graph, Op, Prim, Type, Value};
use crate::target::Target;
use crate::target::xla::{Fitted, fit_to_xla};

/// Writes a graph as a function, and gives the decompositions that it refers to as `@composite_0` and so on.
pub fn function(declaration: &str, graph: &Graph, target: &Target, out: &mut dyn Write) -> Result<Vec<Graph>> {
    let Fitted { graph, seed } = fit_to_xla(graph, target)?;
    let inputs = graph.inputs().iter().sorted_by_key(|&(name, _)| Some(name) == seed.as_ref()).collect_vec();
    let parameters = inputs.iter().map(|&(name, &input)| (name.as_str(), graph[input].ty)).collect_vec();
    let results = graph.outputs().iter().map(|(name, &output)| (name.as_str(), graph[output].ty)).collect_vec();
    let (mut function, arguments) = Function::open(out, declaration, &parameters, &results)?;

    // The seed is the last parameter, wherever its node is.
    let arguments =
        inputs.into_iter().zip(arguments).sorted_by_key(|&((_, &input), _)| input).map(|(_, argument)| argument);
    let mut decompositions = Vec::new();
    let outputs = nodes(&mut function, &graph, &arguments.collect_vec(), &mut decompositions)?;
    function.close(&outputs)?;
    Ok(decompositions)
}

/// Writes the nodes of a graph or a region on these inputs, and gives its outputs.
pub fn nodes(
    function: &mut Function,
    graph: &Graph,
    inputs: &[Register],
    decompositions: &mut Vec<Graph>,
) -> Result<Vec<Register>> {
    let mut registers: Vec<Option<Register>> = vec![None; graph.nodes().len()];
    graph.inputs().values().zip(inputs).for_each(|(input, &given)| registers[input.index()] = Some(given));
    let register =
        |registers: &[Option<Register>], value: Value| registers[value.index()].expect("operands come first");
    let mut located = None;
    for (value, node) in graph.iter() {
        if located.replace(node.origin) != Some(node.origin) {
            function.locate(scope(graph, node.origin).map(|parts| parts.concat()));
        }
        let operand = |&arg: &Value| match needs_barrier(graph, node, &graph[arg]) {
            true => function.op("optimization_barrier", &[register(&registers, arg)], "", graph[arg].ty),
            false => Ok(register(&registers, arg)),
        };
        let operands: Vec<_> = node.args.iter().map(operand).try_collect()?;
        let results = match &node.op {
            Op::Input | Op::Result(_) => continue,
            Op::If(choice) => flow::branch(function, choice, &operands, &graph.result_types(value), decompositions)?,
            Op::Loop(repeat) => flow::repeat(function, repeat, &operands, &graph.result_types(value), decompositions)?,
            Op::Size(_) => operands,
            Op::Weight(weight) => vec![function.constant(&weight.tensor)?],
            Op::Prim(prim) => vec![primitives::write(function, prim, &operands, node.ty)?],
            Op::Call(call) => {
                let types = operands.iter().map(|operand| operand.ty).collect_vec();
                let attributes = composite_attributes(call, decompositions.len());
                decompositions.push(decomposition(call, &types).map_err(|error| graph.blame(node.origin, error))?);
                function.general("composite", &operands, None, &attributes, &graph.result_types(value))?
            }
        };
        registers[value.index()..].iter_mut().zip(results).for_each(|(slot, result)| *slot = Some(result));
    }
    Ok(graph.outputs().values().map(|&output| register(&registers, output)).collect())
}

/// The composite's own attributes are strings, spelt as in the text form.
fn composite_attributes(call: &Call, number: usize) -> String {
    let own = call.op.attributes().into_iter().map(|(name, value)| format!("{name} = {}", Quoted(&value.to_string())));
    let name = format!("unfuse.{}", call.op.name());
    format!(
        "name = {}, composite_attributes = {{{}}}, decomposition = @composite_{number}",
        Quoted(&name),
        own.format(", ")
    )
}

fn decomposition(call: &Call, operands: &[Type]) -> Result<Graph> {
    let builder = Builder::new();
    builder.set_keep(Rc::new(|_| false));
    let inputs = operands.iter().enumerate().map(|(position, &ty)| builder.input(format!("x{position}"), ty));
    let results = builder.call_shared(call.op.clone(), &call.spread(inputs))?;
    let graph =
        builder.finish(results.into_iter().enumerate().map(|(position, result)| (format!("y{position}"), result)))?;
    // A decomposition sees its operands alone, and neither the seed nor the inputs that sizes are read from.
    let prims = || graph.all_nodes().filter_map(|node| node.prim());
    let what = if prims().any(|prim| matches!(prim, Prim::Random { .. })) {
        "a random op"
    } else if !prims().all(Prim::is_static) || graph.guards().next().is_some() {
        "an op with an attribute that is read from an input"
    } else {
        return Ok(graph);
    };
    Err(error!("{what} cannot be kept in StableHLO").help("do not keep it").command_help("leave it out of --keep"))
}

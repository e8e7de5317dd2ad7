//! Cases for a back end: one node each, with its operands, its right results and how far off they may be.

mod fill;
mod templates;
mod tolerance;

use std::path::Path;

use itertools::{Itertools, iproduct};
use rustc_hash::FxHashSet;

pub use tolerance::Tolerance;

use self::templates::templates;
use super::{CheckOptions, Reference, inputs};
use crate::error::{Error, Result};
use crate::exec::Executable;
use crate::format::{file, onnx, tensors, text};
use crate::ir::{BoundNode, Graph, Op, Prim, Run, Type};
use crate::target::Target;
use crate::tensor::{DType, Tensor, Tensors};

pub struct Case {
    graph: Graph,
    inputs: Tensors,
    outputs: Tensors,
    tolerance: Tolerance,
}

impl Case {
    /// Computes what a graph of one node must give.
    fn new(graph: Graph, inputs: Vec<Tensor>) -> Result<Self> {
        let outputs = Reference::default().run(&graph, &inputs)?;
        let tolerance = Tolerance::of(&graph[graph.outputs()[0]].op, &inputs, &outputs);
        let inputs = graph.inputs().keys().cloned().zip(inputs).collect();
        let outputs = graph.outputs().keys().cloned().zip(outputs).collect();
        Ok(Self { graph, inputs, outputs, tolerance })
    }

    pub fn of_node(node: &BoundNode, operands: &[Tensor]) -> Result<Self> {
        Self::new(node.alone(&operands.iter().map(Type::of).collect_vec())?, operands.to_vec())
    }

    /// Writes the program as ONNX and as text, its inputs, its outputs and its tolerance.
    pub fn save(&self, folder: &Path, target: &Target) -> Result<()> {
        std::fs::create_dir_all(folder)
            .map_err(|cause| Error::from(cause).context("cannot make the folder").in_file(folder))?;
        onnx::write(&self.graph, target, &folder.join("model.onnx"))?;
        text::write(&self.graph, "", &folder.join("model.uf"))?;
        tensors::save_tensors(&self.inputs, folder.join("inputs.safetensors"))?;
        tensors::save_tensors(&self.outputs, folder.join("outputs.safetensors"))?;
        let Tolerance { relative, absolute } = self.tolerance;
        file::write(&folder.join("case.json"), |out| {
            Ok(writeln!(out, r#"{{"rtol": {relative:e}, "atol": {absolute:.2e}}}"#)?)
        })
    }
}

/// The dtypes that a primitive takes, in at least one of its forms.
pub fn dtypes_of(primitive: &str) -> Vec<DType> {
    let templates = templates().into_iter().filter(|template| template.primitive() == primitive).collect_vec();
    DType::ALL.into_iter().filter(|&dtype| templates.iter().any(|template| template.graph(dtype).is_some())).collect()
}

/// The graph of one node of each case that a target can run, with the case's name.
pub fn graphs_of(only: Option<&str>, target: &Target) -> Vec<(String, Graph, fill::Fill)> {
    let chosen =
        templates().into_iter().filter(|template| only.is_none_or(|only| template.primitive() == only)).collect_vec();
    let case = |(template, dtype): (&templates::Template, DType)| {
        let graph = template.graph(dtype).filter(|graph| target.runs(graph))?;
        Some((format!("{}-{dtype}", template.name), graph, template.fill))
    };
    iproduct!(&chosen, DType::ALL).filter_map(case).collect()
}

/// Hands over the cases of one primitive, or of all, each with its name.
pub fn of_primitives(
    only: Option<&str>,
    target: &Target,
    mut take: impl FnMut(String, Case) -> Result<()>,
) -> Result<()> {
    for (name, graph, fill) in graphs_of(only, target) {
        let inputs = fill::inputs(&graph, fill);
        take(name, Case::new(graph, inputs)?)?;
    }
    Ok(())
}

/// Hands over a case for each distinct node of a lowered graph, with the operands that it has in a run.
pub fn of_model(
    graph: &Graph,
    only: Option<&str>,
    options: &CheckOptions,
    mut take: impl FnMut(String, Case) -> Result<()>,
) -> Result<()> {
    // The executor supplies the operands, since the plain evaluator would take minutes over a whole model.
    let on_executor = |node: &BoundNode, operands: &[Tensor]| match &node.op {
        Op::Prim(Prim::Const(tensor)) => Ok(vec![tensor.clone()]),
        _ => {
            let alone = crate::decomp::decompose(&node.alone(&operands.iter().map(Type::of).collect_vec())?, &[])?;
            Executable::new(alone.into()).run(operands, options.seed, options.threads)
        }
    };
    let inputs = match &options.inputs {
        Some(given) => graph.arrange(given)?,
        None => {
            let runs = |inputs: &[Tensor]| {
                graph
                    .walk(&Run::new(graph, inputs, options.seed)?.until(&inputs::step_limit()), &[], on_executor)
                    .map(drop)
            };
            let elements = |inputs: &Vec<Tensor>| inputs.iter().map(Tensor::numel).sum::<usize>();
            inputs::trials(graph, options, runs)?.into_iter().max_by_key(elements).unwrap_or_default()
        }
    };
    let mut seen = FxHashSet::default();
    let walked = graph.walk(&Run::new(graph, &inputs, options.seed)?, &[], |node, operands| {
        let name = node.op.name();
        let types = operands.iter().map(Type::of).collect_vec();
        let is_wanted = name != "const" && only.is_none_or(|only| only == name);
        if is_wanted && seen.insert(format!("{name} {:?} {types:?}", node.op.attributes())) {
            let dtype = node.types[0].dtype;
            let place =
                node.value.map_or_else(|| format!("inner_{}", seen.len()), |value| format!("node_{}", value.index()));
            take(format!("{name}-{place}-{dtype}"), Case::of_node(node, operands)?)?;
        }
        on_executor(node, operands)
    });
    walked.map(drop)
}

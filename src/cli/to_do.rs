//! `lower ops --target`: the kernels that a back end must write.

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use crate::check::cases;
use crate::decomp::{self, Kernels};
use crate::format::onnx::KeptBy;
use crate::ir::{Op, PRIMITIVES};
use crate::target::vocabulary::{own_names, variant_name};
use crate::tensor::DType;
use crate::{CheckOptions, Program, Target};

/// A sample of a composite that a target has.
pub struct SampleCall {
    pub name: String,
    pub program: Program,
    pub options: CheckOptions,
}

/// The samples that a target leaves whole.
pub fn calls(target: &Target) -> Vec<SampleCall> {
    let listed = KeptBy::new(target);
    let kept = target.keep.iter().filter_map(|name| decomp::find_any(name)).collect_vec();
    let all = listed.names().into_iter().filter_map(|name| decomp::find(&name)).chain(kept.iter().cloned());
    let mut calls = Vec::new();
    for op in all.unique_by(|op| op.name().to_owned()) {
        for (program, options) in op.samples().iter().filter_map(|sample| Program::sample(&*op, sample).ok()) {
            let graph = program.graph();
            let stays = graph.nodes().iter().all(|node| match &node.op {
                Op::Call(call) if kept.iter().all(|kept| kept.name() != op.name()) => {
                    listed.has(&*call.op, &call.spread(node.args.iter().map(|&arg| graph[arg].ty)))
                }
                _ => true,
            });
            calls.extend(stays.then(|| SampleCall { name: op.name().into(), program, options }));
        }
    }
    calls
}

/// Each kernel with its dtypes, and then the primitives that need none.
pub fn list(target: &Target) -> String {
    let mut kernels: IndexMap<String, IndexSet<DType>> = IndexMap::new();
    for (_, graph, _) in cases::graphs_of(None, target) {
        let node = &graph[graph.outputs()[0]];
        let data = node.args.iter().map(|&arg| graph[arg].ty.dtype).nth(usize::from(node.op_name() == "select"));
        if let Some(prim) = node.prim() {
            kernels.entry(variant_name(prim).into()).or_default().insert(data.unwrap_or(node.ty.dtype));
        }
    }
    for name in ["if", "loop"].into_iter().filter(|name| target.has_flow(name)) {
        kernels.entry(name.into()).or_default();
    }
    for SampleCall { name, program, .. } in calls(target) {
        kernels.entry(name).or_default().extend(program.inputs().first().map(|(_, ty)| ty.dtype));
    }
    let row = |(name, dtypes): (&String, &IndexSet<DType>)| {
        let listed = DType::ALL.into_iter().filter(|dtype| dtypes.contains(dtype)).join(", ");
        format!("{}\n", format!("{name:<20}{listed}").trim_end())
    };
    let has_variants =
        |name: &str| own_names().any(|other| other.split_once(':').is_some_and(|(whole, _)| whole == name));
    let is_primitive = |name: &str| PRIMITIVES.iter().any(|entry| name.split(':').next() == Some(entry.name));
    let others =
        own_names().unique().filter(|name| is_primitive(name) && !has_variants(name) && !kernels.contains_key(*name));
    let others = others.collect_vec().chunks(8).map(|line| format!("  {}\n", line.join(" "))).join("");
    format!(
        "{:<20}dtypes\n{}\n{}{others}`--cases DIR` writes tests for these kernels.\n",
        "kernel",
        kernels.iter().map(row).format(""),
        if others.is_empty() { "" } else { "Built from those, where there is a route:\n" }
    )
}

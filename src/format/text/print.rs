//! Printing a graph. One graph always gives the same text.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::heading::Heading;
use super::{VERSION, weights};
use crate::ir::{Attr, Graph, Node, Op, Origin, Prim, Role, Source, Value, infer};
use crate::shape::{Guard, Name, Symbol};
use crate::tensor::{DType, Scalar, Tensor, Tensors};

/// The most elements of a tensor that is spelt out.
const MAX_INLINE: usize = 32;

/// A graph with a name for each value that is printed.
pub struct Listing<'a> {
    pub graph: &'a Graph,
    /// `None` for a number that appears only as an operand.
    names: Vec<Option<Cow<'a, str>>>,
    /// The listings of each node's regions.
    regions: BTreeMap<Value, Vec<Self>>,
    weights_file: Option<String>,
    /// The TOML of the target that the graph was lowered to.
    target: &'a str,
}

/// The source that the last heading has named.
pub(super) type Headed<'a> = Option<(&'a Source, bool)>;

/// The shortest spelling that reads back as the same element.
pub fn spell_number(value: Scalar, dtype: DType) -> String {
    match value {
        Scalar::Int(value) if dtype == DType::Bool => (value != 0).to_string(),
        Scalar::Float(exact) if dtype != DType::F64 => {
            let short = (exact as f32).to_string().parse().map(Scalar::Float).ok();
            Attr::Number(short.filter(|short| short.cast(dtype) == value).unwrap_or(value)).to_string()
        }
        _ => Attr::Number(value).to_string(),
    }
}

fn quoted(text: &str) -> impl Display {
    serde_json::Value::from(text)
}

impl<'a> Listing<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut listing = Self::unnamed(graph);
        let mut taken = FxHashSet::default();
        let weights = graph.weights().map(|(value, weight)| (&weight.name, value));
        let named = |values: &'a indexmap::IndexMap<String, Value>| values.iter().map(|(name, &value)| (name, value));
        for (name, value) in named(graph.inputs()).chain(weights).chain(named(graph.outputs())) {
            if listing.names[value.index()].is_none() && taken.insert(name.as_str()) {
                listing.names[value.index()] = Some(name.into());
            }
        }
        let mut fresh = (0..).map(|count| format!("v{count}")).filter(|name| !taken.contains(name.as_str()));
        listing.name_the_rest(&mut fresh);
        listing
    }

    fn unnamed(graph: &'a Graph) -> Self {
        Self { graph, names: vec![None; graph.nodes().len()], regions: BTreeMap::new(), weights_file: None, target: "" }
    }

    fn name_the_rest(&mut self, fresh: &mut dyn Iterator<Item = String>) {
        let graph = self.graph;
        for (value, _) in graph.iter().zip(self.printed()).filter(|(_, printed)| *printed).map(|(node, _)| node) {
            self.names[value.index()].get_or_insert_with(|| fresh.next().unwrap_or_default().into());
        }
        for (value, node) in graph.iter().filter(|(_, node)| !node.op.regions().is_empty()) {
            let mut regions = node.op.regions().iter().map(Self::unnamed).collect_vec();
            for region in &mut regions {
                // A captured value keeps its name.
                for (input, operand) in region.graph.inputs().values().rev().zip(node.captured().iter().rev()) {
                    region.names[input.index()] = self.names[operand.index()].clone();
                }
                region.name_the_rest(fresh);
            }
            self.regions.insert(value, regions);
        }
    }

    /// Refers large tensors to this file, in place of leaving their numbers out.
    pub fn stored_in(mut self, weights_file: &str) -> Self {
        for regions in self.regions.values_mut() {
            *regions = regions.drain(..).map(|region| region.stored_in(weights_file)).collect();
        }
        Self { weights_file: Some(weights_file.into()), ..self }
    }

    /// States the target that the graph was lowered to.
    pub fn lowered_to(self, target: &'a str) -> Self {
        Self { target, ..self }
    }

    /// The tensors that are too large to spell out.
    pub fn stored(&self) -> Tensors {
        let large = |(value, node): (Value, &Node)| {
            Some((self.name(value)?.into(), node.tensor().filter(|tensor| tensor.numel() > MAX_INLINE)?.clone()))
        };
        self.graph.iter().filter_map(large).chain(self.regions.values().flatten().flat_map(Self::stored)).collect()
    }

    /// The listings of a node's regions.
    pub fn regions(&self, value: Value) -> &[Self] {
        self.regions.get(&value).map_or(&[], Vec::as_slice)
    }

    /// This listing and those in it, in the order of [`Graph::with_regions`].
    pub fn with_regions(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.regions.values().flatten().flat_map(Self::with_regions)).collect()
    }

    /// The name of a value that has a line of its own, or is an input.
    pub fn name(&self, value: Value) -> Option<&str> {
        self.names[value.index()].as_deref()
    }

    /// The statement that defines a value, if one does, without its regions.
    pub fn statement(&self, value: Value) -> Option<impl Display> {
        let node = &self.graph[value];
        self.name(value).filter(|_| !matches!(node.op, Op::Input | Op::Result(_)))?;
        Some(fmt::from_fn(move |f| {
            let results = (value.0..).take(node.results()).map(Value);
            let targets = results
                .format_with(", ", |result, f| f(&format_args!("{}: {}", self.spelt(result), self.graph[result].ty)));
            write!(f, "{targets} = ")?;
            self.definition(value, node, f)
        }))
    }

    pub(super) fn spelt(&self, value: Value) -> Name<'_> {
        Name(self.name(value).unwrap_or_default())
    }

    fn printed(&self) -> Vec<bool> {
        let graph = self.graph;
        let mut printed: Vec<bool> = graph.iter().map(|(value, _)| graph.splat(value).is_none()).collect();
        graph.outputs().values().for_each(|output| printed[output.index()] = true);
        for (_, node) in graph.iter().filter(|&(value, _)| self.as_splat(value).is_none()) {
            let named = (0..node.args.len()).filter(|&position| self.literal(node, position).is_none());
            named.for_each(|position| printed[node.args[position].index()] = true);
        }
        printed
    }

    /// The number of a value that `const(number)` builds: a 0-D constant, or a broadcast of one.
    fn as_splat(&self, value: Value) -> Option<Scalar> {
        let stored = self.graph[value].args.first().copied().unwrap_or(value);
        self.graph.splat(value).filter(|_| self.graph[stored].ty.shape.is_empty())
    }

    /// An operand that can be written as a number, because the others give its type.
    fn literal(&self, node: &Node, position: usize) -> Option<Scalar> {
        let typed_by_others = match node.prim()? {
            Prim::Select => position > 0 && self.graph.splat(node.args[0]).is_none(),
            Prim::Pad { .. } => position == 1,
            prim => prim.is_elementwise() && node.args.iter().any(|&arg| self.graph.splat(arg).is_none()),
        };
        self.as_splat(node.args[position]).filter(|_| typed_by_others)
    }

    fn definition(&self, value: Value, node: &Node, f: &mut Formatter) -> fmt::Result {
        if let Some(number) = self.as_splat(value) {
            return write!(f, "const({})", spell_number(number, node.ty.dtype));
        }
        let operands = node.args.iter().enumerate().map(|(position, &arg)| match self.literal(node, position) {
            Some(number) => spell_number(number, self.graph[arg].ty.dtype),
            None => self.spelt(arg).to_string(),
        });
        let (op, operands, attributes): (_, Vec<_>, _) = match &node.op {
            Op::Weight(weight) if weight.role == Role::Trainable && weight.tensor.shape().is_empty() => {
                let number = spell_number(weight.tensor.get(0), weight.tensor.dtype());
                return write!(f, "weight(values=[{number}], trained=true)");
            }
            Op::Weight(weight) if weight.role != Role::Attribute => {
                return self.data("weight", value, &weight.tensor, f);
            }
            Op::Weight(weight) => return self.data("const", value, &weight.tensor, f),
            Op::Prim(Prim::Const(tensor)) => return self.data("const", value, tensor, f),
            Op::Prim(prim) => (prim.name(), operands.collect(), prim.stated_attributes()),
            Op::Call(call) => {
                let operands = call.spread(operands).into_iter().map(|operand| operand.unwrap_or_else(|| "_".into()));
                (call.op.name(), operands.collect(), call.op.attributes())
            }
            Op::If(_) => (node.op_name(), operands.take(1).collect(), Vec::new()),
            Op::Loop(repeat) => return self.loop_head(value, repeat, f),
            Op::Size(symbol) => {
                let signed = matches!(symbol, Symbol::Signed(_)).then_some(("signed", Attr::Bool(true)));
                let name = ("as", Attr::Text(symbol.name().into()));
                (node.op_name(), operands.collect(), [name].into_iter().chain(signed).collect())
            }
            Op::Input | Op::Result(_) => return Ok(()),
        };
        let attributes = attributes.iter().map(|(name, attr)| format!("{name}={attr}"));
        write!(f, "{}({})", Name(op), operands.into_iter().chain(attributes).format(", "))
    }

    fn data(&self, op: &str, value: Value, tensor: &Tensor, f: &mut Formatter) -> fmt::Result {
        let numbers = tensor.scalars().map(|number| spell_number(number, tensor.dtype()));
        match &self.weights_file {
            _ if tensor.numel() <= MAX_INLINE => write!(f, "{op}(values=[{}])", numbers.format(", ")),
            Some(_) => write!(f, "{op}(stored={})", self.spelt(value)),
            None => write!(f, "{op}(...)"),
        }
    }

    /// Every statement, each run of them under the heading of its source.
    pub(super) fn statements(&self, indent: &str, current: &mut Headed<'a>, f: &mut Formatter) -> fmt::Result {
        let implied = self.implied_guards();
        let require = |guards: &mut dyn Iterator<Item = (Guard, Origin)>, f: &mut Formatter| {
            guards
                .filter(|(guard, _)| !implied.contains(guard))
                .try_for_each(|(guard, _)| writeln!(f, "{indent}require {guard}"))
        };
        require(&mut self.graph.entry_guards(), f)?;
        for (value, node) in self.graph.iter() {
            let Some(statement) = self.statement(value) else { continue };
            // Data is shared by all that use it, so it has no one source.
            let is_data = node.tensor().is_some() || self.as_splat(value).is_some();
            let source = self.graph.source(node.origin).map(|source| (source, node.origin.backward));
            if !is_data && source != *current {
                let is_own = |&(source, backward): &(&Source, bool)| {
                    !backward && self.name(value) == Some(&source.name) && source.op == node.op_name()
                };
                let next = source.filter(|source| !is_own(source));
                match next {
                    Some((source, backward)) => {
                        writeln!(f, "{indent}{}", Heading { source: source.clone(), backward })?
                    }
                    None if current.is_some() => writeln!(f)?,
                    None => {}
                }
                *current = next;
            }
            write!(f, "{indent}{statement}")?;
            self.blocks(value, indent, current, f)?;
            writeln!(f)?;
            require(&mut self.graph.guards_after(value), f)?;
        }
        Ok(())
    }

    /// The guards that reading the primitives back adds by itself.
    fn implied_guards(&self) -> FxHashSet<Guard> {
        let graph = self.graph;
        let mut implied = Vec::new();
        for node in graph.nodes().iter().filter(|_| graph.guards().next().is_some()) {
            let types: Vec<_> = node.args.iter().map(|&arg| graph[arg].ty).collect();
            node.prim().map(|prim| infer(prim, &types, &mut implied));
        }
        implied.into_iter().collect()
    }
}

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let graph = self.graph;
        if let Some(file) = &self.weights_file {
            writeln!(f, "unfuse {VERSION}")?;
            let stored = self.stored();
            if !stored.is_empty() {
                writeln!(f, "weights {}", quoted(file))?;
                writeln!(f, "digest {}", quoted(&weights::digest(&stored)))?;
            }
            writeln!(f)?;
        }
        if !self.target.is_empty() {
            writeln!(f, "target {{")?;
            self.target.lines().try_for_each(|line| writeln!(f, "  {line}"))?;
            writeln!(f, "}}")?;
        }
        graph
            .metadata()
            .iter()
            .try_for_each(|(key, value)| writeln!(f, "metadata {} = {}", Name(key), quoted(value)))?;
        let inputs = graph.signature().into_iter().map(|(name, ty)| format!("{}: {ty}", Name(name)));
        writeln!(f, "fn main({}) {{", inputs.format(", "))?;
        self.statements("  ", &mut None, f)?;
        let outputs = graph.outputs().iter().map(|(name, &output)| match self.name(output) == Some(name) {
            true => Name(name).to_string(),
            false => format!("{} = {}", Name(name), self.spelt(output)),
        });
        writeln!(f, "  return {}\n}}", outputs.format(", "))
    }
}

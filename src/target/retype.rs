//! Holds each value whose dtype a target lacks in one that it has. Inputs and outputs keep theirs, with a cast at the edge.
//!
//! A narrow integer wraps as it would have. A narrow float is rounded only where the graph casts to it.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::misfits::Misfits;
use super::ranges::AllRanges;
use super::rule::Operation;
use super::rules::bytes;
use super::{Target, narrow};
use crate::error::{Result, error};
use crate::ir::{
    Binary, Bitwise, Builder, Expr, Graph, Node, Op, Origin, Prim, Reduce, Scan, Site, Type, Unary, Value, Values,
    select,
};
use crate::tensor::{DType, Scalar, Tensor};
use crate::values;

/// Whether i64 values must be proved to fit in i32. Those that routes build are positions, which do.
#[derive(PartialEq)]
pub enum Proof {
    Needed,
    Given,
}

/// The graph in the target's dtypes, if it has others.
pub fn in_dtypes_of(graph: &Graph, target: &Target, proof: Proof, misfits: &mut Misfits) -> Result<Option<Graph>> {
    if target.dtypes.is_none() || graph.all_nodes().all(|node| target.has_dtype(node.ty.dtype)) {
        return Ok(None);
    }
    let builder = Builder::continuing(graph);
    builder.mark_fitted();
    let mut retyper = Retyper { builder: &builder, target, misfits, true_values: FxHashMap::default() };
    let mut guards = Vec::new();
    if proof == Proof::Needed && retyper.holder(DType::I64) == DType::I32 {
        let ranges = AllRanges::of_every_value(graph);
        for region in graph.with_regions() {
            let is_outermost = std::ptr::eq(region, graph);
            let (wrong, needed) = narrow::check(region, ranges.of(region), is_outermost);
            wrong
                .into_iter()
                .for_each(|origin| retyper.lacks(DType::I64, "i64 that may not fit in i32".into(), origin));
            guards.extend(needed);
        }
    }
    let images = builder.replay(graph, &mut |site, args| retyper.node(site, args))?;
    builder.set_origin(Default::default());
    builder.assume(guards);
    let outputs = graph.outputs().iter().map(|(name, output)| {
        let Node { ty, origin, .. } = graph[*output];
        builder.set_origin(origin);
        (name, retyper.true_values.get(output).copied().unwrap_or_else(|| images[output.index()].cast(ty.dtype)))
    });
    builder.finish(outputs).map(Some)
}

struct Retyper<'a, 'g> {
    builder: &'g Builder,
    target: &'a Target,
    misfits: &'a mut Misfits,
    /// The inputs, constants and casts of the outermost graph, in their own dtypes.
    true_values: FxHashMap<Value, Expr<'g>>,
}

impl<'g> Retyper<'_, 'g> {
    /// The dtype that stands in for one, or itself if none can.
    fn holder(&self, dtype: DType) -> DType {
        let others: &[DType] = match dtype {
            DType::F16 | DType::BF16 | DType::F32 => &[DType::F32, DType::F64],
            DType::I8 | DType::U8 | DType::I16 | DType::U16 | DType::I32 => &[DType::I32, DType::I64],
            DType::U32 => &[DType::I64],
            DType::I64 => &[DType::I32],
            DType::Bool | DType::U64 | DType::F64 => &[],
        };
        [dtype].iter().chain(others).copied().find(|&other| self.target.has_dtype(other)).unwrap_or(dtype)
    }

    fn lacks(&mut self, dtype: DType, what: String, origin: Origin) {
        self.misfits.add(what, origin);
        self.misfits.add_dtype(dtype.name());
    }

    fn held(&self, x: Expr<'g>) -> Expr<'g> {
        x.cast(self.holder(x.dtype()))
    }

    fn node(&mut self, site: Site, args: &[Expr<'g>]) -> Result<Option<Values<'g>>> {
        let Site { graph, node, value, types, .. } = site;
        let builder = self.builder;
        let holder = self.holder(node.ty.dtype);
        let is_stored = matches!(node.op, Op::Input | Op::Weight(_) | Op::Prim(Prim::Const(_)));
        let is_edge = || {
            matches!(node.prim(), Some(Prim::Cast(_)))
                && value.is_some_and(|value| graph.outputs().values().any(|&output| output == value))
        };
        if !self.target.has_dtype(holder) && !is_stored && !is_edge() {
            self.lacks(holder, holder.to_string(), node.origin);
        }
        let (true_value, held) = match &node.op {
            Op::Input => {
                let name = value.and_then(|value| graph.input_name(value)).expect("an input has a name");
                let x = builder.input(name, node.ty);
                (x, if holder.size() < x.dtype().size() { saturated(x) } else { x.cast(holder) })
            }
            Op::Weight(weight) => {
                let x = builder.add_weight(weight.clone());
                (x, x.cast(holder))
            }
            Op::Prim(Prim::Const(tensor)) => {
                (builder.constant(tensor.clone()), builder.constant(converted(tensor, holder)))
            }
            &Op::Prim(Prim::Cast(to)) => {
                let from_input = narrow::moves_from_input(graph, node.args[0])
                    .filter(|_| value.is_some() && graph[node.args[0]].ty.dtype != args[0].dtype());
                let (x, steps) =
                    from_input.map_or((args[0], Vec::new()), |(input, steps)| (self.true_values[&input], steps));
                let moved = |y| {
                    steps.iter().rev().fold(y, |y, &step| builder.apply(step.map_dims(|size| site.size(size)), &[y]))
                };
                (moved(x.cast(to)), moved(cast_within(x, graph[node.args[0]].ty.dtype, to, holder)))
            }
            Op::Prim(prim) => return Ok(Some(values![self.primitive(site, prim, args)])),
            Op::Call(call) if call.sizes.is_empty() => {
                let operands: Values =
                    args.iter().zip(&node.args).map(|(arg, &old)| arg.cast(graph[old].ty.dtype)).collect();
                return Ok(Some(
                    builder.push_call(call.clone(), &operands, types).into_iter().map(|y| self.held(y)).collect(),
                ));
            }
            Op::Size(_) if args[0].dtype() != DType::I64 => {
                return Err(error!("a size that depends on data needs i64, which the target lacks"));
            }
            _ => return Ok(None),
        };
        self.true_values.extend(value.map(|value| (value, true_value)));
        Ok(Some(values![held]))
    }

    /// A product of bytes of these kinds, on the bytes that the target has.
    fn of_bytes(&self, product: &Operation<'_, 'g>, kinds: [DType; 2]) -> Expr<'g> {
        match [DType::I8, DType::U8].into_iter().filter(|&kind| self.target.has_dtype(kind)).collect_vec()[..] {
            [_, _] => product.on(product.args),
            [only] => bytes::in_bytes(product, kinds, only),
            _ => bytes::in_wider_dtypes(product),
        }
    }

    fn primitive(&mut self, site @ Site { graph, node, .. }: Site, prim: &Prim, args: &[Expr<'g>]) -> Expr<'g> {
        let builder = self.builder;
        let dtype = node.ty.dtype;
        let holder = self.holder(dtype);
        let is_indexed = matches!(prim, Prim::Gather { .. } | Prim::Scatter { .. });
        let operand =
            |(at, &arg): (usize, &Expr<'g>)| if is_indexed && at == 1 { arg.cast(DType::I64) } else { self.held(arg) };
        let operands: Values = args.iter().enumerate().map(operand).collect();
        let y = match *prim {
            Prim::Iota(length) if holder != dtype && length.known().is_some() => {
                let length = length.known().unwrap_or(0);
                builder.constant(Tensor::from_scalars(holder, &[length as usize], 0..length))
            }
            Prim::Bitcast(to) => {
                let from = graph[node.args[0]].ty.dtype;
                if from.is_integer() && to.is_integer() && from.size() < 8 {
                    return cast_within(operands[0], from, to, holder);
                }
                for lacking in [from, to].into_iter().filter(|&dtype| !self.target.has_dtype(dtype)) {
                    self.lacks(lacking, format!("the bits of {lacking}"), node.origin);
                }
                operands[0].cast(from).bitcast(to)
            }
            Prim::Dot(_) | Prim::Conv(_) if prim.multiplies_bytes(graph[node.args[0]].ty.dtype) => {
                let kinds = [0, 1].map(|side| graph[node.args[side]].ty.dtype);
                let ty = Type::new(dtype, node.ty.shape.map(|size| site.size(size)));
                let limits = Default::default();
                self.of_bytes(&Operation { builder, prim, args: &operands, ty, max_rank: usize::MAX, limits }, kinds)
            }
            _ => builder.apply(prim.clone(), &operands),
        };
        let y = y.cast(holder);
        match prim {
            _ if !dtype.is_integer() || holder.size() <= dtype.size() => y,
            // Over nothing, the holder's identity is not this type's.
            Prim::Reduce { op: Reduce::Max, .. } => y.maximum(dtype.lowest()),
            Prim::Reduce { op: Reduce::Min, .. } => y.minimum(dtype.highest()),
            _ if may_overflow(prim) => wrapped(y, dtype),
            _ => y,
        }
    }
}

fn may_overflow(prim: &Prim) -> bool {
    match prim {
        Prim::Unary(op) => *op != Unary::Sign,
        Prim::Binary(op) => !matches!(op, Binary::Max | Binary::Min | Binary::Rem),
        Prim::Scan { op, .. } => *op != Scan::Max,
        Prim::Scatter { combine, .. } => matches!(combine, Some(Reduce::Sum | Reduce::Prod)),
        Prim::Bitwise(Bitwise::Shl) | Prim::Reduce { .. } | Prim::Dot(_) => true,
        _ => false,
    }
}

/// A constant in its holder, to whose range integers are clamped.
fn converted(tensor: &Tensor, holder: DType) -> Tensor {
    if tensor.dtype().size() <= holder.size() {
        return tensor.cast(holder);
    }
    let [low, high] = [holder.lowest(), holder.highest()].map(i128::from);
    Tensor::from_scalars(holder, tensor.shape(), tensor.scalars().map(|x| Scalar::Int(i128::from(x).clamp(low, high))))
}

/// An i64 as the nearest i32, by no op on i64 but casts.
fn saturated(x: Expr) -> Expr {
    let rough = x.cast(DType::F32);
    let bound = -f64::from(i32::MIN);
    select(rough.lt(bound), select(rough.gt(-bound), x.cast(DType::I32), i32::MIN), i32::MAX)
}

/// The cast of a value of dtype `from` to `to`, in the holder of that.
fn cast_within(x: Expr, from: DType, to: DType, holder: DType) -> Expr {
    let y = x.cast(holder);
    let range = |dtype: DType| i128::from(dtype.lowest())..=i128::from(dtype.highest());
    match () {
        () if holder.size() <= to.size() || from == DType::Bool => y,
        () if to.is_float() => rounded(y, to),
        () if from.is_float() => y.maximum(to.lowest()).minimum(to.highest()),
        () if range(to).contains(range(from).start()) && range(to).contains(range(from).end()) => y,
        () => wrapped(y, to),
    }
}

fn wrapped(x: Expr, dtype: DType) -> Expr {
    let low_bits = Scalar::Int((1 << (8 * dtype.size())) - 1);
    if dtype.is_unsigned() { x & low_bits } else { ((x - dtype.lowest()) & low_bits) + dtype.lowest() }
}

/// The nearest number of a narrower float, by Veltkamp's splitting.
fn rounded(x: Expr, to: DType) -> Expr {
    // The binary digits, and the exponent of the least normal number.
    let format = |dtype| match dtype {
        DType::F16 => (11, -14),
        DType::BF16 => (8, -126),
        DType::F32 => (24, -126),
        _ => (53, -1022),
    };
    let (digits, least) = format(to);
    let dropped = format(x.dtype()).0 - digits;
    // Scaled down, or the product would overflow.
    let scale = select(x.abs().gt(2f64.powi(64)), 2f64.powi(-32), x.full_like(1));
    let spread = x * scale * (2f64.powi(dropped) + 1.0);
    let normal = (spread - (spread - x * scale)) / scale;
    let shift = 1.5 * 2f64.powi(least + dropped);
    let y = select(x.abs().lt(2f64.powi(least)), (x + shift) - shift, normal);
    select(y.abs().lt(2f64.powi(2 - least)), y, x * f64::INFINITY)
}

//! Reading a value while the graph is built: as a constant, or as the sizes that a small integer tensor holds.
//!
//! Exporters compute shapes with such tensors. Following them here turns them into attributes, and leaves no nodes.
//! Floats round, so nothing is followed through them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Binary, Bitwise, Builder, Compare, Expr, Node, Op, Prim, Reduce, Role, Type, Unary, Value, eval};
use crate::shape::{Dim, Shape, Symbol};
use crate::tensor::{DType, Element, Scalar, Tensor};

/// The most elements of a tensor that is followed as sizes.
pub const MAX_FOLLOWED: usize = 256;

/// The most elements of a step on the way to a constant.
const MAX_COMPUTED: i64 = 1 << 20;

/// What a value is computed from, besides constants.
#[derive(Clone, Copy)]
pub(super) struct Depends {
    trainable: bool,
    /// Data or dynamic sizes, so that only a run can give the value.
    varies: bool,
    /// Inputs, random numbers, and whatever a composite gives.
    data: bool,
    /// A region that has ended, so that it cannot be used.
    pub is_closed: bool,
}

impl Depends {
    pub(super) fn of(op: &Op, operands: impl Iterator<Item = Self> + Clone) -> Self {
        let any = |has: fn(Self) -> bool| operands.clone().any(has);
        let is_opaque = matches!(op, Op::Input | Op::Call(_) | Op::If(_) | Op::Loop(_) | Op::Prim(Prim::Random { .. }));
        let data = is_opaque || any(|own| own.data);
        Self {
            trainable: any(|own| own.trainable) || matches!(op, Op::Weight(weight) if weight.role == Role::Trainable),
            varies: data || any(|own| own.varies) || matches!(op, Op::Prim(prim) if !prim.is_static()),
            data,
            is_closed: any(|own| own.is_closed),
        }
    }
}

impl Expr<'_> {
    /// Whether it is a float that depends on an input or a weight.
    pub(super) fn may_have_gradient(self) -> bool {
        self.dtype().is_float() && (self.depends().data || self.depends().trainable)
    }

    /// Its value, if that follows from constants and weights alone.
    ///
    /// The weights that it reads become attributes, and have no gradient: ask only for a value that the op needs fixed.
    pub fn constant(self) -> Option<Tensor> {
        if self.depends().varies {
            return None;
        }
        let builder = self.builder();
        let mut tensors = FxHashMap::<Value, Tensor>::default();
        let known = |value: Value| builder.state.borrow().known_constants.get(&value).cloned();
        let needed = builder.ancestors(self.value(), |value, _| known(value).is_none());
        for &value in &needed {
            let graph = builder.graph();
            let node = &graph[value];
            let tensor = node.tensor().cloned().or_else(|| known(value)).or_else(|| {
                let args: Vec<_> = node.args.iter().map(|arg| tensors[arg].clone()).collect();
                let prim = node.prim().filter(|_| node.ty.shape.numel().surely_at_most(MAX_COMPUTED))?;
                eval(prim, &args, node.ty).ok()
            })?;
            tensors.insert(value, tensor);
        }
        let state = &mut *builder.state.borrow_mut();
        for value in needed {
            match &mut state.graph.nodes[value.index()] {
                Node { op: Op::Weight(weight), .. } => Arc::make_mut(weight).role = Role::Attribute,
                node if is_followed(node.ty) && !node.args.is_empty() => {
                    _ = state.known_constants.insert(value, tensors[&value].clone())
                }
                _ => {}
            }
        }
        tensors.remove(&self.value())
    }

    /// Its elements as sizes, in row-major order, if it is a small integer or bool tensor that follows from
    /// constants, sizes and integer inputs. An element of an input becomes a symbol, bound when the graph runs.
    pub fn sizes(self) -> Option<Shape> {
        if self.dtype().is_float() { None } else { self.followed() }
    }

    /// The value of a bool or an integer of one element, if constants and fixed sizes decide it.
    ///
    /// A trainable weight of several elements does not: it would lose its gradient for the sake of a choice.
    pub(crate) fn decided(self) -> Option<i64> {
        let builder = self.builder();
        let is_trained = |value: Value| {
            let node = &builder.graph()[value];
            matches!(&node.op, Op::Weight(weight) if weight.role == Role::Trainable && weight.tensor.numel() > 1)
        };
        let trainable = |value: Value, _: &Node| Expr::new(builder, value).depends().trainable;
        if self.depends().data || builder.ancestors(self.value(), trainable).into_iter().any(is_trained) {
            return None;
        }
        self.sizes()?.first()?.known()
    }

    /// Whether only a run can give it.
    pub(super) fn varies(self) -> bool {
        self.depends().varies
    }

    /// Whether it is computed from sizes and constants alone.
    pub(crate) fn is_size_arithmetic(self) -> bool {
        !(self.depends().data || self.depends().trainable)
    }

    fn depends(self) -> Depends {
        self.builder().state.borrow().depends[self.value().index()]
    }

    fn followed(self) -> Option<Shape> {
        if let Some(&settled) = self.builder().state.borrow().known_sizes.get(&self.value()) {
            return settled;
        }
        let builder = self.builder();
        let unsettled = |value: Value, node: &Node| {
            let state = builder.state.borrow();
            let is_open = is_followed(node.ty) && !node.ty.dtype.is_float() && node.prim().is_some();
            is_open && state.depends[value.index()].varies && !state.known_sizes.contains_key(&value)
        };
        for value in builder.ancestors(self.value(), unsettled) {
            if !builder.state.borrow().known_sizes.contains_key(&value) {
                let sizes = builder.settle(value);
                builder.state.borrow_mut().known_sizes.insert(value, sizes);
            }
        }
        builder.state.borrow().known_sizes[&self.value()]
    }
}

impl Builder {
    /// The symbol for an element of an integer input.
    pub(crate) fn element(&self, input: &str, index: usize) -> Dim {
        let dim = Dim::from(Symbol::Element(input.to_owned(), index));
        let symbol = dim.symbols()[0];
        let elements = &mut self.state.borrow_mut().graph.elements;
        if !elements.contains(&symbol) {
            elements.push(symbol);
        }
        dim
    }

    /// Arithmetic on sizes and constants gives sizes, so it needs no nodes.
    pub(super) fn fold_sizes<'g>(&'g self, prim: &Prim, args: &[Expr<'g>], ty: Type) -> Option<Expr<'g>> {
        let operands: Vec<_> = args.iter().map(|arg| Some((arg.ty(), arg.sizes()?))).collect::<Option<_>>()?;
        let values = sizes_of(prim, &operands, ty)?;
        // A larger result is better computed than spelt out.
        let modest = values.len() <= operands.iter().map(|(_, sizes)| sizes.len()).sum();
        (modest && (ty.dtype == DType::I64 || values.is_static()))
            .then(|| self.apply(Prim::Dim { values, shape: ty.shape }, &[]).cast(ty.dtype))
    }

    /// A value and what it is computed from, in order, going no further than the nodes that `opens` accepts.
    pub(super) fn ancestors(&self, root: Value, opens: impl Fn(Value, &Node) -> bool) -> Vec<Value> {
        let graph = self.graph();
        let mut seen = std::collections::BTreeSet::from([root]);
        let mut pending = vec![root];
        while let Some(value) = pending.pop() {
            if opens(value, &graph[value]) {
                pending.extend(graph[value].args.iter().filter(|&&arg| seen.insert(arg)));
            }
        }
        seen.into_iter().collect()
    }

    /// The sizes of a value whose operands are settled.
    fn settle(&self, value: Value) -> Option<Shape> {
        let node = self.graph()[value].clone();
        if !is_followed(node.ty) || node.ty.dtype.is_float() {
            return None;
        }
        if let Some(tensor) = Expr::new(self, value).constant() {
            return tensor.scalars().map(|value| i64::try_from(i128::from(value)).ok()).collect();
        }
        if let Op::Input = node.op {
            let name = self.graph().input_name(value).filter(|_| !self.graph().is_region)?.to_owned();
            let count = node.ty.shape.numel().known().filter(|_| node.ty.dtype.is_integer())?;
            return Some((0..count as usize).map(|index| self.element(&name, index)).collect());
        }
        let state = self.state.borrow();
        let operand = |&arg: &Value| Some((state.graph[arg].ty, (*state.known_sizes.get(&arg)?)?));
        sizes_of(node.prim()?, &node.args.iter().map(operand).collect::<Option<Vec<_>>>()?, node.ty)
    }
}

pub(super) fn is_followed(ty: Type) -> bool {
    ty.shape.is_static() && ty.shape.numel().surely_at_most(MAX_FOLLOWED)
}

/// The sizes that a primitive gives, from each operand's shape and sizes.
pub(super) fn sizes_of(prim: &Prim, operands: &[(Type, Shape)], ty: Type) -> Option<Shape> {
    // Arithmetic in a narrower type wraps within the range that sizes really take.
    let wide = ty.dtype == DType::Bool || matches!(ty.dtype, DType::I32 | DType::I64);
    if !is_followed(ty) || !wide {
        return None;
    }
    let sizes = match *prim {
        Prim::Dim { values, .. } => values,
        _ if prim.is_elementwise() => {
            let at = |index| operands.iter().map(|(_, sizes)| sizes[index]).collect::<Vec<_>>();
            (0..operands[0].1.len()).map(|index| size_of_element(prim, &at(index), ty.dtype)).collect::<Option<_>>()?
        }
        Prim::Reduce { op, ref axes } if axes.len() == operands[0].0.shape.rank() && !operands[0].1.is_empty() => {
            let mut sizes = operands[0].1.iter().copied();
            let first = sizes.next()?;
            [sizes.try_fold(first, |a, b| size_of_element(&Prim::Binary(Reduce::binary(op)), &[a, b], ty.dtype))?]
                .into()
        }
        Prim::Reshape(_) | Prim::Transpose(_) | Prim::Broadcast { .. } | Prim::Slice { .. } | Prim::Pad { .. } => {
            moved_sizes(prim, operands, None, ty)?
        }
        Prim::Concat { .. } | Prim::Reverse(_) => moved_sizes(prim, operands, None, ty)?,
        Prim::Gather { .. } | Prim::Scatter { combine: None, .. } => moved_sizes(prim, operands, Some(1), ty)?,
        _ => return None,
    };
    sizes.iter().all(|size| !size.overflowed()).then_some(sizes)
}

/// Moves the elements' numbers with the plain evaluator, and looks them up. The operand at `indices` is read as it is.
fn moved_sizes(prim: &Prim, operands: &[(Type, Shape)], indices: Option<usize>, ty: Type) -> Option<Shape> {
    let mut pool = Vec::new();
    let mut tensors = Vec::new();
    for (position, &(Type { shape, .. }, sizes)) in operands.iter().enumerate() {
        let numbers: Vec<i64> = match indices == Some(position) {
            true => sizes.iter().map(|size| size.known()).collect::<Option<_>>()?,
            false => (pool.len() as i64..).take(sizes.len()).collect(),
        };
        pool.extend_from_slice(&sizes);
        tensors.push(Tensor::new(&shape.known()?, numbers));
    }
    let moved = prim.is_static().then(|| eval(prim, &tensors, Type { dtype: DType::I64, ..ty }).ok())??;
    Some(moved.scalars().map(|number| pool[i64::from_scalar(number) as usize]).collect())
}

fn size_of_element(prim: &Prim, operands: &[Dim], dtype: DType) -> Option<Dim> {
    let differs =
        |a: Dim, b: Dim| a.equals(b).map_or_else(|| a.less_than(b) + b.less_than(a), |same| i64::from(!same).into());
    // Division of sizes rounds down, and that of tensors toward zero.
    let quotient = |a: Dim, b: Dim| {
        let magnitude = b.maximum(-b);
        let sign = if Dim::ZERO.surely_at_most(b) { Dim::ONE } else { b.maximum(-1).minimum(1) };
        (a.maximum(0) / magnitude - (-a).maximum(0) / magnitude) * sign
    };
    let logical = dtype == DType::Bool;
    Some(match (prim, operands) {
        (Prim::Cast(DType::Bool), &[a]) => differs(a, Dim::ZERO),
        (Prim::Cast(_), &[a]) => a.known().map_or(a, |value| i64::from_scalar(Scalar::from(value).cast(dtype)).into()),
        (Prim::Unary(Unary::Neg), &[a]) => -a,
        (Prim::Unary(Unary::Abs), &[a]) => a.maximum(-a),
        (Prim::Unary(Unary::Sign), &[a]) => a.maximum(-1).minimum(1),
        (Prim::Unary(Unary::Not), &[a]) if logical => Dim::ONE - a,
        (Prim::Binary(Binary::Add), &[a, b]) => a + b,
        (Prim::Binary(Binary::Sub), &[a, b]) => a - b,
        (Prim::Binary(Binary::Mul), &[a, b]) => a * b,
        (Prim::Binary(Binary::Div), &[a, b]) => quotient(a, b),
        (Prim::Binary(Binary::Rem), &[a, b]) => a - quotient(a, b) * b,
        (Prim::Binary(Binary::Pow), &[a, Dim::Known(power @ 0..8)]) => (0..power).map(|_| a).product(),
        (Prim::Binary(Binary::Max), &[a, b]) => a.maximum(b),
        (Prim::Binary(Binary::Min), &[a, b]) => a.minimum(b),
        (Prim::Compare(Compare::Eq), &[a, b]) => Dim::ONE - differs(a, b),
        (Prim::Compare(Compare::Ne), &[a, b]) => differs(a, b),
        (Prim::Compare(Compare::Lt), &[a, b]) => a.less_than(b),
        (Prim::Compare(Compare::Le), &[a, b]) => Dim::ONE - b.less_than(a),
        (Prim::Bitwise(Bitwise::And), &[a, b]) if logical => a.minimum(b),
        (Prim::Bitwise(Bitwise::Or), &[a, b]) if logical => a.maximum(b),
        (Prim::Bitwise(Bitwise::Xor), &[a, b]) if logical => differs(a, b),
        (Prim::Select, &[condition, then, otherwise]) => condition.choose(then, otherwise),
        _ => return None,
    })
}

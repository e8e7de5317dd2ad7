//! What each primitive accepts, and the type that it gives.

use itertools::{Itertools, izip};

use super::{Binary, Bitwise, Conv, ConvRole, Dot, Prim, Reduce, Scan, Type, Unary};
use crate::error::{Error, Result, bail, ensure, error};
use crate::shape::{Axes, Dim, Guard, MAX_RANK, MAX_SIZE, Shape};
use crate::tensor::DType;

/// The type of a primitive's result. What must hold of the sizes and cannot be proved is added to `guards`.
pub fn infer(prim: &Prim, args: &[Type], guards: &mut Vec<Guard>) -> Result<Type> {
    let mut checked = || {
        check_arity(prim, args.len())?;
        let dtype = result_dtype(prim, args)?;
        let shape = result_shape(prim, args, guards)?;
        if !prim.is_elementwise() {
            check_shape(shape, guards)?;
        }
        Ok(Type { dtype, shape })
    };
    checked().map_err(|cause: Error| cause.context(format_args!("{}({})", prim.name(), args.iter().format(", "))))
}

/// Demands a guard: an error if it is false, nothing if it is true, and a run-time check otherwise.
pub(super) fn require(guard: Guard, guards: &mut Vec<Guard>, cause: impl FnOnce() -> String) -> Result<()> {
    guard.sides().into_iter().try_for_each(check_overflow)?;
    match guard.holds() {
        Some(true) => {}
        Some(false) => return Err(Error::new(cause()).of_sizes()),
        None => guards.push(guard),
    }
    Ok(())
}

pub(super) fn check_shape(shape: Shape, guards: &mut Vec<Guard>) -> Result<()> {
    ensure!(shape.rank() <= MAX_RANK, "rank {} is over the limit of {MAX_RANK}", shape.rank());
    check_not_negative(shape, guards)?;
    let least = shape.iter().fold(1i64, |numel, dim| numel.saturating_mul(dim.known().unwrap_or(1).max(1)));
    ensure!(least <= MAX_SIZE, "the shape {shape} is over the limit of 2^40 elements");
    Ok(())
}

fn check_overflow(dim: Dim) -> Result<()> {
    if dim.overflowed() {
        return Err(error!("a size overflows, or is too long an expression of dynamic sizes")
            .help("if it has dynamic sizes, fix some when you load or specialize it")
            .command_help("if it has dynamic sizes, fix some with --dim"));
    }
    Ok(())
}

fn check_not_negative(dims: Shape, guards: &mut Vec<Guard>) -> Result<()> {
    let check = |&dim| require(Guard::AtMost(Dim::ZERO, dim), guards, || format!("{dims} holds a negative size"));
    dims.iter().filter(|dim| !matches!(dim, Dim::Known(0..))).try_for_each(check)
}

/// The plainer of two sizes that must be equal.
fn unify(a: Dim, b: Dim, guards: &mut Vec<Guard>) -> Result<Dim> {
    require(Guard::Equal(a, b), guards, || format!("the sizes {a} and {b} must be equal"))?;
    Ok(if b.known().is_some() { b } else { a })
}

fn unify_all(a: &[Dim], b: &[Dim], guards: &mut Vec<Guard>) -> Result<Shape> {
    ensure!(a.len() == b.len(), "the shapes {a:?} and {b:?} must have one rank");
    a.iter().zip(b).map(|(&a, &b)| unify(a, b, guards)).collect()
}

fn check_axis(axis: usize, shape: Shape) -> Result<()> {
    ensure!(axis < shape.rank(), "there is no axis {axis}");
    Ok(())
}

fn check_rising(axes: &[usize], rank: usize) -> Result<()> {
    let valid = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < rank);
    ensure!(valid, "the axes {axes:?} must rise and be below {rank}");
    Ok(())
}

fn check_steps(steps: &[usize]) -> Result<()> {
    ensure!(steps.iter().all(|&step| (1..=MAX_SIZE as u64).contains(&(step as u64))), "{steps:?} must be 1 to 2^40");
    Ok(())
}

fn check_arity(prim: &Prim, given: usize) -> Result<()> {
    use Prim::*;
    let needed = match prim {
        Const(_) | Iota(_) | Dim { .. } | Random { .. } => 0,
        Scan { op: super::Scan::Linear, .. } => 2,
        Unary(_) | Cast(_) | Bitcast(_) | Reshape(_) | Transpose(_) | Broadcast { .. } | Slice { .. } | Reverse(_) => 1,
        Reduce { .. } | Mean { .. } | ArgMax { .. } | Scan { .. } | ArgSort { .. } => 1,
        Binary(_) | Compare(_) | Bitwise(_) | Pad { .. } | Gather { .. } | Dot(_) | Conv(_) => 2,
        Select | Scatter { .. } => 3,
        Concat { .. } => given.max(1),
    };
    ensure!(given == needed, "it takes {needed} operands");
    Ok(())
}

impl Prim {
    /// Whether it computes on elements of this dtype.
    pub fn accepts(&self, dtype: DType) -> bool {
        let number = dtype != DType::Bool;
        match self {
            _ if self.multiplies_bytes(dtype) => true,
            Self::Dot(dot) => number && !dot.wide,
            Self::Iota(_) | Self::Dim { .. } => dtype == DType::I64,
            Self::Random { .. } => matches!(dtype, DType::F32 | DType::F64),
            Self::Unary(Unary::Neg | Unary::Abs | Unary::Sign) | Self::Bitcast(_) => number,
            Self::Unary(Unary::Not) | Self::Bitwise(Bitwise::And | Bitwise::Or | Bitwise::Xor) => !dtype.is_float(),
            Self::Bitwise(Bitwise::Shl | Bitwise::Shr) => dtype.is_integer(),
            Self::Unary(_) | Self::Binary(Binary::Atan2) | Self::Mean { .. } | Self::Conv(_) => dtype.is_float(),
            Self::Scan { op: Scan::LogSumExp | Scan::Linear, .. } => dtype.is_float(),
            Self::Reduce { op: Reduce::Sum | Reduce::Prod, .. } | Self::Scatter { combine: Some(_), .. } => number,
            Self::Binary(_) | Self::Scan { .. } | Self::ArgMax { .. } | Self::ArgSort { .. } => number,
            Self::Const(_) | Self::Cast(_) | Self::Compare(_) | Self::Select | Self::Reduce { .. } => true,
            Self::Reshape(_) | Self::Transpose(_) | Self::Broadcast { .. } | Self::Slice { .. } | Self::Pad { .. } => {
                true
            }
            Self::Concat { .. } | Self::Reverse(_) | Self::Gather { .. } | Self::Scatter { .. } => true,
        }
    }
}

fn result_dtype(prim: &Prim, args: &[Type]) -> Result<DType> {
    if args.len() == 2 && args.iter().all(|ty| prim.multiplies_bytes(ty.dtype)) {
        return Ok(DType::I32);
    }
    let control = match prim {
        Prim::Select => Some((0, DType::Bool, "the condition")),
        Prim::Gather { .. } | Prim::Scatter { .. } => Some((1, DType::I64, "the indices")),
        _ => None,
    };
    if let Some((position, dtype, what)) = control {
        ensure!(args[position].dtype == dtype, "{what} must be {dtype}");
    }
    let data = args.iter().enumerate().filter(|&(position, _)| control.is_none_or(|control| control.0 != position));
    let dtype = match (prim, data.map(|(_, ty)| ty.dtype).all_equal_value()) {
        (Prim::Const(tensor), _) => tensor.dtype(),
        (Prim::Random { dtype, .. }, _) => *dtype,
        (Prim::Iota(_) | Prim::Dim { .. }, _) => DType::I64,
        (_, Ok(dtype)) => dtype,
        (_, Err(_)) => bail!("the operands must have one dtype"),
    };
    ensure!(prim.accepts(dtype), "it does not take {dtype}");
    Ok(match *prim {
        Prim::Cast(to) => to,
        Prim::Bitcast(to) if to.size() == dtype.size() && to != DType::Bool => to,
        Prim::Bitcast(to) => bail!("{dtype} cannot be read as {to}"),
        Prim::Compare(_) => DType::Bool,
        Prim::ArgMax { .. } | Prim::ArgSort { .. } => DType::I64,
        _ => dtype,
    })
}

fn result_shape(prim: &Prim, args: &[Type], guards: &mut Vec<Guard>) -> Result<Shape> {
    let x = args.first().map_or_else(Shape::scalar, |ty| ty.shape);
    let check_one_shape = || {
        ensure!(args.iter().all(|ty| ty.shape == x), "the operands must have one shape");
        Ok(x)
    };
    Ok(match *prim {
        Prim::Const(ref tensor) => tensor.shape().into(),
        Prim::Iota(len) => [len].into(),
        Prim::Dim { values, shape } => {
            ensure!(shape.numel() == Dim::from(values.len()) && shape.is_static(), "{values} does not fill {shape}");
            values.iter().copied().try_for_each(check_overflow)?;
            shape
        }
        Prim::Random { shape, .. } => shape,
        Prim::Unary(_) | Prim::Cast(_) | Prim::Bitcast(_) => x,
        Prim::Binary(_) | Prim::Compare(_) | Prim::Bitwise(_) | Prim::Select => check_one_shape()?,
        Prim::Reshape(shape) => {
            if !has_same_factors(x, shape) {
                require(Guard::Equal(x.numel(), shape.numel()), guards, || {
                    format!("its elements do not fill {shape}")
                })?;
            }
            shape
        }
        Prim::Transpose(ref permutation) => {
            let valid = permutation.len() == x.rank() && (0..x.rank()).all(|axis| permutation.contains(&axis));
            ensure!(valid, "{permutation:?} is not a permutation of its axes");
            x.pick(permutation)
        }
        Prim::Broadcast { shape, ref axes } => {
            check_rising(axes, shape.rank())?;
            ensure!(axes.len() == x.rank(), "it cannot be broadcast to {shape} at the axes {axes:?}");
            for (&from, &axis) in x.iter().zip(axes) {
                let cause = || format!("it does not broadcast to {shape}: {from} is neither 1 nor {}", shape[axis]);
                require(Guard::Stretches(from, shape[axis]), guards, cause)?;
            }
            shape
        }
        Prim::Slice { starts, sizes, ref steps } => slice(x, starts, sizes, steps, guards)?,
        Prim::Pad { low, high } => {
            ensure!(args[1].shape.is_empty(), "the padding value must be 0-D");
            ensure!(low.len() == x.rank() && high.len() == x.rank(), "it needs amounts for each axis");
            check_not_negative(low, guards).and(check_not_negative(high, guards))?;
            izip!(x.dims(), low.dims(), high.dims()).map(|(&size, low, high)| size + low + high).collect()
        }
        Prim::Concat { axis } => {
            args.iter().try_for_each(|ty| check_axis(axis, ty.shape))?;
            let rest = |ty: &Type| ty.shape.without(&[axis]);
            let common = args.iter().try_fold(rest(&args[0]), |common, ty| unify_all(&common, &rest(ty), guards))?;
            common.splice(axis..axis, &[args.iter().map(|ty| ty.shape[axis]).sum()])
        }
        Prim::Reverse(ref axes) => check_rising(axes, x.rank()).map(|()| x)?,
        Prim::Gather { axis, batch } => gathered(x, args[1].shape, axis, batch, guards)?,
        Prim::Scatter { axis, batch, .. } => {
            let expected = gathered(x, args[1].shape, axis, batch, guards)?;
            unify_all(&expected, &args[2].shape, guards).map(|_| x)?
        }
        Prim::Reduce { ref axes, .. } | Prim::Mean { ref axes } => {
            check_rising(axes, x.rank()).map(|()| x.without(axes))?
        }
        Prim::ArgMax { axis } => {
            check_axis(axis, x)?;
            require(Guard::AtMost(Dim::ONE, x[axis]), guards, || format!("axis {axis} is empty"))?;
            x.without(&[axis])
        }
        Prim::Scan { axis, .. } | Prim::ArgSort { axis } => check_axis(axis, x).and(check_one_shape())?,
        Prim::Dot(ref dot) => contracted(dot, [x, args[1].shape], guards)?,
        Prim::Conv(ref conv) => convolved(conv, [x, args[1].shape], guards)?,
    })
}

/// Whether two shapes plainly hold as many elements, which spares multiplying polynomials.
fn has_same_factors(a: Shape, b: Shape) -> bool {
    let symbolic = |shape: Shape| shape.dims().iter().filter(|dim| dim.known().is_none());
    let known = |shape: Shape| shape.iter().filter_map(|dim| dim.known()).try_fold(1, i64::checked_mul);
    symbolic(a).eq(symbolic(b)) && known(a).is_some() && known(a) == known(b)
}

fn slice(x: Shape, starts: Shape, sizes: Shape, steps: &[usize], guards: &mut Vec<Guard>) -> Result<Shape> {
    ensure!([starts.len(), sizes.len(), steps.len()] == [x.rank(); 3], "it needs a window for each axis");
    check_steps(steps)?;
    check_not_negative(starts, guards)?;
    for (&whole, &start, &size, &step) in izip!(x.dims(), starts.dims(), sizes.dims(), steps) {
        if (start, size, step) != (Dim::ZERO, whole, 1) {
            let cause = || format!("{size} elements from {start} in steps of {step} do not fit in {whole}");
            require(Guard::AtMost(start + (size - 1) * step + 1, whole), guards, cause)?;
        }
    }
    Ok(sizes)
}

fn gathered(x: Shape, indices: Shape, axis: usize, batch: usize, guards: &mut Vec<Guard>) -> Result<Shape> {
    check_axis(axis, x)?;
    ensure!(batch <= axis && batch <= indices.rank(), "{batch} batch axes are too many");
    unify_all(&x[..batch], &indices[..batch], guards)?;
    Ok(x.splice(axis..axis + 1, &indices[batch..]))
}

fn contracted(dot: &Dot, shapes: [Shape; 2], guards: &mut Vec<Guard>) -> Result<Shape> {
    for (side, shape) in shapes.iter().enumerate() {
        let mut paired: Axes = dot.batch[side].iter().chain(&dot.contract[side]).copied().collect();
        paired.sort_unstable();
        check_rising(&paired, shape.rank())?;
    }
    let mut unify_pairs = |axes: &[Axes; 2]| unify_all(&shapes[0].pick(&axes[0]), &shapes[1].pick(&axes[1]), guards);
    let batch = unify_pairs(&dot.batch)?;
    let _ = unify_pairs(&dot.contract)?;
    let free = |side: usize| dot.free(side, shapes[side].rank()).into_iter().map(move |axis| shapes[side][axis]);
    Ok(batch.iter().copied().chain(free(0)).chain(free(1)).collect())
}

fn convolved(conv: &Conv, [a, b]: [Shape; 2], guards: &mut Vec<Guard>) -> Result<Shape> {
    let spatial = conv.size.rank();
    ensure!(spatial > 0 && [a.rank(), b.rank()] == [spatial + 2; 2], "both operands need {spatial} spatial axes");
    ensure!(
        [conv.strides.len(), conv.dilations.len(), conv.pads.len()] == [spatial; 3],
        "it needs attributes for each"
    );
    check_steps(&conv.strides).and(check_steps(&conv.dilations)).and(check_steps(&[conv.groups]))?;
    let modest = |pad: &Dim| !pad.overflowed() && pad.known().is_none_or(|pad| (-MAX_SIZE..=MAX_SIZE).contains(&pad));
    ensure!(conv.pads.iter().all(modest), "the padding {} is over the limit of 2^40", conv.pads);
    let groups = Dim::from(conv.groups);
    let (lead, divided) = match conv.role {
        ConvRole::Output => (unify(a[1], b[1] * groups, guards).map(|_| [a[0], b[0]])?, [b[0], b[0]]),
        ConvRole::Input => (unify(a[1], b[0], guards).map(|_| [a[0], b[1] * groups])?, [b[0], b[0]]),
        ConvRole::Filter => (unify(a[0], b[0], guards).map(|_| [b[1], a[1] / groups])?, [a[1], b[1]]),
    };
    for channels in divided {
        let cause = || format!("{channels} channels do not divide into {groups} groups");
        require(Guard::Equal(channels % groups, Dim::ZERO), guards, cause)?;
    }
    Ok(conv.size.splice(0..0, &lead))
}

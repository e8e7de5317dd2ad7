//! Whether a target has an operation. Our name gives every form of a primitive, and an ONNX op the forms that are that one op.

use super::Target;
use super::replacement::Situation;
use super::rules::contraction::fixed_pads;
use super::vocabulary::{own_names, variant_name, variant_names, written_as};
use crate::ir::{Binary, Bitwise, Compare, ConvRole, Dot, Graph, Prim, Reduce, Scan, Unary};
use crate::tensor::{DType, Scalar};

impl Target {
    /// Dtypes are left aside. A reshape may have any rank, since it joins the one that follows.
    pub(super) fn has(&self, situation: &Situation) -> bool {
        let prim = &situation.prim;
        match prim {
            Prim::Const(_) => return true,
            Prim::Broadcast { .. } if situation.operands[0].splat().is_some() => return true,
            Prim::Reshape(_) => {}
            // That of an output.
            Prim::Cast(to) if !self.has_dtype(*to) => {}
            _ if !self.has_rank(situation.rank()) => return false,
            _ => {}
        }
        let is_written = || {
            onnx_ops(situation).is_some_and(|(ops, opset)| self.has_opset(opset) && ops.iter().any(|op| self.lists(op)))
        };
        self.ops.is_none() || self.lists(prim.name()) || self.lists(variant_name(prim)) || is_written()
    }

    /// Whether it has every primitive of a graph as it stands. Indices are i64 on any target.
    pub(crate) fn runs(&self, graph: &Graph) -> bool {
        graph.nodes().iter().all(|node| {
            let Some(prim) = node.prim() else { return true };
            let situation = Situation::new(graph, prim, node.args.iter().copied(), node.ty);
            let is_indexed = matches!(prim, Prim::Gather { .. } | Prim::Scatter { .. });
            let gives_positions = matches!(prim, Prim::ArgMax { .. } | Prim::ArgSort { .. });
            let mut data = situation.operands.iter().enumerate().filter(|&(at, _)| !(is_indexed && at == 1));
            let has_types =
                data.all(|(_, operand)| self.has_type(operand.ty)) && (gives_positions || self.has_type(node.ty));
            has_types && self.has(&situation) && (!self.is_static || prim.is_static() && node.ty.shape.is_static())
        })
    }

    /// Whether it has `if` or `loop`.
    pub(crate) fn has_flow(&self, name: &str) -> bool {
        self.ops.is_none() || self.lists(name) || written_as(name).any(|op| self.lists(op))
    }

    /// Whether its list is one of ONNX op types.
    pub(super) fn speaks_onnx(&self) -> bool {
        self.ops.iter().flatten().any(|name| name.starts_with(char::is_uppercase))
    }

    /// The name that would give it an operation, in the words of its own list.
    pub(super) fn name_to_add(&self, situation: &Situation) -> Option<&'static str> {
        if !self.has_rank(situation.rank()) && !matches!(situation.prim, Prim::Reshape(_)) {
            return None;
        }
        match self.speaks_onnx() {
            true => onnx_ops(situation).filter(|&(_, opset)| self.has_opset(opset)).map(|(ops, _)| ops[0]),
            false => Some(variant_name(&situation.prim)),
        }
    }

    /// The same target with its primitives under our names, and without these. One that does not restrict stays as it is.
    pub(super) fn in_own_ops(&self, left_out: &[&str]) -> Self {
        let family = |name: &'static str| name.split(':').next().unwrap_or(name);
        let is_listed =
            |name| self.lists(name) || self.lists(family(name)) || written_as(name).any(|op| self.lists(op));
        let has = |&name: &&'static str| !left_out.contains(&family(name)) && (self.ops.is_none() || is_listed(name));
        let ops = self.restricts().then(|| variant_names().filter(has).map(String::from).collect());
        Self { ops, opset: None, ..self.clone() }
    }

    /// The same target with each of our names of a primitive as the ONNX ops that it is written as.
    pub(crate) fn in_onnx_ops(&self) -> Self {
        let own = || own_names().filter(|name| self.ops.is_none() || self.lists(name));
        let others = self.ops.iter().flatten().filter(|name| !own().any(|own| own == *name)).cloned();
        let ops = own().flat_map(written_as).map(String::from).chain(others).collect();
        // Before opset 14, ONNX has no arithmetic on narrow integers.
        let computes = |dtype: &DType| self.has_dtype(*dtype) && !(dtype.is_integer() && dtype.size() < 4);
        let dtypes = if self.has_opset(14) {
            self.dtypes.clone()
        } else {
            Some(DType::ALL.into_iter().filter(computes).collect())
        };
        Self { ops: Some(ops), dtypes, ..self.clone() }
    }
}

/// The ONNX ops, any one of which computes an operation on ONNX Runtime, and the first opset in which they do.
fn onnx_ops(Situation { prim, operands, ty }: &Situation) -> Option<(&'static [&'static str], i64)> {
    let dtype = operands.last().filter(|_| !matches!(prim, Prim::Gather { .. })).map_or(ty.dtype, |last| last.ty.dtype);
    let is_bool = dtype == DType::Bool;
    let is_one = |position: usize| operands[position].splat() == Some(Scalar::Float(1.0));
    let ops: &[&str] = match prim {
        Prim::Const(_) => &["Constant"],
        Prim::Iota(_) => &["Range"],
        Prim::Dim { .. } => &["Shape"],
        Prim::Random { .. } => &["RandomUniformLike", "Dropout"],
        Prim::Unary(op) => match op {
            Unary::Neg => &["Neg"],
            Unary::Abs => &["Abs"],
            Unary::Sign => &["Sign"],
            Unary::Floor => &["Floor"],
            Unary::Round => &["Round"],
            Unary::Exp => &["Exp"],
            Unary::Log => &["Log"],
            Unary::Sqrt => &["Sqrt"],
            Unary::Sin => &["Sin"],
            Unary::Cos => &["Cos"],
            Unary::Tanh => &["Tanh"],
            Unary::Erf => &["Erf"],
            Unary::Not if is_bool => &["Not"],
            Unary::Not => return Some((&["BitwiseNot"], 18)),
            Unary::Expm1 | Unary::Log1p | Unary::Rsqrt => return None,
        },
        Prim::Cast(_) => &["Cast"],
        Prim::Bitcast(_) => return (dtype.is_float() || ty.dtype.is_float()).then_some((&["BitCast"], 26)),
        Prim::Binary(op) => match op {
            Binary::Add => &["Add"],
            Binary::Sub => &["Sub"],
            Binary::Mul => &["Mul"],
            Binary::Div if is_one(0) => &["Div", "Reciprocal"],
            Binary::Div => &["Div"],
            Binary::Rem if dtype.is_float() => &["Mod"],
            Binary::Pow if dtype.is_float() => &["Pow"],
            Binary::Max => return Some((&["Max"], if dtype.is_float() { 11 } else { 12 })),
            Binary::Min => return Some((&["Min"], if dtype.is_float() { 11 } else { 12 })),
            Binary::Atan2 if is_one(1) => &["Atan"],
            Binary::Rem | Binary::Pow | Binary::Atan2 => return None,
        },
        Prim::Compare(_) | Prim::Select | Prim::Reduce { .. } | Prim::Pad { .. } | Prim::Scatter { .. } if is_bool => {
            return None;
        }
        Prim::Compare(Compare::Eq) => &["Equal"],
        Prim::Compare(Compare::Ne) if operands[1].first == 0 && dtype.is_float() => &["IsNaN"],
        Prim::Compare(Compare::Ne) => return None,
        Prim::Compare(Compare::Lt) => &["Less", "Greater"],
        Prim::Compare(Compare::Le) => return Some((&["LessOrEqual", "GreaterOrEqual"], 12)),
        Prim::Bitwise(op) => match op {
            Bitwise::And if is_bool => &["And"],
            Bitwise::Or if is_bool => &["Or"],
            Bitwise::Xor if is_bool => &["Xor"],
            Bitwise::And => return Some((&["BitwiseAnd"], 18)),
            Bitwise::Or => return Some((&["BitwiseOr"], 18)),
            Bitwise::Xor => return Some((&["BitwiseXor"], 18)),
            Bitwise::Shl | Bitwise::Shr => &["BitShift"],
        },
        Prim::Select => &["Where"],
        Prim::Reshape(_) => &["Reshape"],
        Prim::Transpose(_) => &["Transpose"],
        // `Mul` broadcasts too, and a product with ones is exact.
        Prim::Broadcast { .. } if ty.shape.is_static() => &["Expand", "Mul"],
        Prim::Broadcast { .. } => &["Expand"],
        Prim::Slice { .. } | Prim::Reverse(_) => &["Slice"],
        Prim::Pad { .. } => &["Pad"],
        Prim::Concat { .. } => &["Concat"],
        Prim::Gather { batch: 0, .. } => &["Gather"],
        Prim::Gather { .. } => &["GatherElements"],
        Prim::Scatter { combine: None, .. } => &["ScatterElements"],
        Prim::Scatter { combine: Some(Reduce::Sum | Reduce::Prod), .. } => return Some((&["ScatterElements"], 16)),
        Prim::Scatter { combine: Some(Reduce::Max | Reduce::Min), .. } => return Some((&["ScatterElements"], 18)),
        Prim::Reduce { op: Reduce::Sum, .. } => &["ReduceSum"],
        Prim::Reduce { op: Reduce::Prod, .. } => &["ReduceProd"],
        Prim::Reduce { op: Reduce::Max, .. } => &["ReduceMax"],
        Prim::Reduce { op: Reduce::Min, .. } => &["ReduceMin"],
        Prim::Mean { .. } => &["ReduceMean"],
        Prim::ArgMax { .. } => &["ArgMax"],
        Prim::ArgSort { .. } => &["TopK"],
        Prim::Scan { op: Scan::Sum, .. } => &["CumSum"],
        Prim::Scan { op: Scan::Prod, .. } => return Some((&["CumProd"], 26)),
        Prim::Scan { op: Scan::Max | Scan::LogSumExp | Scan::Linear, .. } => return None,
        Prim::Dot(dot) if !is_matmul(dot, operands[0].ty.shape.rank(), operands[1].ty.shape.rank()) => return None,
        Prim::Dot(dot) if dot.wide => &["MatMulInteger"],
        Prim::Dot(_) => &["MatMul"],
        Prim::Conv(conv) => {
            fixed_pads(conv, operands[0].ty.shape, operands[1].ty.shape)?;
            match conv.role {
                ConvRole::Output if dtype.is_byte() => &["ConvInteger"],
                ConvRole::Output => &["Conv"],
                ConvRole::Input | ConvRole::Filter => &["ConvTranspose"],
            }
        }
    };
    Some((ops, 11))
}

/// `[batch.., rows, k]` by `[batch.., k, columns]`, or `[rows.., k]` by `[k, columns]`.
fn is_matmul(Dot { batch, contract, .. }: &Dot, left: usize, right: usize) -> bool {
    let shared = batch[0].len();
    let leads = batch.iter().all(|axes| axes.iter().copied().eq(0..shared));
    let has_matrices = left >= 2 && right == shared + 2 && (shared == 0 || left == right);
    leads && has_matrices && contract[0][..] == [left - 1] && contract[1][..] == [shared]
}

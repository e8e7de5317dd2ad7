//! Builds row programs, and spells the elementwise primitives in their operations.
//!
//! Nothing here changes a rounding: a product and a sum of the graph never become one `Fma`. So a value that two loop
//! nests both compute is the same in both.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::{Id, Inst, Kind, RowOp, RowOperand, RowProgram};
use crate::ir::{Binary, Bitwise, Compare, Unary};
use crate::tensor::{DType, Scalar};

/// A primitive that acts on each element alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Elementwise {
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Bitwise(Bitwise),
    Select,
    Cast(DType),
}

/// A program so far. Equal instructions are merged.
#[derive(Default)]
pub struct RowBuilder {
    insts: IndexSet<Inst, FxBuildHasher>,
}

impl RowBuilder {
    pub fn push(&mut self, op: RowOp, kind: Kind, args: &[Id]) -> Id {
        self.insts.insert_full(Inst { op, kind, args: args.into() }).0
    }

    /// The program, without the instructions that nothing needs.
    pub fn finish(self, operands: Vec<RowOperand>, width: usize) -> RowProgram {
        let mut needed = vec![false; self.insts.len()];
        for (id, inst) in self.insts.iter().enumerate().rev() {
            needed[id] |= matches!(inst.op, RowOp::Store(_) | RowOp::Accumulate(..) | RowOp::Prefetch(_));
            if needed[id] {
                inst.args.iter().for_each(|&arg| needed[arg] = true);
            }
        }
        let mut renamed = Vec::new();
        let mut insts = Vec::new();
        for (inst, needed) in self.insts.into_iter().zip(needed) {
            renamed.push(insts.len());
            if needed {
                insts.push(Inst { args: inst.args.iter().map(|&arg| renamed[arg]).collect(), ..inst });
            }
        }
        RowProgram { operands, insts, width }
    }

    /// Applies a primitive whose last operand has this dtype.
    pub fn apply(&mut self, op: Elementwise, dtype: DType, args: &[Id]) -> Id {
        let spelt = match op {
            Elementwise::Unary(op) => self.unary(op, dtype, args[0]),
            Elementwise::Binary(op) => self.binary(op, dtype, args[0], args[1]),
            Elementwise::Bitwise(op) => self.bitwise(op, dtype, args[0], args[1]),
            Elementwise::Compare(op) => Some(self.compare(op, dtype, args[0], args[1])),
            Elementwise::Select => Some(self.select(args[0], args[1], args[2])),
            Elementwise::Cast(to) => self.cast(args[0], dtype, to),
        };
        let result = if let Elementwise::Cast(to) = op { to } else { dtype };
        spelt.unwrap_or_else(|| self.push(RowOp::Plain(op, dtype), Kind::of(result), args))
    }

    pub(super) fn kind(&self, value: Id) -> Kind {
        self.insts[value].kind
    }

    /// An operation whose result is of its first argument's kind.
    pub(super) fn op(&mut self, op: RowOp, args: &[Id]) -> Id {
        self.push(op, self.kind(args[0]), args)
    }

    /// An operation on a value and a literal.
    pub(super) fn with(&mut self, op: RowOp, x: Id, literal: f64) -> Id {
        let literal = self.like(x, literal);
        self.op(op, &[x, literal])
    }

    /// A literal of the kind of `x`.
    pub(super) fn like(&mut self, x: Id, value: f64) -> Id {
        self.constant(self.kind(x), Scalar::Float(value))
    }

    pub(super) fn choose(&mut self, op: Compare, [a, b]: [Id; 2], then: Id, otherwise: Id) -> Id {
        self.push(RowOp::Choose(op), self.kind(then), &[a, b, then, otherwise])
    }

    pub(super) fn convert(&mut self, x: Id, kind: Kind) -> Id {
        if self.kind(x) == kind { x } else { self.push(RowOp::Convert, kind, &[x]) }
    }

    /// `x` held within two literals. NaN passes.
    pub(super) fn clamp(&mut self, x: Id, low: f64, high: f64) -> Id {
        let (low, high) = (self.like(x, low), self.like(x, high));
        let above = self.op(RowOp::Greater, &[low, x]);
        self.op(RowOp::Lesser, &[high, above])
    }

    /// The magnitude of a float.
    pub(super) fn abs(&mut self, x: Id) -> Id {
        let kind = self.kind(x);
        let mask = self.push(RowOp::Constant(kind.bits(Scalar::Float(-0.0)) - 1), kind, &[]);
        self.op(RowOp::And, &[x, mask])
    }

    fn constant(&mut self, kind: Kind, value: Scalar) -> Id {
        self.push(RowOp::Constant(kind.bits(value)), kind, &[])
    }

    fn integer(&mut self, value: i64) -> Id {
        self.constant(Kind::I64, Scalar::Int(value.into()))
    }

    /// The value of a float that is a literal.
    pub(super) fn literal(&self, value: Id) -> Option<f64> {
        match self.insts[value] {
            Inst { op: RowOp::Constant(bits), kind, .. } => kind.float(bits),
            _ => None,
        }
    }

    /// Rounds or wraps a result to its dtype.
    fn narrow(&mut self, x: Id, dtype: DType) -> Id {
        if dtype.is_half() {
            return self.op(RowOp::Narrow(dtype), &[x]);
        }
        if !dtype.is_integer() || dtype.size() == self.kind(x).size() {
            return x;
        }
        let modulus = (1u64 << (8 * dtype.size())) as f64;
        let low = self.with(RowOp::And, x, modulus - 1.0);
        if dtype.is_unsigned() {
            return low;
        }
        let biased = self.with(RowOp::Xor, low, modulus / 2.0);
        self.with(RowOp::Sub, biased, modulus / 2.0)
    }

    fn unary(&mut self, op: Unary, dtype: DType, x: Id) -> Option<Id> {
        let zero = self.like(x, 0.0);
        let one = self.like(x, 1.0);
        let float = dtype.is_float();
        let result = match op {
            Unary::Not if dtype == DType::Bool => return Some(self.select(x, zero, one)),
            Unary::Not => self.with(RowOp::Xor, x, -1.0),
            Unary::Neg if float => return Some(self.with(RowOp::Xor, x, -0.0)),
            Unary::Neg => self.op(RowOp::Sub, &[zero, x]),
            Unary::Abs if float => return Some(self.abs(x)),
            Unary::Abs | Unary::Sign if dtype == DType::U64 => return None,
            Unary::Abs => {
                let negated = self.op(RowOp::Sub, &[zero, x]);
                self.op(RowOp::Greater, &[x, negated])
            }
            Unary::Sign => {
                let minus_one = self.like(x, -1.0);
                let rest = self.choose(Compare::Lt, [x, zero], minus_one, x);
                self.choose(Compare::Lt, [zero, x], one, rest)
            }
            _ if !float => return None,
            Unary::Floor => self.op(RowOp::Floor, &[x]),
            Unary::Round => self.op(RowOp::Round, &[x]),
            Unary::Sqrt => self.op(RowOp::Sqrt, &[x]),
            Unary::Rsqrt => {
                let root = self.op(RowOp::Sqrt, &[x]);
                self.op(RowOp::Div, &[one, root])
            }
            Unary::Exp => self.exp(x),
            Unary::Expm1 => self.expm1(x),
            Unary::Log => self.log(x),
            Unary::Log1p => self.log1p(x),
            Unary::Tanh => self.tanh(x),
            Unary::Erf => self.erf(x),
            Unary::Sin | Unary::Cos if dtype == DType::F64 => return None,
            Unary::Sin => self.sine(x, 0.0),
            Unary::Cos => self.sine(x, 0.5),
        };
        Some(self.narrow(result, dtype))
    }

    fn binary(&mut self, op: Binary, dtype: DType, a: Id, b: Id) -> Option<Id> {
        let result = match op {
            Binary::Max | Binary::Min if dtype == DType::U64 => return None,
            Binary::Max => return Some(self.extreme(RowOp::Greater, a, b)),
            Binary::Min => return Some(self.extreme(RowOp::Lesser, a, b)),
            _ if dtype == DType::Bool => return None,
            Binary::Add => self.op(RowOp::Add, &[a, b]),
            Binary::Sub => self.op(RowOp::Sub, &[a, b]),
            Binary::Mul => self.op(RowOp::Mul, &[a, b]),
            Binary::Div if dtype.is_float() => self.op(RowOp::Div, &[a, b]),
            Binary::Pow if dtype.is_float() => self.pow(a, b)?,
            Binary::Atan2 => self.atan2(a, b),
            Binary::Div | Binary::Pow | Binary::Rem => return None,
        };
        Some(self.narrow(result, dtype))
    }

    /// `max` or `min`. The operation itself passes on a NaN only in its second place.
    fn extreme(&mut self, op: RowOp, a: Id, b: Id) -> Id {
        let is_number = |value| self.kind(value).is_integer() || self.literal(value).is_some_and(|x| !x.is_nan());
        match (is_number(a), is_number(b)) {
            (true, _) => self.op(op, &[a, b]),
            (_, true) => self.op(op, &[b, a]),
            _ => {
                let extreme = self.op(op, &[a, b]);
                self.choose(Compare::Ne, [a, a], a, extreme)
            }
        }
    }

    fn bitwise(&mut self, op: Bitwise, dtype: DType, a: Id, b: Id) -> Option<Id> {
        match op {
            Bitwise::And => Some(self.op(RowOp::And, &[a, b])),
            Bitwise::Or => Some(self.op(RowOp::Or, &[a, b])),
            Bitwise::Xor => Some(self.op(RowOp::Xor, &[a, b])),
            _ if self.kind(a) != Kind::I32 => None,
            Bitwise::Shl => {
                let shifted = self.op(RowOp::Shl, &[a, b]);
                Some(self.narrow(shifted, dtype))
            }
            Bitwise::Shr => Some(self.op(RowOp::Shr, &[a, b])),
        }
    }

    fn compare(&mut self, op: Compare, dtype: DType, a: Id, b: Id) -> Id {
        // Flipping the top bit turns the unsigned order into the signed one.
        let sides = [a, b].map(|x| if dtype == DType::U64 { self.with(RowOp::Xor, x, i64::MIN as f64) } else { x });
        let [yes, no] = [1, 0].map(|truth| self.constant(Kind::F32, Scalar::Int(truth)));
        self.choose(op, sides, yes, no)
    }

    /// A condition that is itself a choice between true and false hands over its comparison.
    fn select(&mut self, condition: Id, then: Id, otherwise: Id) -> Id {
        let zero = self.like(condition, 0.0);
        if let Inst { op: RowOp::Choose(op), ref args, .. } = self.insts[condition] {
            match (self.literal(args[2]), self.literal(args[3])) {
                (Some(1.0), Some(0.0)) => return self.choose(op, [args[0], args[1]], then, otherwise),
                (Some(0.0), Some(1.0)) => return self.choose(op, [args[0], args[1]], otherwise, then),
                _ => {}
            }
        }
        self.choose(Compare::Ne, [condition, zero], then, otherwise)
    }

    fn cast(&mut self, x: Id, from: DType, to: DType) -> Option<Id> {
        let kind = Kind::of(to);
        if to == DType::Bool {
            let zero = self.like(x, 0.0);
            Some(self.compare(Compare::Ne, from, x, zero))
        } else if from == DType::Bool {
            let [one, zero] = [1, 0].map(|truth| self.constant(kind, Scalar::Int(truth)));
            Some(self.select(x, one, zero))
        } else if from.is_float() != to.is_float() && (from == DType::U64 || to == DType::U64) {
            None
        } else if from.is_float() && to.is_integer() {
            Some(self.saturate(x, to))
        } else {
            let converted = self.convert(x, kind);
            let fits = to.lowest() <= from.lowest() && from.highest() <= to.highest();
            Some(if from.is_integer() && to.is_integer() && fits { converted } else { self.narrow(converted, to) })
        }
    }

    /// A float as an integer: truncated, held within the dtype, and 0 for NaN.
    fn saturate(&mut self, x: Id, dtype: DType) -> Id {
        // The ends of a short integer are exact in f32.
        let x = if dtype.size() < size_of::<i32>() { x } else { self.convert(x, Kind::F64) };
        let zero = self.like(x, 0.0);
        let end = self.like(x, i64::MAX as f64);
        let number = self.choose(Compare::Eq, [x, x], x, zero);
        let held = self.clamp(number, dtype.lowest().to_f64(), dtype.highest().to_f64());
        let whole = self.convert(held, Kind::of(dtype));
        if dtype != DType::I64 {
            return whole;
        }
        // No f64 is i64::MAX: the nearest is one more.
        let highest = self.integer(i64::MAX);
        self.choose(Compare::Le, [end, x], highest, whole)
    }
}

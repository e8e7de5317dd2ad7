//! Elementwise operations on expressions, with the broadcasts that their operands need.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Shl, Shr, Sub};

use super::Expr;
use crate::error::error;
use crate::ir::{Binary, Bitwise, Compare, Prim, Type, Unary, Values};
use crate::shape::{Dim, Shape};
use crate::tensor::Scalar;

/// A tensor, or a number or size that takes the dtype of the tensor that it meets.
#[derive(Clone, Copy)]
pub enum Operand<'g> {
    /// A tensor.
    Expr(Expr<'g>),
    /// A number.
    Scalar(Scalar),
    /// A size.
    Size(Dim),
}

macro_rules! operands {
    ($($T:ty => $Variant:ident),*) => {$(
        impl<'g> From<$T> for Operand<'g> {
            fn from(value: $T) -> Self {
                Self::$Variant(value.into())
            }
        }
    )*};
}
operands!(Expr<'g> => Expr, Dim => Size, Scalar => Scalar, f64 => Scalar, i64 => Scalar, i32 => Scalar, bool => Scalar);

impl<'g> Operand<'g> {
    pub(super) fn beside(self, other: Expr<'g>) -> Expr<'g> {
        match self {
            Self::Expr(expr) => expr,
            Self::Scalar(value) => other.builder().scalar(other.dtype(), value),
            Self::Size(size) => other.builder().size(size).cast_like(other),
        }
    }
}

/// `then` where the condition holds, else `otherwise`. One of the two must be a tensor.
pub fn select<'g>(condition: Expr<'g>, then: impl Into<Operand<'g>>, otherwise: impl Into<Operand<'g>>) -> Expr<'g> {
    let then = then.into();
    let otherwise = otherwise.into();
    let ((Operand::Expr(tensor), _) | (_, Operand::Expr(tensor))) = (then, otherwise) else {
        return condition.builder().placeholder(error!("select needs a tensor to take its dtype from"), condition.ty());
    };
    elementwise(Prim::Select, &[condition, then.beside(tensor), otherwise.beside(tensor)])
}

fn elementwise<'g>(prim: Prim, args: &[Expr<'g>]) -> Expr<'g> {
    let builder = args[0].builder();
    let shape = args[1..].iter().try_fold(args[0].shape(), |shape, arg| shape.broadcast(arg.shape()));
    match shape {
        Ok(shape) => builder.apply(prim, &args.iter().map(|arg| arg.broadcast_to(shape)).collect::<Values>()),
        Err(cause) => {
            let widest = args.iter().map(|arg| arg.shape()).max_by_key(|shape| shape.rank());
            builder.placeholder(cause, Type::new(args[1].dtype(), widest.unwrap_or_else(Shape::scalar)))
        }
    }
}

macro_rules! unary_methods {
    ($($method:ident => $op:ident),*) => {$(
        #[doc = concat!("The `", stringify!($method), "` primitive.")]
        pub fn $method(self) -> Self {
            self.apply(Prim::Unary(Unary::$op))
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident => $prim:expr),*) => {$(
        $(#[$doc])*
        pub fn $method(self, other: impl Into<Operand<'g>>) -> Self {
            self.binary($prim, other.into())
        }
    )*};
}

impl<'g> Expr<'g> {
    unary_methods! {
        abs => Abs, sign => Sign, floor => Floor, round => Round, exp => Exp, expm1 => Expm1, log => Log,
        log1p => Log1p, sqrt => Sqrt, rsqrt => Rsqrt, sin => Sin, cos => Cos, tanh => Tanh, erf => Erf
    }

    binary_methods! {
        /// `self` to the power `other`.
        pow => Prim::Binary(Binary::Pow),
        /// The larger of each pair; NaN if either is. A tie shares the gradient.
        maximum => Prim::Binary(Binary::Max),
        /// The smaller of each pair; NaN if either is. A tie shares the gradient.
        minimum => Prim::Binary(Binary::Min),
        /// The angle of the point `(other, self)`.
        atan2 => Prim::Binary(Binary::Atan2),
        /// `self == other`.
        eq => Prim::Compare(Compare::Eq),
        /// `self != other`.
        ne => Prim::Compare(Compare::Ne),
        /// `self < other`.
        lt => Prim::Compare(Compare::Lt),
        /// `self <= other`.
        le => Prim::Compare(Compare::Le)
    }

    /// `self > other`.
    pub fn gt(self, other: impl Into<Operand<'g>>) -> Self {
        other.into().beside(self).lt(self)
    }

    /// `self >= other`.
    pub fn ge(self, other: impl Into<Operand<'g>>) -> Self {
        other.into().beside(self).le(self)
    }

    /// `self * self`.
    pub fn square(self) -> Self {
        self * self
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// Any elementwise primitive of two operands.
    pub(crate) fn binary(self, prim: Prim, other: Operand<'g>) -> Self {
        elementwise(prim, &[self, other.beside(self)])
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident => $prim:expr),*) => {$(
        impl<'g, T: Into<Operand<'g>>> $Trait<T> for Expr<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary($prim, other.into())
            }
        }

        impl<'g> $Trait<Expr<'g>> for f64 {
            type Output = Expr<'g>;

            fn $method(self, other: Expr<'g>) -> Expr<'g> {
                Operand::from(self).beside(other).binary($prim, other.into())
            }
        }
    )*};
}

operators! {
    Add add => Prim::Binary(Binary::Add), Sub sub => Prim::Binary(Binary::Sub), Mul mul => Prim::Binary(Binary::Mul),
    Div div => Prim::Binary(Binary::Div), Rem rem => Prim::Binary(Binary::Rem),
    BitAnd bitand => Prim::Bitwise(Bitwise::And), BitOr bitor => Prim::Bitwise(Bitwise::Or),
    BitXor bitxor => Prim::Bitwise(Bitwise::Xor), Shl shl => Prim::Bitwise(Bitwise::Shl),
    Shr shr => Prim::Bitwise(Bitwise::Shr)
}

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Prim::Unary(Unary::Neg))
    }
}

impl Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(Prim::Unary(Unary::Not))
    }
}

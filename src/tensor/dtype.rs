//! Element types, and single elements of any of them.

use std::fmt;

use half::{bf16, f16};

/// What sort of number an element is.
#[derive(PartialEq)]
enum Class {
    Bool,
    Signed,
    Unsigned,
    /// A float that is stored in 16 bits, and computed in f32.
    Half,
    Float,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $class:ident,)*) => {
        /// The type of a tensor's elements.
        #[allow(missing_docs)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum DType {
            $($variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Its name in the text form, such as `f32`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn class(self) -> Class {
                match self {
                    $(Self::$variant => Class::$class,)*
                }
            }
        }
    };
}

// A new dtype starts as a row here. The compiler then names each match that must learn of it.
dtypes! {
    Bool "bool" Bool,
    I8 "i8" Signed,
    I16 "i16" Signed,
    I32 "i32" Signed,
    I64 "i64" Signed,
    U8 "u8" Unsigned,
    U16 "u16" Unsigned,
    U32 "u32" Unsigned,
    U64 "u64" Unsigned,
    F16 "f16" Half,
    BF16 "bf16" Half,
    F32 "f32" Float,
    F64 "f64" Float,
}

/// Evaluates `$body` with `$T` as the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::tensor::with_element!(@arms $dtype, $T, $body;
            Bool bool, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 half::f16, BF16 half::bf16, F32 f32, F64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr; $($variant:ident $element:ty),*) => {
        match $dtype {
            $($crate::tensor::DType::$variant => {
                type $T = $element;
                $body
            })*
        }
    };
}
pub(crate) use with_element;

impl DType {
    /// The type of this name.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// The bytes of one element.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// Whether it is f16, bf16, f32 or f64.
    pub fn is_float(self) -> bool {
        matches!(self.class(), Class::Half | Class::Float)
    }

    /// Whether it is f16 or bf16.
    pub fn is_half(self) -> bool {
        self.class() == Class::Half
    }

    /// Whether it is i8 or u8.
    pub fn is_byte(self) -> bool {
        matches!(self, Self::I8 | Self::U8)
    }

    /// Whether it is a signed or an unsigned integer. bool is neither.
    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    /// Whether it is an unsigned integer.
    pub fn is_unsigned(self) -> bool {
        self.class() == Class::Unsigned
    }

    /// The type that it is computed in: f32 for f16 and bf16, else itself.
    pub fn widened(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// Its least value: -inf for a float.
    pub fn lowest(self) -> Scalar {
        if self == Self::Bool { Scalar::Int(0) } else { Scalar::Float(f64::NEG_INFINITY).cast(self) }
    }

    /// Its greatest value: inf for a float.
    pub fn highest(self) -> Scalar {
        Scalar::Float(f64::INFINITY).cast(self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One element of any type, held exactly. A bool is the integer 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scalar {
    /// An integer or a bool.
    Int(i128),
    /// A float.
    Float(f64),
}

impl Scalar {
    /// The nearest f64.
    pub fn to_f64(self) -> f64 {
        f64::from_scalar(self)
    }

    /// The value after the `cast` primitive.
    pub fn cast(self, dtype: DType) -> Self {
        with_element!(dtype, T => T::from_scalar(self).into())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold. There is one for each [`DType`], and no other can be added:
///
/// ```compile_fail,E0277
/// # use unfuse::{DType, Element, Scalar};
/// #[derive(Clone, Copy)]
/// struct Byte(u8);
/// # unsafe impl bytemuck::Zeroable for Byte {}
/// # unsafe impl bytemuck::Pod for Byte {}
/// # impl From<Byte> for Scalar {
/// #     fn from(byte: Byte) -> Self { byte.0.into() }
/// # }
///
/// impl Element for Byte {
///     const DTYPE: DType = DType::F64;
///     fn from_scalar(_: Scalar) -> Self { Self(0) }
/// }
/// ```
pub trait Element:
    sealed::Sealed + bytemuck::NoUninit + bytemuck::CheckedBitPattern + Into<Scalar> + Send + Sync
{
    /// Its element type.
    const DTYPE: DType;

    /// Converts as the `cast` primitive does.
    fn from_scalar(value: Scalar) -> Self;
}

macro_rules! elements {
    ($($T:ty, $dtype:ident: $kind:ident, $from:expr;)*) => {$(
        impl sealed::Sealed for $T {}

        impl Element for $T {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn from_scalar(value: Scalar) -> Self {
                $from(value)
            }
        }

        impl From<$T> for Scalar {
            #[inline]
            fn from(value: $T) -> Self {
                Self::$kind(value.into())
            }
        }
    )*};
}

/// Rust's `as`: integers wrap, and floats truncate and saturate, with NaN as 0.
macro_rules! native {
    ($T:ty) => {
        |value| match value {
            Scalar::Int(value) => value as $T,
            Scalar::Float(value) => value as $T,
        }
    };
}

elements! {
    bool, Bool: Int, |value: Scalar| value.to_f64() != 0.0;
    i8, I8: Int, native!(i8);
    i16, I16: Int, native!(i16);
    i32, I32: Int, native!(i32);
    i64, I64: Int, native!(i64);
    u8, U8: Int, native!(u8);
    u16, U16: Int, native!(u16);
    u32, U32: Int, native!(u32);
    u64, U64: Int, native!(u64);
    // Through f32, as every runtime does, and the same on every processor.
    f16, F16: Float, |value| f16::from_f32(f32::from_scalar(value));
    bf16, BF16: Float, |value| bf16::from_f32(f32::from_scalar(value));
    f32, F32: Float, native!(f32);
    f64, F64: Float, native!(f64);
}

impl From<Scalar> for i128 {
    fn from(value: Scalar) -> Self {
        native!(i128)(value)
    }
}

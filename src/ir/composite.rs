//! Composites: the ops that a back end might have a kernel for, and that lower to primitives where it has none.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Attr, Builder, Expr, Type};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;

/// The results of a composite.
pub type Values<'g> = SmallVec<[Expr<'g>; 3]>;

/// A composite's name, operands and attributes. [`composite!`](crate::composite) writes this.
pub trait Declaration: Any + Debug + Send + Sync {
    /// Its name in the text form.
    fn name(&self) -> &str;

    /// What it computes, for the operator reference.
    fn doc(&self) -> &str;

    /// Its operands' names. One that ends in `?` is optional, and a last one that ends in `...` takes any number.
    fn operands(&self) -> &[&str];

    /// Its attributes, by name.
    fn attributes(&self) -> Vec<(&'static str, Attr)>;

    /// A copy with these attributes changed.
    fn configured(&self, attributes: &[(&str, Attr)]) -> Result<Arc<dyn Composite>>;
}

/// An op that is defined by its decomposition.
pub trait Composite: Declaration {
    /// Checks the operands and builds the results, for known and symbolic sizes alike.
    ///
    /// Required operands are present. The result must differentiate correctly by itself: a lowered graph gets saved
    /// and differentiated without [`Self::gradient`].
    fn decompose<'g>(&self, args: Args<'_, 'g>) -> Result<Values<'g>>;

    /// The types of the results: by default, those that the decomposition gives.
    fn infer(&self, args: Args) -> Result<Vec<Type>> {
        args.builder().trace(self, args)
    }

    /// Whether its results may have named sizes that no input has. Such a graph can be written, but not run.
    fn introduces_sizes(&self) -> bool {
        false
    }

    /// For an op that is carried from a reader to a writer and not understood: the name that its format has for it.
    #[doc(hidden)]
    fn source_op(&self) -> Option<&str> {
        None
    }

    /// Runs its reference kernel, if it has one. `seed` is the run's, for a random op.
    fn fused(&self, _args: &[Option<Tensor>], _seed: u64) -> Option<Result<Vec<Tensor>>> {
        None
    }

    /// Its own gradient, where the derived one would be larger or less accurate.
    fn gradient(&self) -> Option<&dyn Gradient> {
        None
    }

    /// Calls to test it on, as operand types and then attributes: `f32[n, 3], _, i64[n] in 0..3; axis=1`.
    ///
    /// `_` is an absent operand. Without a range, floats are drawn from `-2..2` and integers from `0..2`.
    fn samples(&self) -> &[&str];

    /// The ops of other formats that are read as it, such as `onnx:Celu` and `paddle:celu`.
    fn sources(&self) -> &[&str] {
        &[]
    }
}

/// A composite's own gradient rule.
pub trait Gradient {
    /// The cotangents of the operands, by position and in their dtypes. `None`, or a short list, stands for zeros.
    /// Those that are not wanted are dropped, so a rule may build them all.
    fn pull_back<'g>(&self, call: Pullback<'_, 'g>) -> Vec<Option<Expr<'g>>>;

    /// Whether it differs on purpose from the gradient of the decomposition, as a straight-through estimate does.
    /// A graph in which such an op was lowered refuses to be differentiated.
    fn overrides(&self) -> bool {
        false
    }
}

/// What a gradient rule is given.
#[derive(Clone, Copy)]
pub struct Pullback<'a, 'g> {
    /// The operands.
    pub args: Args<'a, 'g>,
    /// The results.
    pub results: &'a [Expr<'g>],
    /// The cotangent of each result; `None` is zero, and at least one is not.
    pub cotangents: &'a [Option<Expr<'g>>],
}

/// The operands of a call, some of which may be absent. A rule asks for one by its declared name, or by its position.
#[derive(Clone, Copy)]
pub struct Args<'a, 'g> {
    builder: &'g Builder,
    names: &'a [&'a str],
    operands: &'a [Option<Expr<'g>>],
}

/// The name of an operand without its `?` or `...`, or its position.
pub trait OperandKey: Copy {
    /// Its position among these declared names. Panics if it is not one of them.
    fn position(self, names: &[&str]) -> usize;
}

impl OperandKey for usize {
    fn position(self, _: &[&str]) -> usize {
        self
    }
}

impl OperandKey for &str {
    fn position(self, names: &[&str]) -> usize {
        let position = names.iter().position(|name| bare(name) == self);
        position.unwrap_or_else(|| panic!("the operands {names:?} have none named {self:?}"))
    }
}

fn bare(name: &str) -> &str {
    name.trim_end_matches(['?', '.'])
}

impl<'a, 'g> Args<'a, 'g> {
    /// These operands, known by position alone.
    pub fn new(builder: &'g Builder, operands: &'a [Option<Expr<'g>>]) -> Self {
        Self { builder, names: &[], operands }
    }

    /// The operands of a call of this composite.
    pub fn of(op: &'a (impl Declaration + ?Sized), builder: &'g Builder, operands: &'a [Option<Expr<'g>>]) -> Self {
        Self { builder, names: op.operands(), operands }
    }

    /// Other operands under the same names.
    pub(super) fn replaced<'b, 'h>(self, builder: &'h Builder, operands: &'b [Option<Expr<'h>>]) -> Args<'b, 'h>
    where
        'a: 'b,
    {
        Args { builder, names: self.names, operands }
    }

    /// The builder that they belong to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// A required operand. Panics if the declaration does not require it and it is absent.
    pub fn get(self, operand: impl OperandKey) -> Expr<'g> {
        self.optional(operand).expect("the builder checks that required operands are present")
    }

    /// An optional operand.
    pub fn optional(self, operand: impl OperandKey) -> Option<Expr<'g>> {
        self.operands.get(operand.position(self.names)).copied().flatten()
    }

    /// Every operand, by position.
    pub fn all(self) -> &'a [Option<Expr<'g>>] {
        self.operands
    }

    /// A required operand, which must be a float.
    pub fn float(self, operand: impl OperandKey) -> Result<Expr<'g>> {
        let position = operand.position(self.names);
        let x = self.get(position);
        let name = || self.names.get(position).map_or_else(|| format!("operand {position}"), |name| bare(name).into());
        ensure!(x.dtype().is_float(), "{} must be a float tensor, but it is {}", name(), x.ty());
        Ok(x)
    }

    pub(crate) fn check_presence(self, op: &dyn Composite) -> Result<()> {
        let names = op.operands();
        let variadic = names.last().is_some_and(|name| name.ends_with("..."));
        let given = self.operands.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let signature = || format!("{}({})", op.name(), names.join(", "));
        ensure!(variadic || given <= names.len(), "{given} operands are too many for {}", signature());
        for (position, name) in names.iter().enumerate() {
            let present = self.optional(position).is_some();
            ensure!(present || name.ends_with('?') || name.ends_with("?..."), "{} lacks {name}", signature());
        }
        Ok(())
    }
}

impl dyn Composite {
    /// Whether its primitives have another gradient than it has.
    pub fn overrides_gradient(&self) -> bool {
        self.gradient().is_some_and(Gradient::overrides)
    }

    /// The composite as its own type.
    pub fn downcast<T: Composite>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

/// The results of a decomposition, as a list.
#[macro_export]
macro_rules! values {
    ($($value:expr),+ $(,)?) => { $crate::build::Values::from_slice(&[$($value),+]) };
}

/// Declares a composite: a struct of attributes with their defaults, its name, and its operands.
///
/// ```
/// use unfuse::build::{Args, Composite, Values};
///
/// unfuse::composite! {
///     /// `x` times `factor`.
///     pub struct Scale: "scale"("x") { factor: f64 = 1.0 }
/// }
///
/// impl Composite for Scale {
///     fn decompose<'g>(&self, args: Args<'_, 'g>) -> unfuse::Result<Values<'g>> {
///         Ok(unfuse::values![args.float(0)? * self.factor])
///     }
///
///     fn samples(&self) -> &[&str] {
///         &["f32[n, 3]; factor=2"]
///     }
/// }
/// ```
#[macro_export]
macro_rules! composite {
    ($(
        $(#[doc = $doc:literal])*
        $vis:vis struct $Op:ident: $name:literal ($($operand:literal),*) {
            $($(#[$meta:meta])* $field:ident: $T:ty = $default:expr),* $(,)?
        }
    )+) => {$(
        $(#[doc = $doc])*
        #[derive(Clone, Debug)]
        $vis struct $Op {
            $($(#[$meta])* pub $field: $T),*
        }

        #[allow(clippy::derivable_impls)]
        impl Default for $Op {
            fn default() -> Self {
                Self { $($field: $default),* }
            }
        }

        impl $crate::build::Declaration for $Op {
            fn name(&self) -> &str {
                $name
            }

            fn doc(&self) -> &str {
                concat!($($doc, "\n"),*)
            }

            fn operands(&self) -> &[&str] {
                &[$($operand),*]
            }

            fn attributes(&self) -> Vec<(&'static str, $crate::build::Attr)> {
                vec![$((stringify!($field), $crate::build::AttrValue::to_attr(&self.$field))),*]
            }

            fn configured(
                &self,
                attributes: &[(&str, $crate::build::Attr)],
            ) -> $crate::Result<std::sync::Arc<dyn $crate::build::Composite>> {
                $crate::build::Attr::check_names($name, attributes, &[$(stringify!($field)),*])?;
                Ok(std::sync::Arc::new(Self {
                    $($field: $crate::build::Attr::find(attributes, stringify!($field))?
                        .unwrap_or_else(|| Clone::clone(&self.$field))),*
                }))
            }
        }
    )+};
}

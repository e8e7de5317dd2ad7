//! How a reader calls a composite.
//!
//! Sizes and constants are propagated only through primitives. So a call that may be part of a model's
//! shape arithmetic is decomposed as it is read.

use std::sync::Arc;

use crate::error::Result;
use crate::ir::{Args, Builder, Composite, Expr, Values};
use crate::tensor::DType;

pub fn call<'g>(builder: &'g Builder, op: Arc<dyn Composite>, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
    let may_be_sizes = |x: &Expr| {
        let is_list = x.rank() <= 1 && x.shape().is_static();
        is_list && (matches!(x.dtype(), DType::I32 | DType::I64) || x.is_size_arithmetic())
    };
    match !operands.is_empty() && operands.iter().flatten().all(may_be_sizes) {
        true => decomposed(builder, &*op, operands),
        false => builder.call_shared(op, operands),
    }
}

/// Calls a composite whose result follows from sizes, such as a range. It stays whole only if `keep` names it or its
/// source op.
pub fn generate<'g>(
    builder: &'g Builder,
    op: Arc<dyn Composite>,
    operands: &[Option<Expr<'g>>],
    source: &str,
    keep: &[String],
) -> Result<Values<'g>> {
    match keep.iter().any(|name| name == op.name() || name == source) {
        true => builder.call_shared(op, operands),
        false => decomposed(builder, &*op, operands),
    }
}

fn decomposed<'g>(builder: &'g Builder, op: &dyn Composite, operands: &[Option<Expr<'g>>]) -> Result<Values<'g>> {
    let args = Args::of(op, builder, operands);
    args.check_presence(op)?;
    op.decompose(args)
}

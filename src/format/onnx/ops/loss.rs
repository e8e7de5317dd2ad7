//! The losses over classes.

use super::attributes::{Spelt, Words};
use super::standard::{KeptCall, Written};
use super::table::Table;
use crate::decomp::loss::{CrossEntropy, CrossEntropyWithSoftmax, NllLoss, Reduction};
use crate::ir::Type;
use crate::shape::resolve_axis;
use crate::tensor::DType;
use crate::values;

const REDUCTION: Words<Reduction> =
    Words(&[("none", Reduction::None), ("sum", Reduction::Sum), ("mean", Reduction::Mean)]);

attributes! {
    CrossEntropy { reduction: "reduction" as REDUCTION, ignore_index: "ignore_index" }
    NllLoss { reduction: "reduction" as REDUCTION, ignore_index: "ignore_index" }
}

pub fn declare(ops: &mut Table) {
    ops.op("NegativeLogLikelihoodLoss", |n| n.call(NllLoss::read(n)?)).writes(write_loss::<NllLoss>);
    ops.op("SoftmaxCrossEntropyLoss", |n| n.call(CrossEntropy::read(n)?))
        .writes(write_loss::<CrossEntropy>)
        .writes(write_cross_entropy_with_softmax);
}

/// ONNX takes no labels narrower than i32.
fn write_loss<'g, Op: Spelt>(loss: &Op, call: KeptCall<'_, 'g>) -> Written<'g> {
    let labels = call.args.get("labels").cast(DType::I64);
    call.finish(call.standard_of(loss).on([Some(call.x()), Some(labels), call.args.optional("weights")]))
}

fn write_cross_entropy_with_softmax<'g>(loss: &CrossEntropyWithSoftmax, call: KeptCall<'_, 'g>) -> Written<'g> {
    if loss.soft_label || !loss.use_softmax {
        return None;
    }
    let axis = resolve_axis(loss.axis, call.x().rank()).ok()?;
    let last = call.x().rank() - 1;
    let classes_last = call.x().move_axis(axis, last);
    let rows = classes_last.flatten_around(last);
    let labels = call.args.get("label").flatten().cast(DType::I64);
    let op = call.standard_of(&CrossEntropy { reduction: Reduction::None, ignore_index: loss.ignore_index });
    let results = op.on([rows, labels]).giving(&[Type::new(rows.dtype(), labels.shape()), rows.ty()]);
    Some(
        results
            .map(|results| values![results[1].exp().reshape(classes_last.shape()).move_axis(last, axis), results[0]]),
    )
}

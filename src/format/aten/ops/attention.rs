//! Scaled dot-product attention, as the user calls it and as PyTorch's CPU kernel has it.

use super::super::site::call_all;
use super::creation::dropout;
use super::{Rule, Site, backward, call, one};
use crate::decomp::linalg::matmul::matmul;
use crate::decomp::reduction::softmax::LogSumExp;
use crate::decomp::sequence::attention::{Attention, Scores};
use crate::error::{Result, ensure};
use crate::ir::{Expr, Values, select};
use crate::shape::{Dim, Shape};
use crate::values;

pub fn rule(name: &str) -> Option<Rule> {
    Some(match name {
        "scaled_dot_product_attention" => with_any_batch,
        "_scaled_dot_product_flash_attention_for_cpu" => |op| {
            let operands = [op.x()?, op.get(1)?, op.get(2)?].map(Expr::widened);
            let results = without_dropout(op, operands, op.optional("attn_mask")?, Scores::Masked)?;
            let total = call(LogSumExp::default(), results[1], &[])?;
            Ok(values![results[0].cast(op.dtype()?), select(total.eq(f64::NEG_INFINITY), 0, total)])
        },
        "_scaled_dot_product_flash_attention_for_cpu_backward" => |op| {
            op.ignore(&["out", "logsumexp"]);
            let [q, k, v] = [op.get(1)?, op.get(2)?, op.get(3)?];
            let mask = op.optional::<Expr>("attn_mask")?;
            backward(op, [q, k, v, mask.unwrap_or(q)], |[q, k, v, given]| {
                Ok(without_dropout(op, [q, k, v], mask.map(|_| given), Scores::None)?[0])
            })
        },
        _ => return None,
    })
}

fn attention<'h>(op: &Site, [q, k, v]: [Expr<'h>; 3], mask: Option<Expr<'h>>, scores: Scores) -> Result<Values<'h>> {
    // The composite takes a mask that is too short to hide the last keys.
    let whole = |mask: Expr<'h>| Ok::<_, crate::Error>(mask.broadcast_to(mask.shape().broadcast([k.dim(2)].into())?));
    let attention =
        Attention { scale: op.optional("scale")?, causal: op.or("is_causal", false)?, scores, ..Default::default() };
    call_all(attention, q, &[Some(k), Some(v), mask.map(whole).transpose()?])
}

fn without_dropout<'h>(
    op: &Site,
    operands: [Expr<'h>; 3],
    mask: Option<Expr<'h>>,
    scores: Scores,
) -> Result<Values<'h>> {
    ensure!(op.or("dropout_p", 0.0)? == 0.0, "this kernel has no dropout");
    attention(op, operands, mask, scores)
}

/// Any number of axes may come before the heads, and they broadcast.
fn with_any_batch<'g>(op: &Site<'_, '_, 'g>) -> Result<Values<'g>> {
    // Heads that are shared show in the shapes.
    op.ignore(&["enable_gqa"]);
    let dtype = op.dtype()?;
    let given = [op.operand(0, dtype)?, op.operand(1, dtype)?, op.operand(2, dtype)?];
    let own_rank = given.iter().map(|x| x.rank()).max().unwrap_or(0);
    let rank = own_rank.max(4);
    let lifted = |x: Expr<'g>| x.reshape(x.shape().splice(0..0, &vec![Dim::ONE; rank.saturating_sub(x.rank())]));
    let leading = |x: Expr<'g>| Shape::from(&lifted(x).shape()[..rank - 3]);
    let batch = given.iter().try_fold(Shape::scalar(), |batch, &x| batch.broadcast(leading(x)))?;
    let merged =
        |x: Expr<'g>| lifted(x).broadcast_to(lifted(x).shape().splice(0..rank - 3, &batch)).merge_axes(0..rank - 3);
    let [q, k, v] = given.map(merged);
    let q = if q.dim(1) == 1 { q.broadcast_to(q.shape().with(1, k.dim(1))) } else { q };
    let mask = op.optional("attn_mask")?.map(|mask| if rank == 4 { mask } else { merged(mask) });

    let y = match op.or("dropout_p", 0.0)? {
        0.0 => attention(op, [q, k, v], mask, Scores::None)?[0],
        ratio => {
            let weights = dropout(attention(op, [q, k, v], mask, Scores::Softmax)?[1], ratio)?[0];
            let grouped = weights.reshape([q.dim(0), v.dim(1), q.dim(1) / v.dim(1) * q.dim(2), v.dim(2)]);
            matmul(grouped, v)?.reshape(q.shape().with(3, v.dim(3)))
        }
    };
    let y = y.split_axis(0, &batch);
    one(y.squeeze(&y.axes()[..y.rank().saturating_sub(own_rank)]))
}

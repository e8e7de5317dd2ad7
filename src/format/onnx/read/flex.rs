//! FlexAttention, whose scores and weights pass through subgraphs.

use smallvec::smallvec;

use super::control::Holder;
use crate::decomp::reduction::softmax::Softmax;
use crate::decomp::sequence::attention::{Attention, SharedHeads, scaled};
use crate::error::{Result, bail, ensure};
use crate::format::flow::{Slot, Slots};
use crate::ir::Expr;

pub const DOMAIN: &str = "ai.onnx.preview";

const SUBGRAPHS: [&str; 2] = ["score_mod", "prob_mod"];

pub fn read_flex_attention<'g>(holder: &mut Holder<'_, '_, 'g>) -> Result<Slots<'g>> {
    let node = holder.node;
    let [q, k, v] = [node.input(0)?, node.input(1)?, node.input(2)?];
    for x in [q, k, v] {
        ensure!(x.rank() == 4 && x.dtype().is_float(), "q, k and v must be floats of 4 axes, but one is {}", x.ty());
    }
    let scale = node.get("scale")?;
    let precision = node.dtype("softmax_precision")?.unwrap_or(q.dtype().widened());
    if SUBGRAPHS.map(|name| node.raw(name).is_some()) == [false; 2] && precision == q.dtype().widened() {
        return Ok(smallvec![Slot::Value(node.call(Attention { scale, ..Attention::default() })?[0])]);
    }
    let heads = SharedHeads::new(q, k)?;
    let scores = heads.scores(scaled(q.widened(), scale), k).cast(precision);
    let Some(scores) = modified(holder, SUBGRAPHS[0], scores)? else { return Ok(smallvec![Slot::Refused]) };
    let weights = modified(holder, SUBGRAPHS[1], scores.call(Softmax { axis: 3 }))?;
    Ok(smallvec![weights.map_or(Slot::Refused, |weights| Slot::Value(heads.mix(weights.widened(), v).cast_like(q)))])
}

/// `None` if something in the subgraph is refused.
fn modified<'g>(holder: &mut Holder<'_, '_, 'g>, subgraph: &str, x: Expr<'g>) -> Result<Option<Expr<'g>>> {
    if holder.node.raw(subgraph).is_none() {
        return Ok(Some(x));
    }
    match holder.read(holder.node.graph(subgraph)?, smallvec![Slot::Value(x)])?[..] {
        [Slot::Value(y)] if y.dtype() == x.dtype() => Ok(Some(y.assume_shape(x.shape()))),
        [Slot::Refused] => Ok(None),
        _ => bail!("{subgraph} must give one tensor like its input, {}", x.ty()),
    }
}

//! Tensors of the element types that are only stored. A rule sees their decoded values, and may ask for their format.

use super::node::{Node, one};
use crate::decomp::quantization::narrow::{CastNarrow, Format, Toward};
use crate::error::Result;
use crate::ir::Values;

/// Refuses an op that cannot take such an operand. The result of one that only rearranges it keeps its format.
pub fn admit_narrow(n: &Node, position: usize, format: Format) -> Result<()> {
    match &n.proto.op_type[..] {
        "Flatten" | "Pad" | "Reshape" | "Squeeze" | "TensorScatter" | "Transpose" | "Unsqueeze" => n.gives(n.format(0)),
        "Cast" | "CastLike" | "DequantizeLinear" | "GatherBlockQuantized" | "QuantizeLinear" => {}
        "IsInf" | "IsNaN" | "Shape" | "Size" => {}
        _ => return Err(n.refuse(format_args!("input {position} has the dtype {}", format.name()))),
    }
    Ok(())
}

pub fn cast_narrow<'g>(n: &Node<'_, '_, 'g>, format: Format) -> Result<Values<'g>> {
    let toward = n.or("round_mode", Toward::Up)?;
    let cast = CastNarrow { format, saturate: n.flag("saturate", true)?, toward };
    n.gives(Some(format));
    one(if n.format(0) == Some(format) { n.x()? } else { n.x()?.call(cast) })
}

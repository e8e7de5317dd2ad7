//! Products with weights that are quantised in blocks, and rows of them. Each is `decode`, then `dequantize`.

use super::plus;
use crate::decomp::indexing::index::wrapped;
use crate::decomp::quantization::narrow::{Decode, Format, gather_stored};
use crate::decomp::quantization::quantize::Dequantize;
use crate::error::{Result, bail, ensure};
use crate::format::onnx::ops::node::{Node, one};
use crate::format::onnx::ops::table::Table;
use crate::ir::{Expr, Type, Values, einsum, select};
use crate::shape::{Dim, MAX_SIZE, resolve_axis};
use crate::tensor::DType;

pub fn declare(ops: &mut Table) {
    ops.op("GatherBlockQuantized", gather_blocks);
    ops.op("MatMulBnb4", matmul_bnb4);
    ops.op("MatMulNBits", matmul_bits);
}

/// Unsigned codes of some bits, packed into bytes along the last axis.
#[derive(Clone, Copy)]
struct Unsigned {
    bits: usize,
}

impl Unsigned {
    fn read(n: &Node) -> Result<Self> {
        match n.or("bits", 4)? {
            bits @ (2 | 4 | 8) => Ok(Self { bits }),
            bits => Err(n.refuse(format_args!("weights of {bits} bits"))),
        }
    }

    fn bytes_for(self, count: Dim) -> Dim {
        count.div_ceil(8 / self.bits)
    }

    fn unpack(self, bytes: Expr) -> Expr {
        match self.bits {
            2 => bytes.call(Decode { format: Format::U2 }),
            4 => bytes.call(Decode { format: Format::U4 }),
            _ => bytes,
        }
    }

    /// The zero point where there is none.
    fn middle<'g>(self, n: &Node<'_, '_, 'g>) -> Expr<'g> {
        n.builder.scalar(DType::U8, 1 << (self.bits - 1))
    }
}

fn positive(n: &Node, name: &str) -> Result<usize> {
    let size: i64 = n.required(name)?;
    ensure!((1..=MAX_SIZE).contains(&size), "{name} must be 1 to 2^40, but it is {size}");
    Ok(size as usize)
}

fn dequantize_blocks<'g>(
    codes: Expr<'g>,
    scale: Expr<'g>,
    zero: Option<Expr<'g>>,
    axis: usize,
    block: usize,
) -> Expr<'g> {
    codes.call_with(Dequantize { dtype: scale.dtype(), axis: axis as i64, block }, &[Some(scale), zero])
}

fn matmul_bits<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // It allows a lower precision, and we use the full one.
    n.ignore(&["accuracy_level"]);
    if n.flag("weight_prepacked", false)? {
        return Err(n.refuse("weights that are prepacked for a GPU"));
    }
    let unsigned = Unsigned::read(n)?;
    let [rows, depth] = [Dim::from(positive(n, "N")?), positive(n, "K")?.into()];
    let block = positive(n, "block_size")?;
    let blocks = depth.div_ceil(block);
    let [a, bytes, scale] = [n.x()?, n.input(1)?, n.input(2)?];
    let [zero, groups, bias] = [3, 4, 5].map(|position| n.optional(position));
    // Empty weights stand for a projection that is left out.
    if bytes.shape().numel() == 0 {
        ensure!(a.shape().last() == Some(&depth), "the last size of {} must be K, which is {depth}", a.ty());
        return one(plus(n.builder.full(Type::new(a.dtype(), a.shape().with(a.rank() - 1, rows)), 0.0), &[bias]));
    }

    let unpacked = |bytes: Expr<'g>, count| unsigned.unpack(bytes.reshape([rows, unsigned.bytes_for(count)]));
    let codes = unpacked(bytes, blocks * block).narrow(1, 0, depth);
    let scale = scale.reshape([rows, blocks]);
    let zero = zero.map(|zero| match zero.dtype() {
        DType::U8 => unpacked(zero, blocks).narrow(1, 0, blocks),
        _ => zero.reshape([rows, blocks]),
    });
    let of_columns = |x: Expr<'g>| groups.map_or(x, |groups| x.gather(groups.narrow(0, 0, depth), 1, 0));
    let zero = zero.map_or_else(|| unsigned.middle(n), of_columns);
    let weights = dequantize_blocks(codes, of_columns(scale), Some(zero), 1, if groups.is_some() { 1 } else { block });
    one(plus(einsum("...k,nk->...n", [a, weights]), &[bias]))
}

/// The blocks run through the whole matrix, and may span its rows.
fn matmul_bnb4<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    // It only decides whether a kernel keeps its table.
    n.ignore(&["training_mode"]);
    let format = match n.required::<i64>("quant_type")? {
        0 => Format::Fp4,
        1 => Format::Nf4,
        other => bail!("quant_type must be 0 or 1, but it is {other}"),
    };
    let [rows, depth] = [Dim::from(positive(n, "N")?), positive(n, "K")?.into()];
    let levels = n.input(1)?.flatten().call(Decode { format }).narrow(0, 0, rows * depth);
    let weights = dequantize_blocks(levels, n.input(2)?.flatten(), None, 0, positive(n, "block_size")?);
    let product = if n.flag("transB", true)? { "...k,nk->...n" } else { "...n,nk->...k" };
    one(einsum(product, [n.x()?, weights.reshape([rows, depth])]))
}

/// The codes and the zero points of a GatherBlockQuantized. Plain bytes hold several codes each.
fn codes_and_zeros<'g>(n: &Node<'_, '_, 'g>, axis: usize) -> Result<(Expr<'g>, Option<Expr<'g>>)> {
    let (data, zero) = (n.x()?, n.optional(3));
    if n.format(0).is_some() {
        n.ignore(&["bits"]);
        return Ok((data, zero));
    }
    ensure!(data.dtype() == DType::U8, "the data must be u8 or narrower, but it is {}", data.ty());
    let unsigned = Unsigned::read(n)?;
    if axis + 1 != data.rank() && unsigned.bits < 8 {
        return Err(n.refuse("packed bytes whose blocks do not lie along their last axis"));
    }
    let blocks = n.input(2)?.dim(axis);
    let zero = zero.map_or_else(|| unsigned.middle(n), |zero| unsigned.unpack(zero));
    Ok((unsigned.unpack(data), Some(if zero.rank() == 0 { zero } else { zero.narrow(axis, 0, blocks) })))
}

/// An index that is out of range gives zeros.
fn gather_blocks<'g>(n: &Node<'_, '_, 'g>) -> Result<Values<'g>> {
    let rank = n.x()?.rank();
    let axis = resolve_axis(n.or("gather_axis", 0)?, rank)?;
    let blocked = resolve_axis(n.or("quantize_axis", 1)?, rank)?;
    let (codes, zero) = codes_and_zeros(n, blocked)?;
    let block = match n.or("block_size", 128usize)? {
        0 => n.known(codes.dim(blocked), "the size of a block")?.max(1) as usize,
        block => block,
    };
    let scale = n.input(2)?.broadcast_to(codes.shape().with(blocked, codes.dim(blocked).div_ceil(block)));

    let given = n.input(1)?;
    let indices = wrapped(given.flatten(), codes.dim(axis))?;
    let is_inside = indices.ge(0) & indices.lt(codes.dim(axis));
    let indices = select(is_inside, indices, 0);
    let (owners, block) = if axis == blocked { (indices / block as i64, 1) } else { (indices, block) };
    let taken = |x: Expr<'g>| if x.rank() == 0 { x } else { gather_stored(x, owners, axis) };
    let rows = dequantize_blocks(gather_stored(codes, indices, axis), taken(scale), zero.map(taken), blocked, block);
    let rows = select(is_inside.broadcast_in(rows.shape(), &[axis]), rows, 0.0);
    one(rows.split_axis(axis, &given.shape()))
}

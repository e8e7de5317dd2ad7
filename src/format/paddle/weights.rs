//! `model.pdiparams`: one record for each weight, sorted by names that the file does not hold.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use bytes::{Buf, Bytes};
use prost::Message;

use super::program::Operation;
use crate::error::{Result, ensure, error};
use crate::format::file;
use crate::tensor::{DType, Tensor};

/// The number of each dtype.
const CODES: [(DType, i32); 10] = {
    use DType::*;
    [(Bool, 0), (I16, 1), (I32, 2), (I64, 3), (F16, 4), (F32, 5), (F64, 6), (U8, 20), (I8, 21), (BF16, 22)]
};
const COMPLEX_64: i32 = 23;
const COMPLEX_128: i32 = 24;

/// The zeros that start a record: a version, the number of levels of detail, and another version.
const PLAIN: [u8; 16] = [0; 16];

#[derive(Message)]
struct TensorDescription {
    #[prost(int32, required, tag = 1)]
    code: i32,
    #[prost(int64, repeated, packed = "false", tag = 2)]
    sizes: Vec<i64>,
}

/// The weights by name, which share the file's bytes. A complex one gets a last axis of 2.
pub fn read(program: &Path, ops: &[Operation]) -> Result<BTreeMap<String, Tensor>> {
    let parameters = ops.iter().filter(|op| op.name == "parameter");
    let declared = parameters.map(|op| Ok((op.text("name")?.to_owned(), op))).collect::<Result<BTreeMap<_, _>>>()?;
    if declared.is_empty() {
        return Ok(BTreeMap::new());
    }
    let path = program.with_extension("pdiparams");
    let mut rest = file::read_beside(program, Path::new(path.file_name().unwrap_or_default()))?;
    let weight = |(name, op): (String, &Operation)| match record(&mut rest, op) {
        Ok(tensor) => Ok((name, tensor)),
        Err(cause) => Err(error!("weight {name:?}: {}", cause.cause())),
    };
    let weights = declared.into_iter().map(weight).collect::<Result<_>>().and_then(|weights| {
        ensure!(rest.is_empty(), "it goes on after the program's last weight");
        Ok(weights)
    });
    weights.map_err(|error| error.help("the .json and the .pdiparams must be whole, and from one save").in_file(path))
}

fn take(rest: &mut Bytes, count: usize) -> Result<Bytes> {
    ensure!(count <= rest.len(), "the file ends too early");
    Ok(rest.split_to(count))
}

fn record(rest: &mut Bytes, op: &Operation) -> Result<Tensor> {
    ensure!(take(rest, PLAIN.len())? == PLAIN[..], "its record is not a plain tensor");
    let length = take(rest, 4)?.get_u32_le() as usize;
    let TensorDescription { code, sizes } =
        TensorDescription::decode(take(rest, length)?).map_err(|cause| error!("{cause}"))?;
    let real = CODES.iter().find(|&&(_, own)| own == code).map(|&(dtype, _)| (dtype, false));
    let (dtype, is_complex) = match code {
        COMPLEX_64 => (DType::F32, true),
        COMPLEX_128 => (DType::F64, true),
        _ => real.ok_or_else(|| error!("its dtype, number {code}, is not supported"))?,
    };
    let agrees = op
        .outputs
        .iter()
        .any(|declared| (declared.dtype, declared.is_complex, &declared.shape) == (Some(dtype), is_complex, &sizes));
    ensure!(agrees, "it is saved as {dtype}{sizes:?}, which is not what the program declares");
    let shape = sizes.iter().map(|&size| usize::try_from(size).map_err(|_| error!("its size {size} is negative")));
    let shape: Vec<_> = shape.chain(is_complex.then_some(Ok(2))).collect::<Result<_>>()?;
    let bytes = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
    Tensor::from_bytes(dtype, &shape, take(rest, bytes)?)
}

pub fn write(weights: &BTreeMap<String, Tensor>, out: &mut dyn Write) -> Result<()> {
    for tensor in weights.values() {
        let &(_, code) = CODES.iter().find(|(dtype, _)| *dtype == tensor.dtype()).expect("the target has the dtype");
        let sizes = tensor.shape().iter().map(|&size| size as i64).collect();
        let description = TensorDescription { code, sizes }.encode_to_vec();
        for part in [&PLAIN[..], &(description.len() as u32).to_le_bytes(), &description, tensor.bytes()] {
            out.write_all(part)?;
        }
    }
    Ok(())
}

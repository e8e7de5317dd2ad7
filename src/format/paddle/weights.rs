//! Reads `model.pdiparams`: one record for each weight, sorted by names that the file does not hold.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::{Buf, Bytes};
use prost::Message;

use super::program::Operation;
use crate::error::{Result, bail, ensure, error};
use crate::format::file;
use crate::tensor::{DType, Tensor};

#[derive(Message)]
struct TensorDescription {
    #[prost(int32, tag = 1)]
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
    // A version, the number of levels of detail, and another version.
    ensure!(take(rest, 16)?.iter().all(|&byte| byte == 0), "its record is not a plain tensor");
    let length = take(rest, 4)?.get_u32_le() as usize;
    let TensorDescription { code, sizes } =
        TensorDescription::decode(take(rest, length)?).map_err(|cause| error!("{cause}"))?;
    let (dtype, is_complex) = match code {
        0 => (DType::Bool, false),
        1 => (DType::I16, false),
        2 => (DType::I32, false),
        3 => (DType::I64, false),
        4 => (DType::F16, false),
        5 | 23 => (DType::F32, code == 23),
        6 | 24 => (DType::F64, code == 24),
        20 => (DType::U8, false),
        21 => (DType::I8, false),
        22 => (DType::BF16, false),
        _ => bail!("its dtype, number {code}, is not supported"),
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

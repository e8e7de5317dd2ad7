//! The zip file that `torch.export.save` writes. Its entries are not compressed, so weights are read where they lie.

use std::collections::BTreeMap;
use std::io::Cursor;

use bytes::Bytes;
use serde::Deserialize;
use zip::{CompressionMethod, ZipArchive};

use super::schema::{Size, TensorMeta, from_json};
use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::Tensor;

const PROGRAM: &str = "models/model.json";

/// Each folder of tensors, with the entry that lists them.
const LISTS: [(&str, &str); 2] =
    [("data/weights", "model_weights_config.json"), ("data/constants", "model_constants_config.json")];

/// A program's tensors by name. Each comes with a key, which tied ones have in common.
pub type State = BTreeMap<String, (String, Tensor)>;

#[derive(Deserialize)]
struct List {
    config: BTreeMap<String, Stored>,
}

#[derive(Deserialize, PartialEq)]
struct Stored {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<TensorMeta>,
}

pub struct Archive {
    zip: ZipArchive<Cursor<Bytes>>,
    bytes: Bytes,
    /// The folder that holds all entries, with its slash.
    top: String,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!("the archive is damaged: {cause}").help("download it again, or save it again with torch.export.save")
}

impl Archive {
    pub fn open(bytes: Bytes) -> Result<Self> {
        let zip = ZipArchive::new(Cursor::new(bytes.clone())).map_err(damaged)?;
        let top = zip.file_names().flatten().find_map(|name| Some(name.strip_suffix(PROGRAM)?.to_owned()));
        let top = top.ok_or_else(|| {
            error!("it holds no {PROGRAM}, so it is not an exported program")
                .help("write it with torch.export.save(torch.export.export(model, inputs), path)")
        })?;
        let mut archive = Self { zip, bytes, top };
        ensure!(archive.entry("byteorder")? == "little", "its tensors are not little-endian");
        Ok(archive)
    }

    pub fn program(&mut self) -> Result<Bytes> {
        self.entry(PROGRAM)
    }

    pub fn state(&mut self) -> Result<State> {
        let mut state = State::new();
        for (folder, list) in LISTS {
            let List { config } = from_json(&self.entry(&format!("{folder}/{list}"))?)?;
            let mut first_users = BTreeMap::new();
            for (name, stored) in &config {
                let first = *first_users.entry(&stored.path_name).or_insert(name);
                let entry = match state.get(first).filter(|_| config[first] == *stored) {
                    Some(tied) => tied.clone(),
                    None => {
                        let tensor = self.tensor(folder, stored);
                        (name.clone(), tensor.map_err(|error| error.context(format_args!("the tensor {name:?}")))?)
                    }
                };
                state.insert(name.clone(), entry);
            }
        }
        Ok(state)
    }

    fn entry(&mut self, name: &str) -> Result<Bytes> {
        let broken = |cause: &dyn std::fmt::Display| damaged(format_args!("{name:?}: {cause}"));
        let index = self.zip.index_for_name(&format!("{}{name}", self.top)).ok_or_else(|| broken(&"it is missing"))?;
        let entry = self.zip.by_index_raw(index).map_err(|cause| broken(&cause))?;
        if entry.compression() != CompressionMethod::Stored {
            return Err(error!("{name:?} is compressed").help("use the file as torch.export.save wrote it"));
        }
        let start = entry.data_start().unwrap_or(u64::MAX) as usize;
        let data = self.bytes.get(start..start.saturating_add(entry.size() as usize));
        let data = data.ok_or_else(|| broken(&"it is cut short"))?;
        // PyTorch can be told to write 0 for every checksum.
        match entry.crc32() == 0 || entry.crc32() == crc32fast::hash(data) {
            true => Ok(self.bytes.slice_ref(data)),
            false => Err(broken(&"its checksum is wrong")),
        }
    }

    fn tensor(&mut self, folder: &str, stored: &Stored) -> Result<Tensor> {
        let Some(meta) = stored.tensor_meta.as_ref().filter(|_| !stored.use_pickle) else {
            return Err(error!("it is a pickled object, and unfuse reads no pickle")
                .help("replace tensor subclasses and custom objects with plain tensors before the export"));
        };
        from_storage(self.entry(&format!("{folder}/{}", stored.path_name))?, meta)
    }
}

/// The elements that strides and an offset pick from a storage. They are copied unless they lie in row-major order.
fn from_storage(storage: Bytes, meta: &TensorMeta) -> Result<Tensor> {
    let number = |size: &Size| match *size {
        Size::Known(size @ 0..) => Ok(size as usize),
        _ => bail!("its sizes and strides must be numbers of 0 or more"),
    };
    let dtype = meta.dtype()?;
    let shape = meta.sizes.iter().map(number).collect::<Result<Vec<_>>>()?;
    let strides = meta.strides.iter().map(number).collect::<Result<Vec<_>>>()?;
    let offset = number(&meta.storage_offset)?;
    ensure!(shape.len() == strides.len(), "it must have a stride for each axis");
    if shape.contains(&0) {
        return Tensor::from_bytes(dtype, &shape, Bytes::new());
    }
    let reach = |last: usize, (size, stride): (&usize, &usize)| last.saturating_add((size - 1).saturating_mul(*stride));
    let last = shape.iter().zip(&strides).fold(offset, reach);
    ensure!(last < storage.len() / dtype.size(), "it reaches beyond its {} bytes", storage.len());
    if meta.is_contiguous() {
        return Tensor::from_bytes(dtype, &shape, storage.slice(offset * dtype.size()..(last + 1) * dtype.size()));
    }
    Tensor::check_room(dtype, &shape)?;
    let mut elements = Vec::with_capacity(shape.iter().product::<usize>() * dtype.size());
    for index in 0..shape.iter().product() {
        let place =
            |(at, rest): (usize, usize), (size, stride): (&usize, &usize)| (at + rest % size * stride, rest / size);
        let (at, _) = shape.iter().zip(&strides).rev().fold((offset, index), place);
        elements.extend_from_slice(&storage[at * dtype.size()..][..dtype.size()]);
    }
    Tensor::from_bytes(dtype, &shape, elements)
}

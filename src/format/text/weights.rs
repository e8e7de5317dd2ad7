//! The file of large tensors beside a text. The text holds their digest, so it never runs with those of another save.

use std::collections::HashMap;
use std::io::Write;

use bytes::Bytes;
use itertools::Itertools;
use safetensors::SafeTensors;
use xxhash_rust::xxh3::Xxh3;

use super::VERSION;
use crate::error::{Result, error};
use crate::format::tensors;
use crate::ir::Type;
use crate::tensor::Tensors;

/// The key under which the file states its format version, from 2 on.
const VERSION_KEY: &str = "unfuse";

/// What a text says of its file of weights.
pub struct Expected<'a> {
    pub name: &'a str,
    pub digest: Option<&'a str>,
    pub version: Option<i128>,
}

/// XXH3-128 of each tensor's name, type and data, in the order of the names.
pub fn digest(tensors: &Tensors) -> String {
    let mut hasher = Xxh3::new();
    for (name, tensor) in tensors.iter().sorted_by_key(|(name, _)| *name) {
        hasher.update(format!("{name}\0{}\0", Type::of(tensor)).as_bytes());
        hasher.update(tensor.bytes());
    }
    format!("{:032x}", hasher.digest128())
}

pub fn write(tensors: &Tensors, out: &mut dyn Write) -> Result<()> {
    tensors::write_safetensors(tensors, Some(HashMap::from([(VERSION_KEY.into(), VERSION.to_string())])), out)
}

pub fn read(bytes: &Bytes, Expected { name, digest: stated, version }: Expected) -> Result<Tensors> {
    let tensors = tensors::from_safetensors(bytes).map_err(|cause| cause.context(format_args!("{name:?}")))?;
    let foreign = || error!("{name:?} does not hold the weights that this text was saved with");
    if stated.is_some_and(|stated| stated != digest(&tensors)) {
        return Err(foreign().help("put that file back, or delete the `digest` line to use these weights"));
    }
    // Version 1 has no digest, but its file is never one of a later version.
    if version == Some(1) && states_a_version(bytes) {
        return Err(foreign().help("put that file back, or delete the `unfuse 1` line to use these weights"));
    }
    Ok(tensors)
}

fn states_a_version(bytes: &[u8]) -> bool {
    let notes = SafeTensors::read_metadata(bytes).ok().and_then(|(_, header)| header.metadata().clone());
    notes.is_some_and(|notes| notes.contains_key(VERSION_KEY))
}

//! The text form, `.uf`. It prints a graph, and parses back to the same one. `docs/text.md` is its reference.

mod heading;
mod lexer;
mod print;
mod print_flow;
mod read;
mod read_flow;
mod rules;
mod syntax;
mod weights;

use std::path::Path;

use bytes::Bytes;

pub use print::{Listing, spell_number};
pub use read::{Parsed, Sample, parse, parse_alone, sample};
pub use rules::{is_function, read_rules, replacement};

use super::file::{self, Staged};
use crate::error::{Result, error};
use crate::ir::{Graph, Op};

/// The version that is written, and the newest that is read.
const VERSION: i128 = 2;

/// Reads the text of the file at `path`.
pub fn read(bytes: &[u8], path: &Path) -> Result<Parsed> {
    read::parse_with(decode(bytes)?, &|name| file::read_beside(path, Path::new(name)))
}

/// Writes the text, and its large tensors to `<path>.safetensors`. `target` is the TOML of what it was lowered to.
pub fn write(graph: &Graph, target: &str, path: &Path) -> Result<()> {
    let beside = path.with_added_extension("safetensors");
    let listing =
        readable(graph)?.lowered_to(target).stored_in(&beside.file_name().unwrap_or_default().to_string_lossy());
    let stored = listing.stored();
    let weights = (!stored.is_empty()).then(|| Staged::part_of(path, &beside, |out| weights::write(&stored, out)));
    let text = Staged::new(path, |out| Ok(write!(out, "{listing}")?))?;
    Staged::commit(weights.transpose()?.into_iter().chain([text]))
}

/// The text, a zero byte, which it never holds, and its file of weights.
pub fn to_bytes(graph: &Graph, target: &str) -> Result<Vec<u8>> {
    let listing = readable(graph)?.lowered_to(target).stored_in("");
    let mut bytes = listing.to_string().into_bytes();
    // The weights start on a cache line.
    bytes.resize((bytes.len() + 1).next_multiple_of(64) - 1, b'\n');
    bytes.push(0);
    weights::write(&listing.stored(), &mut bytes)?;
    Ok(bytes)
}

pub fn from_bytes(bytes: &Bytes) -> Result<Parsed> {
    let end = bytes.iter().position(|&byte| byte == 0).ok_or_else(|| error!("these bytes are not a whole program"))?;
    read::parse_with(decode(&bytes[..end])?, &|_| Ok(bytes.slice(end + 1..)))
}

fn decode(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|cause| error!("it is not UTF-8 text: {cause}").help("save it as UTF-8"))
}

/// The listing of a graph, unless it could not be read back.
fn readable(graph: &Graph) -> Result<Listing<'_>> {
    for node in graph.all_nodes() {
        if let Op::Call(call) = &node.op
            && crate::format::find_composite(call.op.name()).is_none()
        {
            let refusal =
                error!("{:?} is not a registered composite, so the text could not be read back", call.op.name());
            return Err(graph.blame(node.origin, refusal.help("save the program as .onnx")));
        }
    }
    Ok(Listing::new(graph))
}

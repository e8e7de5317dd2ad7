//! The text form, `.uf`. It prints a graph, and parses back to the same one. `docs/text.md` is its reference.

mod lexer;
mod print;
mod read;
mod syntax;

use std::path::Path;

pub use print::{Listing, spell_number};
pub use read::{Sample, parse, sample};

use super::file::Staged;
use super::tensors;
use crate::decomp;
use crate::error::{Result, error};
use crate::ir::{Graph, Op};

/// The version that is written, and the newest that is read.
const VERSION: i128 = 1;

pub fn read(bytes: &[u8], folder: &Path) -> Result<Graph> {
    let text =
        str::from_utf8(bytes).map_err(|cause| error!("it is not UTF-8 text: {cause}").help("save it as UTF-8"))?;
    parse(text, Some(folder))
}

/// Writes the text, and its large tensors to `<path>.safetensors`.
pub fn write(graph: &Graph, path: &Path) -> Result<()> {
    for node in graph.nodes() {
        if let Op::Call(call) = &node.op
            && decomp::find(call.op.name()).is_none()
        {
            let refusal =
                error!("{:?} is not a registered composite, so the text could not be read back", call.op.name());
            return Err(graph.blame(node.origin, refusal.help("save the program as .onnx")));
        }
    }
    let beside = path.with_added_extension("safetensors");
    let listing = Listing::new(graph).stored_in(&beside.file_name().unwrap_or_default().to_string_lossy());
    let stored = listing.stored();
    let weights = (!stored.is_empty()).then(|| tensors::stage(&stored, &beside)).transpose()?;
    let text = Staged::new(path, |out| Ok(write!(out, "{listing}")?))?;
    weights.into_iter().chain([text]).try_for_each(Staged::commit)
}
